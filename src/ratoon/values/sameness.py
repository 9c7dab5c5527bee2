"""Whether a recorded value and today's are the same but for a change to a class, or an id that LangChain made.

Fingerprints decide nearly every match. This is asked only where they differ.
"""

import re
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from hashlib import sha256
from itertools import chain, combinations, islice
from typing import Any, NamedTuple, TypeAlias

from msgpack import ExtType

from ratoon.errors import RatoonError
from ratoon.values.classes import made_up
from ratoon.values.classes.labels import Label
from ratoon.values.classes.objects import default_of, has_default, varies
from ratoon.values.classes.shapes import Shape
from ratoon.values.codec import decode, encode
from ratoon.values.fingerprint import fingerprint
from ratoon.values.forms import DATACLASS, MODEL, REGISTERED, WITH_FIELDS
from ratoon.values.packing import pack, unpack

_ClassField: TypeAlias = tuple[Shape, str]
"""A field or a private attribute of a class."""

_SHOWN = 256
"""A bound value up to this size is recorded whole, so that a divergence can show it."""
_MOST_GUESSES, _MOST_BYTES_TRIED = 2000, 2**23
_good_guesses: list[Collection[_ClassField]] = []
_LANGCHAIN_ID = re.compile(r"lc_[0-9a-f-]{36}")


def _edited(blob: bytes, edit: Callable[[Shape, list[Any]], None]) -> bytes:
    """The blob after `edit` has had the parts of each object in it, innermost first."""
    labels: dict[bytes, Label] = {}

    def visit(items: list[Any]) -> list[Any]:
        if items and type(tag := items[0]) is ExtType and tag.code in WITH_FIELDS:
            label = labels.get(tag.data) or labels.setdefault(tag.data, Label(tag.data))
            edit(label.shape(items[1]), items)
        return items

    return pack(unpack(blob, list_hook=visit))


def _entries(parts: list[Any]) -> list[tuple[dict[str, Any], str, bool]]:
    """Each field and private attribute: the dict that holds it, its name, and whether it may have been left unset."""
    if parts[0].code != MODEL.code:
        return [(parts[1], name, True) for name in parts[1]]
    fields = [(parts[1], name, name in (parts[2] or ())) for name in parts[1]]
    return [*fields, *((parts[4], name, True) for name in parts[4] or ())]


def _without(blob: bytes, goes: Callable[[Shape, str, Any], bool]) -> bytes:
    def edit(shape: Shape, parts: list[Any]) -> None:
        for holder, name, _ in _entries(parts):
            if goes(shape, name, holder[name]):
                del holder[name]
        if parts[0].code == MODEL.code and parts[2]:
            parts[2] = [name for name in parts[2] if name in parts[1]] or None
        if parts[0].code == MODEL.code and shape.private and not parts[4]:
            parts[4] = None

    return _edited(blob, edit)


def _lasts(shape: Shape, name: str, packed: Any) -> bool | None:
    return made_up.lasts(name, decode(pack(packed))) if made_up.noted and varies(shape, name) else None


def _is_automatic_id(name: str, packed: Any) -> bool:
    """LangChain makes one for each message, and so another when code runs again. Its own `==` leaves them out."""
    return name == "id" and type(packed) is str and _LANGCHAIN_ID.fullmatch(packed) is not None


class _Varying(NamedTuple):
    """The value of a field whose default varies."""

    mark: bytes
    is_unset: bool
    lasts: bool | None
    """None unless it was made up for an old object."""

    def stands_for(self, other: "_Varying") -> bool:
        if self.lasts is None or (self.lasts and other.lasts):
            return self.mark == other.mark
        return self.mark == other.mark or other.lasts is not None or other.is_unset


class Likeness:
    """A value as today's classes see it. Defaults that vary are set aside, since they need not be equal."""

    __slots__ = ("_is_upgraded", "_unset", "_varying", "key")

    def __init__(self, blob: bytes) -> None:
        self._varying: list[_Varying] = []
        self._unset: list[list[str]] = []
        self._is_upgraded = False
        self.key = fingerprint(blob)
        """Equal for values that may be the same."""
        try:
            if _has_objects(blob):
                today = encode(decode(blob))
                self._is_upgraded = today != blob and fingerprint(today) != self.key
                self.key = fingerprint(_edited(today, self._set_aside))
        except RatoonError:
            pass  # What cannot be read is the same only as itself.

    def _set_aside(self, shape: Shape, parts: list[Any]) -> None:
        for holder, name, is_unset in sorted(_entries(parts), key=lambda entry: entry[1]):
            if varies(shape, name):
                value = holder.pop(name)
                value = "lc_" if is_unset and _is_automatic_id(name, value) else value
                self._varying.append(_Varying(fingerprint(pack(value)), is_unset, _lasts(shape, name, value)))
        if parts[0].code == MODEL.code:
            self._unset.append(parts[2] or [])
            parts[2] = None

    def is_same(self, other: "Likeness") -> bool:
        # Code such as `Order(**order.model_dump())` sets a new field, though only to its default.
        if self.key != other.key or not (self._is_upgraded or other._is_upgraded or self._unset == other._unset):
            return False
        return all(a.stands_for(b) or b.stands_for(a) for a, b in zip(self._varying, other._varying, strict=False))

    def is_same_where_given(self, other: "Likeness") -> bool:
        pairs = zip(self._varying, other._varying, strict=False)
        return self.key == other.key and all(a.stands_for(b) or (a.is_unset and b.is_unset) for a, b in pairs)


def same_as_given(recorded: bytes, blob: bytes) -> bool:
    """For values that were made twice from the same data, so that a default such as a new id may differ."""
    return fingerprint(recorded) == fingerprint(blob) or Likeness(recorded).is_same_where_given(Likeness(blob))


