"""A replay that starts nothing new, to see whether a thread still fits the code."""

from collections.abc import Iterator

from ratoon.core.history import Recorded
from ratoon.runtime.call import Call


class Rehearsal:
    def __init__(self) -> None:
        self._parents: list[Call] = []

    async def admit(self, call: Call) -> None:
        """Only a parent that has children on record runs, once. Any other call waits for good, so the run pauses."""
        is_question = call.past is not None and call.past.asked is not None
        if call.node.waits_for_lanes and not call.needs_past and any(_on_path(call)):
            self._parents.append(call)
        elif not is_question:
            await call.execution.mailbox.wait(call, call.id, None, pauses=True)

    def unused(self) -> Iterator[Recorded]:
        """Finished work under the parents that were replayed, which no call has claimed."""
        for parent in self._parents:
            replay = parent.children and parent.children.replay
            for record in _on_path(parent):
                if record.has_work and (not replay or record.id in replay.matcher.unclaimed):
                    yield record


def _on_path(call: Call) -> Iterator[Recorded]:
    for record in call.past.children if call.past else ():
        if not record.left and not (call.recovering and record.via is not None):
            yield record
