"""An agent's tool with `queue=` is confirmed in the thread that runs it."""

import asyncio

import pytest
from pydantic_ai import ToolFailed
from working import working

from ratoon import Agent, FunctionTool, Runner, Threads
from ratoon.testing import ScriptedModel, ToolCall


def refund(amount: int):
    if not amount:
        raise ToolFailed("Nothing to pay.")
    return f"paid {amount}"


@pytest.mark.parametrize(
    ("answer", "told"),
    [
        ({"approved": True, "arguments": {"amount": 45}}, 'ran with {"amount": 45}'),
        ({"approved": True, "arguments": {"amount": 0}}, 'ran with {"amount": 0}. Its result:\\nNothing to pay.'),
        (False, "refused"),
    ],
    ids=["edit", "edit that fails", "no"],
)
def test_the_model_learns_what_a_person_decided_there(postgres_url, answer, told):
    queue = f"bank-{len(told)}"
    model = ScriptedModel(
        [ToolCall("refund", {"amount": 90}), ToolCall("close", {}), lambda request: repr(request.messages)]
    )
    clerk = Agent(
        "clerk",
        "Help.",
        model=model,
        tools=[FunctionTool(refund, True, queue=queue), FunctionTool(lambda: "closed", True, name="close")],
    )

    async def question_in(threads, prefix):
        while True:
            for each in await threads.threads():
                if each.thread_id.startswith(prefix) and (asked := await threads.questions(each.thread_id)):
                    return each.thread_id, asked[0].id
            await asyncio.sleep(0.02)

    async def main():
        async with (
            working(clerk, postgres_url, "default", queue),
            Runner(clerk, store=postgres_url) as runner,
            Threads(postgres_url) as threads,
            asyncio.timeout(60),
        ):
            await runner.submit("Refund 90", thread_id="chat")
            for prefix, value in ("call-", answer), ("chat", True):
                thread, question = await question_in(threads, prefix)
                await threads.answer(thread, {question: value})
            while (result := await runner.wait("chat")).status == "paused":
                await asyncio.sleep(0.02)
            return result.output

    assert told in asyncio.run(main())
