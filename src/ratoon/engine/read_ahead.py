"""Which large values a call may look into. From a store on a server they are read before it starts.

Decoding cannot await. A value that is missed here is still read when it is used, but the event loop waits for that.
"""

from collections.abc import Iterator

from ratoon.engine.call import Call
from ratoon.ledger.recorded import Recorded
from ratoon.ledger.writes import ARGUMENTS, Write


def values_for_body(call: Call) -> Iterator[bytes | None]:
    """A graph sees to its own."""
    node = call.node
    if node.name[0] == "$" or (node.find and not node.outer_policies):
        return
    if node.takes_input or node.outer_policies:  # A cache's key rests on it.
        yield call.spec.input
    yield from values_in_state(call, None if node.has_context else (*node.binds, ARGUMENTS))
    for child in call.record.children if call.record else ():
        yield from (child.start.input, child.output, *(write.blob for write in child.writes))


def values_in_state(call: Call, keys: tuple[str, ...] | None = None) -> Iterator[bytes]:
    """Without what reducers add up, which is read with the thread."""
    cells = call.cells
    return (cell.blob for cell in (cells.values() if keys is None else map(cells.get, keys)) if type(cell) is Write)


def values_that_meet(graph: Recorded) -> Iterator[bytes | None]:
    """The outputs of a graph's steps that no single step has taken over: those at joins and at the ends."""
    vias = [step.start.via for step in graph.children]
    taken = {via for via in vias if type(via) is int}.difference(*(via for via in vias if type(via) is tuple))
    return (step.output for step in graph.children if step.id not in taken)
