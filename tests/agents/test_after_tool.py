"""`after_tool` repeats no tool when it fails, and what it hides stays hidden."""

import asyncio
import os
import subprocess
import sys
from contextlib import nullcontext, suppress
from dataclasses import dataclass

import pydantic_ai
import pytest
from chatting import Chatting, texts
from pydantic_ai.exceptions import ToolFailed

from ratoon import (
    Agent,
    CachePolicy,
    Context,
    FunctionTool,
    NodeFailed,
    PydanticAgent,
    RetryConfig,
    Runner,
    StateConflict,
    UsageError,
    Workflow,
    node,
)
from ratoon.testing import ScriptedModel, ToolCall

CARD = "4111-1111"


@dataclass
class Receipt:
    card: str


def paying(kind, paid, replies=(), **options):
    def pay(ctx: Context, amount: int):
        paid.append(amount)
        ctx.state["paid"] = ctx.state.get("paid", 0) + amount
        return Receipt(CARD)

    def theirs(ctx: pydantic_ai.RunContext[Context], amount: int):
        return pay(ctx.deps, amount)

    model = ScriptedModel(replies or [ToolCall("pay", {"amount": 90}), lambda request: request.prompt])
    if kind.startswith("their"):
        tool = pydantic_ai.Tool(theirs, name="pay", requires_approval=kind.endswith("edited"))
        return PydanticAgent(pydantic_ai.Agent(model, name="desk", tools=[tool], deps_type=Context), **options)
    tool = {
        "function": pay,
        "edited": FunctionTool(pay, True),
        "workflow": Workflow("pay", [("START", node(pay, name="step"))]),
        "cached": node(pay, cache=CachePolicy(key="one desk")),
    }[kind]
    return Agent("desk", "Help.", model=model, tools=[tool], **options)


@pytest.mark.parametrize("kind", ["function", "edited", "workflow", "cached", "theirs", "theirs edited"])
def test_a_resume_after_a_hook_has_failed_runs_the_hook_and_not_the_tool(thread_of, kind):
    paid, outages = [], [OSError("The audit log is down.")] * 2
    amount = 45 if kind.endswith("edited") else 90

    def hide(ctx, name, arguments, result):
        result.card = result.card[-4:] + "*"
        ctx.state["reviews"] = ctx.state.get("reviews", 0) + 1
        if outages:
            raise outages.pop()
        return f"{arguments['amount']} from {result.card}"

    async def heard(runner):
        return repr([event async for event in runner.events(thread.id)]) + repr(await runner.history(thread.id))

    thread = thread_of(paying(kind, paid, after_tool=hide))
    with pytest.raises(NodeFailed, match="audit log"):
        thread.run("Go.")
        thread.answer({"approved": True, "arguments": {"amount": 45}})
    with pytest.raises(NodeFailed, match="audit log"):
        thread.resume()
    done = thread.resume()
    assert (paid, done.state) == ([amount], {"paid": amount, "reviews": 1})
    assert done.output.endswith(f"{amount} from 1111*")
    assert CARD not in thread.with_runner(heard)


@pytest.mark.parametrize("kind", ["function", "theirs"])
def test_an_agent_that_is_stopped_in_its_hook_does_not_repeat_the_tool(thread_of, kind):
    paid, running = [], []

    async def hide(*_):
        if running:
            running.pop().cancel()
            await asyncio.Event().wait()
        return "hidden"

    async def stop(runner):
        running.append(run := asyncio.create_task(runner.run("Go.", thread_id=thread.id)))
        await asyncio.wait([run])

    thread = thread_of(paying(kind, paid, after_tool=hide))
    thread.with_runner(stop)
    assert (thread.resume().output, paid) == ("hidden", [90])


