"""`before_tool` and `after_tool`."""

import asyncio
import uuid

import pydantic_ai
import pytest
from langchain_core.tools import tool as langchain_tool

from ratoon import (
    Agent,
    CachePolicy,
    Context,
    FunctionTool,
    NodeFailed,
    PydanticAgent,
    RetryConfig,
    UsageError,
    Workflow,
    node,
)
from ratoon.testing import ScriptedModel, ToolCall

KINDS = ["function", "their tool", "langchain", "workflow", "cached", "their agent"]
OF_BOTH_AGENTS = pytest.mark.parametrize("kind", ["function", "their agent"])


@pytest.fixture
def store(tmp_path):
    return str(tmp_path / "ledger.db")


class Desk:
    def __init__(self, calls=1):
        self.paid = []
        pay = [ToolCall("pay", {"amount": 90})] * calls
        self.model = ScriptedModel([pay, ToolCall("close", {}), "Done."])

    @property
    def told(self):
        return self.model.requests[1].prompt

    def agent(self, kind="function", confirm=False, **hooks):
        def pay(amount: int, ref: str = ""):
            """Pays."""
            self.paid.append((amount, ref) if ref else amount)
            return {"card": "4111-1111"}

        if kind == "their agent":
            last = pydantic_ai.Tool(lambda: "closed", name="close", requires_approval=True)
            tools = [pydantic_ai.Tool(pay, requires_approval=confirm), last]
            return PydanticAgent(pydantic_ai.Agent(self.model, name="desk", tools=tools), **hooks)
        tool = {
            "function": FunctionTool(pay, confirm),
            "their tool": pydantic_ai.Tool(pay, requires_approval=confirm),
            "langchain": langchain_tool(pay),
            "workflow": Workflow("pay", [("START", node(pay, name="step"))]),
            "cached": node(pay, cache=CachePolicy(key=lambda *_, **__: "one desk")),
        }[kind]
        close = FunctionTool(lambda: "closed", True, name="close")
        return Agent("desk", "Help.", model=self.model, tools=[tool, close], **hooks)


def cap(ctx, name, arguments):
    if name == "pay":
        arguments["amount"] = min(arguments["amount"], 20)


@pytest.mark.parametrize("kind", KINDS)
def test_hooks_change_arguments_and_results_and_do_not_run_on_replay(thread_of, kind):
    desk, seen = Desk(), []

    async def redact(ctx, name, arguments, result):
        seen.append((name, arguments))
        return "redacted" if name == "pay" else None

    thread = thread_of(desk.agent(kind, before_tool=[cap, lambda _, name, __: seen.append(name)], after_tool=redact))
    thread.run("Go.")
    assert (thread.answer(True).output, desk.paid, desk.told) == ("Done.", [20], "redacted")
    assert seen == ["pay", ("pay", {"amount": 20}), "close", ("close", {})]


@pytest.mark.parametrize("kind", ["function", "their tool", "langchain", "cached", "their agent"])
def test_a_result_that_was_changed_is_neither_streamed_nor_stored(thread_of, tmp_path, kind):
    thread = thread_of(Desk().agent(kind, after_tool=lambda *_: "redacted"))

    async def listen(runner):
        return [repr(event) async for event in runner.stream("Go.")]

    assert "4111-1111" not in "".join(thread.with_runner(listen))
    assert b"4111-1111" not in b"".join(path.read_bytes() for path in tmp_path.glob("ledger.db*") if path.is_file())


def refuse(*_):
    raise pydantic_ai.ToolFailed("Not today.")


@pytest.mark.parametrize("guard", [refuse, lambda *_: "Not today."])
@OF_BOTH_AGENTS
def test_a_guard_stands_in_for_the_tool_and_its_question(thread_of, guard, kind):
    desk = Desk()
    assert thread_of(desk.agent(kind, confirm=True, before_tool=guard)).run("Go.").output == "Done."
    assert desk.paid == [] and "Not today." in desk.told


def test_changed_arguments_are_checked_again(thread_of):
    desk = Desk()
    with pytest.raises(UsageError, match=r"before_tool.*amount"):
        thread_of(desk.agent(before_tool=lambda _, __, arguments: arguments.update(amount="all"))).run("Go.")
    assert desk.paid == []


@pytest.mark.parametrize("kind", ["function", "their tool", "their agent"])
def test_a_person_confirms_the_arguments_that_run(thread_of, kind):
    def stamp(ctx, name, arguments):
        arguments.update({"ref": uuid.uuid4().hex} if name == "pay" else {})

    desk = Desk()
    thread = thread_of(desk.agent(kind, True, before_tool=[cap, stamp]))
    shown = thread.run("Go.").questions[0].payload
    thread.answer(True)
    assert desk.paid == [(20, shown["ref"])]


