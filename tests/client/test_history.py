"""Listing, reading, following and removing threads."""

import asyncio

import pytest

from ratoon import Context, Runner, ThreadBusy, ThreadNotFound, UsageError, Workflow, node


def write(ctx: Context, node_input):
    ctx.state["seen"] = node_input
    ctx.emit("note", node_input)
    return node_input


@node(rerun_on_resume=True)
async def maybe_ask(ctx: Context, node_input):
    if node_input == "fail":
        raise OSError("down")
    return await ctx.ask("ok?", timeout=1000) if node_input == "ask" else node_input


FLOW = Workflow("w", [("START", write, Workflow("inner", [("START", maybe_ask)]))])


def stored(thread, **options):
    async def collect(runner):
        return [event async for event in runner.events(thread.id, **options)]

    return thread.with_runner(collect)


def test_threads_are_filtered_and_paged(thread_of):
    async def main(runner):
        for name, given in zip("abcd", [1, "ask", 2, 3], strict=True):
            await runner.run(given, thread_id=name)
        filters = [{}, {"status": "completed", "limit": 2}, {"before": "c"}, {"asking": True}, {"workflow": "x"}]
        with pytest.raises(UsageError, match="status"):
            await runner.threads(status="done")
        return ["".join(each.thread_id for each in await runner.threads(**given)) for given in filters]

    assert thread_of(FLOW).with_runner(main) == ["dcba", "dc", "ba", "b", ""]


def test_history_is_the_call_tree_of_a_turn(thread_of):
    def flat(call):
        return [(call.path, call.status, call.output), *(row for child in call.children for row in flat(child))]

    thread = thread_of(FLOW)
    thread.run(1)
    thread.run("ask")
    assert flat(thread.with_runner(lambda runner: runner.history(thread.id))) == [
        ("w@2", "paused", None),
        ("w@2/write@1", "completed", "ask"),
        ("w@2/inner@1", "paused", None),
        ("w@2/inner@1/maybe_ask@1", "paused", None),
        ("w@2/inner@1/maybe_ask@1/$ask@1", "paused", None),
    ]
    assert flat(thread.with_runner(lambda runner: runner.history(thread.id, turn=1)))[0] == ("w@1", "completed", 1)
    with pytest.raises(UsageError, match="turns 1 to 2"):
        thread.with_runner(lambda runner: runner.history(thread.id, turn=3))


def test_stored_events_are_those_that_were_streamed_from_any_seq(thread_of):
    thread = thread_of(FLOW)
    live = thread.events(1)[:-1] + thread.events("ask")[:-1]
    live += thread.events(answers={live[-1].data.id: "yes"})
    for after in range(live[-1].seq + 2):
        assert stored(thread, after=after) == [event for event in live if event.seq > after]


def test_a_follower_that_lags_gets_every_event_before_the_result(thread_of):
    async def main(runner):
        events = []
        async for event in runner.events(thread.id):
            events.append(event)
            if event.kind == "question":
                await runner.resume(thread.id, {event.data.id: "yes"})
        return events

    thread = thread_of(FLOW)
    thread.run("ask")
    assert thread.with_runner(main) == stored(thread)


def test_a_deleted_thread_is_gone_and_its_id_is_free(thread_of):
    thread = thread_of(FLOW)
    thread.run("ask", request_id="r")
    thread.with_runner(lambda runner: runner.delete(thread.id))
    with pytest.raises(ThreadNotFound):
        thread.get()
    assert thread.run(2, request_id="r").output == 2


def test_a_thread_that_is_being_run_is_not_deleted(thread_of):
    async def work(ctx: Context):
        with pytest.raises(ThreadBusy):
            await runners[0].delete(ctx.thread_id)
        return "kept"

    runners, thread = [], thread_of(work)
    assert thread.with_runner(lambda runner: runners.append(runner) or runner.run()).output == "kept"


def test_prune_takes_only_old_threads_that_have_ended(thread_of):
    async def main(runner):
        turns = {"done": 1, "paused": "ask", "failed": "fail", "cancelled": "ask"}
        await asyncio.gather(*(runner.run(v, thread_id=k) for k, v in turns.items()), return_exceptions=True)
        await runner.cancel("cancelled")
        await runner.submit(thread_id="submitted")
        counts = [await runner.prune(3600), await runner.prune(0, workflow="x"), await runner.prune(0)]
        return counts, {each.thread_id for each in await runner.threads()}

    assert thread_of(FLOW).with_runner(main) == ([0, 0, 2], {"paused", "failed", "submitted"})


@pytest.mark.parametrize("deleted_first", [False, True])
def test_prune_gives_the_space_back(tmp_path, deleted_first):
    def size():
        return sum(file.stat().st_size for file in tmp_path.glob("ledger.db*") if file.is_file())

    async def main():
        async with Runner(FLOW, store=tmp_path / "ledger.db") as runner:
            results = [await runner.run("x" * 200_000) for _ in range(5)]
            assert size() > 1_000_000
            for result in results if deleted_first else ():
                await runner.delete(result.thread_id)
            await runner.prune(0)
            assert size() < 200_000

    asyncio.run(main())
