from collections import OrderedDict, defaultdict, deque
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import pytest
from pydantic import BaseModel, RootModel

from ratoon import LimitExceeded, register_type
from ratoon.values.codec import MAX_DEPTH, decode, encode
from ratoon.values.copies import copy_of, unchanged


@dataclass
class Box:
    item: Any

    @cached_property
    def described(self):
        return repr(self.item)


@dataclass(slots=True)
class Slotted:
    item: Any


class Pair(NamedTuple):
    item: Any


class Model(BaseModel, extra="allow"):
    item: Any = None
    _secret: Any = None


def with_secret(item):
    model = Model()
    model._secret = item
    return model


HOLDERS = {
    "list": (lambda item: [item], lambda held: held[0]),
    "many lists": (lambda item: [[0]] * 30 + [[item]], lambda held: held[-1][0]),
    "many rows": (lambda item: [{"a": 0}] * 30 + [{"a": item}], lambda held: held[-1]["a"]),
    "tuple": (lambda item: (item,), lambda held: held[0]),
    "deque": (lambda item: deque([item], 3), lambda held: held[0]),
    "OrderedDict": (lambda item: OrderedDict(a=item), lambda held: held["a"]),
    "defaultdict": (lambda item: defaultdict(list, a=item), lambda held: held["a"]),
    "dataclass": (Box, lambda held: held.item),
    "slots": (Slotted, lambda held: held.item),
    "NamedTuple": (Pair, lambda held: held.item),
    "model": (lambda item: Model(item=item), lambda held: held.item),
    "extra field": (lambda item: Model(more=item), lambda held: held.more),
    "private attribute": (with_secret, lambda held: held._secret),
    "RootModel": (RootModel[Any], lambda held: held.root),
}
holders = pytest.mark.parametrize(("hold", "take"), HOLDERS.values(), ids=HOLDERS)


@holders
def test_a_change_to_a_copy_is_seen_and_reaches_nothing_else(hold, take):
    original = [hold([1])] * 2
    stored, copy = encode(original), copy_of(original)
    assert encode(copy) == stored and unchanged(copy, original)
    take(copy[0]).append(2)
    assert not unchanged(copy, original)
    assert encode(original) == stored and take(copy[1]) == [1]


@holders
@pytest.mark.parametrize(
    ("before", "after"),
    [(1, True), (0.0, -0.0), ({1: 0}, {True: 0}), ({"a": 1, "b": 2}, {"b": 2, "a": 1}), ({1}, {1.0})],
)
def test_a_change_that_equality_misses_is_seen(hold, take, before, after):
    assert not unchanged(hold(after), hold(before))


def test_a_change_is_seen_among_many_items_that_share_nothing():
    rows = [{"id": 1000 + at, "name": f"row {at}", "scores": [0.0, float("nan")]} for at in range(40)]
    other = decode(encode(rows))
    assert unchanged(other, rows)
    other[20]["scores"][0] = -0.0
    assert not unchanged(other, rows)
    assert not unchanged([[1, 2], []] * 20, [[1], [2]] * 20)


@pytest.mark.parametrize(("key", "value"), [("flag", True), ("zero", -0.0), ("name", b"x"), ("tags", (1,))])
def test_a_change_is_seen_among_many_items_of_several_types(key, value):
    rows = [{"id": 1000 + at, "flag": 1, "zero": 0.0, "name": f"row {at}", "tags": [1]} for at in range(200)]
    other = decode(encode(rows))
    assert unchanged(other, rows)
    other[150][key] = value
    assert not unchanged(other, rows) and not unchanged(rows, other)


def test_a_copy_of_the_attributes_of_many_objects_shares_nothing():
    boxes = [Box([]) for _ in range(40)]
    copy_of([vars(box) for box in boxes])[3]["item"].append(1)
    assert boxes[3].item == []


def test_a_cached_property_is_no_change():
    original = Box([1])
    copy = copy_of(original)
    assert copy.described and unchanged(copy, original)


@dataclass(eq=False)
class Ticket:
    notes: list[str]


def test_a_key_that_can_change_is_copied():
    original = {Ticket([]): 1}
    next(iter(copy_of(original))).notes.append("seen")
    assert next(iter(original)).notes == []


@pytest.mark.parametrize("kind", [list, tuple])
def test_a_value_without_end_is_refused_and_not_copied(kind):
    value = kind()
    for _ in range(60):
        value = kind([value, value])
    with pytest.raises(LimitExceeded, match="larger than"):
        copy_of(value)


def test_a_value_that_contains_itself_is_refused():
    box = Box(None)
    box.item = (box,)
    with pytest.raises(LimitExceeded, match="contains itself"):
        copy_of(box)


def test_the_deepest_value_is_copied_and_compared():
    value = [1]
    for _ in range(MAX_DEPTH - 1):
        value = (value,)
    copy = copy_of(value)
    assert encode(copy) == encode(value) and unchanged(copy, value)


def test_a_registration_holds_for_a_class_that_was_copied_before():
    @dataclass
    class Word:
        text: str

    assert copy_of(Word("a")) == Word("a")
    register_type(Word, lambda word: word.text.upper(), Word)
    assert copy_of(Word("a")) == Word("A")
