"""A child that a node's own code calls: its input, its state, and what comes back."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from types import FrameType
from typing import Any

from rpds import HashTrieMap

from ratoon.engine.call import BY_NAME, Call
from ratoon.engine.checksums import checksum_of_format_1
from ratoon.engine.divergence import diverge
from ratoon.engine.lifecycle import run_call
from ratoon.engine.outcome import Outcome
from ratoon.engine.outputs import RequestPending
from ratoon.engine.runnable import CallSpec, Runnable
from ratoon.engine.waits import Receiver
from ratoon.errors import NodeNotFound, UsageError
from ratoon.ledger.matching import NOTHING_WRITTEN, group, is_given_the_same
from ratoon.ledger.records import Held
from ratoon.ledger.writes import MEMORY, Write
from ratoon.state.cells import laid_over, with_arguments, without_arguments
from ratoon.values.codec import NONE, decode
from ratoon.values.json.outward import brief_outward
from ratoon.values.misfit import misfit

_NO_MAPPINGS = frozenset({str, int, list, tuple})


@dataclass(frozen=True, slots=True)
class OnlyArguments:
    """An input that no code chose, such as an item of a list. It may bind parameters, but never passes for state."""

    value: Any


class _IsolatedCall(Call):
    def _writes_with(self, below: list[Write]) -> Sequence[Write]:
        return _of_memory(super()._writes_with(below))


def _of_memory(writes: Sequence[Write]) -> list[Write]:
    """Memory is not the caller's, so isolation does not drop what is written to it."""
    return [write for write in writes if write.key.startswith(MEMORY)]


def isolated_around(call: Call) -> Call | None:
    """The nearest call, from this one up, whose writes its caller drops."""
    return next((each for each in (call, *call.ancestors()) if type(each) is _IsolatedCall), None)


def check_may_call(parent: Call, what: str) -> None:
    if not parent.node.rerun_on_resume:
        raise UsageError(
            f"{parent} uses ctx.{what}, so after a pause it must run again from the top. Say so:\n\n"
            f"    @node(rerun_on_resume=True)\n    async def {parent.node.name}(ctx, ...):"
        )
    if parent.draft.requests:
        raise RequestPending


def node_named(parent: Call, name: str) -> Runnable:
    """The node of that name in the caller's graph."""
    if (find := next((above.node.find for above in parent.ancestors() if above.node.find), None)) is None:
        raise NodeNotFound(f"{parent} calls {name!r} by name, but is in no workflow. Pass the node itself.")
    try:
        return find(name)
    except NodeNotFound as error:
        if parent.record and any(record.name == name for record in parent.record.children):
            misfit(error)
        raise


def child_spec(
    parent: Call,
    node: Runnable,
    node_input: Any,
    run_id: str | None,
    branch: str | None,
    has_sub_branch: bool,
    held: Held,
) -> CallSpec:
    """With the state as it is at this moment."""
    execution, blob, is_mapping = parent.execution, NONE, False
    if only_binds := type(node_input) is OnlyArguments:
        node_input = node_input.value
    if node_input is not None:
        kind = type(node_input)
        is_mapping = kind is dict or (kind not in _NO_MAPPINGS and isinstance(node_input, Mapping))
        if not node.takes_input and not (is_mapping and all(type(key) is str for key in node_input)):
            raise UsageError(
                f"{parent} passes {brief_outward(node_input)} to {node.name!r}, which has no node_input parameter, "
                f"so it would be dropped. Write `def {node.name}(node_input)`, or pass a dict of its parameters."
            )
        blob = execution.encoder.encode(node_input, "The input for {key!r}", parent, node.name)
    bound, seen, written = None, 0, NOTHING_WRITTEN
    if node.binds or node.has_context:
        hides, scope = is_mapping and node.lays_input_over_state, parent.open_scope()
        hidden = () if not hides else [key for key in node.fills if key in node_input] if only_binds else node_input
        binds = [key for key in node.binds if key not in hidden] if hides else node.binds
        bound, seen = scope.shown_to(binds, node.has_context)
        cells = without_arguments(scope.cells())
        if node.has_context:
            written = reduce(HashTrieMap.discard, hidden, scope.written) if hidden else scope.written
        if hides and not only_binds:
            cells = laid_over(cells, decode(blob), parent.depth + 1)
        elif is_mapping and any(key in node_input for key in node.fills):
            cells = with_arguments(cells, blob)
        parent.depends_on(*node.binds)
    else:
        cells = without_arguments(parent.spec.cells)
    if parent.record and held and parent.record.children and parent.record.children[0].start.held is None:
        seen ^= checksum_of_format_1(node.holder, getattr(parent.node.source, "func", None))
    if branch is None:
        branch = parent.start.branch
    elif not isinstance(branch, str):
        raise UsageError(f"override_branch is text, but {parent} gives {branch!r}.")
    named = 0 if run_id is None else _checked_run_id(parent, run_id)
    spec = CallSpec(
        node, blob, cells, parent.spec.schema, branch, has_sub_branch, named, None, bound, seen, 0, held, written
    )
    return _as_on_record(parent, spec, node_input) if bound and is_mapping and parent.record else spec


