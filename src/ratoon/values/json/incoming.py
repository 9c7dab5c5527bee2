"""JSON that ratoon gave out, on its way back in: made into what the type's validation takes for the same value.

pydantic does not read all that it writes. A field may go out under one alias and come in under another, and a
computed field only goes out. What a mask or `exclude=True` took away is only in the original, so where that is
known, as a question's payload is, whatever came back unchanged is taken from there.
"""

import datetime as dt
import json
from collections import deque
from contextlib import suppress
from functools import reduce
from operator import getitem
from typing import Any, NamedTuple

from ratoon.errors import UnsupportedValue
from ratoon.values.classes.labels import MASK
from ratoon.values.json.core_schemas import OBJECTS, Keys, Node, computed_keys, keys_of, nodes_in, object_in
from ratoon.values.json.outward import fields_of, has_fields, is_secret, json_key, jsonable

_ANY: Node = {"type": "any"}
_SEQUENCES = ("list", "tuple", "set", "frozenset", "deque", "generator")
_LOSSY = {"bytes": bytes, "datetime": dt.datetime, "time": dt.time, "float": float, "int": int}
"""Types of which JSON may keep less than all: a zone's name, or that a text stands for bytes, NaN or a huge number."""
_JSON_HAS = frozenset({"int_type", "float_type", "bool_type", "string_type", "list_type", "dict_type"})


class Masked(ValueError):
    """Asterisks came in place of a secret whose real value is not at hand."""


def _json_text(data: Any) -> str | None:
    with suppress(TypeError, ValueError, RecursionError):
        if json.loads(text := json.dumps(data)) == data:
            return text
    return None


def with_secrets(sent: Any, original: Any) -> Any:
    """For a value of no declared type. It stays JSON, but for the secrets that came back as they were shown."""
    return Incoming(_ANY).read(sent, original)


class Original(NamedTuple):
    """A value beside the JSON that was shown for it, to find which part of it each part of an edited copy was."""

    value: Any
    shown: Any

    @classmethod
    def of(cls, value: Any) -> "Original | None":
        try:
            return None if value is None else cls(value, jsonable(value))
        except UnsupportedValue:
            return None

    def under(self, key: Any) -> "Original | None":
        """The part that was shown under a key."""
        if not (isinstance(self.shown, dict) and key in self.shown):
            return None
        if has_fields(self.value):
            rules = getattr(type(self.value), "__pydantic_fields__", {})
            held = {getattr(rules.get(k), "serialization_alias", None) or k: v for k, v in self.held.items()}
        else:
            held = self.held if key in self.held else {json_key(k): item for k, item in self.held.items()}
        return Original(held[key], self.shown[key]) if key in held else None

    @property
    def held(self) -> dict[Any, Any]:
        return fields_of(self.value) if has_fields(self.value) else self.value if isinstance(self.value, dict) else {}


