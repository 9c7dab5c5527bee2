"""Values as bytes, and back, with their exact types.

The bytes are msgpack. What msgpack lacks is an array that starts with an extension value, whose code names
a form (see `forms`). Nothing is packed inside an extension, so decoding never recurses.
"""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, cast

from msgpack import ExtType, unpackb

from ratoon.errors import Damaged, LimitExceeded, RatoonError, StoreError, UnsupportedValue
from ratoon.values.classes.labels import Label, ShownDict
from ratoon.values.forms import BY_CODE, PAIRS, REGISTERED, Form, as_scalar, form_of
from ratoon.values.large import LARGE, PART, Large, large_around, large_from, large_text, shared
from ratoon.values.misfit import misfit
from ratoon.values.packing import BIG_INT
from ratoon.values.packing import pack as pack
from ratoon.values.packing import unpack as unpack

NONE = b"\xc0"
_NUMBERS = frozenset({type(None), bool, int, float})
_TEXTS = frozenset({str, bytes})
SCALARS = _NUMBERS | _TEXTS
_PLAIN = SCALARS | {list, dict}
_MOST_AT_ONCE = 2**22
_WORTH_A_LOOK = 1024
"""Items of this average size are walked one by one, since one of them may be a large part."""


@dataclass(frozen=True, slots=True)
class Encoder:
    """Encodes values within limits."""

    max_bytes: int = 64 * 2**20
    max_depth: int = 200
    shares: bool = True
    """Whether a large value comes as a `Large`."""
    deepest_part: int = 16
    """A collection further down stays in the one around it, so that parts never nest deeply."""

    def encode(self, value: object, part: str = "A value", owner: object = None, key: str = "") -> bytes:
        """`part` and `owner` tell an error whose value it is: "The output", of some call. `part` may hold `{key}`."""
        if value is None:
            return NONE
        try:
            if type(value) in _NUMBERS or (type(value) in _TEXTS and len(value) < LARGE):  # type: ignore[arg-type]
                blob = pack(value)
            else:
                blob = _Encoder(self).encode(value)
            if len(blob) > self.max_bytes:
                raise self.too_large()
        except (UnsupportedValue, LimitExceeded, RecursionError) as error:
            part = part.format(key=key) if key else part
            whose = part if owner is None else f"{part} of {owner}"
            cause = self.too_deep() if isinstance(error, RecursionError) else error
            verb = "holds" if isinstance(cause, UnsupportedValue) else "is"
            raise type(cause)(f"{whose} {verb} {cause}") from None
        return blob

    def too_large(self) -> LimitExceeded:
        return LimitExceeded(
            f"larger than {self.max_bytes:,} bytes. Keep it in a file and pass the path, "
            "or raise Runner(max_value_bytes=)."
        )

    def too_deep(self) -> LimitExceeded:
        return LimitExceeded(
            f"nested deeper than {self.max_depth} levels, or contains itself. "
            "Flatten it, or raise Runner(max_value_depth=)."
        )


MAX_DEPTH = 400
"""The most that `max_depth` can be: an object takes two of the 1,024 levels that msgpack reads."""

encode = Encoder(2**32, MAX_DEPTH, shares=False).encode
"""For values that have passed the user's limits before, or are made of such."""


_sharing_texts = Encoder(2**32, MAX_DEPTH, deepest_part=-1).encode


def encode_apart(value: object) -> bytes | tuple[bytes, tuple[Large, ...]]:
    """For a value that is soon outdated, though its long texts are not. If it has any, they come beside it."""
    blob = _sharing_texts(value)
    return (blob.packed, blob.parts) if isinstance(blob, Large) and blob.parts else bytes(blob)


def put_together(apart: bytes | tuple[bytes, tuple[Large, ...]]) -> bytes:
    return cast(bytes, large_from(*apart)) if isinstance(apart, tuple) else apart


