"""Whether a parent caught a child's failure. If it did, the failure replays; if not, the child runs again."""

from collections.abc import Container, Iterator
from typing import NamedTuple

from ratoon.asyncio_internals import Task, ended_with, has_unread_error
from ratoon.errors import RatoonError
from ratoon.ledger.history import Recorded
from ratoon.ledger.records import Blamed, Handled
from ratoon.stores.journal import Journal


class ChildFailure(NamedTuple):
    call: int
    lane: Task
    error: RatoonError
    seq: int
    is_recorded_as_handled: bool


class ChildFailures:
    """Owns the failures that one attempt's children have raised to it."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._all: list[ChildFailure] = []
        self._recorded = 0
        self.are_pending = False
        """Whether some are not yet committed as handled."""

    def add(self, failure: ChildFailure) -> None:
        self._all.append(failure)
        self.are_pending = True

    async def record_handled(self) -> None:
        """The parent goes on. That must be durable first, or a crash could send it down both paths."""
        fresh, self._recorded = self._all[self._recorded :], len(self._all)
        for failure in fresh:
            if not failure.is_recorded_as_handled:
                self._journal.append(Handled(failure.call))
        count = self._recorded
        if self._journal.committed < self._journal.seq:
            await self._journal.commit()
        self.are_pending = self.are_pending and count < len(self._all)

    def record_blame(self, parent: int, raised: BaseException) -> None:
        """The failures that led to the parent's own are to run again, and so are later ones that it never saw."""
        by_error = {id(failure.error): failure for failure in self._all}
        if causes := [by_error[id(cause)] for cause in _causes(raised, by_error) if id(cause) in by_error]:
            since = min(failure.seq for failure in causes)
            unseen = [each for each in self._all if each.seq > since and ended_with(each.lane, each.error)]
            self._journal.append(Blamed(parent, since, tuple({failure.call for failure in (*causes, *unseen)})))

    def raise_unread(self) -> None:
        for failure in self._all:
            if has_unread_error(failure.lane) and ended_with(failure.lane, failure.error):
                raise failure.error

    def silence(self) -> None:
        """They are in the ledger, so asyncio need not log that nobody retrieved them."""
        for failure in self._all:
            if has_unread_error(failure.lane):
                failure.lane.exception()


def records_to_retry(turn: Recorded) -> list[Blamed]:
    """For `resume(retry="failed")`: lets the caught failures that led to the turn's run again."""
    records, failed = [], [turn]
    for parent in failed:
        if caught := [each for each in parent.children if each.id in parent.caught and each.handled]:
            records.append(Blamed(parent.id, min(each.end for each in caught), [each.id for each in caught]))
        failed += [*caught, *(each for each in parent.children if not each.settled)]
    return records


def _causes(raised: BaseException, of_children: Container[int]) -> Iterator[BaseException]:
    queue = [raised]
    for error in queue:
        yield error
        if id(error) in of_children:
            continue  # A fallback that fails has the first failure as its context, but that one was handled.
        behind = [error.__cause__, error.__context__, *getattr(error, "exceptions", ())]
        queue += [each for each in behind if isinstance(each, BaseException) and each not in queue]
