"""Runs the threads of an app's workflows as they come due. What finds those threads is somebody else's job."""

import asyncio
import logging
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ratoon.client.runner import Runner
from ratoon.engine.execution import WorkerState
from ratoon.engine.policies.retry import check_count
from ratoon.engine.turn import CannotReplay
from ratoon.errors import RatoonError, StoreError, ThreadBusy, ThreadNotFound, UsageError
from ratoon.ledger.records import Origin
from ratoon.nodes.base import BaseNode, copy_of_node, policies_of, queued_nodes
from ratoon.nodes.programs import schema_under
from ratoon.state.schema import OPEN, Schema
from ratoon.stores.protocol import Store
from ratoon.workers.remote_calls import on_its_queue, workflow_of
from ratoon.workers.waking import wake

log = logging.getLogger("ratoon")
DEFAULT_QUEUE = "default"
_IN_PLACE = 1.0
"""For a longer wait a thread is unloaded, and costs nothing until it is due."""


class Crew:
    def __init__(
        self,
        workflows: Iterable[Any],
        store: Store,
        *,
        concurrency: int,
        queues: Iterable[str] | None = None,
        **runner_options: Any,
    ) -> None:
        """With `queues`, it is part of a fleet and serves those. Without, every node runs in place."""
        check_count("concurrency", concurrency)
        self.store, self.shift = store, WorkerState()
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
            self.served |= {workflow_of(node): Runner(_one_item(node), store=store, **runner_options) for node in nodes}
        for runner in {*self.runners.values(), *self.served.values()}:
            substitute = None if queues is None else on_its_queue
            runner._program = replace(
                runner._program,
                longest_wait=_IN_PLACE,
                worker=self.shift,
                substitute=substitute,
                schema_for=self._schema_for,
            )
        self._slots = asyncio.Semaphore(concurrency)
        self._running: set[asyncio.Task[None]] = set()

    def start(self, workflow: str, thread_id: str) -> "asyncio.Task[None]":
        task = asyncio.create_task(self._run(self.served[workflow], thread_id))
        self._running.add(task)
        task.add_done_callback(self._running.remove)
        return task

    def wind_down(self) -> None:
        """From now on no new call starts. Each thread is let go once its calls in flight have finished."""
        self.shift.stop()

    async def finish(self, grace: float) -> None:
        """Calls that take longer than `grace` are cancelled, and run again wherever their threads go on."""
        self.wind_down()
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

    async def _run(self, runner: Runner, thread_id: str) -> None:
        async with self._slots:
            try:
                with suppress(ThreadBusy, ThreadNotFound):  # Its owner sees to it, or it was deleted.
                    if self.shift.is_stopping:
                        return
                    if status := await wake(runner._program, runner._committer, thread_id, self.shift):
                        log.info("Thread %r %s.", thread_id, status)
            except CannotReplay as error:
                log.warning("Thread %r is left for a worker with other code. %s", thread_id, error)
            except StoreError as error:
                log.warning("Thread %r stopped, and will go on later. %s", thread_id, error)
            except RatoonError as error:
                log.warning("Thread %r failed: %r", thread_id, str(error))
            except (Exception, SystemExit):
                log.exception("Thread %r was cut off.", thread_id)


def _nodes_of(queue: str) -> list[BaseNode[Any]]:
    named: dict[str, BaseNode[Any]] = {}
    for node in queued_nodes(queue):
        if named.setdefault(node.name, node) is not node:
            raise UsageError(f"The app has two nodes named {node.name!r} with queue={queue!r}. Rename one.")
    return list(named.values())


def _one_item(node: BaseNode[Any]) -> BaseNode[Any]:
    """A parallel worker's list is split where it is called, so its queue gets the items one by one."""
    return copy_of_node(node, replace(policies_of(node), parallel_worker=False))
