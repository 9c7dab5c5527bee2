"""What a parent's own code is doing between its calls.

A *lane* is a task that runs that code: the body, or one that the body started, as with `gather`. A parent may pause,
or be said to have left its recorded path, only when its lanes are at rest: none is about to make another call.
"""

import asyncio
import gc
import logging
import os
from collections.abc import Callable, Collection, Coroutine, Iterable
from contextvars import Context, ContextVar
from dataclasses import dataclass, field
from types import FunctionType, ModuleType
from typing import Any, Protocol

from ratoon.asyncio_internals import (
    Task,
    awaits_of,
    callbacks_of,
    context_of,
    is_under_timeout,
    stop_timeouts,
    wait_of,
)

lane_owner: ContextVar[int] = ContextVar("lane_owner", default=0)
"""The `id` of the call whose body runs here. The tasks that it starts inherit it."""
_QUIET_TURNS = 10
_BENEFIT_OF_DOUBT = 2.0
"""How long a lane is waited for when nothing shows whether it works, or waits for a call that waits for a person."""
_LOG_AFTER = _SLOW_LANE = 10.0
_OPAQUE = (type, ModuleType, FunctionType, asyncio.Future)
_log = logging.getLogger("ratoon")


class Parent(Protocol):
    id: int
    task: Task
    stopped: bool


@dataclass
class Survey:
    busy: Task | None = None
    """A lane that does something other than a call: a sleep, or I/O."""
    is_in_doubt: bool = False
    gates: list[tuple[Task, Any]] = field(default_factory=list)
    """The lanes that wait for a lock or a semaphore, each with that."""
    seen: set[Any] = field(default_factory=set)


