"""Takes what a node returns or yields into its call."""

from collections import deque
from collections.abc import Mapping
from contextlib import aclosing
from functools import lru_cache
from time import time
from typing import Any

from ratoon.engine.call import Call
from ratoon.errors import UsageError
from ratoon.graph.targets import Event, NodeOutput, RequestInput, routes_of, target_names
from ratoon.ledger import records as r
from ratoon.ledger.events import StreamEvent
from ratoon.ledger.records import Request, Steering
from ratoon.values.answers import expectation
from ratoon.values.fingerprint import fingerprint

_RESULTS = (Event, NodeOutput, RequestInput, StreamEvent)
_NOWHERE = Steering()


def absorb(call: Call, item: Any) -> None:
    if not isinstance(item, _RESULTS):
        if item is not None:
            _output(call, item)
    elif isinstance(item, Event):
        if item.state is not None:
            _write(call, item.state)
        if item.route is not None:
            set_route(call, item.route)
        if item.message is not None:
            emit(call, "message", None, item.message)
        if item.output is not None:
            _output(call, item.output)
    elif isinstance(item, NodeOutput):
        _node_output(call, item)
    elif isinstance(item, RequestInput):
        shown = [item.message, item.payload, item.interrupt_id]
        call.requests = [*call.requests, request(call, shown, item.response_schema)]
    elif item.kind in ("custom", "message"):
        emit(call, item.kind, item.name, item.data)
    else:
        raise UsageError(f"{call} gave a {item.kind!r} event. A node makes its own with `StreamEvent.custom`.")


async def absorb_all(call: Call, items: Any) -> Any:
    """The same for an async generator."""
    async with aclosing(items):
        async for item in items:
            absorb(call, item)


def request(call: Call, shown: list[Any], response_schema: Any) -> Request:
    if not isinstance(shown[0], str | None):
        raise UsageError(f"The message of a question at {call} is text. Put other values in `payload=`.")
    blob = call.execution.encoder.encode(shown, "A question", call)
    return Request(blob, *expectation(response_schema, call.path, shown[1]))


@lru_cache(1024)
def _taking(route: str) -> Steering:
    return Steering((route,))


def set_route(call: Call, route: Any) -> None:
    if type(route) is str and call.steering is None:
        call.steering = _taking(route)
        return
    if (routes := routes_of(route)) is None and route is not None:
        raise UsageError(f"{call} chose the route {route!r}. A route is a str, int, bool or Enum, or a list of them.")
    _, goto, goto_parent = call.steering or _NOWHERE
    call.steering = Steering(routes, goto, goto_parent)


def emit(call: Call, kind: str, name: str | None, data: Any) -> None:
    if not isinstance(name, str | None):
        raise UsageError(f"An event's name is text, but {call} gave {name!r}.")
    blob = call.execution.encoder.encode(data, "An event", call)
    call.execution.on_loop(_record_event, call, kind, name, blob)


def _record_event(call: Call, kind: str, name: str | None, blob: bytes) -> None:
    if call.stopped:
        return
    if call.past and call.echoes is None:
        call.echoes = Echoes(call)
    if not (call.echoes and call.echoes.is_echo(kind, name, blob)):
        call.execution.journal.append((r.EVENT, time(), call.id, kind, name, blob))


class Echoes:
    """The events that a call made before it was cut off. It makes them again as it replays, and they are dropped."""

    def __init__(self, call: Call) -> None:
        assert call.past is not None
        self._call = call
        self._by_data: dict[object, deque[int]] = {}
        self._by_name: dict[object, deque[int]] = {}
        self._heard: set[int] = set()
        self._children = [child for child in reversed(call.past.children) if not child.left]
        for seq, kind, name, blob in call.past.events:
            self._by_data.setdefault((kind, name, fingerprint(blob)), deque()).append(seq)
            self._by_name.setdefault((kind, name), deque()).append(seq)

    def is_echo(self, kind: str, name: str | None, blob: bytes) -> bool:
        if same := self._unheard(self._by_data.get((kind, name, fingerprint(blob)))):
            self._heard.add(same)
            return True
        # Its data may have drifted, as a time does. It is the same event if it stands at the same place.
        alike = self._unheard(self._by_name.get((kind, name)))
        if alike and alike < self._next_child():
            self._heard.add(alike)
            return True
        return False

    def _unheard(self, seqs: deque[int] | None) -> int:
        while seqs and seqs[0] in self._heard:
            seqs.popleft()
        return seqs[0] if seqs else 0

    def _next_child(self) -> int:
        replay = self._call.children and self._call.children.replay
        while self._children and (
            self._children[-1].name == "$request"
            or self._children[-1].left
            or (replay and self._children[-1].id not in replay.matcher.unclaimed)
        ):
            self._children.pop()
        return self._children[-1].id if self._children else 0


def _output(call: Call, value: Any) -> None:
    if call.delegate is not None:
        return
    if call.output is not None:
        raise UsageError(
            f"{call} gave a second output. A node has one: collect the values in a list, or report "
            "progress with `ctx.emit(name, data)` or `yield Event(message=...)`."
        )
    call.output = call.execution.encoder.encode(value, "The output", call)


def _write(call: Call, updates: Mapping[str, Any]) -> None:
    if type(updates) is not dict and not isinstance(updates, Mapping):
        raise UsageError(f"{call} gave {updates!r} as its writes to state. Write a dict of keys and values.")
    write = call.state().__setitem__
    for key, value in updates.items():
        write(key, value)


def _node_output(call: Call, result: NodeOutput) -> None:
    if result.updates:
        _write(call, result.updates)
    for event in result.events:
        if not isinstance(event, StreamEvent):
            raise UsageError(f"{call} gave {event!r} as an event. Write `StreamEvent.custom(name, data)`.")
        absorb(call, event)
    if result.output is not None or result.outputs_none:
        _output(call, result.output)
    else:
        call.updates = (call.updates or {}) | result.updates
    goto, goto_parent = target_names(result.goto), target_names(result.goto_parent)
    if goto is not None and goto_parent is not None:
        raise UsageError(f"{call} has both a goto and a goto_parent. The second ends the graph, so choose one.")
    if goto is not None or goto_parent is not None:
        targets = [None if names is None else tuple(names) for names in (goto, goto_parent)]
        call.steering = Steering((call.steering or _NOWHERE).routes, *targets)
    if result.interrupt is not None:
        if not isinstance(result.interrupt, RequestInput):
            raise UsageError(f"The interrupt of {call} is {result.interrupt!r}. Write `RequestInput(message=...)`.")
        absorb(call, result.interrupt)
