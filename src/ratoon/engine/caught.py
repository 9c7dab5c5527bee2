"""Whether a parent caught a child's failure. If it did, the failure replays; if not, the child runs again.

A parent that has gone on after a failure may have made up for it, so the failure stays even if the parent raises it
later. But one lane can go on while another's failure is still on its way up. That failure is on record as handled,
in case of a crash, and is set free again if it does bring the parent down.
"""

import asyncio
import sys
from collections.abc import Container, Iterator
from contextvars import ContextVar
from dataclasses import dataclass

from ratoon.asyncio_internals import Task, ended_with, has_unread_error, waiter_of
from ratoon.errors import RatoonError
from ratoon.ledger.recorded import Recorded
from ratoon.ledger.records import Blamed, Handled
from ratoon.stores.journal import Journal

ADVICE = (
    "A node had caught a failure and gone on, so a plain resume raises this again. To run what failed once more, "
    'and keep what followed it, resume with retry="failed".'
)
_last_raised: ContextVar["ChildFailure | None"] = ContextVar("last_raised", default=None)
"""In a lane, and in those that it starts from then on."""


@dataclass(eq=False)
class ChildFailure:
    call: int
    lane: Task
    error: RatoonError
    is_handled: bool = False
    is_caught: bool = False
    body_waited_for: object = None


class ChildFailures:
    """Owns the failures that one attempt's children have raised to it."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._all: list[ChildFailure] = []
        self._undecided: list[ChildFailure] = []
        """Those that are not known to be caught."""
        self._needs = 0
        self.is_behind = False
        """Whether there is anything to commit before the parent's next call."""
        self.cancelled: list[int] = []
        """The children that the parent has cancelled."""

    @property
    def has_any(self) -> bool:
        return bool(self._all or self.cancelled)

    def add(self, failure: ChildFailure, body: Task) -> None:
        failure.body_waited_for = waiter_of(body)
        self._all.append(failure)
        if not failure.is_caught:
            self._undecided.append(failure)
            self.is_behind = True
            _last_raised.set(failure)

    def note_cancelled(self, call: int) -> None:
        self.cancelled.append(call)
        self.is_behind, self._needs = True, self._journal.seq

    def record_handled(self, body: Task, *, is_call: bool = False, is_end: bool = False) -> None:
        """The parent goes on: to a call in this lane, to a pause, or to the end of its body."""
        for failure in self._undecided:
            is_caught = is_end or _is_swallowed(failure) or (is_call and _leads_here(failure, body))
            if is_caught or not failure.is_handled:
                failure.is_handled, failure.is_caught = True, is_caught
                self._needs = self._journal.append(Handled(failure.call, is_caught))

    async def commit_handled(self, body: Task) -> None:
        """That must be durable before the next call, or a crash could send the parent down both paths."""
        self.record_handled(body, is_call=True)
        if self._journal.committed < self._needs:
            await self._journal.commit()
        if self._journal.committed >= self._needs:
            self._undecided = [each for each in self._undecided if not each.is_caught]
            self.is_behind = bool(self._undecided)

    def record_blame(self, parent: int, raised: BaseException) -> bool:
        """The parent has failed. Says whether a failure or a cancelled child will stay as it is at a resume."""
        by_error = {id(failure.error): failure for failure in self._all}
        causes = [by_error[id(cause)] for cause in _causes(raised, by_error) if id(cause) in by_error]
        unseen = [each for each in self._all if ended_with(each.lane, each.error)] if causes else []
        free = {each.call for each in (*causes, *unseen) if not each.is_caught}
        if causes:
            caught = [each.call for each in causes if each.is_caught]
        else:
            caught = [*(each.call for each in self._all if each.is_handled), *self.cancelled]
        if self.has_any:
            self._journal.append(Blamed(parent, self._journal.seq, tuple(free), tuple(caught)))
        return bool(caught)

    def raise_unread(self) -> None:
        for failure in self._all:
            if has_unread_error(failure.lane) and ended_with(failure.lane, failure.error):
                raise failure.error

    def silence(self) -> None:
        """They are in the ledger, so asyncio need not log that nobody retrieved them."""
        for failure in self._all:
            if has_unread_error(failure.lane):
                failure.lane.exception()


def _is_swallowed(failure: ChildFailure) -> bool:
    lane = failure.lane
    return lane.done() and not lane.cancelled() and not has_unread_error(lane) and lane.exception() is None


def _leads_here(failure: ChildFailure, body: Task) -> bool:
    """Whether the code that is making a call has got the error."""
    # A lane that a TaskGroup has cancelled for the failure may be making up for that.
    if _last_raised.get() is failure or ((lane := asyncio.current_task()) and lane.cancelling()):
        return True
    if not failure.lane.done() or has_unread_error(failure.lane):
        return False
    if waiter_of(body) is not failure.body_waited_for:  # The body has woken since, and did not raise it.
        return True
    stopped_at, frame = failure.error.__traceback__, sys._getframe()
    while stopped_at and frame is not stopped_at.tb_frame:
        if (caller := frame.f_back) is None:
            return False
        frame = caller
    return stopped_at is not None


def records_to_retry(turn: Recorded) -> list[Blamed]:
    """For `resume(retry="failed")`: lets the caught failures that led to the turn's run again."""
    records, failed = [], [turn]
    for parent in failed:
        children = [*parent.children, *(each for each in parent.set_aside if each.is_doubted)]
        if caught := [each for each in children if each.id in parent.caught and (each.handled or each.withdrawn)]:
            records.append(Blamed(parent.id, min(each.end for each in caught), [each.id for each in caught]))
        failed += [*caught, *(each for each in children if not each.settled and not each.withdrawn)]
    return records


def _causes(raised: BaseException, of_children: Container[int]) -> Iterator[BaseException]:
    queue = [raised]
    for error in queue:
        yield error
        if id(error) in of_children:
            continue  # A fallback that fails has the first failure as its context, but that one was handled.
        behind = [error.__cause__, error.__context__, *getattr(error, "exceptions", ())]
        queue += [each for each in behind if isinstance(each, BaseException) and each not in queue]