def _has_objects(blob: bytes) -> bool:
    codes: set[int] = set()
    unpack(blob, ext_hook=lambda code, _: codes.add(code))
    return any(code > REGISTERED.code for code in codes)


def same_value(recorded: bytes, blob: bytes) -> bool:
    """`blob` is today's. It may be a `Digest`."""
    if fingerprint(recorded) == fingerprint(blob):
        return True
    if isinstance(blob, Digest):
        if blob.was(recorded):
            return True
        if blob.before is not None:
            return False
        blob = blob.blob
    return Likeness(recorded).is_same(Likeness(blob))


class Digest(bytes):
    """What a call's record holds in place of a long value, or of several increments."""

    blob: bytes
    before: bytes | None

    _tried: dict[bytes, Collection[_ClassField]]
    _untried: Iterator[tuple[bytes, Collection[_ClassField]]] | None = None

    def was(self, recorded: bytes) -> bool:
        """Whether `recorded` is the digest that this had before its classes gained fields.

        A digest does not say which fields those are. So this leaves out some that hold their defaults, and sees.
        """
        if self._untried is None:
            self._tried, self._untried = {}, self._earlier()
        wanted = fingerprint(recorded)
        with suppress(RatoonError, StopIteration):
            while wanted not in self._tried:
                self._tried.setdefault(*next(self._untried))
        if (guess := self._tried.get(wanted)) is not None:
            _good_guesses[:] = [guess, *(each for each in _good_guesses[:7] if each != guess)]
        return guess is not None

    def _earlier(self) -> Iterator[tuple[bytes, Collection[_ClassField]]]:
        blobs: list[bytes] = []
        link: bytes | None = self
        while link is not None:
            blobs.append(link.blob if isinstance(link, Digest) else link)
            link = link.before if isinstance(link, Digest) else None
        if not (fields := _at_default(blobs)):
            return
        guesses = chain([each for each in _good_guesses if {*each} <= {*fields}], _guesses(fields))
        for guess in islice(guesses, min(_MOST_GUESSES, 16 + _MOST_BYTES_TRIED // sum(map(len, blobs)))):
            mark = b""
            for blob in reversed(blobs):
                mark = recorded_mark(_without_fields(blob, guess), mark)
            yield fingerprint(mark), guess


def _without_fields(blob: bytes, fields: Collection[_ClassField]) -> bytes:
    return _without(blob, lambda shape, name, _: (shape, name) in fields)


def _at_default(blobs: list[bytes]) -> list[_ClassField]:
    """The fields that hold their default in every object."""
    found: dict[_ClassField, bool] = {}

    def look(shape: Shape, parts: list[Any]) -> None:
        for holder, name, is_unset in _entries(parts):
            field = shape.fields.get(name) or shape.private.get(name)
            if field and has_default(field) and found.get((shape, name), True):
                found[shape, name] = (
                    is_unset or _lasts(shape, name, holder[name]) is not None
                    if varies(shape, name)
                    else fingerprint(pack(holder[name])) == fingerprint(encode(default_of(field, {})))
                )

    for blob in blobs:
        _edited(blob, look)
    return [each for each, holds in found.items() if holds]


def _guesses(fields: list[_ClassField]) -> Iterator[Collection[_ClassField]]:
    """The likeliest first: new fields tend to be few, or to come last."""
    yield from (fields[at:] for at in reversed(range(len(fields) + 1)))
    for size in range(1, len(fields)):
        yield from combinations(reversed(fields), size)


def bound_mark(blob: bytes, before: bytes | None) -> bytes:
    """What stands for a state value in a call's identity. For an increment, `before` stands for the earlier ones."""
    if before is None and not _is_long(blob):
        return blob
    digest = Digest(_digest(_lasting(blob), before and _lasting(before)))
    digest.blob, digest.before = blob, before
    return digest


def recorded_mark(blob: bytes, before: bytes | None = None) -> bytes:
    """The same for the bytes as they are, with no regard to today's classes."""
    return _digest(blob, before) if before or _is_long(blob) else blob


def _lasting(blob: bytes) -> bytes:
    """What will be the same when the code that made the value runs again."""
    blob, found = _without_made_up(blob), False

    def edit(_: Shape, parts: list[Any]) -> None:
        nonlocal found
        for holder, name, is_unset in _entries(parts):
            if is_unset and _is_automatic_id(name, holder[name]):
                holder[name], found = None, True

    edited = _edited(blob, edit) if "langchain_core" in sys.modules and _has_objects(blob) else blob
    return edited if found else blob


def _without_made_up(blob: bytes) -> bytes:
    """Without the defaults that were made up for old objects and are not on record, as for a class that loads late."""
    return _without(blob, lambda *field: _lasts(*field) is False) if made_up.noted and _has_objects(blob) else blob


def _digest(blob: bytes, before: bytes | None) -> bytes:
    summed = fingerprint(before) if before else b""
    return pack(f"<value {sha256(summed + fingerprint(blob)).hexdigest()[:32]}>")


def _is_long(blob: bytes) -> bool:
    """By its size in format 1, so that a record of that format holds what today's would."""
    if not _SHOWN < len(blob) < 64 * _SHOWN or b"\0" not in bytes(blob):
        return len(blob) > _SHOWN
    return len(pack(unpack(blob, ext_hook=_name_only, list_hook=_parts_of_format_1))) > _SHOWN


def _name_only(code: int, data: bytes) -> ExtType:
    return ExtType(code, data.partition(b"\0")[0] if code > REGISTERED.code else data)


def _parts_of_format_1(items: list[Any]) -> list[Any]:
    return items[:2] if items and type(items[0]) is ExtType and items[0].code == DATACLASS.code else items
