"""Faults of the process. Each function plays one thread, and counts what happened to it."""

import re
import signal
import sys
import time
from contextlib import suppress
from functools import partial

import victim
from case import FORK

from ratoon import Runner
from ratoon.cli import main

RIGHT = ("returned", victim.expected())


def kill(case, scene):
    """SIGKILL, again and again, until a process gets to the end first."""
    while scene.left:
        process = case.start()
        process.signal_after(scene.instant(), signal.SIGKILL)
        if (outcome := process.end()) != ("died", -signal.SIGKILL):
            assert outcome == RIGHT, outcome
            return scene.tally.update({"threads": 1, "repeats in flight": case.repeats()})
        case.check()
        scene.struck("with the thread under way" if case.is_under_way else "before or after it")
    scene.tally.update({"threads": 1, "repeats in flight": case.finish()})


def race(case, scene):
    """Two processes resume a paused thread at once. Half of the time they bring different answers."""
    _, paused = case.start(victim.to_the_question).end()
    case.check()
    words, line = ["yes", scene.random.choice(["yes", "no"])], FORK.Barrier(2)

    async def resume(runner, thread_id, word, delay):
        await runner.get(thread_id)  # Connected, so that it is the resumes that race.
        line.wait(30)
        time.sleep(delay)
        result = await runner.resume(thread_id, {paused.questions[0].id: word})
        return [result.output, result.state]

    delays = [0, scene.random.choice([0, scene.instant() / 4])]
    racers = [case.start(resume, word, delay) for word, delay in zip(words, delays, strict=True)]
    outcomes = [racer.end() for racer in racers]
    (winner,) = {word for word, outcome in zip(words, outcomes, strict=True) if outcome[0] == "returned"}
    outcomes.remove(right := ("returned", victim.expected(winner)))
    assert outcomes[0] == right or outcomes[0][0] in ("ThreadBusy", "InvalidAnswer"), outcomes
    assert case.finish(winner) == 0, "a call ran in both"
    scene.struck("the same result" if outcomes[0] == right else outcomes[0][0])


def ctrl_c(case, scene):
    """In `run_sync` and `resume_sync`. Half of the programs catch it and go on with the same runner."""
    goes_on = scene.random.random() < 0.5

    def program():
        runner = Runner(victim.workflow, store=case.store)
        with suppress(*[KeyboardInterrupt] * goes_on):
            return victim.to_the_end_sync(runner, case.id)
        victim.note("caught")
        return victim.to_the_end_sync(runner, case.id)

    process = case.fork(program)
    process.signal_after(scene.instant(), signal.SIGINT)
    outcome = process.end()
    assert outcome in (RIGHT, ("KeyboardInterrupt", "")), (outcome, process.output)
    # Python itself complains if it is interrupted while it sets up a loop.
    assert not process.output or re.search("BaseEventLoop.__del__|never awaited", process.output), process.output
    case.finish()
    if case.notes("caught") or outcome != RIGHT:
        scene.struck("went on in the same process" if outcome == RIGHT else "went on in another")


def ctrl_c_twice(case, scene):
    """The second one interrupts whatever Python is doing, even asyncio's own clean-up, so only the store is checked."""
    process = case.fork(lambda: victim.to_the_end_sync(Runner(victim.workflow, store=case.store), case.id))
    process.signal_after(scene.instant(), signal.SIGINT)
    process.signal_after(scene.random.uniform(0, 0.002), signal.SIGINT)
    is_stuck = process.signal_after(10, signal.SIGKILL)
    outcome = process.end()
    case.finish()
    if outcome != RIGHT:
        scene.struck("did not exit" if is_stuck else outcome[0])


def ctrl_c_cli(case, scene):
    """In `ratoon run`, or in the `ratoon resume` that brings the answer."""
    app, arguments = f"{victim.__file__}:workflow", ["--store", case.store]
    if scene.random.random() < 0.5:
        arguments = ["run", app, victim.LANES, "--thread", case.id, *arguments]
    else:
        _, paused = case.start(victim.to_the_question).end()
        arguments = ["resume", app, case.id, "--answer", f"{paused.questions[0].id}=yes", *arguments]
    process = case.fork(partial(command, arguments))
    process.signal_after(scene.instant(), signal.SIGINT)
    kind, code = process.end()
    endings = [("SystemExit", "0"), ("SystemExit", "3"), ("SystemExit", "130"), ("died", 130), ("died", -signal.SIGINT)]
    # A bare KeyboardInterrupt came before the command had begun.
    assert (kind, code) in endings or (kind == "KeyboardInterrupt" and not process.output), (kind, code, process.output)
    assert "Traceback" not in process.output and "Warning" not in process.output, process.output
    case.finish()
    if (kind, code) in endings[2:]:
        scene.struck("exit code 130")


def command(arguments):
    sys.argv = ["ratoon", *arguments]
    main()
