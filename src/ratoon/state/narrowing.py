"""Puts back what an annotation left out of a state value, because it names fewer keys than the value has."""

from typing import Any

from ratoon.values.copies import copy_of
from ratoon.values.json.outward import fields_of, has_fields


def with_all_keys(converted: Any, whole: Any) -> Any:
    """`converted`, whose dicts this changes, with the keys that a TypedDict dropped from `whole`."""
    if converted is whole:
        return converted
    if type(converted) in (list, tuple) and type(whole) in (list, tuple) and len(converted) == len(whole):
        for mine, theirs in zip(converted, whole, strict=True):
            with_all_keys(mine, theirs)
    elif type(converted) is dict and type(whole) is dict:
        for key in converted.keys() & whole.keys():
            with_all_keys(converted[key], whole[key])
        if converted.keys() < whole.keys():
            entries = {key: converted[key] if key in converted else copy_of(item) for key, item in whole.items()}
            converted.clear()
            converted.update(entries)
    return converted


def widened(value: Any, narrow: Any, whole: Any) -> Any:
    """`value` is an edit of `narrow`, which was converted from `whole`. Where that lost fields, it edits `whole`."""
    is_dump = type(value) is dict and has_fields(narrow) and value.keys() >= fields_of(narrow).keys()
    if type(value) is not type(narrow) and not is_dump:
        return value
    if type(value) in (list, tuple) and type(whole) in (list, tuple) and len(narrow) == len(whole):
        pairs = zip(value, _origins(value, narrow), strict=True)
        return type(value)(item if at is None else widened(item, narrow[at], whole[at]) for item, at in pairs)
    now, before, everything = _entries(value, whole), _entries(narrow, whole), _entries(whole, whole)
    if now is None or before is None or everything is None:
        return value
    edited = {
        key: widened(item, before[key], everything[key]) if key in before and key in everything else item
        for key, item in now.items()
    }
    dropped = everything.keys() - before.keys()
    if not dropped and type(value) is dict:
        return edited
    if not dropped and not any(lost_fields(before[key], item) for key, item in everything.items()):
        return value
    if type(whole) is dict:
        return {key: item for key, item in whole.items() if key in dropped or key in edited} | edited
    made = copy_of(whole)
    for key in edited.keys() & everything.keys():
        object.__setattr__(made, key, edited[key])
    return made


def lost_fields(narrow: Any, whole: Any) -> bool:
    if narrow is whole:
        return False
    if type(narrow) in (list, tuple) and type(whole) in (list, tuple):
        return any(map(lost_fields, narrow, whole))
    if (mine := _entries(narrow, whole)) is None or (theirs := _entries(whole, whole)) is None:
        return False
    if type(narrow) is dict and not mine.keys() <= theirs.keys():
        return False  # Its keys were converted, not dropped.
    return any(key not in mine or lost_fields(mine[key], item) for key, item in theirs.items())


def _origins(items: Any, before: Any) -> list[int | None]:
    """Where each item stood before. One that was edited is taken for the next that is not accounted for."""
    places: dict[str, list[int]] = {}
    for at, item in enumerate(before):
        places.setdefault(repr(item), []).append(at)
    found = [same.pop(0) if (same := places.get(repr(item))) else None for item in items]
    left = iter(sorted(at for same in places.values() for at in same))
    return [next(left, None) if at is None else at for at in found]


def _entries(value: Any, whole: Any) -> dict[Any, Any] | None:
    """A dict's items, or an object's fields under the names that `whole` has for them."""
    if type(value) is dict:
        return value
    if not has_fields(value):
        return None
    known = getattr(type(value), "__pydantic_fields__", {}) if type(whole) is dict else {}
    aliases = {key: alias for key, info in known.items() if type(alias := info.validation_alias) is str}
    return {aliases[key] if key in aliases and aliases[key] in whole else key: v for key, v in fields_of(value).items()}
