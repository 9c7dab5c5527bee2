"""What ratoon reads of asyncio's private parts. A Python that changes one fails here, and not silently in a run."""

import asyncio
import contextvars
import time

import pytest

from ratoon.asyncio_internals import (
    context_of,
    has_unread_error,
    in_context,
    is_under_timeout,
    ready_callbacks,
    wait_of,
)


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


async def in_event(_):
    await asyncio.Event().wait()


async def in_condition(_):
    async with (condition := asyncio.Condition()):
        await condition.wait()


async def in_future(_):
    await asyncio.get_running_loop().create_future()


async def in_sleep(_):
    await asyncio.sleep(60)


async def in_thread(_):
    await asyncio.to_thread(time.sleep, 0.1)


async def in_shield(children):
    children.append(asyncio.create_task(for_ever()))
    await asyncio.shield(children[0])


async def in_as_completed(_):
    for each in asyncio.as_completed([for_ever()]):
        await each


async def in_generator(_):
    async def items():
        yield await in_sleep(None)

    await anext(items())


async def in_own_context(_):
    await in_context(contextvars.copy_context(), in_lock(None))


WAITS = {
    "futures": [in_task_group, in_wait, in_wait_for, in_shield],
    "gate": [in_lock, in_semaphore, in_own_context],
    "signal": [in_get, in_put, in_join, in_event, in_condition, in_future],
    "work": [in_sleep, in_thread, in_generator],
    "completions": [in_as_completed],
}


@pytest.mark.parametrize(("kind", "wait"), [(kind, wait) for kind, waits in WAITS.items() for wait in waits])
def test_a_waiting_task_shows_what_it_waits_for(kind, wait):
    async def main():
        found, what = wait_of(await begun(wait(children := [])))
        assert found == kind
        assert kind != "futures" or list(what) == children
        assert wait is not in_join or isinstance(what, asyncio.Queue)

    run(main)


def test_a_waiting_task_shows_its_context_and_its_timeout():
    name = contextvars.ContextVar("name")

    async def limited():
        name.set("north")
        async with asyncio.timeout(60):
            await for_ever()

    async def main():
        task = await begun(limited())
        assert context_of(task)[name] == "north"
        assert is_under_timeout(task) and is_under_timeout(await begun(in_wait_for([])))
        assert not is_under_timeout(await begun(in_wait([])))

    run(main)
