"""Tools that have an undo, with hooks and in a conversation."""

import asyncio
import threading

import pydantic_ai
import pytest
from pydantic_ai import ToolFailed

from ratoon import Agent, Context, FunctionTool, NodeFailed, PydanticAgent, RetryConfig, Runner, Workflow, node
from ratoon.ledger.records import Undoing, kind_of
from ratoon.testing import ScriptedModel, ToolCall

CARD = "4111-1111"
KINDS = ["function", "workflow", "theirs"]


def pay():
    return "paid"


def booking(kind, log, *replies, **options):
    """An agent whose tool `book` has an undo, or a step with one. Its tool `pay` waits for a person."""

    def book(ctx: Context):
        ctx.state["seat"] = seat = len(log)
        log.append(f"book {seat}")
        return {"seat": seat, "card": CARD}

    def release(node_input, seat):
        log.append(f"release {node_input['seat']} {seat}")

    async def theirs(ctx: pydantic_ai.RunContext[Context]):
        return await ctx.deps.run_node(step)

    step, model = node(book, undo=release), ScriptedModel(replies)
    if kind == "theirs":
        tools = [pydantic_ai.Tool(theirs, name="book"), pydantic_ai.Tool(pay, requires_approval=True)]
        return PydanticAgent(pydantic_ai.Agent(model, name="desk", tools=tools, deps_type=Context), **options)
    tool = step if kind == "function" else Workflow("book", [("START", step)])
    return Agent("desk", model=model, tools=[tool, FunctionTool(pay, True)], **options)


def hide(ctx, name, arguments, result):
    return f"seat {result['seat']}"


def refuse(*_):
    raise ToolFailed("That is not for you.")


def failing_once():
    outages = [OSError("The audit log is down.")]

    def audit(*_):
        if outages:
            raise outages.pop()

    return audit


def told(request):
    return request.prompt


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("hook", [hide, refuse])
def test_a_cancel_gives_the_undo_the_result_that_a_hook_keeps_from_everyone_else(thread_of, kind, hook):
    log = []
    thread = thread_of(booking(kind, log, ToolCall("book"), ToolCall("pay"), after_tool=hook))
    assert (thread.run("Go.").status, log) == ("paused", ["book 0"])
    assert thread.with_runner(lambda runner: runner.cancel(thread.id)).status == "cancelled"
    assert log == ["book 0", "release 0 0"]
    assert CARD not in repr(thread.with_runner(lambda runner: runner.history(thread.id)))


@pytest.mark.parametrize("kind", KINDS)
def test_a_cancel_undoes_a_tool_whose_process_stopped_in_the_hook(thread_of, kind):
    log, running = [], []

    async def stop_here(*_):
        running.pop().cancel()
        await asyncio.Event().wait()

    async def stop(runner):
        running.append(run := asyncio.create_task(runner.run("Go.", thread_id=thread.id)))
        await asyncio.wait([run])

    thread = thread_of(booking(kind, log, ToolCall("book"), after_tool=stop_here))
    thread.with_runner(stop)
    thread.with_runner(lambda runner: runner.cancel(thread.id))
    assert log == ["book 0", "release 0 0"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("fails", ["hook", "model"])
def test_a_resume_runs_an_undone_tool_afresh_whatever_its_hooks_had_seen(thread_of, kind, fails):
    log, hooks = [], [failing_once(), hide] if fails == "hook" else hide
    outage = [ValueError("The model is down.")] if fails == "model" else []
    thread = thread_of(booking(kind, log, ToolCall("book"), *outage, told, after_tool=hooks))
    with pytest.raises(NodeFailed, match="is down"):
        thread.run("Go.")
    done = thread.resume()
    assert (done.output, done.state, log) == ("seat 2", {"seat": 2}, ["book 0", "release 0 0", "book 2"])


@pytest.mark.parametrize("kind", KINDS)
def test_an_agents_retry_of_a_hook_undoes_nothing(thread_of, kind):
    log, retries = [], RetryConfig(initial_delay=0)
    agent = booking(kind, log, ToolCall("book"), told, after_tool=[failing_once(), hide], retry_config=retries)
    assert (thread_of(agent).run("Go.").output, log) == ("seat 0", ["book 0"])


def test_a_sync_tool_that_returns_after_a_cancel_shows_its_result_only_to_its_undo():
    released, began, go_on = [], threading.Event(), threading.Event()

    def book():
        began.set()
        go_on.wait(30)
        return {"seat": 1, "card": CARD}

    async def cancelled():
        async with Runner(desk, store="memory") as runner:
            run = asyncio.create_task(runner.run("Go.", thread_id="t"))
            await asyncio.to_thread(began.wait, 30)
            cancel = asyncio.create_task(runner.cancel("t"))
            while kind_of(Undoing) not in [row[0] for row in runner.store.read(runner.store.find("t").key, 0)]:
                await asyncio.sleep(0.01)
            go_on.set()
            await asyncio.gather(run, cancel)
            return repr(await runner.history("t"))

    tool = node(book, undo=lambda node_input: released.append(node_input))
    desk = Agent("desk", model=ScriptedModel([ToolCall("book")]), tools=[tool], after_tool=hide)
    assert CARD not in asyncio.run(cancelled())
    assert released == [{"seat": 1, "card": CARD}]
