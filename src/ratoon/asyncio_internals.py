"""All that ratoon reads of asyncio's private attributes. tests/test_asyncio_internals.py fails when one goes.

asyncio has no public way to ask what a task waits for, whether its exception was ever read, or whether a loop is idle.
"""

import asyncio
import gc
import inspect
import sys
from collections.abc import Callable, Coroutine, Generator, Iterator
from contextlib import suppress
from contextvars import Context
from functools import partial
from types import AsyncGeneratorType, CoroutineType, FrameType, MethodType, coroutine
from typing import Any, Literal, TypeAlias, TypeVar
from weakref import WeakKeyDictionary, ref

T = TypeVar("T")
Task: TypeAlias = asyncio.Task[Any]

WaitKind: TypeAlias = Literal["work", "futures", "completions", "gate", "signal"]
"""What a task waits for: its own work or I/O; other futures; the next result of `as_completed`; a lock or a
semaphore; or an event, a queue or a bare future, which anybody might set."""

# For a task in one of these functions, what kind of wait that is, and the local variable that says for what.
_WAITS_FOR: dict[str, tuple[WaitKind, str]] = {
    "TaskGroup.__aexit__": ("futures", "self"),
    "TaskGroup._aexit": ("futures", "self"),
    "_wait": ("futures", "fs"),
    "wait_for": ("futures", "fut"),
    "Lock.acquire": ("gate", "self"),
    "Semaphore.acquire": ("gate", "self"),
    "Queue.get": ("signal", "self"),
    "Queue.put": ("signal", "self"),
    "Event.wait": ("signal", "self"),
    "Condition.wait": ("signal", "self"),
}


running_task: Callable[[asyncio.AbstractEventLoop], Any] = (
    asyncio.current_task if sys.version_info >= (3, 12) else asyncio.tasks._current_tasks.get  # type: ignore[attr-defined]
)
"""`asyncio.current_task`, which in Python 3.11 is a Python function around this."""


