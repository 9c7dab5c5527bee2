"""Why a turn does not go on: the call that brought it down, or what its calls wait for."""

from typing import Literal

from typing_extensions import TypedDict

from ratoon.ledger.recorded import Recorded, Turn
from ratoon.ledger.resets import with_all_below


class Wait(TypedDict):
    call: int
    path: str
    """That of the node which waits."""
    kind: Literal["sleep", "message", "queue", "retry"]
    topic: str | None
    """That of a message or, for a call on another queue, the id of the thread that runs it."""
    until: float | None


def unfinished_calls(turn: Recorded) -> list[Recorded]:
    queue = [turn]
    for call in queue:
        queue += [c for c in call.children if c.output is None and not (c.failure or c.cancelled or c.abandoned)]
    return queue[1:]


def waits_in(turn: Turn, now: float) -> list[Wait]:
    """Other than its questions."""
    waits = []
    for call in unfinished_calls(turn) if turn.status in ("paused", "running") else ():
        if call.wait and call.parent and not call.asked:
            _, until, topic = call.wait
            path = call.parent.path if call.built_in else call.path
            kind: Literal["sleep", "message", "queue"] = "sleep"
            if topic is not None:
                kind = "message" if call.name == "$receive" else "queue"
            waits.append(Wait(call=call.id, path=path, kind=kind, topic=topic, until=until))
        elif call.retries and (call.retries[-1][0] or 0) > now:
            waits.append(Wait(call=call.id, path=call.path, kind="retry", topic=None, until=call.retries[-1][0]))
    return waits


def failed_call(turn: Turn) -> Recorded | None:
    """Where the turn's own error was raised. None if no call raised it, as with a divergence."""
    if (failure := turn.failure) is None:
        return None
    calls = with_all_below(turn.children)
    # The turn's message may have advice at its end. ratoon's own errors have the path of each call that they pass.
    raised = [
        call
        for call in calls
        if (own := call.failure)
        and own.error_type == failure.error_type
        and failure.message.startswith(own.message)
        and (call.path == failure.path or not failure.lineage)
    ]
    if failure.error_type == "UnknownRouteTarget":
        raised += [call for call in calls if call.refused]
    above = {call.parent for call in raised}
    return max((call for call in raised if call not in above), key=lambda c: (not c.handled, c.end), default=None)
