import asyncio
import operator
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, TypedDict

import pytest

from ratoon import Context, Event, NodeFailed, Runner, ThreadBusy, ThreadNotFound, UsageError, Workflow, node


class Chat(TypedDict):
    said: Annotated[list[str], operator.add]


def echo(node_input):
    return node_input


def test_state_carries_over_many_turns(chain):
    def say(node_input):
        return Event(state={"said": [node_input]})

    thread = chain(say, state_schema=Chat)
    results = [thread.run(str(n), state={"said": ["given"]}) for n in range(20)]
    assert results[-1] == thread.get() == thread.resume()
    assert results[-1].state == {"said": [word for n in range(20) for word in ("given", str(n))]}


def test_a_failed_thread_shows_what_finished_and_refuses_a_new_input(chain):
    def first():
        return Event(state={"first": 1})

    def second(ctx: Context):
        ctx.state["second"] = 2
        raise KeyError("outage")

    thread = chain(first, second)
    with pytest.raises(NodeFailed) as caught:
        thread.run()
    assert caught.value.thread_id == thread.id
    assert caught.value.traceback.splitlines()[1].endswith("in second")
    failed = thread.get()
    assert (failed.status, failed.state, failed.error) == ("failed", {"first": 1}, str(caught.value))
    with pytest.raises(ThreadBusy, match=r"runner\.resume"):
        thread.run()


def test_a_run_that_is_refused_leaves_no_thread(chain):
    thread = chain(echo, state_schema=Chat)
    with pytest.raises(UsageError, match="siad"):
        thread.run(state={"siad": []})
    for step in (thread.get, thread.resume):
        with pytest.raises(ThreadNotFound):
            step()
    assert thread.run(1).output == 1


def test_a_thread_belongs_to_its_workflow(chain):
    thread = chain(echo)
    thread.run()
    thread.workflow = Workflow("other", [("START", echo)])
    with pytest.raises(UsageError, match="belongs to the workflow 'w'"):
        thread.run()


@pytest.mark.parametrize("thread_id", ["a b/ç", "nul\x00 \ud800", "'; DROP TABLE threads; --", "007"])
def test_any_text_is_a_thread_id(store, thread_id):
    runner = Runner(echo, store=store)
    runner.run_sync(1, thread_id=thread_id)
    assert runner.resume_sync(thread_id).thread_id == thread_id


def test_the_sync_methods_work_inside_a_loop_and_from_several_threads(store):
    runner = Runner(echo, store=store)

    async def notebook():
        return runner.run_sync("cell").output

    assert asyncio.run(notebook()) == "cell"
    with ThreadPoolExecutor(4) as pool:
        assert [result.output for result in pool.map(runner.run_sync, range(40))] == list(range(40))


def test_a_second_executor_is_refused_and_a_cancelled_run_can_be_resumed(store):
    async def main():
        began, calls = asyncio.Event(), []

        async def work():
            calls.append(1)
            began.set()
            await asyncio.sleep(30 if len(calls) == 1 else 0)

        runner = Runner(work, store=store)
        run = asyncio.create_task(runner.run(thread_id="t"))
        await began.wait()
        for other in (runner, Runner(work, store=store)):
            with pytest.raises(ThreadBusy, match="another executor"):
                await other.resume("t")
        run.cancel()
        await asyncio.wait([run])
        assert (await runner.get("t")).status == "running"
        assert (await Runner(work, store=store).resume("t")).status == "completed"

    asyncio.run(main())


@pytest.mark.parametrize("error", [KeyboardInterrupt, BaseException])
@pytest.mark.parametrize("is_async", [False, True])
def test_what_is_no_exception_leaves_the_run_as_it_is(graph, error, is_async):
    errors = [error]

    def work():
        if errors:
            raise errors.pop()

    async def async_work():
        work()

    thread = graph(("START", (async_work if is_async else work, echo)))
    with pytest.raises(error):
        thread.run()
    assert thread.resume().status == "completed"


def test_events_arrive_while_a_node_deep_down_still_runs(store):
    async def main():
        heard = asyncio.Event()

        async def work(ctx: Context):
            ctx.emit_token("to")
            yield Event(message="half way", state={"k": 1})
            await heard.wait()
            yield "done"

        events = []
        workflow = Workflow("w", [("START", Workflow("inner", [("START", work)]))])
        async for event in Runner(workflow, store=store).stream():
            events.append(event)
            if event.kind == "message":
                heard.set()
        return events

    events = asyncio.run(asyncio.wait_for(main(), 20))
    assert [(e.kind, e.data) for e in events if e.path == "w@1/inner@1/work@1"] == [
        ("started", None),
        ("token", "to"),
        ("message", "half way"),
        ("state", {"k": 1}),
        ("output", "done"),
    ]
    seqs = [event.seq for event in events if event.kind != "token"]
    assert seqs == sorted(set(seqs)) and events[-1].data.output == "done"


