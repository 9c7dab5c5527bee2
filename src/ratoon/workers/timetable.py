"""The ticks of a cron expression on the clocks of a time zone.

croniter only ever sees a clock that never changes. Which instants one of its times stands for is decided here.
"""

from bisect import bisect_left
from collections.abc import Iterator
from datetime import UTC, datetime, tzinfo

from croniter import croniter


class Timetable:
    """It has the three methods of a `croniter` that procrastinate calls."""

    def __init__(self, cron: str, zone: tzinfo) -> None:
        self._cron, self._zone, self._current = cron, zone, 0.0
        hours = croniter(cron).expanded[1]
        self._is_hourly = hours == ["*"] or len(hours) == 24

    def set_current(self, start_time: float) -> float:
        self._current = start_time
        return start_time

    def get_next(self, ret_type: type = float, start_time: float | None = None) -> float:
        now = self._current if start_time is None else start_time
        return self.set_current(min(self._nearest(now, forwards=True)))

    def get_prev(self, ret_type: type = float) -> float:
        return self.set_current(max(self._nearest(self._current, forwards=False)))

    def _nearest(self, now: float, *, forwards: bool) -> Iterator[float]:
        """In an hour that comes twice, the nearest tick may belong to either reading of the clock."""
        local = datetime.fromtimestamp(now, self._zone)
        for offset in {_offset(local.replace(fold=fold)) for fold in (0, 1)}:
            times, found = croniter(self._cron, now + offset), list[float]()
            while not found:
                instants = self._instants(times.get_next(float) if forwards else times.get_prev(float))
                found = [each for each in instants if (each > now if forwards else each < now)]
            yield from found

    def _instants(self, on_the_clock: float) -> list[float]:
        local = datetime.fromtimestamp(on_the_clock, UTC).replace(tzinfo=self._zone)
        first, second = local.timestamp(), local.replace(fold=1).timestamp()
        if first <= second:
            return [first, second] if self._is_hourly else [first]
        if self._is_hourly:
            return []
        # The clocks skip this time, so it fires as they jump.
        around, after = range(round(second), round(first) + 1), _offset(local.replace(fold=1))
        return [around[bisect_left(around, after, key=lambda at: _offset(datetime.fromtimestamp(at, self._zone)))]]


def _offset(local: datetime) -> float:
    offset = local.utcoffset()
    return offset.total_seconds() if offset else 0.0
