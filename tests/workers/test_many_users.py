"""Deps, users, roles and second messages on workers."""

import asyncio
from contextlib import asynccontextmanager, nullcontext

import pytest
import sharing_app as app
from working import working

from ratoon import Runner, Threads


def test_second_messages_wait_behind_a_queued_calls_question_to_a_role(fleet):
    workers = fleet.ready(*(fleet.launch("--queue", queue, app=app.__file__) for queue in ("default", "desk")))
    own = {"thread_id": "t", "user": "ann", "if_busy": "queue"}
    fleet.submit(app.refund, "refund", labels={"plan": "gold"}, **own)
    fleet.until(lambda: fleet.do(app.refund, lambda runner: runner.threads(to="managers")))
    for text in ("one", "two", "three"):
        fleet.submit(app.refund, text, **own)

    async def approve(runner):
        (call,) = await runner.threads(to="managers", user="ann", labels={"plan": "gold"})
        (question,) = await runner.questions(call.thread_id)
        await Threads(runner.store).answer(call.thread_id, {question.id: "yes"}, by="max")

    assert not fleet.notes("turn")
    fleet.do(app.refund, approve)
    fleet.until(lambda: len(fleet.notes("turn")) == 3)
    assert fleet.wait(app.refund, "t").output == "the pool"
    assert [words[:2] for words in fleet.notes("turn")] == [["one", "ann"], ["two", "ann"], ["three", "ann"]]
    first = fleet.do(app.refund, lambda runner: runner.history("t", turn=1))
    assert first.output == ["refund", "ann", "gold", "the pool", "yes"]
    for worker in workers:
        worker.terminate()
    assert [worker.wait(30) for worker in workers] == [0, 0]
    assert (len(fleet.notes("opened")), len(fleet.notes("closed"))) == (2, 2)


@pytest.mark.parametrize("form", ["value", "context manager", "function", "open already"])
def test_a_worker_holds_its_deps_open_while_it_runs(form):
    seen = []

    @asynccontextmanager
    async def pool():
        seen.append("opened")
        yield "pool"
        seen.append("closed")

    def use(ctx):
        seen.append(ctx.deps)

    async def main():
        deps = {"value": "pool", "context manager": pool(), "function": pool, "open already": nullcontext("pool")}
        async with Runner(use, store="memory") as runner, working(runner.workflow, runner.store, deps=deps[form]):
            await runner.wait(await runner.submit())

    asyncio.run(main())
    assert seen == (["opened", "pool", "closed"] if form in ("context manager", "function") else ["pool"])
