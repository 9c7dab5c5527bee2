"""A thread as the JSON that `ratoon export` writes, and back.

People check the file in, so it must mean the same after a formatter has sorted its keys or respelled its numbers.
"""

import json
import math
import os
from base64 import b64decode, b64encode
from collections.abc import Callable, Sequence
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Any

from msgpack import ExtType

from ratoon.errors import UsageError
from ratoon.ledger.records import STATUSES, Failure, Steering
from ratoon.testing.masking import Masks
from ratoon.testing.past import PastCall, PastThread, PastTurn, PastWrite
from ratoon.values.packing import BIG_INT, pack, unpack

VERSION = 1
_EXACT = 2**53
"""JavaScript's tools round a larger int."""
_VALUES, _WRITES, _FAILURES = ("input", "output"), ("writes", "state", "memory"), ("failure", "fell_back_from")
_LEFT_OUT = frozenset({"parent", "usage", "seconds"})
_DIGESTS = frozenset({"given_state", "held"})


def exported(past: PastThread) -> str:
    masks = Masks()
    for turn in past.turns:
        masks.note(dict(turn.labels))
        for each in (turn, *turn.calls()):
            for blob in filter(None, (getattr(each, name, None) for name in _VALUES)):
                masks.note(unpack(blob))
            for failure in filter(None, (getattr(each, name, None) for name in _FAILURES)):
                masks.note(failure.message)
            for write in (write for name in _WRITES for write in getattr(each, name, ())):
                masks.note(unpack(write.value), write.key, write.is_hidden)
    turns = list(map((writer := _Writer(masks)).record, past.turns))
    if masks.has_masked:  # A digest of a secret would let somebody test guesses, and would not fit its mask.
        writer.drop_digests()
    head = {"ratoon_export": VERSION, "thread_id": past.thread_id, "workflow": past.workflow}
    whole = {**head, "is_masked": masks.has_masked, "turns": turns, "key_orders": writer.key_orders()}
    return json.dumps(whole, ensure_ascii=False, indent=1)


def _defaults(cls: type) -> dict[str, Any]:
    made = {each.name: each.default_factory for each in fields(cls)}
    return {each.name: each.default if (make := made[each.name]) is MISSING else make() for each in fields(cls)}


_DEFAULTS = {cls: _defaults(cls) for cls in (PastTurn, PastCall)}


class _Writer:
    def __init__(self, masks: Masks) -> None:
        self._masks = masks
        self._orders: dict[frozenset[str], list[str]] = {}
        self._records: list[dict[str, Any]] = []

    def record(self, record: PastTurn | PastCall) -> dict[str, Any]:
        made = {}
        for name, default in _DEFAULTS[type(record)].items():
            value = getattr(record, name)
            if name not in _LEFT_OUT and value != default and not (default == () and value == []):
                made[name] = self._field(name, value)
        self._records.append(made)
        return made

    def drop_digests(self) -> None:
        for record in self._records:
            for name in _DIGESTS:
                record.pop(name, None)

    def key_orders(self) -> list[list[str]]:
        return [keys for keys in self._orders.values() if len(keys) > 1]

    def _field(self, name: str, value: Any) -> Any:
        if name in _VALUES:
            return self._json(self._masks.value(unpack(value)))
        if name in _WRITES:
            return list(map(self._write, value))
        if name in _FAILURES:
            return value._replace(message=self._masks.text(value.message), traceback="")._asdict()
        if name == "given_state":
            return {key: self._json(self._masks.value(unpack(mark), key)) for key, mark in value.items()}
        if name == "labels":
            return self._masks.value(value)
        if name in ("path", "branch", "user"):
            return self._masks.text(value)
        if name == "root":
            return self.record(value)
        return list(map(self.record, value)) if name == "children" else value

    def _write(self, write: PastWrite) -> dict[str, Any]:
        value = self._json(self._masks.value(unpack(write.value), write.key, write.is_hidden))
        usual = PastWrite._field_defaults
        flags = {name: flag for name in ("adds", "updates", "is_own") if (flag := getattr(write, name)) != usual[name]}
        return {"key": write.key, "value": value, **flags}

    def _json(self, tree: Any) -> Any:
        kind = type(tree)
        if kind is list:
            return list(map(self._json, tree))
        if kind is dict:
            is_plain = all(type(key) is str and key[:1] != "$" for key in tree)
            if is_plain and self._orders.setdefault(frozenset(tree), list(tree)) == list(tree):
                return {key: self._json(item) for key, item in tree.items()}
            return {"$pairs": [[self._json(key), self._json(item)] for key, item in tree.items()]}
        if kind is ExtType and tree.code == BIG_INT:
            return {"$int": hex(int.from_bytes(tree.data, signed=True))}
        if kind is ExtType:
            return {"$type": [tree.code, tree.data.decode()]}
        if kind is bytes:
            return {"$bytes": b64encode(tree).decode()}
        if kind is int and abs(tree) > _EXACT:
            return {"$int": hex(tree)}
        if kind is float and (not math.isfinite(tree) or tree.is_integer()):
            return {"$float": repr(tree)}
        return tree