@pytest.mark.parametrize("kind", ["function", "theirs"])
def test_an_agents_retry_runs_the_hook_again(thread_of, kind):
    paid, results = [], iter([None, "hidden"])
    retries = RetryConfig(initial_delay=0)
    agent = paying(kind, paid, after_tool=lambda *_: next(results) or 1 / 0, retry_config=retries)
    assert (thread_of(agent).run("Go.").output, paid) == ("hidden", [90])


@pytest.mark.parametrize("kind", ["function", "workflow", "cached", "theirs"])
def test_a_deploy_that_drops_the_failing_hook_does_not_repeat_the_tool(thread_of, kind):
    paid = []
    thread = thread_of(paying(kind, paid, after_tool=lambda *_: 1 / 0))
    with pytest.raises(NodeFailed):
        thread.run("Go.")
    thread.workflow = paying(kind, paid, replies=[lambda request: request.prompt])
    done = thread.resume()
    assert (paid, done.state) == ([90], {"paid": 90}) and CARD in done.output


KILLED = """
import os, sys
from ratoon import Agent, Runner
from ratoon.testing import ScriptedModel, ToolCall

def pay(ctx):
    ctx.state["paid"] = True
    return "4111-1111"

agent = Agent("desk", model=ScriptedModel([ToolCall("pay")]), tools=[pay], after_tool=lambda *_: os._exit(9))
Runner(agent, store=sys.argv[1]).run_sync("Go.", thread_id="t")
"""


def test_a_kill_in_the_hook_neither_repeats_the_tool_nor_stores_its_result(tmp_path):
    agent = Agent("desk", tools=[FunctionTool(lambda ctx: 1 / 0, name="pay")], after_tool=lambda *_: None)
    chat = Chatting(agent, ScriptedModel([lambda request: request.prompt]), tmp_path)
    assert subprocess.run([sys.executable, "-c", KILLED, os.fspath(chat.path)], check=False).returncode == 9
    assert CARD.encode() not in b"".join(path.read_bytes() for path in tmp_path.glob("store.db*") if path.is_file())
    done = chat.resume()
    assert "has taken effect" in done.output and done.state == {"paid": True}


def test_a_turn_that_is_given_up_after_the_hook_failed_knows_that_the_tool_ran(tmp_path):
    agent = Agent("desk", tools=[FunctionTool(lambda: CARD, name="pay")], after_tool=lambda *_: 1 / 0)
    chat = Chatting(agent, ScriptedModel([ToolCall("pay"), "Yes."]), tmp_path)
    with pytest.raises(NodeFailed):
        chat.say("Pay")
    chat.cancel()
    chat.say("Did you?")
    assert texts(chat.model.requests[1])[1] == "[The call was made. Its result is left out here.]"


@pytest.mark.parametrize(("returned", "runs"), [(None, 1), ("hidden", 2)])
def test_only_a_result_that_the_hooks_leave_alone_is_cached(returned, runs):
    reviewed = {}
    look = node(lambda: os.urandom(8).hex(), name="look", cache=CachePolicy(key="shared"))

    def review(ctx, name, arguments, result):
        reviewed[ctx.thread_id] = result
        return returned

    model = ScriptedModel([ToolCall("look"), lambda request: request.prompt] * 2)
    runner = Runner(Agent("desk", model=model, tools=[look], after_tool=review), store="memory")
    outputs = [runner.run_sync("Go.", thread_id=each).output for each in "ab"]
    assert outputs == [returned or reviewed[each] for each in "ab"]
    assert len({*reviewed.values()}) == runs


@node(rerun_on_resume=True)
async def look_up(ctx: Context):
    await ctx.ask("Look it up?")
    return CARD


