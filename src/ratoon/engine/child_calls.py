"""A child that a node's own code calls: its input, its state, and what comes back."""

import asyncio
from collections.abc import Mapping
from typing import Any

from ratoon.engine.attempt import Asked
from ratoon.engine.call import Call, Runnable
from ratoon.engine.children import Children
from ratoon.engine.lifecycle import run_call
from ratoon.engine.replay import children_of, diverge
from ratoon.errors import NodeNotFound, UsageError
from ratoon.ledger.matching import is_given_the_same
from ratoon.state.cells import laid_over
from ratoon.values.codec import NONE, decode
from ratoon.values.json.outward import brief_outward
from ratoon.values.misfit import misfit


def check_may_call(parent: Call, what: str) -> None:
    if not parent.node.rerun_on_resume:
        raise UsageError(
            f"{parent} uses ctx.{what}, so after a pause it must run again from the top. Say so:\n\n"
            f"    @node(rerun_on_resume=True)\n    async def {parent.node.name}(ctx, ...):"
        )
    if parent.requests:
        raise Asked


def named(parent: Call, name: str) -> Runnable:
    """The node of that name in the caller's graph."""
    above = parent.parent
    try:
        while above is not None:
            if node := above.node.find(name):
                return node
            above = above.parent
    except NodeNotFound as error:
        if parent.past and any(record.name == name for record in parent.past.children):
            misfit(error)
        raise
    raise NodeNotFound(f"{parent} calls {name!r} by name, but is in no workflow. Pass the node itself.")


def child_of(parent: Call, node: Runnable, node_input: Any) -> Call:
    """The call, with the state as it is at this moment."""
    execution, scope = parent.execution, parent.state()
    if execution.substitute:
        node = execution.substitute(node)
    call = Call(execution, parent, node, NONE, parent.cells, parent.schema, parent.branch)
    is_mapping = False
    if node_input is not None:
        is_mapping = type(node_input) is dict or (type(node_input) not in _PLAIN and isinstance(node_input, Mapping))
        if not node.takes_input and not (is_mapping and all(type(key) is str for key in node_input)):
            raise UsageError(
                f"{parent} passes {brief_outward(node_input)} to {node.name!r}, which has no node_input parameter, so "
                f"it would be dropped. Write `def {node.name}(node_input)`, or pass a dict of its parameters."
            )
        call.input = execution.encoder.encode(node_input, "The input for {key!r}", parent, node.name)
    if node.binds or node.has_context:
        is_mapping = is_mapping and node.lays_input_over_state
        binds = [key for key in node.binds if key not in node_input] if is_mapping else node.binds
        call.bound, call.seen = scope.shown_to(binds, node.has_context)
        call.cells = laid_over(scope.cells(), decode(call.input), call.depth) if is_mapping else scope.cells()
    if call.reads is not None:
        call.reads.update(node.binds)
    if node.captured is not None:
        call.seen ^= node.captured(parent.node)
    call.began = scope.clock = scope.clock + 1
    return call


_PLAIN = frozenset({str, int, list, tuple})


async def run_child(call: Call, as_output: bool) -> Call:
    parent = call.parent
    assert parent is not None and parent.scope is not None
    if as_output:
        if parent.delegate is not None:
            raise UsageError(f"Node {parent} already has a use_as_output delegate, {parent.delegate}.")
        parent.delegate = call
    scope, children = parent.scope, parent.children or children_of(parent)
    scope.running += 1
    try:
        call = await (_run_once(call, children) if call.run_id else run_call(call, children))
    except BaseException:
        if as_output:
            parent.delegate = None
        raise
    finally:
        scope.running -= 1
    if as_output:
        parent.delegate = call
    elif call.steering and call.steering[1:] != (None, None):
        raise UsageError(
            f"{call} has a goto, but it is a child, not a step of a graph. To let it steer {parent}, write "
            f"`await ctx.run_node({call.node.name}, ..., use_as_output=True)`."
        )
    if call.writes:
        scope.receive(call.began, call.writes)
    return call


def checked_run_id(parent: Call, run_id: Any) -> str:
    if not isinstance(run_id, str) or not run_id or (run_id.isascii() and run_id.isdigit()):
        raise UsageError(
            f"{parent} gives the run_id {run_id!r}. Numbers are the automatic ids, so an explicit one is text "
            f"with a character that is no digit, such as 'item-{run_id}'."
        )
    return str.__str__(run_id)[:]


async def _run_once(call: Call, children: Children) -> Call:
    """An explicit run id names one call. A second use gets the first one's output, and not its writes again."""
    path = call.node.name, str(call.run_id)
    while isinstance(known := children.paths.get(path), asyncio.Lock):
        async with known:
            pass
    if known is not None:
        first, replay = await call.execution.recorded(known), children.replay
        same = is_given_the_same(first, call.input, call.bound)
        if same or not (call.execution.on_divergence == "rerun" or (replay and replay.expects(call))):
            if not same and call.execution.on_divergence == "fail":
                diverge(call, first)
            call.output, call.steering = first.output, first.steering
            return call
    children.paths[path] = lock = asyncio.Lock()
    async with lock:
        try:
            call = await run_call(call, children)
        finally:
            del children.paths[path]
        children.paths[path] = call.id
        return call
