"""A replay that starts nothing new, to see whether a thread still fits the code."""

from collections.abc import Iterator
from dataclasses import replace

from ratoon.engine.call import Call
from ratoon.engine.questions import Ask
from ratoon.ledger.mail import Answer
from ratoon.ledger.recorded import Recorded
from ratoon.ledger.results import Question
from ratoon.values.answers import checked
from ratoon.values.codec import decode
from ratoon.values.conversion import Unfit


class DryRun:
    """Owns the lists of the parents that were replayed and of the calls that were held back.

    No answer is handed to a node, since code that has just been given a yes is apt to act on it.
    """

    def __init__(self, answers: dict[int, Answer]) -> None:
        """`answers` are those that wait in the thread's mail."""
        self._answers = answers
        self._parents: list[Call] = []
        self._waiting: list[Call] = []
        self._questions: list[tuple[Recorded, Ask]] = []

    async def __call__(self, call: Call) -> None:
        """Only a new question runs, and a parent that has children on record. The rest wait, so the run pauses."""
        if isinstance(ask := call.node.start, Ask):
            if call.record and call.record.asked:
                self._questions.append((call.record, ask))
                await _wait_for_good(call)
        elif not call.attempt.replays and any(_on_path(call)):
            self._parents.append(call)
        else:
            await self.hold_back(call)

    async def hold_back(self, call: Call) -> None:
        self._waiting.append(call)
        await _wait_for_good(call)

    def unfit_answers(self) -> Iterator[Question]:
        """The questions that would be asked anew because the answer in the mail does not fit them any more."""
        for record, ask in self._questions:
            answer, wanted = self._answers.get(record.id), (ask.request.schema, ask.request.type)
            if answer and answer.value and record.asked and (record.asked.schema, record.asked.type) != wanted:
                try:
                    checked(decode(answer.value), *wanted, decode(ask.request.shown)[1])
                except Unfit as error:
                    yield replace(record.question(), changed=f"The last answer does not fit: {error}.")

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
        """The records that a waiting parent has passed over. Its next new call would end the run as a divergence."""
        held, above_held = set(self._waiting), {call.parent for call in self._waiting}
        for parent in self._parents:
            if parent.state != "halted" or parent in held or not (parent.children and parent.children.replay):
                continue
            # A call that was held back may keep another lane from its turn, as under a semaphore.
            if not (parent in above_held and parent.children.has_lanes and parent.children.graph is None):
                yield from parent.children.replay.held.passed_over()


async def hold_back_tool(call: Call) -> None:
    """Tools act in their own bodies, so in a dry run one runs only if it will stop at an unfinished child."""
    if isinstance(dry_run := call.execution.settings.dry_run, DryRun) and all(each.settled for each in _on_path(call)):
        await dry_run.hold_back(call)


async def _wait_for_good(call: Call) -> None:
    await call.execution.wait(call, object(), None, pauses=True)


def _read_children(parent: Recorded) -> None:
    """For a call that is not replayed here. A resume hands it what its children returned."""
    for record in parent.children:
        if record.output is not None and not record.abandoned:
            decode(record.output)
        elif not record.abandoned:
            _read_children(record)


def _on_path(call: Call) -> Iterator[Recorded]:
    for record in call.record.children if call.record else ():
        if not record.abandoned and not (call.attempt.error and record.start.via is not None):
            yield record
