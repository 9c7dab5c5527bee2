"""A value beside the JSON that was shown for it, to find which part of it each part of an edited copy was."""

import datetime as dt
from collections import deque
from typing import Any, NamedTuple

from ratoon.errors import UnsupportedValue
from ratoon.values.json.outward import fields_of, has_fields, json_key, jsonable

MASK = "*" * 10
"""What pydantic writes for a secret."""


class Original(NamedTuple):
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


def same(first: Any, second: Any) -> bool:
    """In Python True is 1, and a time is the same in any zone. In JSON from a browser, 1.0 has become 1."""
    try:
        if isinstance(first, dt.datetime | dt.time) and first.tzinfo != second.tzinfo:
            return False
        return isinstance(first, bool) == isinstance(second, bool) and bool(first == second)
    except (ValueError, AttributeError):  # An array does not say whether it is equal.
        return False


def paired(sent: list[Any], was: Original | None) -> list[Original | None]:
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
        alike.setdefault(_spelling(old.shown), []).append(place)
    spellings = list(map(_spelling, sent))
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
        shared = {(index, place): _shared(sent[index], olds[place].shown) for index in edited for place in free}
        for index in edited:
            best = _best({place: shared[index, place] for place in free})
            if best is not None and _best({other: shared[other, best] for other in edited}) == index:
                places[index] = best
    if len(sent) == len(olds) and len(edited) == 1 and edited[0] in free and not unsure:
        places.setdefault(edited[0], edited[0])
    return [olds[places[index]] if index in places else None for index in range(len(sent))]


def _spelling(shown: Any) -> str:
    if type(shown) is dict:
        return repr(sorted((str(key), _spelling(item)) for key, item in shown.items()))
    if type(shown) is list:
        return repr(list(map(_spelling, shown)))
    return repr(int(shown) if type(shown) is float and shown.is_integer() else shown)


def _shared(new: Any, old: Any) -> int:
    if type(new) is not dict or type(old) is not dict:
        return 0
    return sum(key in old and same(item, old[key]) and old[key] != MASK for key, item in new.items())


def _best(scores: dict[int, int]) -> int | None:
    """None if there is a tie."""
    most = max(scores.values(), default=0)
    leaders = [key for key, score in scores.items() if score == most]
    return leaders[0] if most and len(leaders) == 1 else None
