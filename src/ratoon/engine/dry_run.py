"""A replay that starts nothing new, to see whether a thread still fits the code."""

from collections.abc import Iterator

from ratoon.engine.call import Call
from ratoon.ledger.history import Recorded
from ratoon.values.codec import decode


class DryRun:
    """Owns the lists of the parents that were replayed and of the calls that were held back."""

    def __init__(self) -> None:
        self._parents: list[Call] = []
        self._waiting: list[Call] = []

    async def admit(self, call: Call) -> None:
        """Only a parent that has children on record runs, once. Any other call waits for good, so the run pauses."""
        is_question = call.record is not None and call.record.asked is not None
        if call.node.waits_for_lanes and not call.attempt.replays and any(_on_path(call)):
            self._parents.append(call)
        elif not is_question:
            self._waiting.append(call)
            await call.execution.wait(call, call.id, None, pauses=True)

    def read_ahead(self) -> None:
        """Decodes what the calls that were held back would be given. Raises UnsupportedValue as they would."""
        for call in self._waiting:
            if call.record:
                _read_children(call.record)
            if call.record and call.record.request and not call.node.rerun_on_resume:
                continue  # Its body has run.
            if call.node.takes_input:
                decode(call.spec.input)
            for key in call.cells if call.node.has_context else call.node.binds:
                if key in call.cells:
                    _ = call.cells[key].value
        for parent in self._parents:
            steps = [record for record in _on_path(parent) if record.start.via is not None]
            taken = {
                each
                for step in steps
                for each in (step.start.via if isinstance(step.start.via, list | tuple) else [step.start.via])
            }
            for step in steps:
                if step.output is not None and step.id not in taken:
                    decode(step.output)  # It waits for a join, or is the graph's result.

    def unused(self) -> Iterator[Recorded]:
        """Finished work under the parents that were replayed, which no call has claimed."""
        for parent in self._parents:
            replay = parent.children and parent.children.replay
            for record in _on_path(parent):
                if record.has_work and (not replay or record.id in replay.matcher.unclaimed):
                    yield record


def _read_children(parent: Recorded) -> None:
    """For a call that is not replayed here, such as an agent. A resume hands it what its children returned."""
    for record in parent.children:
        if record.output is not None and not record.abandoned:
            decode(record.output)
        elif not record.abandoned:
            _read_children(record)


def _on_path(call: Call) -> Iterator[Recorded]:
    for record in call.record.children if call.record else ():
        if not record.abandoned and not (call.attempt.error and record.start.via is not None):
            yield record
