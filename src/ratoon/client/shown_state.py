"""State on its way out as JSON and back, by the rules that a `state_schema` gives its keys.

State is kept key by key, so no instance of that class exists whose rules `jsonable` could find.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any, TypeVar

from typing_extensions import is_typeddict

from ratoon.errors import UsageError
from ratoon.ledger.events import StreamEvent
from ratoon.ledger.results import RunResult
from ratoon.ledger.tree import CallTree, StateWrite
from ratoon.nodes.base import BaseNode
from ratoon.nodes.walker import plan_of
from ratoon.nodes.workflow import Workflow
from ratoon.state.schema import Schema
from ratoon.values.classes.shapes import shape_of
from ratoon.values.conversion import Converter, Unfit
from ratoon.values.json.core_schemas import keys_of
from ratoon.values.json.outward import has_fields, jsonable, or_why_not

T = TypeVar("T")


class _Rules:
    def __init__(self, cls: Any) -> None:
        self._cls, self._convert = cls, Converter(cls)
        try:
            node = self._convert.incoming.top_object()
        except (TypeError, RuntimeError):  # pydantic cannot read the class, so it has no rules of pydantic's.
            node = None
        self.keys = {key.name: key for key in keys_of(node)} if node else {}
        self.narrowed = {name for name, rule in shape_of(cls).shown.items() if type(rule) is list and name in self.keys}
        """The keys whose objects show nothing that a subclass adds."""
        computed = (node or {}).get("computed_fields") or ()
        self.computed = {each.get("alias") or each["property_name"]: each["property_name"] for each in computed}

    def written(self, state: Mapping[str, Any], name: str) -> dict[str, Any]:
        """One key or computed field. Nothing if its serializer fails, as it may where other keys are not set."""
        holder: Any = {key: value for key, value in state.items() if key in self.keys}
        with suppress(Exception):
            if not is_typeddict(self._cls):
                held, holder = holder, getattr(self._cls, "model_construct", lambda: object.__new__(self._cls))()
                for key, value in held.items():
                    object.__setattr__(holder, key, value)
            options: dict[str, Any] = {"by_alias": True, "warnings": False, "fallback": jsonable, "include": {name}}
            return dict(self._convert.adapter.dump_python(holder, mode="json", **options))
        return {}


_rules: Callable[[Any], _Rules] = lru_cache(256)(_Rules)


def _rules_at(node: BaseNode[Any] | None, path: str) -> Iterator[_Rules]:
    """Those of each declared workflow on a call's path, the outermost first."""
    names = iter(step.partition("@")[0] for step in path.split("/")[1:])
    while isinstance(node, Workflow) and (plan := plan_of(node)):
        if node.state_schema is not None:
            yield _rules(node.state_schema)
        node = plan.nodes.get(next(names, ""))


def shown_state(root: BaseNode[Any], state: Mapping[str, Any], path: str | None = None) -> dict[str, Any]:
    """The whole state or, with a `path`, the keys that the call there wrote."""
    everyones = list(_rules_at(root, path or ""))
    shown: dict[str, Any] = {}
    for name, value in state.items():
        ruling = [(rules, rules.keys[name]) for rules in everyones if name in rules.keys]
        if any(key.is_excluded for _, key in ruling):
            continue
        if serializing := [rules for rules, key in ruling if key.has_own_serializer or name in rules.narrowed]:
            shown |= serializing[0].written(state, name)
        else:
            shown[ruling[0][1].outward if ruling else name] = or_why_not(value)
    for rules in everyones if path is None else ():
        for name in rules.computed.values():
            shown |= rules.written(state, name)
    return shown


def with_shown_state(root: BaseNode[Any] | None, value: T) -> T:
    """A result, an event or a call tree, with the state in it as it may be shown."""
    if root is None:
        return value
    match value:
        case RunResult():
            return replace(value, state=shown_state(root, value.state))
        case StreamEvent(kind="state"):
            return replace(value, data=shown_state(root, value.data, value.path))
        case StreamEvent(kind="result"):
            return replace(value, data=with_shown_state(root, value.data))
        case CallTree():
            writes = [
                StateWrite(key, shown, write.adds)
                for write in value.writes
                for key, shown in shown_state(root, {write.key: write.value}, value.path).items()
            ]
            return replace(value, writes=writes, children=[with_shown_state(root, each) for each in value.children])
    return value


def by_key_name(root: BaseNode[Any], sent: Mapping[str, Any]) -> dict[str, Any]:
    """State from outside, under the keys' own names and without what was computed."""
    rules = next(_rules_at(root, ""), None)
    if rules is None:
        return dict(sent)
    names = {key.outward: name for name, key in rules.keys.items()} | {name: name for name in rules.keys}
    return {names.get(key, key): value for key, value in sent.items() if key not in rules.computed}


def returned_state(
    root: BaseNode[Any], schema: Schema, sent: Mapping[str, Any], state: Mapping[str, Any]
) -> dict[str, Any]:
    """State from somebody who was shown `state`. What that hid is kept, unless it is replaced."""
    shown, writes = by_key_name(root, shown_state(root, state)), by_key_name(root, sent)
    for key in writes.keys() & shown.keys():
        field, new, old = schema.fields.get(key), writes[key], state[key]
        if field and field.reducer:
            continue
        if new == shown[key] and isinstance(new, bool) == isinstance(shown[key], bool):
            writes[key] = old
        elif type(new) in (dict, list):
            is_edit = has_fields(old) and type(new) is type(shown[key]) is dict and new.keys() == shown[key].keys()
            try:
                writes[key] = (field.convert if field else Converter(type(old) if is_edit else Any)).returned(new, old)
            except Unfit as error:
                raise UsageError(f"The value for the state key {key!r} does not fit: {error}.") from None
    return writes