class Incoming:
    """Reads for one type. It owns that type's core schema, and the validators made from its parts."""

    def __init__(self, schema: Any) -> None:
        self._schema, nodes = schema, list(nodes_in(schema))
        self._definitions = [each for node in nodes for each in node.get("definitions", ())]
        self._by_ref = {node["ref"]: node for node in nodes if "ref" in node}
        self._keys = {id(node): keys_of(node) for node in nodes if node["type"] in OBJECTS}
        self._validators: dict[int, Any] = {}
        keys = [key for some in self._keys.values() for key in some]
        lax = nodes_in(schema, ("lax-or-strict", "json-or-python"))
        self._is_strict = any(node.get("strict") or node.get("config", {}).get("strict") for node in lax)
        classes = [node for node in nodes if node["type"] in OBJECTS and node["type"] != "typed-dict"]
        named = (name for node in classes for key in keys_of(node) for name in (key.name, key.inward[0][0]))
        self.field_names = frozenset(named)
        """Those of the models and dataclasses in the type, with their aliases."""
        has_secret = any(map(_holds_secret, nodes))
        self.hides = has_secret or any(key.is_excluded or key.has_own_serializer for key in keys)
        self.hides |= any("serialization" in node for node in nodes if node["type"] in ("model", "dataclass"))
        reshaped = any(computed_keys(node) or node["type"] == "json" for node in nodes)
        self.differs = has_secret or reshaped or any(key.is_renamed for key in keys)
        """Whether what is written differs from what is read. If not, there is nothing to do without an original."""

    def read(self, sent: Any, original: Any = None) -> Any:
        """Raises `Masked`."""
        was = Original.of(original)
        return self._read(self._schema, sent, was, ()) if was or self.differs else sent

    def validated(self, validator: Any, data: Any) -> Any:
        """A strict type takes a date as text, or a tuple as a list, only from JSON."""
        try:
            return validator.validate_python(data)
        except ValueError:
            if not self._is_strict or (text := _json_text(data)) is None:
                raise
        return validator.validate_json(text)

    def top_object(self) -> Node | None:
        """The fields of the type itself, if it has any."""
        node: Node | None = self._schema
        while node and node["type"] not in OBJECTS:
            node = self._inner(node)
        return node

    def _read(self, node: Node, sent: Any, was: Original | None, at: tuple[Any, ...]) -> Any:
        kind = node["type"]
        if _holds_secret(node) or kind == "any":
            if was and is_secret(type(was.value)) and _same(sent, was.shown):
                return was.value
            if kind != "any" and type(sent) is str and sent == MASK:
                where = ".".join(map(str, at)) or "it"
                raise Masked(f"{where} is the mask of a secret, not the secret. Send the real value")
        if kind in ("model", "dataclass"):
            return self._instance(node, sent, was, at)
        if kind in ("union", "tagged-union"):
            choices = node["choices"].values() if kind == "tagged-union" else node["choices"]
            options = [each[0] if isinstance(each, tuple) else each for each in choices]
            return self._read(max(options, key=lambda each: self._union_score(each, sent, was)), sent, was, at)
        if kind == "json" and type(sent) is not str:  # It is written parsed, and read as text.
            return _json_text(sent) or sent
        if inner := self._inner(node):
            return self._read(inner, sent, was, at)
        if kind == "any" and not was:
            return sent
        if type(sent) is dict and kind in OBJECTS:
            return self._fields(node, sent, was, at)
        if type(sent) is dict and kind in ("dict", "any"):
            each = node.get("values_schema", _ANY)
            return {k: self._read(each, item, was and was.under(k), (*at, k)) for k, item in sent.items()}
        if type(sent) is list and kind in (*_SEQUENCES, "any"):
            schemas = inner if isinstance(inner := node.get("items_schema", _ANY), list) else [inner]
            return [
                self._read(schemas[min(index, len(schemas) - 1)] if schemas else _ANY, item, old, (*at, index))
                for index, (item, old) in enumerate(zip(sent, _paired(sent, was), strict=True))
            ]
        if was and type(was.value) is _LOSSY.get(kind) and _same(sent, was.shown):
            return was.value
        return sent

    def _inner(self, node: Node) -> Node | None:
        if node["type"] == "definition-ref":
            return self._by_ref.get(node["schema_ref"])
        if node["type"] == "json":
            return None
        inner: Node | None = node.get("schema") or node.get("lax_schema") or node.get("json_schema")
        return inner or next(iter(node.get("steps", ())), None)

    def _union_score(self, node: Node, sent: Any, was: Original | None) -> tuple[int, ...]:
        """How well a member of a union suits what was sent: by its tags, by the keys that it knows, by its class."""
        is_its_class = False
        while inner := None if _holds_secret(node) else self._inner(node):
            is_its_class |= bool(was) and node.get("cls") is type(was and was.value)
            node = inner
        if type(sent) is dict and node["type"] in OBJECTS:
            keys = self._keys[id(node)]
            known = {*computed_keys(node), *(k.outward for k in keys), *(p[0] for k in keys for p in k.inward)}
            tags = [(sent[k.outward], k.schema.get("schema", k.schema)) for k in keys if k.outward in sent]
            fits = all(tag in schema["expected"] for tag, schema in tags if schema["type"] == "literal")
            missing = sum(k.schema["type"] != "default" and not k.is_excluded and not _has(sent, k) for k in keys)
            return int(fits), -len(sent.keys() - known), -missing, is_its_class
        if type(sent) in (dict, list):
            return int(node["type"] in (("dict",) if type(sent) is dict else _SEQUENCES)), 0, 0, 0
        is_its_kind = was and (type(was.value) is _LOSSY.get(node["type"]) or is_its_class)
        return int(bool(is_its_kind or _holds_secret(node))), 0, 0, 0

    def _instance(self, node: Node, sent: Any, was: Original | None, at: tuple[Any, ...]) -> Any:
        if not (was and isinstance(was.value, node["cls"])):
            return self._read(node["schema"], sent, was, at)
        if _same(sent, was.shown):
            return was.value
        if node.get("root_model"):
            return self._read(node["schema"], sent, Original(was.value.root, was.shown), at)
        if type(sent) is not dict or not isinstance(was.shown, dict) or (inner := object_in(node)) is None:
            return sent
        config, held = node.get("config"), was.held
        data, keys = self._fields(inner, sent, was, at), self._keys[id(inner)]
        kept = [
            (key, held[key.name])
            for key in keys
            if key.name in held
            and _is_unchanged(key, sent, was.shown)
            and not self._validates_to(key.schema, config, held[key.name], data, key.inward[0])
        ]
        for key, value in kept:
            data = _with_item_at(data, key.inward[0], value)
        try:
            value = self._validated_mixture(self._validator(node, None), data)
        except ValueError:
            return data  # The whole is validated next, and that error says where this part is.
        for key, old in kept:
            if not self._validates_to(key.schema, config, old, old, []):  # Its validator has been applied once already.
                object.__setattr__(value, key.name, old)
        return value

    def _validated_mixture(self, validator: Any, data: dict[str, Any]) -> Any:
        """JSON with objects in it, which a strict type takes neither as Python nor as JSON."""
        try:
            return self.validated(validator, data)
        except ValueError as error:
            if not hasattr(error, "errors") or any(problem["type"] in _JSON_HAS for problem in error.errors()):
                raise
            return validator.validate_python(data, strict=False)

    def _fields(self, node: Node, sent: dict[Any, Any], was: Original | None, at: tuple[Any, ...]) -> dict[Any, Any]:
        keys = self._keys[id(node)]
        inward = {path[0] for key in keys for path in key.inward}
        # Where one field goes out under the key by which another comes in, only an original tells which is meant.
        taken = {key.outward for key in keys} if was else inward
        data = {k: item for k, item in sent.items() if k in inward or k not in computed_keys(node)}
        moved: list[tuple[list[Any], Any]] = []
        for key in keys:
            # A reader without the class may have shown the field under its name.
            spellings = [key.outward] if was or key.outward not in inward else []
            spellings += [key.name] if was and key.name not in taken | inward else []
            own = next((p for p in key.inward if p[0] in data and not (was and p[0] in taken)), None)
            given = [data.pop(each) for each in spellings if each in data]
            if own and len(own) == 1:
                given = [data.pop(own[0])]
            if given:
                old = was and was.under(key.outward)
                if was and old is None and isinstance(was.shown, dict) and key.outward in was.shown:
                    old = Original(was.held.get(key.name), was.shown[key.outward])
                path = own if own and len(own) == 1 else key.inward[0]
                moved.append((path, self._read(key.schema, given[0], old, (*at, key.outward))))
        if was:
            data = {k: item if k in inward else self._read(_ANY, item, was.under(k), at) for k, item in data.items()}
        for path, item in moved:
            data = _with_item_at(data, path, item)
        return data

    def _validates_to(self, node: Node, config: Any, wanted: Any, data: Any, path: list[Any]) -> bool:
        """Whether a field's own validation makes `wanted` of what `data` has at the path."""
        try:
            return _same(self.validated(self._validator(node, config), reduce(getitem, path, data)), wanted)
        except Exception:  # Nothing is at the path, or a validator looks for the other fields, which are not there.
            return False

    def _validator(self, node: Node, config: Any) -> Any:
        from pydantic_core import SchemaValidator

        if id(node) not in self._validators:
            whole: Any = {"type": "definitions", "schema": node, "definitions": self._definitions}
            self._validators[id(node)] = SchemaValidator(whole, config)
        return self._validators[id(node)]