def _as_on_record(parent: Call, spec: CallSpec, mapping: Mapping[str, Any]) -> CallSpec:
    """In format 1 a mapping input hid state from every child, so a call's identity lacks the keys that it has."""
    bound = tuple(entry for entry in spec.bound or () if entry[0] not in mapping)
    if bound == spec.bound or (replay := parent.open_children().replay) is None:
        return spec
    older, expects = replace(spec, bound=bound or None), replay.matcher.expects
    return older if not expects(spec.start(parent.id, 0)) and expects(older.start(parent.id, 0)) else spec


async def run_node(
    parent: Call,
    given: Any,
    node_input: Any,
    references: int,
    called_in: FrameType,
    run_id: str | None,
    branch: str | None,
    has_sub_branch: bool,
    as_output: bool,
    isolated: bool,
) -> Any:
    """See `Context.run_node`. For `references` and `called_in`, see `Holdings.of`."""
    settings, draft = parent.execution.settings, parent.draft
    if not parent.node.rerun_on_resume or draft.requests:
        check_may_call(parent, "run_node")
    if isinstance(given, str):
        parent.depends_on(BY_NAME + given)
        given = node_named(parent, given)
    node = settings.resolve(given)
    held: Held = ()
    if node.holder is not None:
        children = parent.children or parent.open_children()
        holdings = children.holdings or children.open_holdings(parent.node.source)
        held = holdings.of(node.name, node.holder, given, references, called_in)
    node = settings.substitute(node) if settings.substitute else node
    spec = child_spec(parent, node, node_input, run_id, branch, has_sub_branch, held)
    call = (_IsolatedCall if isolated else Call)(parent.execution, parent, spec)
    if as_output:
        if draft.delegate is not None:
            raise UsageError(f"Node {parent} already has a use_as_output delegate, {draft.delegate}.")
        draft.delegate_to(call)
    (scope := parent.open_scope() if parent.scope is None else parent.scope).open_child(call)
    try:
        outcome = await (_run_named(parent, call) if spec.run_id else run_call(call))
    except BaseException:
        scope.close_child(call, ())
        if as_output:
            draft.delegate_to(None)
        raise
    is_stray = not as_output and outcome.steering is not None and outcome.steering.jumps
    if outcome.read:
        scope.read_by_child(outcome.read, spec.cells)
    scope.close_child(call, () if is_stray else _of_memory(outcome.writes) if isolated else outcome.writes)
    if is_stray:
        raise UsageError(
            f"{call} has a goto, but it is a child, not a step of a graph. To let it steer {parent}, write "
            f"`await ctx.run_node({spec.node.name}, ..., use_as_output=True)`."
        )
    if as_output:
        draft.delegate_to(call, outcome)
    return decode(outcome.output)


async def run_built_in(
    parent: Call, node: Runnable, blob: bytes = NONE, seen: int = 0, receiver: Receiver | None = None, held: Held = ()
) -> bytes:
    """The same for a question, a timer or the like. State that came with an answer becomes the parent's."""
    cells = parent.cells if parent.scope is None else parent.scope.cells()
    call = Call(
        parent.execution,
        parent,
        CallSpec(node, blob, cells, parent.spec.schema, parent.start.branch, seen=seen, held=held),
    )
    try:
        outcome = await run_call(call)
    except asyncio.CancelledError:
        if receiver and not parent.stopped:
            receiver.put_back(call)
        raise
    if outcome.writes:
        parent.open_scope().add(outcome.writes)
    return outcome.output


def _checked_run_id(parent: Call, run_id: Any) -> str:
    if not isinstance(run_id, str) or not run_id or (run_id.isascii() and run_id.isdigit()):
        raise UsageError(
            f"{parent} gives the run_id {run_id!r}. Numbers are the automatic ids, so an explicit one is text "
            f"with a character that is no digit, such as 'item-{run_id}'."
        )
    return str.__str__(run_id)[:]


async def _run_named(parent: Call, call: Call) -> Outcome:
    """An explicit run id names one call. A second use gets the first one's output, and not its writes again."""
    execution, children, wanted = call.execution, parent.open_children(), call.spec.start(parent.id, 0)
    async with children.naming(group(wanted)) as named:
        if named:
            first, replay = await execution.recorded(named[-1]), children.replay
            same = is_given_the_same(first, wanted)
            if same or not (execution.on_divergence == "rerun" or (replay and replay.matcher.expects(wanted))):
                if not same and execution.on_divergence == "fail":
                    diverge(execution, parent, wanted, first, call.spec.written)
                return Outcome(first.output or NONE, first.steering)
        outcome = await run_call(call)
        named.append(call.id)
        return outcome
