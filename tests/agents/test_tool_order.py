"""The tools of one reply that can see state take turns."""

import asyncio

import pydantic_ai
import pytest

from ratoon import Agent, BaseTool, Context, FunctionTool, NodeFailed, RequestInput, Runner, Workflow, node
from ratoon.testing import ScriptedModel, ToolCall

KINDS = ["function", "subclass", "workflow", "their tool", "their agent"]


@pytest.fixture
def store(tmp_path):
    return str(tmp_path / "ledger.db")


class Desk:
    def __init__(self, *amounts):
        self.paid = []
        calls = [ToolCall("credit", {"amount": amount}) for amount in amounts]
        self.model = ScriptedModel([ToolCall("open_budget", {}), calls, ToolCall("close", {}), "Done."])

    async def pay(self, ctx, amount):
        budget = ctx.state["budget"]
        await asyncio.sleep(0.001)
        if budget >= amount:
            self.paid.append(amount)
            ctx.state["budget"] = budget - amount

    def agent(self, kind, asks=lambda amount: False):
        desk = self

        async def credit(ctx: Context, amount: int):
            if ctx.state["budget"] >= 0 and asks(amount):
                await ctx.ask(f"Pay {amount}?")
            await self.pay(ctx, amount)

        async def theirs(ctx: pydantic_ai.RunContext[Context], amount: int):
            await credit(ctx.deps, amount)

        class Credit(BaseTool):
            async def call(self, ctx, arguments):
                await credit(ctx, **arguments)

        def open_budget(ctx: pydantic_ai.RunContext[Context]):
            ctx.deps.state["budget"] = 50

        def close():
            return "closed"

        others = [pydantic_ai.Tool(open_budget), pydantic_ai.Tool(close, requires_approval=True)]
        tool = {
            "function": credit,
            "confirmed": FunctionTool(desk.pay, asks, name="credit"),
            "subclass": Credit("credit", parameters={"type": "object"}),
            "workflow": Workflow("credit", [("START", node(credit, name="step", rerun_on_resume=True))]),
        }.get(kind) or pydantic_ai.Tool(theirs, name="credit")
        if kind == "their agent":
            return pydantic_ai.Agent(self.model, name="desk", deps_type=Context, tools=[tool, *others])
        return Agent("desk", "Help.", model=self.model, tools=[tool, *others])


def closed(thread):
    """The last pause makes everything before it replay."""
    return thread.answer(True).state["budget"]


@pytest.mark.parametrize("kind", KINDS)
def test_each_sees_the_writes_of_those_before_it(thread_of, kind):
    desk = Desk(40, 40, 40, 7)
    thread = thread_of(desk.agent(kind))
    thread.run("Go.")
    assert (closed(thread), desk.paid) == (3, [40, 7])


@pytest.mark.parametrize("kind", [*KINDS, "confirmed"])
@pytest.mark.parametrize(("rounds", "paid"), [([[0, 1, 2]], [40]), ([[2], [0], [1]], [42]), ([[1], [0, 2]], [41])])
def test_calls_that_waited_share_one_budget_in_whatever_order_they_are_answered(thread_of, kind, rounds, paid):
    desk = Desk(40, 41, 42)
    thread = thread_of(desk.agent(kind, lambda amount: True))
    ids = [question.id for question in thread.run("Go.").questions]
    for answered in rounds:
        thread.resume({ids[each]: True for each in answered})
    assert (closed(thread), desk.paid) == (50 - paid[0], paid)


@pytest.mark.parametrize("kind", [*KINDS, "confirmed"])
def test_one_that_waited_sees_what_finished_meanwhile(thread_of, kind):
    desk = Desk(40, 15, 5)
    thread = thread_of(desk.agent(kind, lambda amount: amount > 20))
    thread.run("Go.")
    thread.answer(True)
    assert (closed(thread), desk.paid) == (30, [15, 5])


@pytest.mark.parametrize("kind", ["function", "workflow", "confirmed", "their agent"])
def test_that_holds_for_answers_that_come_while_the_run_goes_on(thread_of, kind):
    desk = Desk(40, 41)
    agent, done = desk.agent(kind, lambda amount: True), asyncio.Event()

    async def keep_running():
        await done.wait()

    thread = thread_of(Workflow("both", [("START", agent), ("START", keep_running)]))

    async def answer_live(runner):
        asked = []
        async for event in runner.stream("Go.", thread_id=thread.id):
            if event.kind == "question":
                asked.append(event.data.id)
                if len(asked) == 2:
                    await runner.answer(thread.id, dict.fromkeys(asked, True))
                if len(asked) == 3:
                    done.set()

    thread.with_runner(answer_live)
    assert len(desk.paid) == 1
    assert closed(thread) == 50 - desk.paid[0]


