"""Runs threads as they come due, also one that this code cannot replay and one that kills workers.

Finding those threads is the worker's job.
"""

import asyncio
import logging
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from time import time
from typing import Any

from ratoon.agents.agent import for_one_item
from ratoon.client.runner import Runner
from ratoon.engine.execution import Execution, WorkerState
from ratoon.engine.policies.retry import check_count
from ratoon.engine.program import Program
from ratoon.engine.queued_inputs import begin_queued
from ratoon.engine.turn import CannotReplay, TurnRun
from ratoon.errors import Damaged, LimitExceeded, RatoonError, StoreError, ThreadBusy, ThreadNotFound, UsageError
from ratoon.ledger.failures import failure_of
from ratoon.ledger.recorded import Turn
from ratoon.ledger.records import Finished, Origin, Status, StatusChanged, from_row
from ratoon.nodes.base import BaseNode, queued_nodes, timeout_of
from ratoon.nodes.programs import schema_under
from ratoon.state.schema import OPEN, Schema
from ratoon.stores.journal import Journal, owning
from ratoon.stores.protocol import Store
from ratoon.workers.remote_calls import end_if_overdue, on_its_queue, waited, workflow_of

log = logging.getLogger("ratoon")
DEFAULT_QUEUE = "default"
_IN_PLACE = 1.0
"""For a longer wait a thread is unloaded, and costs nothing until it is due."""
_SUSPECT, _TO_BLAME = 2, 5
"""After so many restarts in a row with no call finished, a thread runs apart from other suspects, and then fails."""
_LONGEST_REASON = 1000


class Dispatcher:
    """Owns the runners of a worker, and the task of each thread that it runs."""

    def __init__(
        self,
        workflows: Iterable[Any],
        store: Store,
        *,
        concurrency: int,
        queues: Iterable[str] | None,
        **runner_options: Any,
    ) -> None:
        """With `queues`, it is part of a fleet and serves those. Without, every node runs in place."""
        check_count("concurrency", concurrency)
        self.state = WorkerState()
        self.runners: dict[str, Runner] = {}
        """One for each workflow, by name."""
        for workflow in workflows:
            runner = Runner(workflow, store=store, **runner_options)
            if self.runners.setdefault(runner.workflow.name, runner).workflow is not runner.workflow:
                raise UsageError(f"The app has two workflows named {runner.workflow.name!r}. Rename one.")
        self.served = dict(self.runners) if queues is None or DEFAULT_QUEUE in queues else {}
        for queue in queues or ():
            if not (nodes := _nodes_of(queue)) and queue != DEFAULT_QUEUE:
                raise UsageError(f"The app has no node with queue={queue!r}.")
            for node in nodes:
                self.served[workflow_of(node)] = Runner(for_one_item(node), store=store, **runner_options)
        substitute = None if queues is None else on_its_queue
        for runner in {*self.runners.values(), *self.served.values()}:
            runner._configure(
                longest_wait=_IN_PLACE, worker=self.state, substitute=substitute, schema_for=self._schema_for
            )
        self._slots = asyncio.Semaphore(concurrency)
        self._running: set[asyncio.Task[bool]] = set()

    def start(self, workflow: str, thread_id: str) -> "asyncio.Task[bool]":
        """The task says whether the thread has another input queued, which waits its turn like any other work."""
        task = asyncio.create_task(self._run(self.served[workflow], thread_id))
        self._running.add(task)
        task.add_done_callback(self._running.remove)
        return task

    async def finish(self, grace: float) -> None:
        """Starts no more calls. Those that outlast `grace` are cancelled, and run again where their threads go on."""
        self.state.stop()
        if self._running:
            await asyncio.wait(list(self._running), timeout=grace)
        for task in self._running:
            task.cancel()
        await asyncio.gather(*self._running, return_exceptions=True)

    def _schema_for(self, origin: Origin) -> Schema:
        home = self.runners.get(origin.names[0])
        schema = schema_under(home.workflow, home._program.schema, origin.names) if home else OPEN
        if lacking := [key for key in origin.reducers if not (key in schema.fields and schema.fields[key].reducer)]:
            raise UsageError(
                f"A call under {origin.prefix} was sent to this queue, but the worker's app has no workflow there "
                f"with a reducer for {lacking[0]!r}. Run the same app on every queue, and declare the workflow in it."
            )
        return schema

    async def _run(self, runner: Runner, thread_id: str) -> bool:
        async with self._slots:
            try:
                with suppress(ThreadBusy, ThreadNotFound):  # Its owner sees to it, or it was deleted.
                    while not self.state.is_stopping:
                        async with owning(runner._committer, thread_id) as journal:
                            was_between_turns = journal.thread.is_between_turns
                            status = await _wake(runner._program, journal, self.state)
                        if status:
                            log.info("Thread %r %s.", thread_id, status)
                        if not (was_between_turns and journal.head.turn != journal.thread.head.turn):
                            return status in ("completed", "cancelled") and journal.left_queue
            except CannotReplay as error:
                log.warning("Thread %r is left for a worker with other code. %s", thread_id, error)
            except StoreError as error:
                log.warning("Thread %r stopped, and will go on later. %s", thread_id, error)
            except RatoonError as error:
                log.warning("Thread %r failed: %r", thread_id, str(error))
            except (Exception, SystemExit):
                log.exception("Thread %r was cut off.", thread_id)
        return False


