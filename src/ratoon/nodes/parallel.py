"""`parallel_worker`: maps a list over a node."""

import asyncio
from collections import deque
from collections.abc import Set
from dataclasses import replace
from typing import Any

from ratoon.engine.call import Call
from ratoon.engine.child_calls import OnlyArguments
from ratoon.engine.context import Context
from ratoon.engine.execution import Settings
from ratoon.engine.runnable import CallSpec, Runnable, check_first
from ratoon.errors import UsageError
from ratoon.state.cells import with_arguments
from ratoon.values.codec import decode, encode
from ratoon.values.json.outward import brief_outward


def for_each_item(worker: Runnable, limit: int | None) -> Runnable:
    """Each item is a child of its own, so retries and timeouts are per item and a resume repeats none."""

    async def body(call: Call) -> list[Any]:
        items, run = _items(call.spec.input, call), Context(call).run_node
        call.open_children().limit(limit)
        calls: Any = (run(worker, OnlyArguments(item), use_sub_branch=True) for item in items)
        return await asyncio.gather(*calls)

    def check_input(spec: CallSpec, path: str, settings: Settings) -> None:
        for number, item in enumerate(_items(spec.input, path), 1):
            cells = with_arguments(spec.cells, encode(item)) if isinstance(item, dict) else spec.cells
            check_first(
                worker, replace(spec, input=encode(item), cells=cells), f"{path}/{worker.name}@{number}", settings
            )

    return Runnable(
        worker.name, body, worker.source, rerun_on_resume=True, has_context=True, binds=worker.binds,
        check_input=check_input,
    )  # fmt: skip


def _items(blob: bytes, where: object) -> list[Any] | tuple[Any, ...]:
    """Any other value is one item, unless it may as well have been meant as none or as several."""
    if (items := decode(blob)) is None or isinstance(items, Set | deque) or getattr(items, "ndim", None):
        raise UsageError(f"{where} is a parallel worker, so its input is a list, not {brief_outward(items)}.")
    return items if isinstance(items, list | tuple) else [items]
