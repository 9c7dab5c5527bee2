"""Worker processes take threads, wake them, and hand them on."""

import asyncio
import random
import signal

import fleet_app as app


def test_answers_messages_timers_and_cancels_reach_threads_on_workers(fleet):
    worker = fleet.worker()

    async def converse(runner):
        (question,) = (await runner.wait(await runner.submit(1.2, thread_id="a\nb"))).questions
        await runner.answer("a\nb", {question.id: True})
        assert (await runner.wait("a\nb")).status == "paused"
        await runner.send("a\nb", "news", 7)
        return await runner.wait("a\nb")

    assert fleet.do(app.talk, converse).output == [True, 7]
    fleet.until(lambda: "Thread 'a\\nb' completed." in worker.log())
    thread = fleet.submit(app.steps)
    fleet.until(lambda: fleet.notes("held"))
    assert fleet.do(app.steps, lambda runner: runner.cancel(thread)).status == "cancelled"


def test_mail_that_races_with_a_threads_release_is_never_lost(fleet):
    fleet.ready(fleet.launch(), fleet.launch())
    chance = random.Random(1)

    async def pester(runner):
        thread = await runner.submit(15)
        for number in range(15):
            await asyncio.sleep(chance.random() * 0.1)
            await runner.send(thread, "news", number)
        return (await runner.wait(thread)).output

    async def answer_or_cancel(runner, cancels):
        thread = await runner.submit()
        await asyncio.sleep(chance.random() * 0.1)
        if cancels:
            return (await runner.cancel(thread)).status
        await runner.send(thread, "news", 1)
        while not (questions := await runner.questions(thread)):
            pass
        await runner.answer(thread, {questions[0].id: True})
        return (await runner.wait(thread)).status

    outputs = fleet.do(app.listen, lambda runner: asyncio.gather(*(pester(runner) for _ in range(10))))
    assert outputs == [list(range(15))] * 10
    ends = fleet.do(app.talk, lambda runner: asyncio.gather(*(answer_or_cancel(runner, n % 2) for n in range(20))))
    assert ends == ["completed", "cancelled"] * 10


def test_a_worker_takes_only_the_workflows_of_its_app(fleet):
    other = fleet.submit(app.listen, 0)
    fleet.worker(app=f"{app.__file__}:double")
    assert fleet.wait(app.double, fleet.submit(app.double, 4)).output == 8
    assert fleet.statuses("listen") == ["running"]
    fleet.worker()
    assert fleet.wait(app.listen, other).output == []


def test_sigterm_lets_the_call_in_flight_finish_and_hands_the_thread_on(fleet):
    old, thread = fleet.worker(), fleet.submit(app.steps)
    fleet.until(lambda: fleet.notes("held"))
    old.terminate()
    fleet.until(lambda: "Stopping" in old.log())
    new = fleet.worker()
    fleet.open("gate")
    assert old.wait(30) == 0
    assert fleet.wait(app.steps, thread).output == "done"
    assert [(kind, int(pid)) for kind, _, pid in fleet.notes()] == [
        ("first", old.pid),
        ("held", old.pid),
        ("last", new.pid),
    ]


def test_a_call_that_outlasts_the_grace_a_second_signal_or_a_kill_runs_again_elsewhere(fleet):
    thread = fleet.submit(app.steps)
    ways = [("0.1", [signal.SIGINT], 0), ("60", [signal.SIGTERM] * 2, 143), ("60", [signal.SIGKILL], -9)]
    for runs, (grace, signals, code) in enumerate(ways, 1):
        worker = fleet.worker("--grace", grace)
        fleet.until(lambda runs=runs: len(fleet.notes("held")) == runs)
        for number in signals:
            worker.send_signal(number)
            fleet.until(lambda worker=worker: "Stopping" in worker.log() or worker.poll())
        assert worker.wait(30) == code
        assert "Traceback" not in worker.log()
    fleet.open("gate")
    fleet.worker()
    assert fleet.wait(app.steps, thread).output == "done"
    assert (len(fleet.notes("first")), len(fleet.notes("last"))) == (1, 1)


def test_a_frozen_worker_loses_its_thread_and_starts_no_call_when_it_wakes(fleet):
    frozen, thread = fleet.worker(), fleet.submit(app.steps)
    fleet.until(lambda: fleet.notes("held"))
    frozen.send_signal(signal.SIGSTOP)
    fleet.open("gate")
    other = fleet.worker()
    assert fleet.wait(app.steps, thread).output == "done"
    frozen.send_signal(signal.SIGCONT)
    frozen.terminate()
    assert frozen.wait(30) == 0
    assert fleet.notes("last") == [[thread, str(other.pid)]]


def test_a_thread_that_keeps_killing_workers_fails_and_its_neighbours_do_not(fleet):
    worker = fleet.worker()
    neighbours, culprit = [fleet.submit(app.steps) for _ in range(3)], fleet.submit(app.poison)
    fleet.until(lambda: len(fleet.notes("held")) == 3)
    fleet.open("poison")
    while True:
        fleet.until(lambda worker=worker: worker.poll() or fleet.statuses("poison") == ["failed"])
        if not worker.poll():
            break
        worker = fleet.launch()
        if len(fleet.started) == 3:  # The neighbours were in two crashes.
            fleet.open("gate")
    assert "kill its workers" in fleet.wait(app.poison, culprit).error
    assert [fleet.wait(app.steps, each).output for each in neighbours] == ["done"] * 3


def test_a_schedule_fires_once_per_tick_with_several_workers(fleet):
    (fleet.folder / "timed.py").write_text(
        "import os\nfrom ratoon import Schedule\n"
        "def beat(ctx, node_input):\n"
        "    with open('notes', 'a') as file: file.write(f'{node_input} {ctx.thread_id}\\n')\n"
        "every_second = Schedule(beat, '* * * * * *', 'beat')\n"
    )
    fleet.ready(*[fleet.launch(app="timed.py") for _ in range(3)])
    before = len(fleet.notes())
    fleet.until(lambda: len(fleet.notes()) >= before + 3)
    ticks = [thread for (thread,) in fleet.notes("beat")]
    assert len(set(ticks)) == len(ticks)
    assert all(tick.startswith("beat-20") for tick in ticks)
