"""Takes what a node returns or yields into its call's draft."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import Any, Literal

from ratoon.engine.call import Call
from ratoon.engine.outcome import Outcome
from ratoon.engine.results import Event, Interrupt, NodeOutput, RequestInput
from ratoon.errors import UsageError
from ratoon.graph.targets import routes_of, target_names
from ratoon.ledger.events import StreamEvent
from ratoon.ledger.records import Emitted, Request
from ratoon.ledger.writes import Write, with_updates_stored
from ratoon.state.code_places import Stack
from ratoon.values.answers import expectation
from ratoon.values.codec import NONE, decode
from ratoon.values.conversion import Unfit
from ratoon.values.genai import is_content

RESULTS = (Event, NodeOutput, RequestInput, StreamEvent)


class RequestPending(BaseException):
    """Ends a body that calls a child after it has yielded a RequestInput."""


def collect(call: Call, item: Any) -> None:
    if not isinstance(item, RESULTS):
        if is_content(item):
            emit(call, "message", None, item)
        elif item is not None:
            _output(call, item)
    elif isinstance(item, Event):
        if item.state is not None:
            _write(call, item.state, item._made_at)
        if item.route is not None:
            set_route(call, item.route)
        if item.partial and isinstance(item.message, str):
            _send_token(call, item.message)
        elif item.message is not None:
            emit(call, "message", None, item.message)
        if item.output is not None:
            _output(call, item.output)
    elif isinstance(item, NodeOutput):
        _node_output(call, item)
    elif isinstance(item, RequestInput):
        shown = [item.message, item.payload, item.interrupt_id, *([True] if isinstance(item, Interrupt) else [])]
        call.draft.add_request(request(call, shown, item.response_schema, item.to))
    elif item.kind == "custom" or item.kind == "message":
        emit(call, item.kind, item.name, item.data)
    else:
        raise UsageError(f"{call} gave a {item.kind!r} event. A node makes its own with `StreamEvent.custom`.")


async def collect_all(call: Call, items: Any) -> Any:
    """The same for an async generator."""
    async with aclosing(items):
        async for item in items:
            collect(call, item)


def outcome_of(call: Call) -> Outcome:
    """For a body that has ended."""
    draft = call.draft
    if draft.updates is not None and draft.output is None and call.spec.via is None:
        draft.set_output(call.execution.encoder.encode(draft.updates, "The updates", call))
    if call.scope is None:
        outcome = draft.outcome((), call.record.read_before if call.record else ())
    else:
        if call.spec.schema.whole:
            call.scope.obey_validators()
        writes = handed_back(call, call.scope.writes()) if call.children else call.scope.writes()
        outcome = draft.outcome(writes, reads_to_keep(call, call.scope.keys_read()))
    return outcome if draft.delegate is None else with_output_fitted(call, outcome)


def with_output_fitted(call: Call, outcome: Outcome) -> Outcome:
    """For an output that other calls made: a workflow's, a join's, or that of a child with `use_as_output`."""
    if not call.draft.output_schemas or outcome.output == NONE:
        return outcome
    blob = call.execution.encoder.encode(_fitted(call, decode(outcome.output)), "The output", call)
    return replace(outcome, output=blob, is_derived=False)


def _fitted(call: Call, value: Any) -> Any:
    """An unfit output is the node's own failure, as if it had built the model itself, so a retry may mend it."""
    try:
        for convert in call.draft.output_schemas:
            value = convert(value)
    except Unfit as error:
        raise ValueError(f"Its output does not fit: {error}.") from None
    return value


def reads_to_keep(call: Call, keys: Iterable[str]) -> tuple[str, ...]:
    """Nothing runs beside the root or its unbranched steps, and a graph knows what its steps bind."""
    if call.depth <= 2 and call.start.branch is None and not call.execution.turn.origin:
        return ()
    return tuple(key for key in keys if call.spec.via is None or key not in call.node.binds)


def handed_back(call: Call, writes: Sequence[Write]) -> Sequence[Write]:
    """Nothing runs beside the root, so its record need not repeat a value only to mark it as an update."""
    is_root = call.depth <= 1 and not call.execution.turn.origin
    return writes if is_root else with_updates_stored(writes)


def is_role(name: object) -> bool:
    return isinstance(name, str) and name.isprintable() and bool(name)


def request(call: Call, shown: list[Any], response_schema: Any, to: Any = None) -> Request:
    if to is not None and not is_role(to):
        raise UsageError(
            f'A question at {call} is addressed to {to!r}. `to` is the name of one role, such as "managers".'
        )
    if not isinstance(shown[0], str | None):
        raise UsageError(f"The message of a question at {call} is text. Put other values in `payload=`.")
    blob = call.execution.encoder.encode(shown, "A question", call)
    return Request(blob, *expectation(response_schema, call.path, shown[1]), to)


def set_route(call: Call, route: Any) -> None:
    if (routes := (route,) if type(route) is str else routes_of(route)) is None and route is not None:
        raise UsageError(f"{call} chose the route {route!r}. A route is a str, int, bool or Enum, or a list of them.")
    call.draft.set_routes(routes)


def emit(call: Call, kind: Literal["message", "custom"], name: str | None, data: Any) -> None:
    if not isinstance(name, str | None):
        raise UsageError(f"An event's name is text, but {call} gave {name!r}.")
    blob = call.execution.encoder.encode(data, "An event", call)
    call.execution.on_loop(call.emit, Emitted(call.id, kind, name, blob))


def _send_token(call: Call, text: str) -> None:
    if not call.stopped:
        call.execution.on_loop(call.execution.send_token, call.path, call.start.branch, call.node.name, text, "token")


def _output(call: Call, value: Any) -> None:
    if (draft := call.draft).delegate is not None:
        return
    if draft.output is not None:
        raise UsageError(
            f"{call} gave a second output. A node has one: collect the values in a list, or report "
            "progress with `ctx.emit(name, data)` or `yield Event(message=...)`."
        )
    if draft.output_schemas and value is not None:
        value = _fitted(call, value)
    draft.set_output(call.execution.encoder.encode(value, "The output", call))


def _write(call: Call, updates: Mapping[str, Any], made_at: Stack | dict[str, Stack]) -> None:
    if type(updates) is not dict and not isinstance(updates, Mapping):
        raise UsageError(f"{call} gave {updates!r} as its writes to state. Write a dict of keys and values.")
    write = call.open_scope().__setitem__
    for key, value in updates.items():
        write(key, value, made_at.get(key, ()) if isinstance(made_at, dict) else made_at)


def _node_output(call: Call, result: NodeOutput) -> None:
    if result.updates:
        _write(call, result.updates, result._made_at)
    for event in result.events:
        if not isinstance(event, StreamEvent):
            raise UsageError(f"{call} gave {event!r} as an event. Write `StreamEvent.custom(name, data)`.")
        collect(call, event)
    if result.output is not None or result._outputs_none:
        _output(call, result.output)
    else:
        call.draft.add_updates(result.updates)
    goto, goto_parent = target_names(result.goto), target_names(result.goto_parent)
    if goto is not None and goto_parent is not None:
        raise UsageError(f"{call} has both a goto and a goto_parent. The second ends the graph, so choose one.")
    if goto is not None or goto_parent is not None:
        call.draft.set_gotos(*(None if names is None else tuple(names) for names in (goto, goto_parent)))
    if result.interrupt is not None:
        if not isinstance(result.interrupt, RequestInput):
            raise UsageError(f"The interrupt of {call} is {result.interrupt!r}. Write `RequestInput(message=...)`.")
        collect(call, result.interrupt)
