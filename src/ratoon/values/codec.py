"""Values as bytes, and back, with their exact types.

The bytes are msgpack. What msgpack lacks is an array that starts with an extension value, whose code names
a form (see `forms`). Nothing is packed inside an extension, so decoding never recurses.
"""

from collections import deque
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, cast

from msgpack import ExtType, unpackb

from ratoon.errors import Damaged, LimitExceeded, RatoonError, StoreError, UnsupportedValue
from ratoon.values.classes.labels import Label, ShownDict
from ratoon.values.forms import BY_CODE, REGISTERED, Form, as_scalar, form_of
from ratoon.values.large import LARGE, PART, Large, large_around, large_from, large_text, shared
from ratoon.values.misfit import misfit
from ratoon.values.packing import BIG_INT, Tagged, joined, stop_at_tag
from ratoon.values.packing import pack as pack
from ratoon.values.packing import unpack as unpack

NONE = b"\xc0"
NUMBERS = frozenset({type(None), bool, int, float})
_TEXTS = frozenset({str, bytes})
SCALARS = NUMBERS | _TEXTS
_PLAIN = SCALARS | {list, dict}
_MOST_AT_ONCE = 2**22
MANY = 16
"""More items than this are quicker to look at all at once, in C, than one by one."""
_WORTH_REMEMBERING = 64
"""A few scalars of fewer bytes than this are counted again sooner than they are remembered."""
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
            if type(value) in NUMBERS or (type(value) in _TEXTS and len(value) < LARGE):  # type: ignore[arg-type]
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


_Way = tuple[ExtType, Callable[[Any], Any], bool]
"""A class's tag, what splits its values, and whether the first part may be their fields."""


@lru_cache(1024)
def _way(form: Form, label: str) -> _Way:
    return ExtType(form.code, label.encode()), form.split, form.code > REGISTERED.code


class _Encoder:
    """Turns one value into what `pack` takes. It counts bytes as it goes, to refuse before it allocates."""

    __slots__ = ("_bytes_in_parts", "_bytes_left", "_done", "_limits", "_tags")

    def __init__(self, limits: Encoder) -> None:
        self._limits, self._bytes_left = limits, limits.max_bytes
        self._bytes_in_parts = 0
        self._tags: dict[type, _Way] = {}
        # A list that holds another twice, sixty levels deep, is small in memory and endless to walk.
        self._done: dict[int, tuple[Any, int, int, int, object]] = {}

    def encode(self, value: Any) -> bytes:
        if type(value) in _TEXTS:
            self._count_bytes(len(value))
            packable: Any = self._text(value)
        else:
            packable = self.packable(value, self._limits.max_depth)
        if self._bytes_in_parts:
            return cast(bytes, packable if isinstance(packable, Large) else large_around(packable))
        blob = pack(packable)
        return shared(blob) if len(blob) >= LARGE and self._limits.shares else blob  # Numbers count as one byte.

    def packable(self, value: Any, levels: int) -> Any:
        """The value itself if nothing in it needs a tag.

        This runs for each object in each value, so it makes few calls. Only this recurses, so a level costs one frame.
        """
        if (done := self._done.get(id(value))) and done[2] <= levels:
            self._count_bytes(done[1])
            self._bytes_in_parts += done[3]
            return done[0]
        kind: Any = type(value)
        bytes_left, in_parts, inside = self._bytes_left, self._bytes_in_parts, levels - 1
        packable: Any = value
        entries: Iterable[tuple[Any, Any]]
        if kind is list:
            items, entries, size = value, enumerate(value), 0
        elif kind is dict and (size := _size_of_keys(value)) >= 0:
            items, entries = value.values(), value.items()
        else:
            if (way := self._tags.get(kind)) is None:
                if convert := as_scalar(kind):
                    return self._scalar(convert(value))
                way = self._tags[kind] = _way(*form_of(kind))
            tag, split, has_fields = way
            items = tuple(split(value))
            packable, entries, size = [tag, *items], enumerate(items, 1), 0
            if has_fields and type(items[0]) is dict:
                inside = levels  # The dict of an object's fields is not a level of its own.
        # A date is no level, though it has parts, and so has its zone.
        if levels <= 0 and (levels < -2 or isinstance(value, list | dict | tuple | set | frozenset | deque)):
            raise self._limits.too_deep()

        count, others = len(items), []
        if count > MANY and (at_once := self._size_at_once(items, inside)):
            size += at_once
        else:
            size += count
            for place, item in entries:
                if type(item) in _TEXTS:
                    size += (length := len(item))
                    if length >= LARGE:
                        others.append(place)
                elif type(item) not in NUMBERS:
                    others.append(place)
        self._bytes_left = bytes_left - size
        if size > bytes_left:
            raise self._limits.too_large()
        if not others and size < _WORTH_REMEMBERING:
            return packable

        is_pairs = kind is dict and packable is not value
        for place in others:
            item = packable[place]
            if (made := self._text(item) if type(item) in _TEXTS else self.packable(item, inside)) is not item:
                if packable is value:
                    packable = value.copy()
                packable[place] = made
        if is_pairs and SCALARS.issuperset(map(type, keys := list(map(_key, packable[1::2])))):
            # Its keys were of subclasses, and it is stored as it will come back.
            packable = dict(zip(keys, packable[2::2], strict=True))
        size = bytes_left - self._bytes_left
        if size >= LARGE and size - (self._bytes_in_parts - in_parts) >= LARGE and self._may_be_a_part(levels):
            packable, self._bytes_in_parts = large_around(packable), in_parts + size
        self._done[id(value)] = packable, size, levels, self._bytes_in_parts - in_parts, value
        return packable

    def _scalar(self, scalar: Any) -> object:
        is_text = type(scalar) in _TEXTS
        self._count_bytes(1 + len(scalar) if is_text else 1)
        return self._text(scalar) if is_text else scalar

    def _text(self, text: str | bytes) -> object:
        if len(text) < LARGE or not self._limits.shares:
            return text
        self._bytes_in_parts += len(text)
        return large_text(text)

    def _may_be_a_part(self, levels: int) -> bool:
        return self._limits.shares and self._limits.max_depth - levels <= self._limits.deepest_part

    def _size_at_once(self, items: Collection[Any], levels: int) -> int:
        """The size of many items that need no closer look, or else 0."""
        if len(items) > self._bytes_left:
            raise self._limits.too_large()
        size = _plain_size(items, levels)
        return size if size < len(items) * _WORTH_A_LOOK else 0

    def _count_bytes(self, size: int) -> None:
        self._bytes_left -= size
        if self._bytes_left < 0:
            raise self._limits.too_large()


