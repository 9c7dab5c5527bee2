"""A node that maps a list over another node."""

import asyncio
from typing import Any

from ratoon.engine.call import Call, Substitute
from ratoon.engine.context import Context
from ratoon.engine.policies.retry import check_count
from ratoon.engine.replay import children_of
from ratoon.errors import UsageError
from ratoon.nodes.base import BaseNode
from ratoon.state.cells import Cells, laid_over
from ratoon.state.schema import Schema
from ratoon.values.codec import decode, encode
from ratoon.values.json.outward import brief_outward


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

    def check_input(self, blob: bytes, cells: Cells, schema: Schema, path: str, substitute: Substitute) -> None:
        worker = substitute(self.worker) if substitute else self.worker
        for number, item in enumerate(_items(blob, path), 1):
            seen = laid_over(cells, item) if isinstance(item, dict) else cells
            worker.check_input(encode(item), seen, schema, f"{path}/{self.name}@{number}", substitute)

    async def start(self, call: Call) -> list[Any]:
        items, ctx = _items(call.input, call), Context(call)
        if self.limit:
            children_of(call).slots = asyncio.Semaphore(self.limit)
        return await asyncio.gather(*(ctx.run_node(self.worker, item, use_sub_branch=True) for item in items))


def _items(blob: bytes, where: object) -> list[Any] | tuple[Any, ...]:
    if not isinstance(items := decode(blob), list | tuple):
        raise UsageError(f"{where} is a parallel worker, so its input is a list, not {brief_outward(items)}.")
    return items