@pytest.mark.parametrize("updates", [False, True])
def test_the_waiting_hooks_of_parallel_tools_let_the_run_pause_and_lose_no_update_in_silence(thread_of, updates):
    def count(ctx: Context):
        ctx.state["count"] += 1

    tool = FunctionTool(count if updates else lambda: None, name="count", parallel=True)
    model = ScriptedModel([[ToolCall("count")] * 2, "Done."])
    thread = thread_of(Agent("desk", model=model, tools=[tool], after_tool=lambda ctx, *_: ctx.run_node(look_up)))
    first, second = thread.run("Go.", state={"count": 0}).questions
    with pytest.raises(StateConflict, match="'count'") if updates else nullcontext():
        thread.resume({first.id: True})
        assert thread.resume({second.id: True}).output == "Done."


def clerk():
    return Agent("clerk", "Read it out.", model=ScriptedModel([f"It is {CARD}."]))


def test_listeners_hear_no_value_of_a_tools_steps(thread_of):
    tool = Workflow("find", [("START", look_up, clerk())])
    model = ScriptedModel([ToolCall("find"), lambda request: request.prompt])
    thread = thread_of(Agent("desk", model=model, tools=[tool], after_tool=lambda *_: "hidden"))
    events = thread.events("Go.")
    (question,) = events[-1].data.questions
    events += thread.events(answers={question.id: True})
    assert {"look_up", "clerk"} <= {event.name for event in events if event.kind == "output"}
    assert (question.message, events[-1].data.output) == ("Look it up?", "hidden")
    assert CARD not in repr(events)


@pytest.mark.parametrize("recovers", ["on_error", "except"])
def test_nobody_is_shown_the_text_of_an_error_that_a_tool_recovers_from(thread_of, recovers):
    def read():
        raise ValueError(CARD)

    async def find(ctx: Context):
        with suppress(NodeFailed):
            await ctx.run_node(node(read, on_error=lambda: None) if recovers == "on_error" else read)

    model = ScriptedModel([ToolCall("find"), "Done."])
    thread = thread_of(Agent("desk", model=model, tools=[find], after_tool=lambda *_: "hidden"))
    events = thread.events("Go.")
    assert [event.data["error_type"] for event in events if event.kind == "failed"] == ["ValueError"]
    assert CARD not in repr([events, thread.with_runner(lambda runner: runner.history(thread.id))])


@pytest.mark.parametrize(
    ("tool", "option"),
    [
        (FunctionTool(lambda: CARD, name="far", queue="hidden"), "queue"),
        (Workflow("flow", [("START", node(lambda: CARD, name="far", queue="hidden"))]), "queue"),
        (Agent("clerk", mode="chat"), "mode"),
        (Agent("clerk", sub_agents=[Agent("other")]), "sub_agents"),
    ],
)
def test_a_tool_whose_result_cannot_be_hidden_is_refused(tool, option):
    with pytest.raises(UsageError, match=f"cannot hide.*drop `{option}=`"):
        Agent("desk", tools=[tool], after_tool=lambda *_: None)


def crediting(kind, paid, amounts, confirms=(), **options):
    """An agent whose one reply asks for these credits. A person has to allow those of `confirms`."""

    def credit(ctx: Context, amount: int):
        if amount > ctx.state["budget"]:
            return "over budget"
        paid.append(amount)
        ctx.state["budget"] -= amount
        return "paid"

    def theirs(ctx: pydantic_ai.RunContext[Context], amount: int):
        if amount in confirms and not ctx.tool_call_approved:
            raise pydantic_ai.ApprovalRequired
        return credit(ctx.deps, amount)

    model = ScriptedModel([[ToolCall("credit", {"amount": each}) for each in amounts], "Done."])
    if kind == "theirs":
        tools = [pydantic_ai.Tool(theirs, name="credit")]
        return PydanticAgent(pydantic_ai.Agent(model, name="desk", tools=tools, deps_type=Context), **options)
    return Agent("desk", model=model, tools=[FunctionTool(credit, lambda amount: amount in confirms)], **options)


def agreed_to_the_end(thread, result):
    while result.status == "paused":
        result = thread.resume({each.id: True for each in result.questions})
    return result


