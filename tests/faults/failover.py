"""A PostgreSQL server dies, and a replica that had fallen behind takes its place."""

import victim
from case import FORK
from postgres import Postgres, sql
from process_faults import RIGHT, command

_ROWS = "SELECT count(*) FROM ratoon.ledger"


def failover(case, scene):
    """The last commits are lost under a live owner. It stops or goes on, and the thread must resume either way."""
    stops = sorted(scene.random.sample(range(1, victim.CALLS), 2))
    line = FORK.Barrier(2)

    async def run_with_stops(runner, thread_id):
        outputs = 0

        async def follow(events):
            nonlocal outputs
            async for event in events:
                outputs += event.kind == "output"
                if event.kind == "output" and outputs in stops:
                    line.wait(60)
                    line.wait(60)
            return event.data

        paused = await follow(runner.stream(victim.LANES, thread_id=thread_id))
        result = await follow(runner.stream_resume(thread_id, {paused.questions[0].id: "yes"}))
        return [result.output, result.state]

    with Postgres() as primary, Postgres(replica_of=primary) as replica:
        hosts = f"127.0.0.1:{primary.port},127.0.0.1:{replica.port}"
        case.store = f"postgresql://postgres@{hosts}/postgres?target_session_attrs=read-write"
        owner = case.start(run_with_stops)
        line.wait(60)
        replica.fall_behind()
        line.wait(60)
        line.wait(60)
        ((committed,),) = sql(primary.url(), _ROWS)
        primary.stop("immediate")
        replica.promote()
        ((kept,),) = sql(replica.url(), _ROWS)
        case.check()  # What the replica has on record must not run again.
        line.wait(60)
        outcome = owner.end()
        assert outcome == RIGHT or outcome[0] in ("StoreError", "ThreadBusy"), outcome
        inbox = case.fork(lambda: command(["inbox", "--store", case.store]))
        assert inbox.end() == ("SystemExit", "0"), inbox.output
        case.check()
        assert case.start().end() == RIGHT
        case.check()
    keys = {key for _, key in case.notes("ran")}
    assert len(keys) == victim.CALLS, f"{victim.CALLS} calls had {len(keys)} idempotency keys"
    if kept < committed:
        scene.struck("went on" if outcome == RIGHT else outcome[0])