class Lanes:
    """Owns the count of what one attempt's lanes have done, by which it tells when they have stopped."""

    def __init__(
        self,
        parent: Parent,
        in_calls: Callable[[], Iterable[Task]],
        can_be_read: bool,
        fail: Callable[[BaseException], None],
    ) -> None:
        self._fail = fail
        self._parent, self._in_calls, self._can_be_read = parent, in_calls, can_be_read
        self.activity = 0
        self._standing: dict[Task, Callable[[], None] | None] = {}
        self.survey = _NOTHING_SEEN
        """The last one."""

    def note_activity(self) -> None:
        self.activity += 1

    async def stand_still(self, released: "asyncio.Future[None]") -> None:
        """For a lane whose call is kept waiting for other lanes. Its own timeouts do not run out over that."""
        lane: Any = asyncio.current_task()
        self._standing[lane] = None
        try:
            await released
        finally:
            if restart := self._standing.pop(lane):
                restart()

    def _let_timers_run(self, run: bool) -> None:
        for lane, restart in self._standing.items():
            if run and restart:
                restart()
            self._standing[lane] = None if run else restart or stop_timeouts(lane)

    def watch(self, watcher: Coroutine[Any, Any, None]) -> "asyncio.Task[None]":
        """Nobody awaits a watcher, so an error in one ends the run, which would otherwise hang."""
        task = asyncio.Task(watcher, context=Context())  # In the parent's context it would pass for a busy lane.
        task.add_done_callback(lambda _: task.cancelled() or ((error := task.exception()) and self._fail(error)))
        return task

    async def at_rest(
        self,
        matters: Callable[[], bool],
        until: float = 0.0,
        is_working: Callable[[], bool] = bool,
        by_timeout: bool = False,
        *,
        insists: bool = True,
        slow_lanes: bool = False,
    ) -> bool:
        """Waits until the lanes have made all the calls that they are about to. False if that ceases to matter.

        Lanes that the body awaits are waited for as long as they are busy, or without `insists` like the others:
        up to the loop's time `until`, since those may never end. With `slow_lanes` any busy lane gets ten seconds.
        With `by_timeout` a lane under a timeout counts as busy until then too.
        """
        loop, quiet, activity = asyncio.get_running_loop(), 0, self.activity
        since, has_logged = loop.time(), False
        while matters():
            if activity != self.activity:
                activity, quiet, since = self.activity, 0, loop.time()
            if quiet < _QUIET_TURNS:
                quiet += 1
                await asyncio.sleep(0)
                continue
            waited = loop.time() - since
            if is_working():
                self._let_timers_run(False)
            else:
                found = self.survey = self._survey()
                if found.busy and insists:
                    if waited > _LOG_AFTER and not has_logged:
                        has_logged = True
                        _log.warning(
                            "%s waits for its lane %s, which is busy outside any call.",
                            self._parent,
                            _named(found.busy),
                        )
                elif not (
                    (insists and found.is_in_doubt and waited < _BENEFIT_OF_DOUBT)
                    or (loop.time() < until and self._may_go_on(found, by_timeout))
                    or (slow_lanes and waited < _SLOW_LANE and self._has_busy_task())
                ):
                    return True
                self._let_timers_run(by_timeout and self.survey.busy is None)
            quiet = 0
            await asyncio.sleep(min(0.002 + waited / 20, 0.05))
        return False

    def _may_go_on(self, found: Survey, by_timeout: bool) -> bool:
        if found.busy or found.is_in_doubt or not self._can_be_read:
            return True
        tasks = [each for each in found.seen if isinstance(each, asyncio.Task) and not each.done()]
        if by_timeout and any(map(is_under_timeout, tasks)):
            return True
        return self._has_busy_task()

    def _has_busy_task(self) -> bool:
        self.survey = self._survey(with_unawaited=True)
        return self.survey.busy is not None

    def _survey(self, *, with_unawaited: bool = False) -> Survey:
        found, in_calls = Survey(), set(self._in_calls())
        if not self._can_be_read:
            return found
        signals = self._follow([self._parent.task, *(self._own_tasks() if with_unawaited else ())], in_calls, found)
        if signals and not found.busy:
            made, waiting = _made_by(found.seen), {lane for lane, _ in signals} - in_calls
            own = {id(signal) for _, signal in signals} & made
            setters = [task for task in self._own_tasks() if own & _made_by([task], or_given=True)] if own else []
            if own and waiting.issuperset(setters) and in_calls <= found.seen:
                found.busy = signals[0][0]  # No lane can reach it, so a thread or a callback is to set it.
            elif own:
                signals += self._follow(setters, in_calls, found)
                made = _made_by(found.seen)
            foreign = next((lane for lane, signal in signals if id(signal) not in made), None)
            # A library that started the tasks of some calls may well be waiting for those.
            if foreign and all(lane in found.seen or id(lane) in made for lane in in_calls):
                found.busy = found.busy or foreign
            found.is_in_doubt = bool(foreign) or not all(isinstance(signal, asyncio.Queue) for _, signal in signals)
        return found

    def _follow(self, futures: list[Any], in_calls: Collection[Task], found: Survey) -> list[tuple[Task, Any]]:
        """Returns the lanes that wait for a signal, each with that."""
        signals: list[tuple[Task, Any]] = []
        lane = self._parent.task
        for future in futures:
            if future in found.seen or future.done():
                continue
            found.seen.add(future)
            lane = future if isinstance(future, asyncio.Task) else lane
            kind, what = ("futures", ()) if future in in_calls else wait_of(future)
            if kind == "work":
                found.busy = lane
                break
            if kind == "futures":
                futures += what
            elif kind == "completions":
                futures += filter(_is_in_as_completed, self._own_tasks())
            else:
                (found.gates if kind == "gate" else signals).append((lane, what))
        return signals

    def _own_tasks(self) -> list[Task]:
        contexts = ((task, context_of(task)) for task in asyncio.all_tasks())
        return [task for task, context in contexts if context and context.get(lane_owner) == id(self._parent)]


_NOTHING_SEEN = Survey()


def _is_in_as_completed(task: Task) -> bool:
    return any("completion" in getattr(callback, "__name__", "") for callback, _ in callbacks_of(task))


def _made_by(lanes: Iterable[Any], *, or_given: bool = False) -> set[int]:
    """The ids of what the lanes' own functions keep in local variables, or a little way inside those."""
    things: list[Any] = []
    for lane in lanes:
        for _, frame in awaits_of(lane) if isinstance(lane, asyncio.Task) else ():
            code = frame.f_code
            if not _is_library(frame.f_globals.get("__name__", ""), code.co_filename):
                given = {*code.co_freevars, *code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]}
                things += [value for name, value in frame.f_locals.items() if or_given or name not in given]
    found = set(map(id, things))
    for _ in range(2):
        things = gc.get_referents(*(each for each in things if not isinstance(each, _OPAQUE)))
        found.update(map(id, things))
    return found


def _is_library(module: str, file: str) -> bool:
    return module.startswith(("asyncio.", "ratoon.")) or f"{os.sep}site-packages{os.sep}" in file


def _named(lane: Task) -> str:
    frames = [frame for _, frame in awaits_of(lane)]
    own = [each for each in frames if not _is_library(each.f_globals.get("__name__", ""), each.f_code.co_filename)]
    if not (last := next(reversed(own or frames), None)):
        return lane.get_name()
    return f"{last.f_code.co_qualname} ({os.path.basename(last.f_code.co_filename)}:{last.f_lineno})"