def _nodes_of(queue: str) -> list[BaseNode[Any]]:
    named: dict[str, BaseNode[Any]] = {}
    for node in queued_nodes(queue):
        if named.setdefault(node.name, node) is not node:
            raise UsageError(f"The app has two nodes named {node.name!r} with queue={queue!r}. Rename one.")
    return list(named.values())


async def _wake(program: Program, journal: Journal, worker: WorkerState) -> Status | None:
    """Runs it to its next pause or end. One that has failed is left for a person. A queued input is only begun.

    Raises `CannotReplay` once it has set the thread aside for a worker with other code.
    """
    with ExitStack() as stack:
        thread = journal.thread
        if not (thread.is_under_way or thread.is_between_turns) or worker.name in thread.head.tried_by:
            return None
        if await end_if_overdue(journal, timeout_of(program.root.source)):
            return "failed"
        try:
            if thread.is_between_turns:
                await begin_queued(program, journal)
                return None
            state = await program.load_owned(journal)
        except Exception as error:
            if isinstance(error, StoreError) and not isinstance(error, Damaged):
                raise  # The store is out of reach, which says nothing about the thread.
            _set_aside(journal, worker, error)
            raise CannotReplay(str(error)) from error
        turn = state.loaded.turn
        if turn.restarts >= _SUSPECT:
            stack.enter_context(await _quarantined(worker, journal))
        if worker.is_stopping:
            return None
        journal.append(StatusChanged(turn.id, "running"))
        execution = Execution(program, journal, state.loaded, turn.on_divergence, None, waited(thread))
        if turn.restarts >= _TO_BLAME:
            deadly = LimitExceeded(
                f"The thread {thread.thread_id!r} was cut off {turn.restarts} times in a row before any call "
                "finished, so it seems to kill its workers. Mend that, and resume it."
            )
            execution.writer.fail(failure_of(deadly, turn.name))
            raise deadly
        before = _standing(turn)
        try:
            return (await TurnRun(program, execution, state).run()).status
        except CannotReplay as error:
            for record in before:
                journal.append(record)
            _set_aside(journal, worker, error)
            raise
        except asyncio.CancelledError:
            if worker.is_stopping:  # The worker's grace ran out. That is no crash, and must not count as one.
                execution.writer.pause(0.0)
            raise


def _standing(turn: Turn) -> list[StatusChanged]:
    """Records that put the turn back as it stands now. The pause is there so that the try counts as no crash."""
    pause = StatusChanged(turn.id, "paused", wake_at=turn.wake_at.timestamp() if turn.wake_at else None)
    if turn.status == "paused":
        return [pause]
    return [pause, StatusChanged(turn.id, "running", on_divergence=turn.on_divergence)]


def _set_aside(journal: Journal, worker: WorkerState, error: Exception) -> None:
    """It stays due, but only for the workers that have not tried it."""
    thread, now = journal.thread, journal.head
    # A database takes neither a NUL nor half a surrogate pair as text.
    reason = "".join(each if each.isprintable() else " " for each in str(error)[:_LONGEST_REASON])
    journal.summarise(
        thread.head._replace(
            questions=max(thread.head.questions, now.questions),
            tokens=now.tokens,
            wake_at=thread.head.wake_at if thread.status == "running" or thread.is_due(time()) else 0.0,
            misfit=reason,
            tried_by=f"{thread.head.tried_by} {worker.name}".lstrip(),
        )
    )


async def _quarantined(worker: WorkerState, journal: Journal) -> ExitStack:
    """Only until one of its calls finishes, or a long innocent thread would hold up all the other suspects."""
    await worker.quarantine.acquire()
    stay = ExitStack()
    stay.callback(worker.quarantine.release)
    journal.on_commit(lambda rows: stay.close() if any(type(from_row(row)) is Finished for row in rows) else None)
    return stay
