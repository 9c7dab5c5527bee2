"""A declared node that a thread has run, or waits at, and that the code no longer has."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from ratoon.engine.call import Call
from ratoon.engine.replay import end_run, record_left
from ratoon.ledger.history import Recorded

if TYPE_CHECKING:
    from ratoon.nodes.workflow import Workflow


def check_nodes_exist(workflow: "Workflow", call: Call) -> None:
    """Looks through all subgraphs at once, so that nothing runs before a removal is found."""
    assert call.past is not None
    for record in _gone(workflow, call.past):
        if call.execution.on_divergence == "fail":
            name = _node_of(record)
            end_run(
                call,
                f"{record.path} {'has finished' if record.output else 'is under way'}, but its workflow has no "
                f'node {name!r} now. Resume with the old code, or keep the name: `node(..., name="{name}")`.',
            )
        record.left = True
        record_left(call, (record.id,))


def _gone(workflow: "Workflow", past: Recorded) -> Iterator[Recorded]:
    for record in past.children:
        if record.left or record.refused or not (name := _node_of(record)):
            continue
        if (node := workflow.nodes.get(name)) is None:
            is_waiting = (record.children or record.asked) and not record.failure and not record.cancelled
            if record.has_work or is_waiting:
                yield record
        elif hasattr(node, "graph"):
            yield from _gone(node, record)  # type: ignore[arg-type]


def _node_of(record: Recorded) -> str:
    """The declared node that it is about, if any. An interrupt or a join's timer is named after its node."""
    if record.built_in:
        return record.name.partition(" ")[2]
    return "" if record.via is None else record.name
