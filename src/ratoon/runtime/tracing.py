"""OpenTelemetry spans, for programs that have set a tracer up. The others never import it."""

import sys
from contextlib import AbstractContextManager
from typing import Any

from ratoon.runtime.call import Call


def tracer() -> Any:
    if (trace := sys.modules.get("opentelemetry.trace")) is None:
        return None
    provider = trace.get_tracer_provider()
    is_off = isinstance(provider, trace.ProxyTracerProvider | trace.NoOpTracerProvider)
    return None if is_off else provider.get_tracer("ratoon")


def span(call: Call) -> AbstractContextManager[Any]:
    """One for each attempt that runs. It says which call it is, and holds none of the call's values."""
    from opentelemetry.trace import SpanKind

    name, attributes = call.node.traced_as()
    thread_id = call.execution.journal.lease.thread.thread_id
    own = {"ratoon.thread_id": thread_id, "ratoon.path": call.path, "ratoon.attempt": call.attempt}
    if attributes:
        own["gen_ai.conversation.id"] = thread_id
    if call.branch:
        own["ratoon.branch"] = call.branch
    kind = SpanKind.CLIENT if attributes.get("gen_ai.operation.name") == "chat" else SpanKind.INTERNAL
    return call.execution.tracer.start_as_current_span(name, kind=kind, attributes=own | attributes)  # type: ignore[no-any-return]
