"""The thread's conversation as it is stored, and what a turn adds to it.

An agent that chats adds an entry to state when it finishes. The writes of a call that did not finish are dropped, yet
its tools may have acted. So the entry of an agent that was stopped is made from its records, whenever they are read.
Entries are plain data, since they are read and copied where no agent's classes are loaded.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ratoon.ledger.recorded import BEFORE_TOOL, MODEL_REQUEST, Recorded, Turn
from ratoon.ledger.writes import MESSAGES, Write
from ratoon.values.codec import decode, encode


class Entry(NamedTuple):
    """What one call of an agent was told and said. With neither, it only carries its notes."""

    branch: str | None
    agent: str
    prompt: str | list[Any] | None = None
    """None if it took the turn over from another agent."""
    reply: str | None = None
    """None if it handed the turn on."""
    working: Any = None
    """The messages between the two."""
    notes: Mapping[str, Any] = {}
    """See docs/format.md."""

    def stored(self) -> list[Any]:
        return [*self] if self.notes else [*self[:-1]]


def with_conversation(turn: Turn, kept: Sequence[Write]) -> Sequence[Write]:
    """The writes that count of a turn, with all that its agents said and did."""
    stopped = [call for call in turn.chats if _was_stopped(call) and _is_remembered(call, turn)]
    if not turn.chats or (turn.status == "completed" and not stopped):
        return kept
    said = _of_messages(kept) if turn.status in ("completed", "paused") else list(_said_below(turn))
    for call in stopped:
        later = (at for at, write in enumerate(said) if write.ref and write.ref[0] > call.id)
        said.insert(next(later, len(said)), Write(MESSAGES, encode([_entry_of(call, turn).stored()]), True, call.path))
    return [*(write for write in kept if write.key != MESSAGES), *said]


def _of_messages(writes: Sequence[Write]) -> list[Write]:
    return [write for write in writes if write.key == MESSAGES]


def _said_below(call: Recorded) -> Iterator[Write]:
    yield from _of_messages(call.bookmarked)
    for child in call.children:
        if not (child.abandoned or child.is_apart):
            yield from _said_below(child) if child.output is None else _of_messages(child.writes)
        if child.id in call.shortcuts:
            yield from _of_messages(call.shortcuts[child.id][1])


def _was_stopped(call: Recorded) -> bool:
    has_fallen_back = bool(call.retries) and call.retries[-1][0] is None
    return call.output is None or has_fallen_back


def _has_handed_on(call: Recorded) -> bool:
    return any(child.prompt is not None for child in call.children)


def _was_left_behind(call: Recorded) -> bool:
    """Whether the code around it went on without it, as after a timeout."""
    above: Recorded | None = call
    while above and not (above.output is not None or above.abandoned or above.handled or above.withdrawn):
        above = above.parent
    return above is not None


def _is_remembered(call: Recorded, turn: Turn) -> bool:
    if _was_left_behind(call):
        return any(each.output is not None and _is_tool(each) for each in call.children)
    return not (turn.status == "paused" and _has_handed_on(call))  # A pause has that entry among its writes.


def _is_tool(call: Recorded) -> bool:
    return call.parent is not None and call.start.branch != call.parent.start.branch and call.name != BEFORE_TOOL


def _entry_of(call: Recorded, turn: Turn) -> Entry:
    """Its note has each reply with the tool calls that followed it, which agents/stopped.py makes messages of."""
    rounds: list[list[Any]] = []
    text = ""
    for child in call.children:
        if child.name == MODEL_REQUEST and not _is_tool(child):
            text = call.streamed[1] if call.streamed[0] > child.id else ""
            if child.output is not None:
                rounds.append([reply := decode(child.output, plain=True)["reply"], []])
                text = _final_text(reply["parts"])
        elif rounds and _is_tool(child):
            given, output = (None if blob is None else bytes(blob) for blob in (child.start.input, child.output))
            refusal = child.failure.message if child.failure and child.handled else None
            rounds[-1][1].append([child.name, given, output, refusal, _awaits_leave(child), _first_answer(child)])
    is_over = turn.status in ("cancelled", "failed") or _was_left_behind(call)
    reply = text if is_over and not _has_handed_on(call) else None
    notes = {"stopped": rounds, **dict.fromkeys(sorted(call.marks), True)}
    return Entry(call.start.branch, call.name, decode(call.prompt or b""), reply, None, notes)


def _final_text(parts: Sequence[Mapping[str, Any]]) -> str:
    if any(part["part_kind"] == "tool-call" for part in parts):
        return ""
    return "\n\n".join(part["content"] for part in parts if part["part_kind"] == "text")


def _awaits_leave(tool: Recorded) -> bool:
    """Whether it got no further than a question."""
    return len(tool.children) == 1 and tool.children[0].asked is not None and tool.children[0].output is None


def _first_answer(tool: Recorded) -> Any:
    """That to its confirmation may have changed its arguments."""
    first = tool.children[0] if tool.children else None
    return decode(first.output, plain=True) if first and first.asked and first.output else None
