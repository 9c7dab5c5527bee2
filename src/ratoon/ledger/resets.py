"""What is left to undo under a call, and what undoing it means for the calls around.

An undone call is set aside, so a replay finds no record and runs it afresh. Each call above it is *reopened*: it runs
again against its other children. Whatever a reopened parent began after it had got a result that is gone now is in
*doubt*: it holds nothing back, and stands only for a call that is given the same (see `engine.doubts`).
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from ratoon.ledger.recorded import BEFORE_TOOL, MODEL_REQUEST, REQUEST, SHORTEN, Recorded, Turn
from ratoon.ledger.records import Cancelled, Reset, StatusChanged
from ratoon.ledger.writes import MEMORY

_OF_THE_DIALOGUE = (MODEL_REQUEST, BEFORE_TOOL, SHORTEN)
"""Their input is only a number, and does not show what they were made of."""


def undoable_in(scopes: Iterable[Recorded], turn: Turn) -> list[Recorded]:
    """Among these calls and those below them, the last to finish first. It includes those whose undo has just run."""
    calls = list(scopes)
    for call in calls:
        calls += (child for child in call.children if child.holds_undo)
    found = {call for call in calls if call.undoable and call.undoable.seq > turn.forked_at}
    return sorted(found, key=lambda call: -call.undoable.seq if call.undoable else 0)


def sent_off_in(scopes: Iterable[Recorded], turn: Turn) -> dict[Recorded, str]:
    """Among these calls and those below them, those on other queues that have no outcome, each with its thread's id."""
    calls = list(scopes)
    for call in calls:
        calls += call.children
    unfinished = [call for call in calls if call.output is None and not call.built_in and call.id > turn.forked_at]
    return {call: call.wait.topic for call in unfinished if call.wait and call.wait.topic}


def may_need_undoing(scopes: Sequence[Recorded], turn: Turn) -> list[Recorded]:
    """With the calls that may have finished on their queues by now."""
    return [*undoable_in(scopes, turn), *(call for call in sent_off_in(scopes, turn) if call.undo_if_sent)]


def owes_undo(turn: Turn) -> bool:
    """Whether a cancel would have to run an undo."""
    return turn.has_undo and bool(turn.undoing or may_need_undoing([turn], turn))


def needs_code_to_cancel(turn: Turn) -> bool:
    """For what is to be undone, or for the changes to memory that its pauses held back or a crash left unsaved."""
    has_held_back = bool(turn.touched or turn.given_keys) and turn.status == "paused"
    return (turn.has_undo and has_held_back) or owes_undo(turn) or _crashed_with_changes_to_memory(turn)


def _crashed_with_changes_to_memory(turn: Turn) -> bool:
    if turn.status != "running" or turn.origin or not (root := turn.root):
        return False
    stops = [seq for seq, _, each in turn.milestones if type(each) is StatusChanged and each.status != "running"]
    saved_at = 0 if turn.has_undo else max(stops, default=0)
    keys = [write.key for call in (root, *root.children) if call.end > saved_at for write in call.writes]
    return any(turn.is_scoped(key, MEMORY) for key in chain(keys, () if saved_at else turn.given_keys))


def resets_after(undone: Sequence[Recorded], scopes: Sequence[Recorded], turn: Turn) -> list[Reset | Cancelled]:
    """The records that make the undone calls count as not done. Nothing outside the scopes has seen their results."""
    gone, reopened = set(undone), set[Recorded]()
    for call in undone:
        while call not in scopes and call.parent and call.parent not in reopened:
            reopened.add(call := call.parent)
    resets = [Reset(call.id, "undone") for call in gone]
    for parent in reopened:
        changed = [each for each in parent.children if each in gone or (each in reopened and each.output is not None)]
        resets += _after(parent, changed, gone) if changed else ()
        resets += [Reset(parent.id, "reopened")] if parent is not turn else ()
    void = {reset.call for reset in resets if reset.how in ("undone", "void")}
    unasked = [Cancelled(each.id, False) for each in turn.open.values() if not void.isdisjoint(ids_upwards(each))]
    # Later calls first: a step's input is the output of one before it, and a parent's work is that of its children.
    return [*unasked, *sorted(resets, key=lambda reset: (-reset.call, reset.how))]


def ids_upwards(call: Recorded | None) -> Iterator[int]:
    """Its own, and those of the calls above it."""
    while call is not None:
        yield call.id
        call = call.parent


def _after(parent: Recorded, changed: Sequence[Recorded], gone: set[Recorded]) -> Iterator[Reset]:
    since = min(each.end for each in changed)
    # The answers to RequestInputs are not matched, but handed to the body. So all of them are asked anew, or none.
    requests = [each.id for each in parent.children if each.name == REQUEST]
    if requests and requests[-1] > since:
        since = min(since, requests[0] - 1)
    for child in parent.children:
        if child in gone:
            continue
        if child.withdrawn and any(child.id < each.end < child.cancelled_at for each in changed if each is not child):
            yield Reset(child.id, "void")  # It lost a race that is to be run again.
        elif max(child.id, child.called_again_at) > since:
            is_void = child.name == REQUEST or (child.name in _OF_THE_DIALOGUE and child.start.via is None)
            yield Reset(child.id, "void" if is_void else "doubted")


def with_all_below(calls: Iterable[Recorded]) -> list[Recorded]:
    """These and `every_child` at any depth. A parent comes before its children."""
    found = list(calls)
    for call in found:
        found += every_child(call)
    return found


def every_child(call: Recorded) -> Sequence[Recorded]:
    """With those that were set aside, and its undo call, in the order in which they started."""
    if not (call.set_aside or call.undo_call):
        return call.children
    return sorted(chain(call.children, call.set_aside, filter(None, [call.undo_call])), key=lambda each: each.id)
