"""A declared node that a thread has run, or waits at, and that the code no longer has."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from ratoon.core.history import Recorded
from ratoon.runtime.call import Call
from ratoon.runtime.replay import end_run, record_left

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
        if record.left or record.refused:
            continue
        if (node := workflow.nodes.get(_node_of(record))) is None:
            is_waiting = (record.children and not record.failure and not record.cancelled) or record.asked
            if record.has_work or is_waiting:
                yield record
        elif (
            record.children
            and hasattr(node, "graph")
            and all(child.via is not None or child.built_in for child in record.children)
        ):
            yield from _gone(node, record)  # type: ignore[arg-type]


def _node_of(record: Recorded) -> str:
    """An interrupt or a join's timer is named after its node."""
    return record.name.partition(" ")[2] if record.built_in else record.name
