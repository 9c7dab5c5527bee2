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

DECIDED = "$decided"
"""The child of a queued tool's stand-in that says what a person answered to its confirmation."""
_FOR_THE_MODEL = frozenset({"pydantic_ai.exceptions:ModelRetry", "pydantic_ai.exceptions:ToolFailed"})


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


def gaps_in(entries: Sequence[Any]) -> list[Entry]:
    """The stored entries that stand for a stopped call on another queue, and that no later one fills."""
    nameless = [Entry(*each) for each in entries if not each[1]]
    filled = {each.notes.get("fills") for each in nameless}
    return [each for each in nameless if "elsewhere" in each.notes and each.notes["elsewhere"] not in filled]


def with_gaps_filled(entries: Sequence[Any], start: int = 0) -> Iterator[tuple[int, Any]]:
    """The stored entries from there on, each with its index. Those that fill a gap have the gap's."""
    fills = {each[5]["fills"]: each[5]["with"] for each in entries[start:] if not each[1] and "fills" in each[5]}
    for at, entry in enumerate(entries[start:], start):
        if fills and not entry[1] and "elsewhere" in entry[5]:
            yield from ((at, each) for each in fills.get(entry[5]["elsewhere"], ()))
        else:
            yield at, entry


def has_finished_tool(entry: Entry) -> bool:
    runs = (run for _, runs in entry.notes.get("stopped", ()) for run in runs)
    return entry.working is not None or any(run[2] is not None or run[6] for run in runs)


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
    aside = set(call.set_aside)
    for child in _children_at_stop(call):
        if (child in aside or not child.abandoned) and not child.is_apart:
            yield from _said_below(child) if child.output is None else _of_messages(child.writes)
        if child.id in call.shortcuts:
            yield from _of_messages(call.shortcuts[child.id][1])


def _children_at_stop(call: Recorded) -> Sequence[Recorded]:
    """Undoing sets aside the calls that came after an undone one. They have happened all the same."""

    def began(child: Recorded) -> int:
        return max(child.id, child.called_again_at)

    if not call.set_aside:
        return call.children
    last = max(map(began, [*call.children, *call.set_aside]))
    since = max((at for at in call.reopened_at if at < last), default=0)  # A resume has replaced earlier ones.
    aside = (each for each in call.set_aside if began(each) > since and not each.was_undone)
    return sorted({*call.children, *aside}, key=began)


def _is_abandoned(call: Recorded) -> bool:
    if call.is_doubted and call.parent:
        return call not in _children_at_stop(call.parent)
    return call.abandoned


def _was_stopped(call: Recorded) -> bool:
    return call.output is None or call.fell_back


def _has_handed_on(call: Recorded) -> bool:
    return any(child.prompt is not None for child in _children_at_stop(call))


def _was_left_behind(call: Recorded) -> bool:
    """Whether the code around it went on without it, as after a timeout."""
    above: Recorded | None = call
    while above and not (above.output is not None or _is_abandoned(above) or above.handled or above.withdrawn):
        above = above.parent
    return above is not None


def _is_remembered(call: Recorded, turn: Turn) -> bool:
    if _was_left_behind(call):
        tools = filter(is_tool_call, _children_at_stop(call))
        return any(each.output is not None or each.job for each in tools) or _is_elsewhere(call)
    return not (turn.status == "paused" and _has_handed_on(call))  # A pause has that entry among its writes.


def _is_elsewhere(call: Recorded) -> bool:
    return isinstance(decode(call.prompt or b""), dict)


def is_tool_call(call: Recorded) -> bool:
    return call.parent is not None and call.start.branch != call.parent.start.branch and call.name != BEFORE_TOOL


def _entry_of(call: Recorded, turn: Turn) -> Entry:
    """Its note has each reply with the tool calls that followed it, which agents/stopped.py makes messages of."""
    if isinstance(prompt := decode(call.prompt or b""), dict):  # It names the thread of a call on another queue.
        return Entry(call.start.branch, "", notes=prompt | ({"left": True} if _was_left_behind(call) else {}))
    rounds: list[list[Any]] = []
    text = ""
    for child in _children_at_stop(call):
        if child.name == MODEL_REQUEST and not is_tool_call(child):
            text = call.streamed[1] if call.streamed[0] > child.id else ""
            if child.output is not None:
                rounds.append([reply := decode(child.output, plain=True)["reply"], []])
                text = "" if child in call.set_aside else _final_text(reply["parts"])  # It may tell of undone work.
        elif rounds and is_tool_call(child):
            given, output = (None if blob is None else bytes(blob) for blob in (child.start.input, child.output))
            refusal = _refusal(child)
            has_acted = bool(child.job) and output is None
            rounds[-1][1].append(
                [child.name, given, output, refusal, _awaits_leave(child), _decision(child), has_acted]
            )
    is_over = turn.status in ("cancelled", "failed") or _was_left_behind(call)
    reply = text if is_over and not _has_handed_on(call) else None
    notes = {"stopped": rounds, **dict.fromkeys(sorted(call.marks), True)}
    return Entry(call.start.branch, call.name, prompt, reply, None, notes)


def _refusal(tool: Recorded) -> str | None:
    """Any other failure's text is not for a model, and the tool may have acted."""
    failure = tool.failure if tool.handled else None
    return failure.message if failure and not _FOR_THE_MODEL.isdisjoint(failure.lineage) else None


def _final_text(parts: Sequence[Mapping[str, Any]]) -> str:
    if any(part["part_kind"] == "tool-call" for part in parts):
        return ""
    return "\n\n".join(part["content"] for part in parts if part["part_kind"] == "text")


def _confirmations(tool: Recorded) -> list[Recorded]:
    """Its first question, each time that it was asked."""
    first = tool.children[0] if tool.children else None
    return [each for each in tool.children if first and first.asked and each.start.input == first.start.input]


def _awaits_leave(tool: Recorded) -> bool:
    """Whether it got no further than a question."""
    return 0 < len(tool.children) == len(asked := _confirmations(tool)) and asked[-1].output is None


def _decision(tool: Recorded) -> Any:
    """The answer to its confirmation, which may have changed its arguments."""
    answers = [each.output for each in _confirmations(tool) or tool.children if each.asked or each.name == DECIDED]
    return decode(answers[-1], plain=True) if answers and answers[-1] else None