def start_task(work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
    """It begins on the loop's next turn, even where an eager task factory would run it before it is known."""
    return asyncio.Task(work)


def ready_callbacks(loop: asyncio.AbstractEventLoop) -> object:
    """Something that is true whenever the loop may have other work to do at once."""
    # uvloop does not show its queue, and a task factory may start tasks without queueing them.
    return loop.get_task_factory() not in (None, _guarded_task) or getattr(loop, "_ready", True)


def has_unread_error(task: Task) -> bool:
    """Whether the task ended with an exception that nobody has retrieved."""
    return task.done() and task._log_traceback


def ended_with(task: Task, error: BaseException) -> bool:
    return task.done() and not task.cancelled() and task.exception() is error


def waiter_of(task: Any) -> "asyncio.Future[Any] | None":
    """The future that the task sleeps on."""
    return task._fut_waiter  # type: ignore[no-any-return]


def callbacks_of(future: Any) -> list[tuple[Any, Context]]:
    return future._callbacks or []


def context_of(task: Task) -> Context | None:
    """Python 3.11 shows it only on the callback that will wake the task, so None if it is about to run."""
    callbacks = callbacks_of(waiter) if (waiter := waiter_of(task)) else []
    return next((context for wake, context in callbacks if getattr(wake, "__self__", None) is task), None)


def wait_of(future: Any) -> tuple[WaitKind, Any]:
    """For a task or another future that is not done."""
    if not isinstance(future, asyncio.Task):
        return _behind(future)
    if (waiter := waiter_of(future)) is None or waiter.done():
        return "work", None
    if not (frames := [frame for _, frame in awaits_of(future)]):
        return "futures", ()
    module, name = frames[-1].f_globals.get("__name__", ""), frames[-1].f_code.co_qualname
    if module.startswith("ratoon."):  # The engine's own waits are for calls.
        return "futures", [waiter] if _behind(waiter)[0] == "futures" else ()
    if name in _WAITS_FOR and module.startswith(("asyncio.", "anyio.")):
        kind, variable = _WAITS_FOR[name]
        caller = frames[-2:][0]
        if caller.f_code.co_name == "_wait_for_one":
            return "completions", None
        what = frames[-1].f_locals[variable]
        if kind == "futures":
            return kind, [what] if asyncio.isfuture(what) else list(getattr(what, "_tasks", what))
        # A queue's `join` waits for an event of the queue's.
        return kind, caller.f_locals["self"] if caller.f_code.co_qualname == "Queue.join" else what
    kind, what = _behind(waiter)
    return ("work", None) if kind == "signal" and module.startswith("asyncio.") else (kind, what)


def _behind(future: Any) -> tuple[WaitKind, Any]:
    if isinstance(future, asyncio.Task):
        return "futures", [future]
    if gathered := getattr(future, "_children", None):
        return "futures", gathered
    for callback, _ in callbacks_of(future):
        # `shield` and `run_in_executor` tie the future that they return to another.
        if (name := getattr(callback, "__name__", "")) == "_outer_done_callback":
            return "futures", [inspect.getclosurevars(callback).nonlocals["inner"]]
        if name == "_call_check_cancel":
            return "work", None
    return "signal", future


def awaits_of(task: Task) -> Iterator[tuple[object, FrameType]]:
    """The coroutines and generators that a suspended task is in, from the outermost."""
    inner: Any = task.get_coro()
    inner = inner._inner if type(inner) is _GuardedCoroutine else inner
    while inner is not None:
        if type(inner) is CoroutineType and inner.cr_frame:  # As below, for the usual case.
            yield inner, inner.cr_frame
            inner = inner.cr_await
        elif (kind := next((kind for kind in ("cr", "gi", "ag") if hasattr(inner, f"{kind}_frame")), None)) is None:
            # What wraps a coroutine, or steps an async generator, shows it only to the collector.
            inner = next((each for each in gc.get_referents(inner) if isinstance(each, _STEPPED)), None)
        elif (frame := getattr(inner, f"{kind}_frame")) is None:
            return
        else:
            yield inner, frame
            is_driver = frame.f_code is in_context.__code__
            inner = frame.f_locals["body"] if is_driver else getattr(inner, _NEXT[kind])


_STEPPED = (CoroutineType, AsyncGeneratorType)
_NEXT = {"cr": "cr_await", "gi": "gi_yieldfrom", "ag": "ag_await"}


def timed_wait_of(task: Task) -> "tuple[float, asyncio.Future[Any] | None]":
    """If the task is in `asyncio.wait` with a timeout: that, and the future that the timeout sets."""
    waiter = waiter_of(task)
    if waiter is None or waiter.done() or hasattr(waiter, "_children"):
        return 0.0, None
    for _, frame in awaits_of(task):
        if frame.f_code.co_qualname == "_wait" and (timeout := frame.f_locals.get("timeout")) is not None:
            return timeout, waiter
    return 0.0, None


def is_under_timeout(task: Task) -> bool:
    """Whether it is inside `asyncio.timeout`, or waits in `wait_for` or `wait` with one."""
    return bool(_timers_of(task))


def stop_timeouts(task: Task) -> Callable[[], None]:
    """Stops the timeouts around what the task awaits, and returns what starts them again with the time that is left."""
    loop, timers = task.get_loop(), _timers_of(task)
    for callback, _ in callbacks_of(task):  # On Python 3.11 `wait_for` waits in one task for another.
        for waiter in callback.args if isinstance(callback, partial) else ():
            waiting = (
                (getattr(wake, "__self__", None) for wake, _ in callbacks_of(waiter))
                if asyncio.isfuture(waiter)
                else ()
            )
            timers += [timer for each in waiting if isinstance(each, asyncio.Task) for timer in _timers_of(each)]
    left = [(set_deadline, when - loop.time()) for when, set_deadline in timers]
    for set_deadline, _ in left:
        set_deadline(None)

    def restart() -> None:
        for set_deadline, seconds in left:
            with suppress(RuntimeError, AssertionError):  # Its block has ended.
                set_deadline(loop.time() + seconds)

    return restart


_moved: "WeakKeyDictionary[asyncio.Future[Any], Any]" = WeakKeyDictionary()
"""By the future that it sets, the timer that has taken the place of the one that `wait_for` made."""


def _timers_of(task: Task) -> list[tuple[float, Callable[[float | None], None]]]:
    """Each deadline that the innermost body has set, with a function that moves it."""
    timers: list[tuple[float, Callable[[float | None], None]]] = []
    for awaitable, frame in awaits_of(task):
        if frame.f_code is in_context.__code__:
            timers.clear()
        elif frame.f_globals.get("__name__") == "asyncio.tasks" and (timer := frame.f_locals.get("timeout_handle")):
            if timer := _moved.get(waiter := frame.f_locals["waiter"], timer):
                # uvloop makes a timer that is due at once a plain callback.
                timers += [(timer.when(), partial(_move, waiter, timer))] if hasattr(timer, "when") else []
        else:
            held = gc.get_referents(awaitable)  # A `with` keeps its `__aexit__` on the frame's stack.
            for each in {id(it): it for it in (it.__self__ if type(it) is MethodType else it for it in held)}.values():
                if type(each) is asyncio.Timeout and (when := each.when()) is not None and not each.expired():
                    timers += [(when, each.reschedule)] if each._timeout_handler else []  # type: ignore[attr-defined]
    return timers


def _move(waiter: "asyncio.Future[Any]", timer: asyncio.TimerHandle, when: float | None) -> None:
    timer.cancel()
    _moved[waiter] = None if when is None else waiter.get_loop().call_at(when, _expire, ref(waiter))


def _expire(waiter: "ref[asyncio.Future[Any]]") -> None:
    if (future := waiter()) and not future.done():
        future.set_result(None)


@coroutine
def in_context(context: Context, body: Any) -> Generator[Any, Any, Any]:
    """Awaits a coroutine with context variables of its own, as a task would, at a tenth of a task's cost."""
    loop: Any = asyncio.get_running_loop()
    step, value = body.send, None
    try:
        while True:
            if (factory := getattr(loop, "_task_factory", False)) is None:  # `_step_guarded`, for the usual case.
                loop._task_factory = _guarded_task
                try:
                    waiter = context.run(step, value)
                finally:
                    loop._task_factory = None if loop._task_factory is _guarded_task else loop._task_factory
            elif factory is _guarded_task:  # It is inside another body.
                waiter = context.run(step, value)
            else:
                waiter = context.run(_step_guarded, loop, step, value)
            try:
                step, value = body.send, (yield waiter)
            except GeneratorExit:
                body.close()
                raise
            except BaseException as error:
                step, value = body.throw, error
    except StopIteration as end:
        return end.value
    except TaskExit as carrier:
        raise carrier.__cause__ or carrier from None
    finally:
        value = None  # An error that is thrown in would keep itself alive through this frame.


_EAGER_CODE = getattr(getattr(asyncio, "eager_task_factory", None), "__code__", False)


class TaskExit(Exception):
    """Stands for the `SystemExit` of a task that a node started, which asyncio would raise out of the event loop."""


def _step_guarded(loop: Any, step: Callable[[Any], Any], value: Any) -> Any:
    """The loop has ratoon's task factory only while a node's code runs, so nobody else's tasks are touched."""
    if getattr(theirs := loop.get_task_factory(), "func", theirs) is _guarded_task:
        return step(value)
    loop.set_task_factory(ours := _guarding(theirs) if theirs else _guarded_task)
    try:
        return step(value)
    finally:
        value = None  # As in `in_context`.
        if loop.get_task_factory() is ours:
            loop.set_task_factory(theirs)


def _guarding(theirs: Any) -> Any:
    """anyio knows an eager factory by its code, and must then start its own tasks late. So ours is one too."""
    if getattr(theirs, "__code__", None) is not _EAGER_CODE:
        return partial(_guarded_task, factory=theirs)
    make = theirs.__closure__[0].cell_contents

    def guarded(work: Any, *, loop: asyncio.AbstractEventLoop, **options: Any) -> Any:
        return _guarded_task(loop, work, lambda loop, work: make(work, loop=loop, **options))

    ours = vars(asyncio)["create_eager_task_factory"](guarded)
    ours.func = _guarded_task
    return ours


def _guarded_task(loop: asyncio.AbstractEventLoop, work: Any, factory: Any = None, **options: Any) -> Any:
    if type(work) is CoroutineType:  # What a method of `ctx` returns needs no guard.
        work = _GuardedCoroutine(loop, work)
    return factory(loop, work, **options) if factory else asyncio.Task(work, loop=loop, **options)


class _GuardedCoroutine(Coroutine[Any, Any, Any]):
    """Not an `async def` around it, which would never start it if the task were cancelled at once."""

    __slots__ = ("_inner", "_loop")

    def __init__(self, loop: Any, inner: Any) -> None:
        self._loop, self._inner = loop, inner

    def send(self, value: Any) -> Any:
        loop = self._loop
        if is_usual := getattr(loop, "_task_factory", False) is None:  # As in `in_context`.
            loop._task_factory = _guarded_task
        try:
            return self._inner.send(value) if is_usual else _step_guarded(loop, self._inner.send, value)
        except SystemExit as error:
            raise TaskExit(f"A task called sys.exit({error.code!r}).") from error
        finally:
            if is_usual and loop._task_factory is _guarded_task:
                loop._task_factory = None

    def throw(self, thrown: Any, *_: Any) -> Any:
        try:
            return _step_guarded(self._loop, self._inner.throw, thrown)
        except SystemExit as error:
            raise TaskExit(f"A task called sys.exit({error.code!r}).") from error
        finally:
            thrown = None  # As in `in_context`.

    def close(self) -> None:
        self._inner.close()

    def __await__(self) -> Generator[Any, None, Any]:
        return self._inner.__await__()  # type: ignore[no-any-return]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)  # asyncio and anyio look into a task's coroutine.
