"""OpenTelemetry spans, for programs that have set a tracer up. The others never import it."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from traceback import format_exception
from typing import Any

from ratoon.values.secrets import masked


def tracer() -> Any:
    if (trace := sys.modules.get("opentelemetry.trace")) is None:
        return None
    provider = trace.get_tracer_provider()
    is_off = isinstance(provider, trace.ProxyTracerProvider | trace.NoOpTracerProvider)
    return None if is_off else provider.get_tracer("ratoon")


@contextmanager
def span(tracer: Any, name: str, attributes: dict[str, Any], no_error: type[Exception]) -> Iterator[None]:
    """One for each attempt that runs. It says which call it is, and holds none of the call's values."""
    from opentelemetry.trace import SpanKind, StatusCode

    if operation := attributes.get("gen_ai.operation.name"):
        attributes = attributes | {"gen_ai.conversation.id": attributes["ratoon.thread_id"]}
    kind = SpanKind.CLIENT if operation == "chat" else SpanKind.INTERNAL
    with tracer.start_as_current_span(
        name, kind=kind, attributes=attributes, record_exception=False, set_status_on_exception=False
    ) as current:
        try:
            yield
        except no_error:
            raise
        except Exception as error:
            shown = {"exception.message": str(error), "exception.stacktrace": "".join(format_exception(error))}
            current.record_exception(error, {name: masked(text) for name, text in shown.items()})
            current.set_attribute("error.type", error_type := getattr(error, "error_type", type(error).__name__))
            current.set_status(StatusCode.ERROR, error_type)
            raise