def _has(sent: dict[Any, Any], key: Keys) -> bool:
    return key.outward in sent or any(path[0] in sent for path in key.inward)


def _is_unchanged(key: Keys, sent: dict[Any, Any], shown: dict[Any, Any]) -> bool:
    given = [sent[k] for k in (key.outward, key.name, *(p[0] for p in key.inward)) if k in sent]
    if key.outward not in shown:
        return not given
    others = [sent[p[0]] for p in key.inward if p[0] in sent and p[0] not in shown]
    return bool(given) and _same([*others, *given][0], shown[key.outward])


def _with_item_at(holder: Any, path: list[Any], item: Any) -> Any:
    """A copy of a dict or list that has the item at an alias's path."""
    if not path:
        return item
    step, *rest = path
    if isinstance(step, str):
        found = holder if type(holder) is dict else {}
        return found | {step: _with_item_at(found.get(step), rest, item)}
    items = list(holder) if type(holder) is list else []
    items += [None] * (max(step + 1, -step) - len(items))
    items[step] = _with_item_at(items[step], rest, item)
    return items


def _same(first: Any, second: Any) -> bool:
    """In Python True is 1, and a time is the same in any zone. In JSON from a browser, 1.0 has become 1."""
    try:
        if isinstance(first, dt.datetime | dt.time) and first.tzinfo != second.tzinfo:
            return False
        return isinstance(first, bool) == isinstance(second, bool) and bool(first == second)
    except (ValueError, AttributeError):  # An array does not say whether it is equal.
        return False