class _Encoder:
    """Turns one value into what `pack` takes. It counts bytes as it goes, to refuse before it allocates."""

    __slots__ = ("_bytes_in_parts", "_bytes_left", "_done", "_limits", "_tags")

    def __init__(self, limits: Encoder) -> None:
        self._limits, self._bytes_left = limits, limits.max_bytes
        self._bytes_in_parts = 0
        self._tags: dict[type, tuple[ExtType, Callable[[Any], Any]]] = {}
        # A list that holds another twice, sixty levels deep, is small in memory and endless to walk.
        self._done: dict[int, tuple[Any, int, int, int, object]] = {}

    def encode(self, value: Any) -> bytes:
        if type(value) in _TEXTS:
            self._count_bytes(len(value))
        packable = self.packable(value, self._limits.max_depth)
        if self._bytes_in_parts:
            return cast(bytes, packable if type(packable) is Large else large_around(packable))
        blob = pack(packable)
        return shared(blob) if len(blob) >= LARGE and self._limits.shares else blob  # Numbers count as one byte.

    def packable(self, value: Any, levels: int) -> Any:
        """The value itself if nothing in it needs a tag. Only this recurses, so a level costs one frame."""
        kind = type(value)
        if kind in _TEXTS:
            return self._text(value)
        if (done := self._done.get(id(value))) and done[2] <= levels:
            self._count_bytes(done[1])
            self._bytes_in_parts += done[3]
            return done[0]
        bytes_left, in_parts, tag, inside = self._bytes_left, self._bytes_in_parts, None, levels - 1
        if kind is list:
            items = value
        elif kind is dict and SCALARS.issuperset(map(type, value)):
            self._count_scalars(list(value), 0)
            items = list(value.values())
        else:
            if kind not in self._tags:
                if convert := as_scalar(kind):
                    self._count_scalars([scalar := convert(value)], 0)
                    return self._text(scalar) if type(scalar) in _TEXTS else scalar
                form, name = form_of(kind)
                self._tags[kind] = ExtType(form.code, name.encode()), form.split
            tag, split = self._tags[kind]
            items = list(split(value))
            if tag.code > REGISTERED.code and type(items[0]) is dict:
                inside = levels  # The dict of an object's fields is not a level of its own.
        # A date is no level, though it has parts, and so has its zone.
        if levels <= 0 and (levels < -2 or isinstance(value, list | dict | tuple | set | frozenset | deque)):
            raise self._limits.too_deep()
        packable: Any = items
        for index in self._count_scalars(items, inside):
            if (made := self.packable(items[index], inside)) is not items[index]:
                if packable is items:
                    packable = items.copy()
                packable[index] = made
        if tag is not None and tag.code == PAIRS.code and SCALARS.issuperset(map(type, map(_key, packable[::2]))):
            # Its keys were of subclasses, and it is stored as it will come back.
            packable = dict(zip(map(_key, packable[::2]), packable[1::2], strict=True))
        elif tag is not None:
            packable = [tag, *packable]
        elif kind is dict:
            packable = value if packable is items else dict(zip(value, packable, strict=True))
        size = bytes_left - self._bytes_left
        if size >= LARGE and size - (self._bytes_in_parts - in_parts) >= LARGE and self._may_be_a_part(levels):
            packable, self._bytes_in_parts = large_around(packable), in_parts + size
        self._done[id(value)] = packable, size, levels, self._bytes_in_parts - in_parts, value
        return packable

    def _text(self, text: str | bytes) -> object:
        if len(text) < LARGE or not self._limits.shares:
            return text
        self._bytes_in_parts += len(text)
        return large_text(text)

    def _may_be_a_part(self, levels: int) -> bool:
        return self._limits.shares and self._limits.max_depth - levels <= self._limits.deepest_part

    def _count_scalars(self, items: list[Any], levels: int) -> list[int]:
        """Counts the bytes of the scalars, and returns the places of long texts and of the other items."""
        size, places = len(items), []
        if size > self._bytes_left:
            pass
        elif size > 16 and (plain := _plain_size(items, levels)) and plain < size * _WORTH_A_LOOK:
            size = plain
        else:
            for index, item in enumerate(items):
                kind = type(item)
                if kind in _TEXTS:
                    size += (length := len(item))
                    if length >= LARGE:
                        places.append(index)
                        if size > self._bytes_left:
                            break
                elif kind not in _NUMBERS:
                    places.append(index)
        self._count_bytes(size)
        return places

    def _count_bytes(self, size: int) -> None:
        self._bytes_left -= size
        if self._bytes_left < 0:
            raise self._limits.too_large()