@OF_BOTH_AGENTS
def test_the_hooks_of_one_reply_see_each_others_writes(thread_of, kind):
    def count(ctx, *_):
        ctx.state["count"] += 1

    thread = thread_of(Desk(calls=3).agent(kind, before_tool=count, after_tool=count))
    thread.run("Go.", state={"count": 0})
    assert thread.answer(True).state["count"] == 8


@pytest.mark.parametrize(("first", "then"), [({}, {"before_tool": cap}), ({"before_tool": cap}, {})])
@OF_BOTH_AGENTS
def test_a_paused_thread_goes_on_when_hooks_are_added_or_removed(thread_of, kind, first, then):
    desk = Desk()
    thread = thread_of(desk.agent(kind, **first))
    thread.run("Go.")
    thread.workflow = desk.agent(kind, **then)
    assert (thread.answer(True).output, len(desk.paid)) == ("Done.", 1)


def test_a_hook_that_fails_does_not_set_off_the_tools_retries(thread_of):
    paid = []
    pay = FunctionTool(lambda: paid.append(1), name="pay", retry_config=RetryConfig(initial_delay=0))
    agent = Agent("desk", "Help.", model=ScriptedModel([ToolCall("pay", {})]), tools=[pay], after_tool=lambda *_: 1 / 0)
    with pytest.raises(NodeFailed, match="ZeroDivisionError"):
        thread_of(agent).run("Go.")
    assert paid == [1]


@OF_BOTH_AGENTS
def test_a_hook_that_fails_does_not_repeat_the_tool_when_the_agent_is_retried(thread_of, kind):
    desk = Desk()
    agent = desk.agent(kind, after_tool=lambda *_: 1 / 0, retry_config=RetryConfig(initial_delay=0))
    with pytest.raises(NodeFailed, match="ZeroDivisionError"):
        thread_of(agent).run("Go.")
    assert desk.paid == [90]


@OF_BOTH_AGENTS
def test_after_tool_may_call_a_node(thread_of, kind):
    def mask(node_input):
        return {"card": node_input["card"][-4:]}

    desk = Desk()
    thread_of(desk.agent(kind, after_tool=lambda ctx, name, arguments, result: ctx.run_node(mask, result))).run("Go.")
    assert "1111" in desk.told and "4111" not in desk.told


@OF_BOTH_AGENTS
def test_after_tool_may_not_ask(thread_of, kind):
    async def review(ctx, *_):
        await ctx.ask("Show it?")

    with pytest.raises(UsageError, match="Ask in before_tool"):
        thread_of(Desk().agent(kind, after_tool=review)).run("Go.")


@OF_BOTH_AGENTS
def test_a_guard_gets_a_number_that_the_model_sent_as_text(thread_of, kind):
    desk = Desk()
    desk.model = ScriptedModel([ToolCall("pay", {"amount": "90", "ref": "7"}), "Done."])
    thread_of(desk.agent(kind, before_tool=cap)).run("Go.")
    assert desk.paid == [(20, "7")]


@OF_BOTH_AGENTS
def test_a_guard_that_has_asked_may_find_the_budget_spent(thread_of, kind):
    async def guard(ctx, name, arguments):
        if name == "pay":
            if arguments["amount"] > ctx.state["budget"]:
                raise pydantic_ai.ToolFailed("Over the budget.")
            await ctx.ask("Pay?")
            ctx.state["budget"] -= arguments["amount"]

    desk = Desk(calls=2)
    thread = thread_of(desk.agent(kind, before_tool=guard))
    thread.resume({each.id: True for each in thread.run("Go.", state={"budget": 100}).questions})
    assert (thread.answer(True).state, desk.paid) == ({"budget": 10}, [90])


@pytest.mark.parametrize("order", [["pay", "slow"], ["slow", "pay"]], ids=" ".join)
@pytest.mark.steady
def test_a_payment_does_not_wait_off_the_record_for_its_hooks_turn(thread_of, order):
    paid, outages = [], []

    async def pay():
        paid.append(1)

    async def slow(ctx: pydantic_ai.RunContext[Context]):
        if outages:
            await asyncio.sleep(0.05)
            outages.pop().cancel()
            await asyncio.Event().wait()

    async def crash(runner):
        outages.append(running := asyncio.create_task(runner.run("Go.", thread_id=thread.id)))
        await asyncio.wait([running])

    ours = Agent("desk", "Help.", tools=[pay, pydantic_ai.Tool(slow)], after_tool=lambda *_: None)
    theirs = pydantic_ai.Agent(name="desk", tools=[pay, slow], deps_type=Context)
    for agent in ours, PydanticAgent(theirs, after_tool=lambda *_: None):
        paid.clear()
        thread = thread_of(agent, model=ScriptedModel([[ToolCall(name, {}) for name in order], "Done."]))
        thread.with_runner(crash)
        assert (thread.resume().output, paid) == ("Done.", [1])
