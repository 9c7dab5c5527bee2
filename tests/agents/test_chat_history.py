"""A chat's history is the thread's own, and is what was really said."""

import asyncio
import copy

import numpy
import pytest
from pydantic_ai.exceptions import ModelHTTPError
from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart, ToolReturnPart, UserPromptPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.usage import RequestUsage

from ratoon import Agent, Context, NodeFailed, RetryConfig, Runner, Workflow, node


async def lookup(words: list[str]) -> str:
    return f"found {words[0]}"


def said(messages):
    return [getattr(part, "content", None) or part.args["words"][0] for each in messages for part in each.parts]


def exchange(prompt):
    return [prompt, prompt, f"found {prompt}", f"It was found {prompt}"]


def clerk(seen, spoil=lambda messages: None, **options):
    """Looks its prompt up, and then says what it found."""

    async def answer(messages, info):
        await asyncio.sleep(0)
        seen.append(copy.deepcopy(messages))
        last = messages[-1].parts[-1]
        if isinstance(last, ToolReturnPart):
            part = TextPart(f"It was {last.content}")
        else:
            part = ToolCallPart("lookup", {"words": [last.content]})
        spoil(messages)
        return ModelResponse([part], usage=RequestUsage(input_tokens=1))

    return Agent("clerk", "Help.", model=FunctionModel(answer), tools=[lookup], mode="chat", **options)


def rewrite(messages):
    for part in (part for message in messages for part in message.parts):
        if isinstance(part, ToolCallPart):
            part.args["words"][0] = "spoilt"
        else:
            part.content = "spoilt"


def add_parts(messages):
    for message in messages:
        message.parts.append(UserPromptPart("spoilt"))


def drop(messages):
    for message in messages:
        message.parts = []
    messages.clear()


def put_arrays(messages):
    for message in messages:
        message.parts[0].content = numpy.zeros(3)


@pytest.mark.parametrize("spoil", [rewrite, add_parts, drop, put_arrays])
def test_a_model_that_changes_messages_in_place_alters_no_later_request_and_nothing_stored(spoil, tmp_path):
    seen = []

    async def talk(*prompts):
        async with Runner(clerk(seen, spoil), store=tmp_path / "store.db") as runner:
            for prompt in prompts:
                await runner.run(prompt, thread_id="t")

    asyncio.run(talk("a", "b", "c"))
    asyncio.run(talk("d"))
    whole = [text for prompt in "abcd" for text in exchange(prompt)]
    assert list(map(said, seen)) == [whole[:length] for length in range(1, 16, 2)]


def test_a_retried_request_gets_its_messages_unchanged():
    seen = []

    def spoil_and_fail(messages):
        rewrite(messages)
        if len(seen) == 3:
            raise ModelHTTPError(503, "clerk")

    runner = Runner(clerk(seen, spoil_and_fail, retry_config=RetryConfig(initial_delay=0.001)), store="memory")
    for prompt in "ab":
        runner.run_sync(prompt, thread_id="t")
    assert said(seen[2]) == said(seen[3]) == [*exchange("a"), "b"]


def test_threads_that_talk_at_once_see_only_their_own_messages():
    seen = []

    async def talk(runner, name):
        for turn in range(3):
            await runner.run(f"{name}{turn}", thread_id=name)

    async def main():
        async with Runner(clerk(seen), store="memory") as runner, Runner(clerk(seen), store="memory") as other:
            await asyncio.gather(*(talk(runner, name) for name in "xyz"))
            await other.run("elsewhere", thread_id="x")

    asyncio.run(main())
    longest = sorted(said(messages) for messages in seen if len(messages) == 11)
    assert longest == [[text for turn in range(3) for text in exchange(f"{name}{turn}")][:-1] for name in "xyz"]
    assert said(seen[-2]) == ["elsewhere"]


def test_a_deleted_thread_leaves_nothing_to_the_next_of_its_name():
    seen = []

    async def main():
        async with Runner(clerk(seen), store="memory") as runner:
            await runner.run("secret", thread_id="t")
            await runner.delete("t")
            await runner.run("new", thread_id="t")

    asyncio.run(main())
    assert said(seen[-2]) == ["new"]


def test_turns_that_another_runner_took_are_seen_in_their_place(tmp_path):
    seen, path = [], tmp_path / "store.db"

    async def main():
        async with Runner(clerk(seen), store=path) as one, Runner(clerk(seen), store=path) as other:
            for runner, prompt in zip((one, other, one), "abc", strict=True):
                await runner.run(prompt, thread_id="t")

    asyncio.run(main())
    assert said(seen[-2]) == [*exchange("a"), *exchange("b"), "c"]


def test_an_exchange_whose_writes_were_dropped_is_not_seen_again():
    seen = []
    agent = clerk(seen)

    @node(rerun_on_resume=True)
    async def failing(ctx: Context) -> None:
        await ctx.run_node(agent, "dropped")
        raise ValueError("no")

    @node(rerun_on_resume=True)
    async def parent(ctx: Context) -> None:
        await ctx.run_node(agent, "a")
        with pytest.raises(NodeFailed):
            await ctx.run_node(failing, isolated=True)
        await ctx.run_node(agent, "b")

    Runner(Workflow("talk", [("START", parent)]), store="memory").run_sync()
    assert said(seen[-2]) == [*exchange("a"), "b"]