def _key(packable: object) -> object:
    return packable.text if isinstance(packable, Large) and packable.text is not None else packable


def _plain_size(items: list[Any], levels: int) -> int:
    """The least that the items take, if they are short scalars, lists and dicts all the way down. Otherwise 0.

    It looks at a whole level at a time, which leaves the loops to C.
    """
    size = seen = 0
    while items:
        if not (kinds := set(map(type, items))) <= _PLAIN:
            return 0
        by_kind: dict[type, Any]
        by_kind = {k: items if len(kinds) == 1 else [x for x in items if type(x) is k] for k in kinds - _NUMBERS}
        lengths = {kind: sum(map(len, some)) for kind, some in by_kind.items()}
        if any(lengths.get(kind, 0) >= LARGE and max(map(len, by_kind[kind])) >= LARGE for kind in _TEXTS):
            return 0
        size += len(items) + lengths.get(str, 0) + lengths.get(bytes, 0)
        seen += lengths.get(list, 0) + 2 * lengths.get(dict, 0)
        lists, dicts = by_kind.get(list, ()), by_kind.get(dict, ())
        if (lists or dicts) and (levels <= 0 or seen > _MOST_AT_ONCE):
            return 0
        items, levels = (
            [*chain.from_iterable(lists), *chain.from_iterable(dicts), *chain.from_iterable(map(dict.values, dicts))],
            levels - 1,
        )
    return size


def damaged(error: Exception) -> StoreError:
    return Damaged(f"A stored value is damaged: {type(error).__name__}: {error!s:.200}")


class _Tagged(Exception):
    """The value is more than plain msgpack."""


def _stop_at_tag(code: int, data: bytes) -> Any:
    raise _Tagged


def decode(blob: bytes, *, plain: bool = False) -> Any:
    """A new copy of the value. With `plain`, no class is needed: objects come as dicts of their fields.

    Those leave out what the class excludes, and mask secrets and what only a serializer may show.
    """
    try:
        if isinstance(blob, Large):
            return blob.read(partial(_read_part, plain))
        try:
            return unpackb(blob, ext_hook=_stop_at_tag, strict_map_key=False, unicode_errors="surrogatepass")
        except _Tagged:
            pass
        return _Decoder(plain).read(blob)
    except RatoonError as error:
        misfit(error)
        raise
    except Exception as error:
        raise misfit(damaged(error)) from error


def _read_part(plain: bool, packed: bytes, parts: list[Any]) -> Any:
    rest = iter(parts)
    try:
        return unpack(packed, ext_hook=lambda code, data: next(rest) if code == PART else _stop_at_tag(code, data))
    except _Tagged:
        return _Decoder(plain, parts).read(packed)


class _Decoder:
    """Rebuilds one value from its bytes. It owns the labels that it has read so far."""

    def __init__(self, plain: bool, parts: Iterable[Any] = ()) -> None:
        self._plain, self._parts, self._unused = plain, iter(parts), 0
        self._tags: dict[tuple[int, bytes], tuple[Form, Label]] = {}

    def read(self, blob: bytes) -> Any:
        value = unpack(blob, ext_hook=self._tag, list_hook=self._build)
        if self._unused:
            raise ValueError("a type's tag stands where a value should")
        return value

    def _tag(self, code: int, data: bytes) -> Any:
        if code == BIG_INT:
            return int.from_bytes(data, signed=True)
        if code == PART:
            return next(self._parts)
        self._unused += 1
        return self._tags.get((code, data)) or self._tags.setdefault((code, data), (BY_CODE[code], Label(data)))

    def _build(self, items: list[Any]) -> Any:
        head = items[0] if items else None
        if type(head) is not tuple or len(head) != 2 or type(head[0]) is not Form:
            return items
        self._unused -= 1
        form, label = head
        if form.plain is None:
            return form.build(*items[1:])
        if not self._plain:
            return form.build(label, *items[1:])
        shown = form.plain(label, *items[1:])
        return ShownDict(shown) if type(shown) is dict else shown
