"""Which timetables are taken, and which tick is their first."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest
from postgres import sql

from ratoon import Runner, Schedule, UsageError, Worker


def beat():
    pass


@pytest.mark.parametrize(
    ("cron", "why"),
    [
        ("0 0 31 4 *", "never comes"),
        ("0 0 30 2 *", "never comes"),
        ("0 0 1 1 * 0 2098", "names a year"),
        ("61 * * * *", "no cron expression"),
        ("nightly", "no cron expression"),
        ("", "no cron expression"),
    ],
)
def test_a_timetable_that_cannot_go_on_ticking_is_refused_where_it_is_declared(cron, why):
    with pytest.raises(UsageError, match=why):
        Schedule(beat, cron)


@pytest.mark.parametrize("cron", ["0 0 29 2 *", "0 0 31 * *", "0 0 L * *", "@daily", "*/5 * * * * *"])
def test_a_rare_date_is_taken(cron):
    assert Schedule(beat, cron).cron == cron


def daily(minutes_ago):
    then = datetime.now(UTC) - timedelta(minutes=minutes_ago)
    return Schedule(beat, f"{then.minute} {then.hour} * * *")


def deploy(url, schedule):
    """Runs a worker until another schedule shows that ticks have been served. Returns the threads of this one."""

    async def main():
        pulse = Schedule(beat, "* * * * * *", name="pulse")
        async with Runner(pulse.workflow, store=url) as runner, asyncio.timeout(30):
            enough = len(await runner.threads(search="pulse")) + 2
            worker = Worker([], store=url, schedules=[Schedule(pulse.workflow, schedule.cron), pulse])
            running = asyncio.create_task(worker.run())
            while len(await runner.threads(search="pulse")) < enough:
                await asyncio.sleep(0.05)
            worker.stop()
            await running
            return await runner.threads(search="beat")

    return asyncio.run(main())


def test_a_first_deploy_and_a_changed_timetable_fire_no_earlier_tick(postgres_url):
    assert deploy(postgres_url, daily(4)) == deploy(postgres_url, daily(2)) == []


@pytest.mark.parametrize("timetable", ["periodic_id", "''"], ids=["format 2", "format 1"])
def test_a_restart_catches_up_on_the_tick_that_it_missed(postgres_url, timetable):
    deploy(postgres_url, schedule := daily(2))
    a_day_earlier = f"defer_timestamp = defer_timestamp - 86400, periodic_id = {timetable}"
    sql(postgres_url, f"UPDATE ratoon.procrastinate_periodic_defers SET {a_day_earlier}")
    assert len(deploy(postgres_url, schedule)) == 1


def test_a_tick_that_was_started_with_another_input_is_left_alone(postgres_url, caplog):
    tick = datetime.now(UTC) - timedelta(minutes=2)
    deploy(postgres_url, schedule := Schedule(beat, f"{tick.minute} {tick.hour} * * *"))
    thread_id = f"beat-{tick:%Y%m%dT%H%M00Z}"
    runner = Runner(beat, store=postgres_url)
    runner.run_sync("the old input", thread_id=thread_id, request_id="tick")
    asyncio.run(runner.close())
    sql(postgres_url, "UPDATE ratoon.procrastinate_periodic_defers SET defer_timestamp = defer_timestamp - 86400")
    assert [thread.thread_id for thread in deploy(postgres_url, schedule)] == [thread_id]
    assert "started no thread" not in caplog.text