def read_export(path: str | os.PathLike[str]) -> PastThread:
    try:
        whole = json.loads(Path(path).read_bytes())  # Given bytes, it finds the encoding and drops a BOM.
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from None
    except ValueError as error:
        raise UsageError(f"{path} is no JSON: {error}. Write it again with `ratoon export`.") from None
    if not isinstance(whole, dict) or type(version := whole.get("ratoon_export")) is not int:
        raise UsageError(f"{path} is not what `ratoon export` writes: it has no whole number under 'ratoon_export'.")
    if version > VERSION:
        raise UsageError(f"{path} was exported by a newer ratoon. Upgrade ratoon.")
    try:
        reader = _Reader(whole["key_orders"])
        turns = [PastTurn(**reader.fields(each)) for each in whole["turns"]]
        if not turns or any(turn.status not in STATUSES for turn in turns):
            raise ValueError("it has no turns, or one with an unknown status")
        return PastThread(whole["thread_id"], whole["workflow"], turns, whole["is_masked"])
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise UsageError(
            f"{path} is damaged: {type(error).__name__}: {error}. Write it again with `ratoon export`."
        ) from None


class _Reader:
    def __init__(self, key_orders: Sequence[list[str]]) -> None:
        self._orders = {frozenset(keys): keys for keys in key_orders}
        self._marked: dict[str, Callable[[Any], Any]] = {
            "$pairs": lambda pairs: {self._tree(key): self._tree(item) for key, item in pairs},
            "$int": lambda text: int(text, 0),
            "$type": lambda tag: ExtType(tag[0], tag[1].encode()),
            "$bytes": b64decode,
            "$float": float,
        }

    def fields(self, record: dict[str, Any]) -> dict[str, Any]:
        return {name: self._field(name, value) for name, value in record.items()}

    def _call(self, record: dict[str, Any]) -> PastCall:
        call = PastCall(**self.fields(record))
        for child in call.children:
            child.parent = call
        return call

    def _field(self, name: str, value: Any) -> Any:
        if name in _VALUES:
            return pack(self._tree(value))
        if name in _WRITES:
            return [PastWrite(**each | {"value": pack(self._tree(each["value"]))}) for each in value]
        if name in _FAILURES:
            return Failure(**value)
        if name == "given_state":
            return {key: pack(self._tree(mark)) for key, mark in value.items()}
        if name == "steering":
            return Steering(*(each if each is None else tuple(each) for each in value))
        if name == "held":
            return tuple(map(tuple, value))
        if name == "root":
            return self._call(value)
        return list(map(self._call, value)) if name == "children" else value

    def _tree(self, value: Any) -> Any:
        if type(value) is list:
            return list(map(self._tree, value))
        if type(value) is not dict:
            return value
        if len(value) == 1 and (read := self._marked.get(key := next(iter(value)))):
            return read(value[key])
        return {key: self._tree(value[key]) for key in self._orders.get(frozenset(value), value)}
