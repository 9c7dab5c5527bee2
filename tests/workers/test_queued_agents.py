"""An agent with `queue=` runs in a thread of its own, but shares its caller's conversation and budget."""

import asyncio
import json
import operator
from typing import Annotated, TypedDict

import pytest
from working import until, working

from ratoon import Agent, Budget, Context, FunctionTool, Runner, Threads, Workflow, node
from ratoon.testing import ScriptedModel, ToolCall


def refund():
    return "paid 5"


@pytest.mark.parametrize("ending", ["fails", "waits"])
def test_a_stopped_turn_on_another_queue_is_remembered(postgres_url, ending):
    second = ValueError("The model is down.") if ending == "fails" else ToolCall("close")
    model, queue = ScriptedModel([ToolCall("refund"), second, "Yes.", "Welcome."]), f"chat-{ending}"
    tools = [refund, FunctionTool(lambda: "closed", True, name="close")]
    flow = Workflow("w", [("START", Agent("desk", model=model, tools=tools, mode="chat", queue=queue))])

    async def main():
        worker = working(flow, postgres_url, "default", queue)
        async with Runner(flow, store=postgres_url) as runner, Threads(postgres_url) as threads, worker:

            async def has_stopped():
                listed = await threads.threads()
                asked = [await threads.questions(each.thread_id) for each in listed if each.head.turn]
                return any(asked) or any((each.thread_id, each.status) == ("t", "failed") for each in listed)

            async def has_answered(text):
                return (await runner.get("t")).output == text

            await runner.submit("Refund me", thread_id="t")
            await until(has_stopped)
            await runner.cancel("t")
            assert [each.content for each in await runner.messages("t")][:1] == ["Refund me"]
            for given, reply in ("Was I?", "Yes."), ("Thanks", "Welcome."):
                await runner.submit(given, thread_id="t")
                await until(lambda reply=reply: has_answered(reply))
            return [each.content for each in await runner.messages("t")]

    assert asyncio.run(main()) == ["Refund me", "", "Was I?", "Yes.", "Thanks", "Welcome."]
    for request in model.requests[2:]:
        sent = [getattr(part, "content", None) for message in request.messages for part in message.parts]
        assert (sent[0], sent.count("Refund me"), sent.count("paid 5")) == ("Refund me", 1, 1)


def test_a_queued_calls_budget_counts_what_its_siblings_have_spent(postgres_url):
    first_has_spent, second_began = asyncio.Event(), asyncio.Event()

    async def linger():
        first_has_spent.set()
        await asyncio.Event().wait()

    async def instruction(ctx):
        second_began.set()
        await first_has_spent.wait()

    async def wait_for_second(ctx):
        await second_began.wait()

    one = Agent("one", wait_for_second, model=ScriptedModel([ToolCall("linger")]), tools=[linger], queue="spend")
    two = Agent("two", instruction, model=(unused := ScriptedModel(["Two."])), queue="spend")

    @node(rerun_on_resume=True)
    async def both(ctx: Context):
        await asyncio.gather(ctx.run_node(one, "Go"), ctx.run_node(two, "Go"))

    async def main():
        flow = Workflow("w", [("START", both)])
        worker = working(flow, postgres_url, "default", "spend", budget=Budget(requests=1))
        async with Runner(flow, store=postgres_url) as runner, worker, asyncio.timeout(60):
            return await runner.wait(await runner.submit(None, thread_id="t"))

    assert "Budget(requests=1)" in asyncio.run(main()).error
    assert unused.requests == []


class Notes(TypedDict):
    notes: Annotated[list[str], operator.add]


@pytest.mark.parametrize(("schema", "kept"), [(None, ["c"]), (Notes, ["a", "b", "c"])])
def test_a_queued_parallel_agent_writes_its_output_key_as_one_without_a_queue_does(postgres_url, schema, kept):
    model, queue = ScriptedModel([lambda request: json.dumps([request.prompt])] * 3), f"notes-{len(kept)}"
    noter = Agent("noter", model=model, output_schema=list[str], output_key="notes", parallel_worker=True, queue=queue)
    flow = Workflow("w", [("START", noter)], state_schema=schema)

    async def main():
        async with Runner(flow, store=postgres_url) as runner, working(flow, postgres_url, "default", queue):

            async def has_ended():
                return (await runner.info("t")).status in ("completed", "failed")

            await runner.submit(["a", "b", "c"], thread_id="t")
            await until(has_ended)
            return await runner.get("t")

    done = asyncio.run(main())
    assert (done.error, done.output, done.state) == (None, [["a"], ["b"], ["c"]], {"notes": kept})
