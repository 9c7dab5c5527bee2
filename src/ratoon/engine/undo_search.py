"""Finds the undo of a call that finished in an earlier stretch. The ledger cannot hold a closure.

It replays the nearest call above that is at hand, only as far as the child that leads there, and then that child.
Such a replay starts nothing, and writes to no store.
"""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import product
from weakref import WeakValueDictionary

from ratoon.engine.aside import AsideParent, run_aside
from ratoon.engine.call import Call
from ratoon.engine.execution import Execution
from ratoon.engine.replay_order import patience_for
from ratoon.engine.runnable import CallSpec, Runnable, UndoFunction
from ratoon.errors import NodeNotFound, ReplayDivergence
from ratoon.ledger.recorded import REQUEST, Recorded
from ratoon.ledger.records import Failure, Record
from ratoon.stores.journal import Journal

BY_LABEL: "WeakValueDictionary[str, UndoFunction]" = WeakValueDictionary()
"""The undo functions of this process that hold nothing, so that their name says all about them."""
_SLOWEST_BODY = 30.0


class _Discarding(Journal):
    def append(self, record: Record, at: float | None = None) -> int:
        self.seq = self.committed = self.seq + 1
        return self.seq

    def _enlist(self) -> None:
        """No commit is ever due."""


async def find_undos(
    execution: Execution, known: dict[int, Call], records: Sequence[Recorded]
) -> dict[Recorded, tuple[UndoFunction, CallSpec]]:
    """Each with what its call was given. `known` has the calls that are at hand, by their ids, and gains more."""
    wanted: dict[Recorded, set[int]] = {}
    for record in records:
        while record.id not in known and record.parent:
            wanted.setdefault(record.parent, set()).add(record.id)
            record = record.parent
    for parent in sorted(wanted, key=lambda each: each.id):
        for stage in _stages(parent) if parent.id in known else ():
            if missing := wanted[parent].difference(known):  # To subtract its keys would read them all.
                await _replay(execution, known, stage, missing)
    return {record: _undo_of(record, known) for record in records}


def _undo_of(record: Recorded, known: Mapping[int, Call]) -> tuple[UndoFunction, CallSpec]:
    """After a deploy the replay may not get there. The undo is then found by the graph's names, or by its own."""
    assert record.undoable
    names, above = [], record
    while above.id not in known and above.parent:
        names.append(above.name if above.start.via is not None else "")
        above = above.parent
    spec = known[above.id].spec
    node: Runnable | None = spec.node
    try:
        for name in reversed(names):
            node = node.find(name) if node and node.find else None
    except NodeNotFound:
        node = None
    if undo := (node and node.undo) or BY_LABEL.get(record.undoable.undo):
        return undo, spec
    raise ReplayDivergence(
        f"{record.path} has to be undone by {record.undoable.undo}, but the code no longer leads to a node with that "
        "undo. Put it back, and resume or cancel again. If there is nothing left to undo, write `undo=lambda: None`."
    )


def _stages(record: Recorded) -> Iterator[Recorded]:
    """The record as it stood at each attempt and before each RequestInput, since each may have made other calls."""
    failure = record.retries[-1][1] if record.retries else record.failure or Failure(record.path, "Error", "")
    requests = sum(each.name == REQUEST for each in record.children)
    attempts: list[list[tuple[float | None, Failure]]] = [[(0.0, failure)] * n for n in range(record.retried + 1)]
    fallbacks = [[*attempts[-2], (None, failure)]] if record.retried else []
    for retries, count in product([record.retries, *attempts, *fallbacks], reversed(range(requests + 1))):
        if retries is record.retries or list(retries) != list(record.retries):
            yield record.as_it_stood(retries, count)


async def _replay(execution: Execution, known: dict[int, Call], record: Recorded, missing: set[int]) -> None:
    async def hold_back(call: Call) -> None:
        if call.id != record.id or call.attempt.number > len(record.retries) + 1:
            await search.wait(call, object(), None, pauses=True)

    def note(call: Call) -> None:
        known.setdefault(call.id, call)
        missing.discard(call.id)
        if not missing:
            search.halt(None)

    journal = _Discarding(execution.committer, execution.journal.lease)
    journal.go_on_after(execution.journal.seq)
    search = execution.aside(replace(execution.settings, dry_run=hold_back, worker=None), journal)
    search.on_replayed(note)
    call = known[record.id]
    assert call.parent and record.parent
    parent = AsideParent(search, call.parent.parent, call.parent.spec, record.parent)
    patience = _SLOWEST_BODY + sum(patience_for(each) for each in record.children if each.withdrawn)
    with suppress(TimeoutError):
        async with asyncio.timeout(patience):
            await run_aside(parent, replace(call.spec, node=_bare(call.spec.node)), record)


def _bare(node: Runnable) -> Runnable:
    """Its policies would wait for permits, or for a turn among tools that have long ended."""
    return replace(
        node, outer_policies=(), inner_policies=(), retry=None, on_error=node.on_error and _bare(node.on_error)
    )