def _paired(sent: list[Any], was: Original | None) -> list[Original | None]:
    """For each item, the one that it was. Items may have been moved, dropped, added and edited."""
    if not (was and isinstance(was.value, list | tuple | deque | set | frozenset) and type(was.shown) is list):
        return [None] * len(sent)
    if isinstance(was.value, set | frozenset):
        olds = [Original(item, jsonable(item)) for item in was.value]
    else:
        olds = list(map(Original, was.value, was.shown))
        if sent == was.shown:
            return [*olds, *[None] * len(sent)][: len(sent)]
    alike: dict[str, list[int]] = {}
    for place, old in enumerate(olds):
        alike.setdefault(_canonical_text(old.shown), []).append(place)
    spellings = list(map(_canonical_text, sent))
    places: dict[int, int] = {}
    unsure: set[int] = set()
    for index, spelling in enumerate(spellings):
        if len(twins := alike.get(spelling, [])) == 1:
            places[index] = twins[0]
        elif index in twins and len(sent) == len(olds):
            places[index] = index
        elif twins:  # Several looked like this, and may differ in what was hidden.
            unsure.add(index)
    free = set(range(len(olds))) - set(places.values())
    edited = [index for index in range(len(sent)) if index not in places and index not in unsure]
    if len(edited) * len(free) <= 100_000:
        shared = {(index, place): _equal_fields(sent[index], olds[place].shown) for index in edited for place in free}
        for index in edited:
            best = _sole_best({place: shared[index, place] for place in free})
            if best is not None and _sole_best({other: shared[other, best] for other in edited}) == index:
                places[index] = best
    if len(sent) == len(olds) and len(edited) == 1 and edited[0] in free and not unsure:
        places.setdefault(edited[0], edited[0])
    return [olds[places[index]] if index in places else None for index in range(len(sent))]


def _canonical_text(shown: Any) -> str:
    if type(shown) is dict:
        return repr(sorted((str(key), _canonical_text(item)) for key, item in shown.items()))
    if type(shown) is list:
        return repr(list(map(_canonical_text, shown)))
    return repr(int(shown) if type(shown) is float and shown.is_integer() else shown)


def _equal_fields(new: Any, old: Any) -> int:
    if type(new) is not dict or type(old) is not dict:
        return 0
    return sum(key in old and _same(item, old[key]) and old[key] != MASK for key, item in new.items())


def _sole_best(scores: dict[int, int]) -> int | None:
    """None if there is a tie."""
    most = max(scores.values(), default=0)
    leaders = [key for key, score in scores.items() if score == most]
    return leaders[0] if most and len(leaders) == 1 else None


def _holds_secret(node: Node) -> bool:
    function = node.get("serialization", {}).get("function")
    return getattr(function, "__name__", "").startswith("_serialize_secret")
