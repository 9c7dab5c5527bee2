"""One worker for every kind of store."""

import asyncio
from datetime import timedelta

import pytest
from working import working

from ratoon import Agent, FunctionTool, Runner, Schedule, UsageError, Worker, Workflow
from ratoon.testing import ScriptedModel, ToolCall


def double(node_input: int) -> int:
    return node_input * 2


def test_a_worker_serves_the_memory_store_of_a_runner():
    async def main():
        runner = Runner(double, store="memory")
        worker = Worker([double], store=runner.store, grace=timedelta(seconds=5))
        running = asyncio.create_task(worker.run())
        thread = await runner.submit(21)
        worker.nudge()
        await runner.wait(thread)
        worker.stop()
        await running
        return (await runner.get(thread)).output

    assert asyncio.run(main()) == 42


def test_a_worker_refuses_a_memory_store_that_nobody_else_has():
    with pytest.raises(UsageError, match=r"pass `runner\.store`"):
        Worker([double], store="memory")


@pytest.mark.parametrize(
    "options", [{"queues": ["gpu"]}, {"direct": "postgresql:///a"}, {"schedules": [Schedule(double, "0 3 * * *")]}]
)
def test_what_needs_postgresql_is_refused_on_sqlite(options, tmp_path):
    with pytest.raises(UsageError, match="need a postgresql:// store"):
        Worker([double], store=tmp_path / "a.db", **options)


def test_a_workflow_an_agent_and_a_tool_each_run_on_their_queue(postgres_url):
    tool = FunctionTool(double, queue="kinds")
    model = ScriptedModel([ToolCall("double", {"node_input": 21}), lambda asked: asked.prompt])
    agent = Agent("doubler", "Double it.", tools=[tool], model=model, queue="kinds")
    outer = Workflow("outer", [("START", Workflow("inner", [("START", agent)], queue="kinds"))])

    async def main():
        async with Runner(outer, store=postgres_url) as runner, working(outer, postgres_url, "default", "kinds"):
            result = await runner.wait(await runner.submit("21"))
            return result.output, {thread.workflow for thread in await runner.threads()}

    assert asyncio.run(main()) == ("42", {"outer", "inner@kinds", "doubler@kinds", "double@kinds"})