def _key(packable: object) -> object:
    return packable.text if isinstance(packable, Large) and packable.text is not None else packable


def _size_of_keys(mapping: dict[Any, Any]) -> int:
    """The least that they take, or -1 if any is no scalar."""
    size = len(mapping)
    for key in mapping:
        if type(key) in _TEXTS:
            size += len(key)
        elif type(key) not in NUMBERS:
            return -1
    return size


def _plain_size(items: Collection[Any], levels: int) -> int:
    """The least that the items take, if they are short scalars, lists and dicts all the way down. Otherwise 0.

    It looks at a whole level at a time, which leaves the loops to C.
    """
    size, seen = len(items), 0
    keys: list[Any] = []
    while items:
        kinds, key_kinds = set(map(type, items)), set(map(type, keys))
        if not (kinds <= _PLAIN and key_kinds <= SCALARS):
            return 0
        lists, dicts = _only(list, items, kinds), _only(dict, items, kinds)
        in_lists, in_dicts = sum(map(len, lists)), sum(map(len, dicts))
        seen += in_lists + 2 * in_dicts
        if (lists or dicts) and (levels <= 0 or seen > _MOST_AT_ONCE):
            return 0
        for kind in _TEXTS:
            for texts in _only(kind, items, kinds), _only(kind, keys, key_kinds):
                size += (length := sum(map(len, texts)))
                if length >= LARGE and max(map(len, texts)) >= LARGE:
                    return 0
        keys, items, levels = joined(dicts), joined(lists) + joined(map(dict.values, dicts)), levels - 1
    return size + seen


def _only(kind: type, items: Collection[Any], kinds: set[type]) -> Collection[Any]:
    if kind not in kinds:
        return ()
    return items if len(kinds) == 1 else [item for item in items if type(item) is kind]


def damaged(error: Exception) -> StoreError:
    return Damaged(f"A stored value is damaged: {type(error).__name__}: {error!s:.200}")


def decode(blob: bytes, *, plain: bool = False) -> Any:
    """A new copy of the value. With `plain`, no class is needed: objects come as dicts of their fields.

    Those leave out what the class excludes, and mask secrets and what only a serializer may show.
    """
    try:
        if isinstance(blob, Large):
            return blob.read(partial(_read_part, plain))
        try:
            return unpackb(blob, ext_hook=stop_at_tag, strict_map_key=False, unicode_errors="surrogatepass")
        except Tagged:
            pass
        return _read_tagged(blob, plain)
    except RatoonError as error:
        misfit(error)
        raise
    except Exception as error:
        raise misfit(damaged(error)) from error


def _read_part(plain: bool, packed: bytes, parts: list[Any]) -> Any:
    rest = iter(parts)
    try:
        return unpack(packed, ext_hook=lambda code, data: next(rest) if code == PART else stop_at_tag(code, data))
    except Tagged:
        return _read_tagged(packed, plain, parts)


class _Tag:
    """A tag that was read, until the array that starts with it is whole."""

    __slots__ = ("build",)

    def __init__(self, form: Form, data: bytes, plain: bool) -> None:
        self.build = form.build
        if form.plain is not None:
            self.build = partial(_shown, form.plain, Label(data)) if plain else partial(form.build, Label(data))


def _shown(show: Callable[..., Any], *parts: Any) -> Any:
    shown = show(*parts)
    return ShownDict(shown) if type(shown) is dict else shown


_UNLABELLED = {code: _Tag(form, b"", False) for code, form in BY_CODE.items() if form.plain is None}


def _read_tagged(blob: bytes, plain: bool, parts: Iterable[Any] = ()) -> Any:
    labelled: dict[tuple[int, bytes], _Tag] = {}
    rest, unused = iter(parts), 0

    def read_tag(code: int, data: bytes) -> Any:
        nonlocal unused
        if (tag := _UNLABELLED.get(code) or labelled.get((code, data))) is None:
            if code == BIG_INT:
                return int.from_bytes(data, signed=True)
            if code == PART:
                return next(rest)
            tag = labelled[code, data] = _Tag(BY_CODE[code], data, plain)
        unused += 1
        return tag

    def build(items: list[Any]) -> Any:
        nonlocal unused
        if not items or type(items[0]) is not _Tag:
            return items
        unused -= 1
        return items.pop(0).build(*items)

    value = unpack(blob, ext_hook=read_tag, list_hook=build)
    if unused:
        raise ValueError("a type's tag stands where a value should")
    return value
