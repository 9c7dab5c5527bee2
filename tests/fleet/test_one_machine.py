"""What needs no fleet: the worker for one machine, suspects, and a move that races with mail."""

import asyncio

import fleet_app as app
import pytest

from ratoon import Runner, ThreadBusy, Threads, Workflow
from ratoon.copying import copy_thread
from ratoon.fleet.local import LocalWorker


def test_a_local_worker_runs_what_is_submitted_and_wakes_it(tmp_path):
    async def main():
        runner = Runner(app.talk, store=tmp_path / "a.db")
        worker = LocalWorker([app.talk], store=runner.store)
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
        for is_last in (False, False, True):
            worker = LocalWorker([workflow], store=runner.store, grace=0)
            running = asyncio.create_task(worker.run())
            if is_last:
                mended.set()
                statuses = [(await runner.wait(thread)).status for thread in threads]
            for _ in threads:
                await begun.acquire()
            worker.stop()
            await running
        return statuses

    assert asyncio.run(asyncio.wait_for(main(), 20)) == ["completed"] * 2


def test_a_move_keeps_the_original_if_mail_comes_while_it_is_copied(store, tmp_path):
    async def main():
        source, target = Runner(app.listen, store=store), Threads(tmp_path / "target.db")
        await source.run(1, thread_id="t")
        submit = target.committer.submit

        async def after_a_message(job):
            await source.send("t", "news", "late")
            return await submit(job)

        target.committer.submit = after_a_message
        with pytest.raises(ThreadBusy, match="in both stores"):
            await copy_thread(source, target, "t", move=True)
        return (await source.resume("t")).output

    assert asyncio.run(main()) == ["late"]
