"""When each attempt at a call really ran: not during a pause, before a retry, or between a thread and its fork."""

from bisect import bisect_left
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate

from ratoon.ledger.recorded import Recorded, Turn
from ratoon.ledger.records import Failed, Failure, Forked, Restarted, Retried, StatusChanged, failure_in
from ratoon.ledger.resets import with_all_below

Span = tuple[float, float | None]
"""From and to. It has no end while the call is running."""


@dataclass(slots=True)
class TimedAttempt:
    spans: list[Span] = field(default_factory=list)
    failure: Failure | None = None
    is_on_error: bool = False


def seconds_in(spans: list[Span]) -> float:
    return sum(end - start for start, end in spans if end is not None)


class Timing:
    """Owns the moments at which all calls of one turn stood still."""

    def __init__(self, turn: Turn) -> None:
        self._turn = turn
        self._stops = [
            # A pause or a failure has a time. A crash or a fork has none, so the last sign of life stands for it.
            (seq, time if isinstance(record, StatusChanged) and record.status != "running" else None)
            for seq, time, record in turn.milestones
            if isinstance(record, StatusChanged | Forked)
        ]

    def attempts(self, call: Recorded) -> list[TimedAttempt]:
        """One that is still to begin, after the delay of a retry, is among them."""
        attempts = [TimedAttempt()]
        since: tuple[int, float] | None = call.id, call.started_at
        end = [(max(call.end, call.cancelled_at), call.ended_at, None)] if call.ended_at and not call.failure else []
        for seq, time, record in (*call.milestones, *end):
            if isinstance(record, Restarted):
                if since and _only_waits(call):
                    continue
                if since and (stop := self._stop_after(since[0], seq)) is not None and stop > since[1]:
                    attempts[-1].spans.append((since[1], stop))
                if attempts[-1].failure:
                    attempts.append(TimedAttempt())
                since = seq, max(time, since[1]) if since else time
                continue
            if since:
                stop = None if _only_waits(call) else self._stop_after(since[0], seq)
                until = time if stop is None else stop
                attempts[-1].spans.append((min(since[1], until), until))
            since = None
            if isinstance(record, Retried | Failed):
                attempts[-1].failure = failure_in(record)
            if isinstance(record, Retried):
                attempts.append(TimedAttempt(is_on_error=record.wake_at is None))
                since = seq, max(time, record.wake_at or time)
        if since:
            stop = None if _only_waits(call) and self._is_live(call) else self._stop_after(since[0], None)
            attempts[-1].spans.append((since[1], None if stop is None else max(stop, since[1])))
        return attempts

    def _is_live(self, call: Recorded) -> bool:
        return call.id in self._turn.open or (self._turn.status in ("running", "paused") and not call.abandoned)

    def _stop_after(self, seq: int, before: int | None) -> float | None:
        at = bisect_left(self._stops, seq, key=lambda stop: stop[0])
        if at == len(self._stops) or (before is not None and self._stops[at][0] > before):
            return None
        stop, time = self._stops[at]
        if time is not None:
            return time
        seqs, latest = self._signs_of_life
        return latest[bisect_left(seqs, stop) - 1]

    @cached_property
    def _signs_of_life(self) -> tuple[list[int], list[float]]:
        """Seqs, and the latest time up to each."""
        calls = with_all_below([self._turn])
        signs = [(call.id, call.started_at) for call in calls]
        signs += [(call.end, call.ended_at) for call in calls if call.ended_at and call.output is not None]
        signs += [(seq, time) for call in calls[1:] for seq, time, _ in call.milestones]
        signs.sort()
        return [seq for seq, _ in signs], list(accumulate((time for _, time in signs), max))


def _only_waits(call: Recorded) -> bool:
    """A question, a sleep or a call on another queue goes on through a pause."""
    return bool(call.asked or call.wait)