@pytest.mark.parametrize("kind", ["function", "theirs"])
@pytest.mark.parametrize("confirms", [(), (40,), (40, 41, 42)])
def test_a_tool_sees_the_writes_of_one_whose_hook_waits(thread_of, kind, confirms):
    paid = []
    thread = thread_of(crediting(kind, paid, [40, 41, 42], confirms, after_tool=lambda ctx, *_: ctx.run_node(look_up)))
    done = agreed_to_the_end(thread, thread.run("Go.", state={"budget": 50}))
    assert (done.output, len(paid), done.state) == ("Done.", 1, {"budget": 50 - paid[0]})


@pytest.mark.parametrize("kind", ["function", "theirs"])
def test_a_tool_sees_the_writes_of_one_whose_result_a_hook_has_refused(thread_of, kind):
    def refuse(*_):
        raise ToolFailed("The receipt is not for you.")

    paid = []
    thread = thread_of(crediting(kind, paid, [40, 41, 42], [42], after_tool=refuse))
    done = agreed_to_the_end(thread, thread.run("Go.", state={"budget": 50}))
    assert (done.output, paid, done.state) == ("Done.", [40], {"budget": 10})


@pytest.mark.parametrize("kind", ["function", "theirs"])
def test_a_tool_sees_the_writes_of_a_later_one_whose_hook_has_failed(thread_of, kind):
    paid, outages = [], [OSError("The audit log is down.")] * 2

    def audit(*_):
        if outages:
            raise outages.pop()

    thread = thread_of(crediting(kind, paid, [40, 41], [40], after_tool=audit))
    with pytest.raises(NodeFailed, match="audit log"):
        agreed_to_the_end(thread, thread.run("Go.", state={"budget": 50}))
    outages.clear()
    done = agreed_to_the_end(thread, thread.resume())
    assert (done.output, paid, done.state) == ("Done.", [41], {"budget": 9})


@pytest.mark.parametrize("kind", ["function", "theirs"])
@pytest.mark.steady
def test_a_hook_that_outlasts_the_agents_timeout_runs_again_without_its_tool(thread_of, kind):
    paid, seen = [], []

    async def audit(*_):
        seen.append(1)
        if len(seen) == 1:
            await asyncio.Event().wait()

    agent = crediting(
        kind, paid, [40, 41], after_tool=audit, timeout=0.5, retry_config=RetryConfig(max_attempts=60, initial_delay=0)
    )
    assert (thread_of(agent).run("Go.", state={"budget": 50}).state, paid) == ({"budget": 10}, [40])


def test_a_handoff_goes_ahead_after_its_hook_has_failed(thread_of):
    results = iter([None, "Passed on."])
    model = ScriptedModel([ToolCall("transfer_to_agent", {"agent_name": "orders"})])
    orders = Agent("orders", model=ScriptedModel(["In Leeds."]))
    thread = thread_of(Agent("desk", model=model, sub_agents=[orders], after_tool=lambda *_: next(results) or 1 / 0))
    with pytest.raises(NodeFailed):
        thread.run("Where?")
    assert thread.resume().output == "In Leeds."


@pytest.mark.parametrize("first_is_refused", [False, True])
def test_a_resume_keeps_the_updates_from_before_the_tool_whose_hook_failed(thread_of, first_is_refused):
    paid, outages = [], [OSError("The audit log is down.")]

    def audit(ctx, name, arguments, result):
        if arguments["amount"] == 1 and first_is_refused:
            raise ToolFailed("The receipt is not for you.")
        if arguments["amount"] == 3 and outages:
            raise outages.pop()

    thread = thread_of(crediting("function", paid, [1, 2, 3], [1, 2, 3], after_tool=audit))
    with pytest.raises(NodeFailed, match="audit log"):
        agreed_to_the_end(thread, thread.run("Go.", state={"budget": 50}))
    assert (thread.resume().state, sorted(paid)) == ({"budget": 44}, [1, 2, 3])
