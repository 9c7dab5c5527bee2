"""Schedules on the days when clocks change."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pytest

from ratoon import Schedule, UsageError

periodic = pytest.importorskip("procrastinate.periodic")


def beat():
    pass


def fired(cron, zone, start, hours, *, restarts):
    """The ticks that procrastinate defers when it looks every five minutes. The database drops a repeated one."""
    from ratoon.stores.postgres import PostgresStore
    from ratoon.workers.dispatcher import Dispatcher
    from ratoon.workers.queue import Queue

    store, schedule = PostgresStore("postgresql:///unused"), Schedule(beat, cron, timezone=zone)
    queue = Queue(store, None, Dispatcher([schedule.workflow], store, concurrency=1, queues=["default"]), [schedule])
    began, ticks, deferrer = datetime.fromisoformat(start).replace(tzinfo=UTC).timestamp(), set(), None
    for seconds in range(0, hours * 3600, 300):
        if restarts or not deferrer:
            deferrer = periodic.PeriodicDeferrer(queue._app.periodic_registry)
        ticks |= {tick for _, tick in deferrer.get_previous_tasks(began + seconds + 0.5)}
        assert deferrer.get_next_tick(began + seconds + 0.5) > 0
    return [f"{datetime.fromtimestamp(tick, ZoneInfo(zone)):%d %H:%M%z}" for tick in sorted(ticks)]


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize(
    ("cron", "zone", "start", "hours", "ticks"),
    [
        ("30 2 * * *", "Europe/Berlin", "2027-03-27", 52, ["27 02:30+0100", "28 03:00+0200", "29 02:30+0200"]),
        ("30 2 * * *", "Europe/Berlin", "2027-10-30", 52, ["30 02:30+0200", "31 02:30+0200", "01 02:30+0100"]),
        ("55 1 * * *", "America/New_York", "2027-11-07", 24, ["07 01:55-0400"]),
        ("0 2,3 * * *", "America/New_York", "2027-03-14", 24, ["14 03:00-0400"]),
        ("0 9 * * *", "America/New_York", "2027-03-13", 48, ["13 09:00-0500", "14 09:00-0400"]),
        ("@daily", "America/Santiago", "2027-09-05", 30, ["05 01:00-0300", "06 00:00-0300"]),
        ("45 1 * * *", "Australia/Lord_Howe", "2027-04-03", 24, ["04 01:45+1100"]),
        ("30 * * * *", "Europe/Berlin", "2027-10-31", 3, ["31 02:30+0200", "31 02:30+0100", "31 03:30+0100"]),
        ("30 * * * *", "Europe/Berlin", "2027-03-28", 2, ["28 01:30+0100", "28 03:30+0200"]),
    ],
)
def test_a_time_of_day_fires_once_and_an_hourly_one_every_hour(cron, zone, start, hours, ticks, restarts):
    assert fired(cron, zone, start, hours, restarts=restarts) == ticks


@pytest.mark.parametrize("zone", ["Mars/Olympus", "", "Europe", "../UTC", 2, None, timedelta(hours=1)])
def test_an_unknown_time_zone_is_refused_where_it_is_declared(zone):
    with pytest.raises(UsageError, match="Europe/Berlin"):
        Schedule(beat, "0 3 * * *", timezone=zone)