def test_a_resume_tells_what_runs_again_and_nothing_that_finished(chain):
    @node(rerun_on_resume=True)
    async def gate(ctx: Context):
        return await ctx.ask("OK?")

    thread = chain(echo, gate)
    first = thread.events()
    (question,) = [event.data for event in first if event.kind == "question"]
    assert [question] == first[-1].data.questions
    assert [(event.kind, event.name) for event in thread.events(answers={question.id: 1})] == [
        ("resumed", "w"),
        ("resumed", "gate"),
        ("output", "gate"),
        ("output", "w"),
        ("result", "w"),
    ]


@pytest.mark.parametrize("listener", ["slow", "departed"])
def test_a_listener_neither_stalls_nor_breaks_the_run(store, listener):
    async def main():
        ended = asyncio.Event()

        async def slow():
            await asyncio.sleep(0.1)

        async def last():
            ended.set()

        async with Runner(Workflow("w", [("START", slow, last)]), store=store) as runner:
            async for _ in runner.stream(thread_id="t"):
                if listener == "departed":
                    break
                await ended.wait()
        return (await runner.get("t")).status

    assert asyncio.run(asyncio.wait_for(main(), 20)) == "completed"


def test_a_stream_raises_after_the_failed_events(store):
    def broken():
        raise OSError("disk")

    events = []

    async def main():
        async for event in Runner(broken, store=store).stream():
            events.append(event)

    with pytest.raises(NodeFailed):
        asyncio.run(main())
    assert (events[-1].kind, events[-1].data["message"]) == ("failed", "disk")


def test_a_loop_that_ends_withdraws_no_question(graph):
    @node(rerun_on_resume=True)
    async def gate(ctx: Context):
        return await ctx.ask("OK?")

    waits = [0, 30]

    async def slow():
        await asyncio.sleep(waits.pop())

    thread = graph(("START", (gate, slow)))

    async def main():
        async for event in Runner(thread.workflow, store=thread.store).stream(thread_id=thread.id):
            if event.kind == "question":
                return

    asyncio.run(main())
    assert thread.answer("yes").output == "yes"


def takes_a_number(node_input: int, unit: str):
    return f"{node_input} {unit}"


def takes_fields(count: int, unit: str):
    return f"{count} {unit}"


@pytest.mark.parametrize(
    ("first", "unfit", "fit"),
    [
        (takes_a_number, "three", 3),
        (takes_a_number, None, 3),
        ((node(lambda: None, name="beside"), Workflow("inner", [("START", takes_a_number)])), [], 3),
        (node(takes_fields, parameter_binding="node_input"), {"count": 3}, {"count": 3, "unit": "kg"}),
        (node(takes_a_number, parallel_worker=True), [3, "four"], [3]),
    ],
)
def test_an_input_that_a_first_node_cannot_take_begins_no_turn(chain, first, unfit, fit):
    thread = chain(first)
    for turn in (1, 2):
        with pytest.raises(UsageError, match="takes_"):
            thread.run(unfit, state={"unit": "kg"})
        assert thread.run(fit, state={"unit": "kg"}).output in ("3 kg", ["3 kg"])
        assert thread.with_runner(lambda runner: runner.history(thread.id)).run_id == turn


def test_state_that_a_first_node_lacks_begins_no_turn(chain):
    thread = chain(takes_a_number)
    with pytest.raises(UsageError, match="'unit'"):
        thread.with_runner(lambda runner: runner.submit(3, thread_id=thread.id))
    assert thread.with_runner(lambda runner: runner.threads()) == []


def test_threads_that_start_together_keep_their_order_and_one_id_has_one_owner(thread_of):
    @node(rerun_on_resume=True)
    async def wait(ctx, node_input):
        return await ctx.ask("Go on?", timeout=node_input) if node_input != 0 else "done"

    async def main(runner):
        await runner.run(0, thread_id="old")
        given = [("a", 0), ("old", None), ("b", 3600), ("c", None), ("b", 3600)]
        ended = await asyncio.gather(*(runner.run(n, thread_id=name) for name, n in given), return_exceptions=True)
        assert [each.status for each in ended[:4]] == ["completed", "paused", "paused", "paused"]
        assert isinstance(ended[4], ThreadBusy)
        heads = [(each.thread_id, each.head.questions, each.head.wake_at) for each in await runner.threads()]
        assert heads[::-1] == [
            ("old", 1, None),
            ("a", 0, None),
            ("b", 1, pytest.approx(ended[2].wake_at.timestamp(), abs=0.001)),
            ("c", 1, None),
        ]

    thread_of(wait).with_runner(main)
