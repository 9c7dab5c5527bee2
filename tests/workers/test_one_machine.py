"""What needs no fleet: the worker for one machine, suspects, and a move that races with mail."""

import asyncio

import fleet_app as app
import pytest

from ratoon import Runner, ThreadBusy, Threads, Worker, Workflow
from ratoon.client.copying import copy_thread


def test_a_local_worker_runs_what_is_submitted_and_wakes_it(tmp_path):
    async def main():
        runner = Runner(app.talk, store=tmp_path / "a.db")
        worker = Worker([app.talk], store=runner.store)
        running = asyncio.create_task(worker.run())
        (question,) = (await runner.wait(await runner.submit(1.2, thread_id="t"))).questions
        await runner.answer("t", {question.id: False})
        await runner.send("t", "news", 1)
        result = await runner.wait("t")
        worker.stop()
        await running
        return result.output

    assert asyncio.run(main()) == [False, 1]


def test_a_suspect_that_finishes_a_call_no_longer_holds_up_the_others(tmp_path):
    async def main():
        begun, mended, both = asyncio.Semaphore(0), asyncio.Event(), asyncio.Barrier(2)

        async def stuck():
            begun.release()
            await mended.wait()

        async def meet():
            await both.wait()

        runner = Runner(workflow := Workflow("w", [("START", stuck, meet)]), store=tmp_path / "a.db")
        threads = [await runner.submit(), await runner.submit()]
        for thread in threads * 2:
            crashing = asyncio.create_task(runner.resume(thread))
            await begun.acquire()
            crashing.cancel()
            await asyncio.wait([crashing])
        mended.set()
        worker = Worker([workflow], store=runner.store)
        running = asyncio.create_task(worker.run())
        statuses = [(await runner.wait(thread)).status for thread in threads]
        worker.stop()
        await running
        return statuses

    assert asyncio.run(asyncio.wait_for(main(), 20)) == ["completed"] * 2


def test_a_call_that_many_stops_cut_off_is_not_blamed_for_them(tmp_path):
    async def main():
        begun, mended = asyncio.Semaphore(0), asyncio.Event()

        async def long():
            begun.release()
            await mended.wait()

        runner = Runner(workflow := Workflow("w", [("START", long)]), store=tmp_path / "a.db")
        thread = await runner.submit()
        for _ in range(8):
            worker = Worker([workflow], store=runner.store, grace=0)
            running = asyncio.create_task(worker.run())
            await begun.acquire()
            worker.stop()
            await running
        mended.set()
        return (await runner.resume(thread)).status

    assert asyncio.run(asyncio.wait_for(main(), 20)) == "completed"


def test_a_move_keeps_the_original_if_mail_comes_while_it_is_copied(store, tmp_path):
    async def main():
        source, target = Runner(app.listen, store=store), Threads(tmp_path / "target.db")
        await source.run(1, thread_id="t")
        submit = target._committer.submit

        async def after_a_message(job):
            await source.send("t", "news", "late")
            return await submit(job)

        target._committer.submit = after_a_message
        with pytest.raises(ThreadBusy, match="in both stores"):
            await copy_thread(source, target, "t", move=True)
        return (await source.resume("t")).output

    assert asyncio.run(main()) == ["late"]


def test_wait_after_an_answer_waits_for_a_worker_that_it_does_not_know_of(tmp_path):
    async def main():
        async with Runner(app.talk, store=tmp_path / "a.db") as runner, asyncio.timeout(30):
            (question,) = (await runner.run(0, thread_id="t")).questions
            await runner.answer("t", {question.id: False})
            await runner.send("t", "news", 1)
            waiting = asyncio.create_task(runner.wait("t"))
            assert not (await asyncio.wait([waiting], timeout=0.2))[0]
            running = asyncio.create_task((worker := Worker([app.talk], store=tmp_path / "a.db")).run())
            result = await waiting
            worker.stop()
            await running
            return result.output

    assert asyncio.run(main()) == [False, 1]
