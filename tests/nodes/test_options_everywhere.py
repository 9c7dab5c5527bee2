"""Every option of a node, on every kind of node."""

import asyncio
import time
from datetime import timedelta

import pydantic_ai
import pytest

from ratoon import (
    Agent,
    BaseNode,
    BaseTool,
    CachePolicy,
    FunctionTool,
    JoinNode,
    NodeTimeoutError,
    PydanticAgent,
    RetryConfig,
    Runner,
    SubgraphNode,
    Workflow,
    node,
)
from ratoon.testing import ScriptedModel, ToolCall

SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}}


class Custom(BaseNode):
    def __init__(self, work, **options):
        super().__init__("it", **options)
        self.work = work

    async def run(self, ctx, node_input):
        return await self.work()


class CustomTool(BaseTool):
    def __init__(self, work, **options):
        super().__init__("it", parameters=SCHEMA, **options)
        self.work = work

    async def call(self, ctx, arguments):
        return await self.work()


def model_that_calls(tool):
    def reply(request):
        return "done" if len(request.messages) > 1 else ToolCall(tool, {})

    return ScriptedModel([reply] * 20)


def workflow(work, max_concurrency=None, **options):
    """A workflow's own `max_concurrency` is about its nodes, so the limit on its calls comes from `node`."""
    return node(Workflow("it", [("START", work)], **options), max_concurrency=max_concurrency)


KINDS = {
    "function": lambda work, **options: node(work, name="it", **options),
    "subclass": Custom,
    "workflow": workflow,
    "subgraph": lambda work, **options: SubgraphNode(Workflow("it", [("START", work)]), **options),
    "agent": lambda work, **options: Agent("it", "Work.", tools=[work], model=model_that_calls("work"), **options),
    "pydantic agent": lambda work, **options: PydanticAgent(
        pydantic_ai.Agent(model_that_calls("work"), tools=[work]), name="it", **options
    ),
    "function tool": lambda work, **options: FunctionTool(work, name="it", **options),
    "tool subclass": CustomTool,
}


@pytest.fixture(params=KINDS)
def kind(request):
    return KINDS[request.param]


@pytest.fixture(params=[False, True], ids=["alone", "as a tool"])
def runner_of(request):
    """As a tool, the agent's output is what the tool returned."""

    def use(asked):
        if len(asked.messages) > 1:
            return asked.prompt
        takes_input = "input" in asked.tools["it"].parameters_json_schema["properties"]
        return ToolCall("it", {"input": "a"} if takes_input else {})

    def make(it):
        root = Agent("user", "Use it.", tools=[it], model=ScriptedModel([use] * 20)) if request.param else it
        return Runner(root, store="memory")

    return make


def test_on_error_gives_the_result(kind, runner_of):
    async def work():
        raise ValueError("broken")

    assert runner_of(kind(work, on_error=lambda error: "handled")).run_sync({}).output == "handled"


def test_retry_config_tries_again(kind, runner_of):
    outcomes = [ValueError("once"), "done"]

    async def work():
        if isinstance(outcome := outcomes.pop(0), Exception):
            raise outcome
        return outcome

    retry = RetryConfig(initial_delay=timedelta(milliseconds=1), max_delay=timedelta(seconds=1))
    assert runner_of(kind(work, retry_config=retry)).run_sync({}).output == "done"


def test_timeout_ends_an_attempt(kind, runner_of):
    async def work():
        await asyncio.sleep(30)

    with pytest.raises(NodeTimeoutError):
        runner_of(kind(work, timeout=timedelta(milliseconds=20))).run_sync({})


def test_cache_serves_the_next_thread(kind, runner_of, capsys):
    async def work():
        print("worked")
        return "done"

    runner = runner_of(kind(work, cache=CachePolicy(ttl=timedelta(hours=1), key="test")))
    assert [runner.run_sync({}).output for _ in range(2)] == ["done"] * 2
    assert capsys.readouterr().out == "worked\n"


async def three_threads(runner):
    return await asyncio.gather(*(runner.run({}) for _ in range(3)))


def test_max_concurrency_holds_across_threads(kind, runner_of):
    steps = []

    async def work():
        steps.append("in")
        await asyncio.sleep(0.02)
        steps.append("out")
        return "done"

    asyncio.run(three_threads(runner_of(kind(work, max_concurrency=1))))
    assert steps == ["in", "out"] * 3


def test_rate_limit_spaces_the_starts(kind, runner_of):
    async def work():
        return "done"

    runner, begun = runner_of(kind(work, rate_limit=(1, timedelta(milliseconds=50)))), time.monotonic()
    assert [result.output for result in asyncio.run(three_threads(runner))] == ["done"] * 3
    assert time.monotonic() - begun >= 0.095


def test_a_queue_changes_nothing_outside_a_fleet(kind, runner_of):
    async def work():
        return "done"

    assert runner_of(kind(work, queue="unserved")).run_sync({}).output == "done"


def test_parallel_worker_maps_a_list(kind):
    async def work():
        return "done"

    it = kind(work, parallel_worker=True, max_parallel_workers=1)
    assert Runner(it, store="memory").run_sync([{}, {}]).output == ["done"] * 2


def test_a_model_gives_a_parallel_tool_a_list(kind):
    async def work():
        return "done"

    model = ScriptedModel([ToolCall("it", {"input": [{}, {}]}), lambda asked: asked.prompt])
    user = Agent("user", "Use it.", tools=[kind(work, parallel_worker=True)], model=model)
    assert Runner(user, store="memory").run_sync("go").output.count("done") == 2


def test_a_model_is_told_the_arguments_of_each_item_of_a_parallel_tool():
    def shout(text: str) -> str:
        return text.upper()

    model = ScriptedModel([ToolCall("shout", {"input": [{"text": "a"}, {"text": "b"}]}), "done"])
    Runner(
        Agent("user", "Use it.", tools=[FunctionTool(shout, parallel_worker=True)], model=model), store="memory"
    ).run_sync("go")
    assert "'required': ['text']" in str(model.requests[0].tools["shout"].parameters_json_schema)
    assert model.requests[1].prompt.replace(" ", "") == '["A","B"]'


def test_a_model_is_told_the_description_that_a_function_node_was_given():
    model = ScriptedModel(["done"])
    tool = node(lambda: 1, name="one", description="Counts to one.")
    Runner(Agent("user", "Use it.", tools=[tool], model=model), store="memory").run_sync("go")
    assert model.requests[0].tools["one"].description == "Counts to one."


@pytest.mark.parametrize(
    "options",
    [
        {"on_error": lambda error: None},
        {"retry_config": RetryConfig()},
        {"timeout": timedelta(seconds=30)},
        {"cache": CachePolicy()},
        {"max_concurrency": 1},
        {"rate_limit": 1000},
        {"queue": "unserved"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_join_with_an_option_still_joins_outputs_and_state(options):
    def left(ctx, node_input):
        ctx.state["left"] = node_input
        return 1

    def right(ctx, node_input):
        ctx.state["right"] = node_input
        return 2

    runner = Runner(Workflow("w", [("START", (left, right), JoinNode("both", **options))]), store="memory")
    for given in "ab":
        result = runner.run_sync(given)
        assert (result.output, result.state) == ({"left": 1, "right": 2}, {"left": given, "right": given})
