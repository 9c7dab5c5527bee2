"""A model request as a person reads it. Its record is mostly metadata, which is left to `--json`."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from ratoon.agents.retries import REQUEST
from ratoon.cli.text import counted
from ratoon.ledger.results import Usage
from ratoon.ledger.tree import CallTree


def spent(usage: Usage) -> str:
    return f"{counted(usage.total_tokens, 'token')} ({usage.input_tokens:,} in, {usage.output_tokens:,} out)"


def is_request(call: CallTree) -> bool:
    """The name is not reserved, so a user's node may have it too."""
    match call.output:
        case {"reply": {"kind": "response", "parts": list()}, "sent": list()}:
            return call.name == REQUEST
        case None:
            return call.name == REQUEST and call.status != "completed" and call.input == call.run_id
    return False


def exchanged(call: CallTree, in_full: bool) -> Iterator[tuple[str, object]]:
    """Labels and values. `in_full` adds what was sent, and the model's reasoning."""
    if call.output is None:
        return
    if in_full:
        yield from (("sent", text) for text in call.output["sent"])
    for part in call.output["reply"]["parts"]:
        match part:
            case {"part_kind": "text", "content": text}:
                yield "reply", text
            case {"part_kind": "thinking", "content": text}:
                if in_full:
                    yield "thinks", text
            case {"part_kind": "tool-call" | "builtin-tool-call", "tool_name": name}:
                yield "calls", {name: _arguments(part.get("args"))}
            case {"part_kind": kind}:
                yield "reply", f"({kind})"


def _arguments(sent: Any) -> Any:
    """Most providers send JSON as text. If a model got that wrong, it is shown as it came."""
    with suppress(TypeError, ValueError, RecursionError):
        return json.loads(sent)
    return sent or {}
