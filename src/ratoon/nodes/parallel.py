"""A node that maps a list over another node."""

import asyncio
from typing import Any

from ratoon.core.errors import UsageError
from ratoon.core.fingerprint import brief
from ratoon.core.values import decode
from ratoon.nodes.base import BaseNode
from ratoon.runtime.call import Call
from ratoon.runtime.context import Context
from ratoon.runtime.replay import children_of
from ratoon.runtime.retry import check_count


class ParallelWorker(BaseNode[list[Any]]):
    """Each item is a child of its own, so retries and timeouts are per item and a resume repeats none."""

    def __init__(self, worker: BaseNode[Any], limit: int | None) -> None:
        super().__init__(worker.name, description=worker.description, rerun_on_resume=True)
        self.worker, self.limit, self.binds = worker, limit, worker.binds

    @classmethod
    def checked(cls, worker: BaseNode[Any], parallel_worker: Any, limit: int | None) -> "ParallelWorker":
        if parallel_worker is not True:
            raise UsageError(f"{worker.name!r} needs parallel_worker=True, not {parallel_worker!r}, to map a list.")
        check_count("max_parallel_workers", limit, optional=True)
        return cls(worker, limit)

    @property
    def input_type(self) -> Any:
        return list[self.worker.input_type]  # type: ignore[name-defined]

    async def start(self, call: Call) -> list[Any]:
        items, ctx = decode(call.input), Context(call)
        if not isinstance(items, list | tuple):
            raise UsageError(f"{call} is a parallel worker, so its input is a list, not {brief(items)}.")
        if self.limit:
            children_of(call).slots = asyncio.Semaphore(self.limit)
        return await asyncio.gather(*(ctx.run_node(self.worker, item, use_sub_branch=True) for item in items))