def test_a_request_for_input_lets_the_next_tool_go_on_after_a_pause_too(thread_of):
    def ask(ctx, what: str):
        return ctx.resume_inputs.get(what) or RequestInput(what, interrupt_id=what)

    model = ScriptedModel([[ToolCall("ask", {"what": "a"}), ToolCall("ask", {"what": "b"})], "Done."])
    thread = thread_of(Agent("desk", "Help.", model=model, tools=[ask]))
    first, second = thread.run("Go.").questions
    assert [question.id for question in thread.resume({second.id: "B"}).questions] == [first.id]
    assert thread.answer("A").output == "Done."


def test_after_a_failure_the_next_waits_for_the_resume(thread_of):
    done, failures = [], [ConnectionError()]

    def step(ctx, name: str):
        if failures:
            raise failures.pop()
        done.append(name)

    model = ScriptedModel([[ToolCall("step", {"name": "pay"}), ToolCall("step", {"name": "ship"})], "Done."])
    thread = thread_of(Agent("desk", "Help.", model=model, tools=[step]))
    with pytest.raises(NodeFailed):
        thread.run("Go.")
    assert (done.copy(), thread.resume().output, done) == ([], "Done.", ["pay", "ship"])


@pytest.mark.parametrize("kind", ["no ctx", "parallel", "agent", "hooked"])
def test_other_tools_run_together(kind):
    both = asyncio.Barrier(2)

    async def meet():
        await both.wait()

    async def with_context(ctx):
        await both.wait()

    def reply(request):
        return ToolCall("meet", {}) if len(request.messages) == 1 else "Met."

    tools = {
        "parallel": FunctionTool(with_context, name="meet", parallel=True),
        "agent": Agent("meet", "Meet.", model=ScriptedModel([reply] * 4), tools=[meet]),
    }
    hooks = dict.fromkeys(["before_tool", "after_tool"], lambda *_: None) if kind == "hooked" else {}
    model = ScriptedModel([[ToolCall("meet", {"input": "Go."} if kind == "agent" else {})] * 2, "Done."])
    agent = Agent("desk", "Help.", model=model, tools=[tools.get(kind, meet)], timeout=30, **hooks)
    assert Runner(agent, store="memory").run_sync("Go.").output == "Done."


def test_a_tool_that_has_slept_goes_on_where_it_was(thread_of):
    begun = []

    async def step(ctx, name: str, seconds: float):
        begun.append(ctx.state["user"] + name)
        if seconds:
            await ctx.sleep(seconds)
        ctx.state[name] = True

    calls = [ToolCall("step", {"name": "a", "seconds": 0.05}), ToolCall("step", {"name": "b", "seconds": 0})]
    thread = thread_of(Agent("desk", "Help.", model=ScriptedModel([calls, "Done."]), tools=[step]))
    assert thread.run("Go.", state={"user": "u"}).state == {"user": "u", "a": True, "b": True}
    assert begun == ["ua", "ub"]


def test_a_great_many_waiting_calls_share_one_budget(thread_of):
    desk = Desk(*[30] * 110)
    thread = thread_of(desk.agent("confirmed", lambda amount: True))
    ids = [question.id for question in thread.run("Go.").questions]
    thread.resume({ids[-1]: True})
    thread.resume(dict.fromkeys(ids[:-1], True))
    assert (closed(thread), desk.paid) == (20, [30])


def test_a_tool_that_has_asked_may_find_the_budget_spent_and_end_before_its_question(thread_of):
    async def credit(ctx: pydantic_ai.RunContext[Context], amount: int):
        if amount > ctx.deps.state["budget"]:
            return "Over the budget."
        await ctx.deps.ask("Pay?")
        ctx.deps.state["budget"] -= amount

    ours = Agent("desk", "Help.", tools=[pydantic_ai.Tool(credit)])
    for agent in ours, pydantic_ai.Agent(name="desk", tools=[credit], deps_type=Context):
        model = ScriptedModel([[ToolCall("credit", {"amount": 40})] * 2, lambda request: request.prompt])
        thread = thread_of(agent, model=model)
        done = thread.resume({each.id: True for each in thread.run("Go.", state={"budget": 50}).questions})
        assert done.state == {"budget": 10} and "Over the budget." in done.output


def test_a_payment_under_way_finishes_and_is_kept_when_another_tool_fails(desk, thread_of):
    paid, outages, has_begun, has_failed = [], [OSError("Down.")], asyncio.Event(), asyncio.Event()

    async def pay():
        paid.append(1)
        has_begun.set()
        await has_failed.wait()
        await asyncio.sleep(0.05)

    async def notify():
        if outages:
            await has_begun.wait()
            has_failed.set()
            raise outages.pop()

    model = ScriptedModel([[ToolCall("notify", {}), ToolCall("pay", {})], "Done."])
    thread = thread_of(desk(tools=[pay, notify]), model=model)
    with pytest.raises(NodeFailed, match="Down"):
        thread.run("Go.")
    assert (thread.resume().output, paid) == ("Done.", [1])
