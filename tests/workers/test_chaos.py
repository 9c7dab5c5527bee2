"""Waves of threads, while workers are killed and frozen and the database goes down."""

import asyncio
import random
import signal
import time

import fleet_app as app
import pytest

THREADS = 150
OPTIONS = ("--queue", "default", "--queue", "gpu", "--concurrency", "8")


@pytest.mark.long
def test_every_thread_ends_right_and_no_recorded_call_runs_again(fleet, postgres):
    chance, ids = random.Random(6), [f"t{number}" for number in range(THREADS)]
    workers = list(fleet.ready(*[fleet.launch(*OPTIONS) for _ in range(3)]))

    def replace(number):
        (victim := workers.pop(0)).send_signal(number)
        workers.append(fleet.launch(*OPTIONS))
        return victim

    def kill_in_a_call():
        fleet.until(lambda: "t0" in [words[0] for words in fleet.notes("work")])
        owners = [int(words[-1]) for words in fleet.notes("work") if words[0] == "t0"]
        workers.sort(key=lambda worker: worker.pid != owners[-1])
        replace(signal.SIGKILL)
        fleet.open("struck")

    def freeze():
        (victim := workers[0]).send_signal(signal.SIGSTOP)
        time.sleep(3)  # Longer than its lease.
        victim.send_signal(signal.SIGCONT)

    blows = [
        kill_in_a_call,
        freeze,
        lambda: postgres.restart("immediate"),
        lambda: replace(signal.SIGTERM),
        postgres.restart,
        lambda: replace(signal.SIGKILL),
    ]

    async def one(runner, thread_id):
        await runner.submit(thread_id=thread_id)
        await asyncio.sleep(chance.random() * 3)
        await runner.send(thread_id, "news", thread_id)

    async def storm(runner):
        clients = []
        for number, blow in enumerate(blows):  # Each blow meets a wave of threads in mid-flight.
            wave = ids[number :: len(blows)]
            clients += [asyncio.create_task(one(runner, each)) for each in wave]
            while sum(words[0] in wave for words in fleet.notes("work")) < 10:
                await asyncio.sleep(0.05)
            await asyncio.to_thread(blow)
        await asyncio.gather(*clients)
        return {each: await runner.wait(each) for each in ids}

    results = fleet.do(app.ordeal, storm)

    assert {each: result.error or result.status for each, result in results.items() if not result.output} == {}
    ran, recorded = set(), set()
    for kind, thread_id, *words, _ in fleet.notes():
        tokens = results[thread_id].output[1:]
        if kind == "work":
            assert (thread_id, int(words[0])) not in recorded
            ran.add((thread_id, int(words[0]), words[1]))
        else:
            assert words == tokens[: len(words)]
            recorded |= {(thread_id, step) for step in range(len(words))}
    for thread_id, result in results.items():
        message, *tokens = result.output
        assert (message, len(tokens)) == (thread_id, 5)
        assert {(thread_id, step, token) for step, token in enumerate(tokens)} <= ran
    assert len(ran) > 5 * THREADS, "No blow met a call in flight."
    assert [worker.poll() for worker in workers] == [None] * 3
    assert not any("Traceback" in worker.log() for worker in fleet.started)
