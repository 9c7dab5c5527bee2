"""What ratoon reads of asyncio's private parts. A Python that changes one fails here, and not silently in a run."""

import asyncio

import pytest

from ratoon.asyncio_internals import _WAITS_FOR, has_unread_error, ready_callbacks
from ratoon.engine.outputs import collect_all


def run(main):
    """On asyncio's own loop, whatever `--loop` says."""
    with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
        return runner.run(main())


async def begun(work):
    """A task that has run as far as it can."""
    task = asyncio.create_task(work)
    for _ in range(5):
        await asyncio.sleep(0)
    return task


async def for_ever():
    await asyncio.Event().wait()


async def fail():
    raise ValueError("no stock")


def test_an_error_is_unread_until_it_is_awaited_or_asked_for():
    async def main():
        awaited, asked = await begun(fail()), await begun(fail())
        assert awaited._log_traceback is True
        assert has_unread_error(awaited) and has_unread_error(asked)
        with pytest.raises(ValueError, match="no stock"):
            await awaited
        asked.exception()
        assert not has_unread_error(awaited) and not has_unread_error(asked)

    run(main)


def test_a_task_that_runs_returns_or_is_cancelled_has_no_unread_error():
    async def main():
        running, returned, cancelled = [await begun(each) for each in (for_ever(), asyncio.sleep(0), for_ever())]
        cancelled.cancel()
        await asyncio.wait([returned, cancelled])
        assert not any(map(has_unread_error, (running, returned, cancelled)))

    run(main)


def test_ready_callbacks_is_true_only_while_the_loop_has_other_work():
    async def main():
        loop = asyncio.get_running_loop()
        ready = ready_callbacks(loop)  # Asked for once and kept, so the loop must keep its queue too.
        assert ready is loop._ready
        for _ in range(2):
            assert not ready
            other = asyncio.create_task(asyncio.sleep(0))
            assert ready
            await other

    run(main)


def test_a_loop_with_a_task_factory_always_counts_as_having_work():
    async def main():
        loop = asyncio.get_running_loop()
        loop.set_task_factory(lambda loop, work, **options: asyncio.Task(work, loop=loop, **options))
        assert not loop._ready
        assert ready_callbacks(loop)

    run(main)


def test_uvloop_always_counts_as_having_work():
    loop = pytest.importorskip("uvloop").new_event_loop()
    try:
        assert ready_callbacks(loop)
    finally:
        loop.close()


def test_a_task_shows_the_future_that_it_waits_for():
    async def main():
        future = asyncio.get_running_loop().create_future()

        async def wait():
            await future

        assert (await begun(wait()))._fut_waiter is future
        assert asyncio.current_task()._fut_waiter is None

    run(main)


def test_a_task_in_gather_shows_the_tasks_that_it_gathers():
    async def main():
        children = [await begun(for_ever()), await begun(for_ever())]

        async def gather():
            await asyncio.gather(*children)

        assert list((await begun(gather()))._fut_waiter._children) == children

    run(main)


async def in_task_group(children):
    async with asyncio.TaskGroup() as group:
        children.append(group.create_task(for_ever()))


async def in_wait(children):
    children.append(asyncio.create_task(for_ever()))
    await asyncio.wait(children)


async def in_wait_for(children):
    children.append(asyncio.create_task(for_ever()))
    await asyncio.wait_for(children[0], 60)


async def in_lock(_):
    async with (lock := asyncio.Lock()), lock:
        pass


async def in_semaphore(_):
    async with asyncio.Semaphore(0):
        pass


async def in_get(_):
    await asyncio.Queue().get()


async def in_put(_):
    (queue := asyncio.Queue(1)).put_nowait("first")
    await queue.put("second")


async def in_join(_):
    (queue := asyncio.Queue()).put_nowait("first")
    await queue.join()


WAITS = {
    in_task_group: {"TaskGroup.__aexit__", "TaskGroup._aexit"},  # Which one depends on the version of Python.
    in_wait: {"_wait"},
    in_wait_for: {"wait_for"},
    in_lock: {"Lock.acquire"},
    in_semaphore: {"Semaphore.acquire"},
    in_get: {"Queue.get"},
    in_put: {"Queue.put"},
    in_join: {"Queue.join"},
}


def frames_of(task):
    frames, inner = [], task.get_coro()
    while hasattr(inner, "cr_frame"):
        frames.append(inner.cr_frame)
        inner = inner.cr_await
    return frames


@pytest.mark.parametrize("wait", WAITS)
def test_a_waiting_task_stands_in_a_known_frame_that_leads_to_the_tasks_it_waits_for(wait):
    async def main():
        frames = frames_of(await begun(wait(children := [])))
        frame = frames[-2 if wait is in_join else -1]  # Queue.join leaves the waiting to an Event.
        assert frame.f_globals["__name__"].startswith("asyncio.")
        assert frame.f_code.co_qualname in WAITS[wait]
        variable = _WAITS_FOR[frame.f_code.co_qualname]
        held = frame.f_locals[variable] if variable else ()
        held = held._tasks if wait is in_task_group else [held] if wait is in_wait_for else held
        assert list(held) == children

    run(main)


def test_every_known_frame_is_tried():
    assert set().union(*WAITS.values()) >= _WAITS_FOR.keys()


def test_the_frame_that_runs_a_generator_node_holds_the_generator():
    assert collect_all.__code__.co_name == "collect_all"
    assert "items" in collect_all.__code__.co_varnames
