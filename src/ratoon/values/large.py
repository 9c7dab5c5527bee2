"""Large values, which are held once however often they are passed, also inside other values.

The engine carries a value as its encoded bytes. For a large one it carries a `Large` in their place, which measures,
indexes, compares, packs and decodes as those bytes would. So a value has one identity, whether shared or inline.
The trap: code that needs a real buffer, such as a checksum, must ask for `bytes(blob)`.
"""

from collections.abc import Callable, Iterable, Sequence
from hashlib import sha256
from typing import Any, Self, cast
from weakref import WeakValueDictionary

from msgpack import ExtType

from ratoon.values.packing import pack, packable, packer, unpack

LARGE = 2**14
"""From this many bytes on, a text or a collection is kept apart from the value around it."""
PART = 16
"""The code of the extension that stands for the next of a value's parts."""
_PIECED = 19
"""The code of the extension that is all of a `Pieced`'s own msgpack."""
_EXTENSION_HEADERS = b"\xc7\xc8\xc9"
_HOLE = ExtType(PART, b"")
_HOLE_SIZE = len(pack(_HOLE))
_TEXT_HEADERS = b"\xc5\xc6\xda\xdb"  # msgpack's first bytes of long bytes and strings
_alive: "WeakValueDictionary[object, Large]" = WeakValueDictionary()


class Large:
    """A long str or bytes, or else msgpack with a hole for each of its large parts. Its content never changes."""

    __slots__ = ("__weakref__", "_digest", "_packed", "_size", "fingerprint", "labels", "parts", "text")

    def __init__(self, text: str | bytes | None, packed: bytes, parts: tuple["Large", ...], size: int) -> None:
        self.text, self._packed, self.parts, self._size = text, packed, parts, size
        self._digest = b""
        self.fingerprint = b""
        """Where `fingerprint` remembers its result."""
        self.labels: tuple[bytes, ...] | None = None
        """The same for `labels_in_large`."""

    @property
    def is_read(self) -> bool:
        return True

    @property
    def packed(self) -> bytes:
        """Its own msgpack, without its parts."""
        return self._packed if self.text is None else pack(self.text)

    @property
    def own(self) -> bytes:
        """Its msgpack, with a hole for each of its `inner_parts`."""
        return self.packed

    @property
    def inner_parts(self) -> tuple["Large", ...]:
        return self.parts

    @property
    def is_text(self) -> bool:
        return self.text is not None

    @property
    def is_wrapper(self) -> bool:
        """Whether it is large only because of its parts."""
        return bool(self.parts) and len(self._packed) < LARGE

    @property
    def digest(self) -> bytes:
        """Its name in a store. A store in memory never asks, which saves a millisecond for each megabyte."""
        if not self._digest:
            self._digest = digest_of(self.packed, self.digests_of_parts)
        return self._digest

    @property
    def digests_of_parts(self) -> bytes:
        return b"".join([part.digest for part in self.parts])

    def read(self, fill: Callable[[bytes, list[Any]], Any]) -> Any:
        """`fill` gets some msgpack, and what belongs in its holes."""
        if self.text is not None:
            return self.text
        # The parts first: each unpacker inside another would take a good deal of the C stack.
        return fill(self.own, [part.read(fill) for part in self.inner_parts])

    def __bytes__(self) -> bytes:
        return pack(self.read(unpack_with)) if self.inner_parts else self.own

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, at: Any) -> Any:
        if at != 0:
            return bytes(self)[at]
        # The first byte tells a value's kind, and is asked for too often to pack all for it.
        return (
            self._packed[0]
            if self.text is None
            else _TEXT_HEADERS[2 * (type(self.text) is str) + (self._size > 2**16 + 2)]
        )

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Large | bytes) or len(other) != self._size:
            return False
        if isinstance(other, Large):
            if self is other or (self.text is not None and other.text is not None):
                return type(self.text) is type(other.text) and self.text == other.text
            if self._packed == other._packed and self.parts == other.parts:
                return True
        return bytes(self) == bytes(other)

    def __hash__(self) -> int:
        return hash(bytes(self))

    def __repr__(self) -> str:
        return f"<a value of {self._size:,} bytes>"


class Pieced(Large):
    """One whose msgpack is in pieces, which other values share. Its first parts are those, as `bytes`."""

    __slots__ = ("_between",)

    def __init__(self, packed: bytes, between: Sequence[bytes], parts: tuple[Large, ...]) -> None:
        """`between` has the bytes before each piece, and after the last."""
        self._between, count = between, len(between) - 1
        size = sum(map(len, between)) + sum(len(piece) - _header_size(len(piece) - 3) for piece in parts[:count])
        super().__init__(None, packed, parts, size + sum(len(part) - _HOLE_SIZE for part in parts[count:]))

    @classmethod
    def of(cls, between: Sequence[bytes], pieces: Sequence[Large], parts: Sequence[Large]) -> Self:
        return cls(pack(ExtType(_PIECED, pack(between))), between, (*pieces, *parts))

    @property
    def pieces(self) -> tuple[Large, ...]:
        return self.parts[: len(self._between) - 1]

    @property
    def own(self) -> bytes:
        runs: list[Any] = [None] * (2 * len(self._between) - 1)
        runs[::2], runs[1::2] = self._between, [piece.text for piece in self.pieces]
        return b"".join(runs)

    @property
    def outside_pieces(self) -> bytes:
        return b"".join(self._between)

    @property
    def inner_parts(self) -> tuple[Large, ...]:
        return self.parts[len(self._between) - 1 :]

    def __getitem__(self, at: Any) -> Any:
        return self._between[0][0] if at == 0 else bytes(self)[at]


class Stored(Large):
    """One that is still in its store. It is passed on, stored and mostly compared by its size and its digest."""

    __slots__ = ("_first_byte", "_read")

    def __init__(
        self,
        digest: bytes,
        first_byte: int,
        length: int,
        parts: Sequence[Large],
        read: Callable[[list["Stored"]], None],
    ) -> None:
        """`first_byte` and `length` are those of its `packed`. `read` calls `fill`."""
        super().__init__(None, b"", tuple(parts), length + sum(len(part) - _HOLE_SIZE for part in parts))
        self._digest, self._first_byte = digest, first_byte
        self._read: Callable[[list[Stored]], None] | None = read
        delattr(self, "text" if self.is_text else "_packed")

    def __getattr__(self, name: str) -> Any:
        """Python asks only for an attribute that is not set, which is how the content's first use shows."""
        if name in ("text", "_packed") and (read := self._read):
            read([self])
        return object.__getattribute__(self, name)

    def fill(self, packed: bytes) -> None:
        """From then on it is the one that an equal value is encoded as, so that need not be hashed again."""
        if self.is_text:
            self.text = text = cast(str | bytes, large_text(unpack(packed)).text)
            _alive[_key_of_text(text)] = self
        else:
            self._packed = packed
            _alive[packed, *map(id, self.parts)] = self
        self._read = None

    @property
    def is_read(self) -> bool:
        return self._read is None

    @property
    def is_text(self) -> bool:
        return self._first_byte in _TEXT_HEADERS

    @property
    def is_wrapper(self) -> bool:
        return False

    def __getitem__(self, at: Any) -> Any:
        return self._first_byte if at == 0 else bytes(self)[at]

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Large) and len(other) == self._size:
            if other.digest == self._digest:
                return True
            if self.is_text and other.is_text:
                return False
        return super().__eq__(other)

    __hash__ = Large.__hash__


def can_stay_stored(first_byte: int) -> bool:
    """The size of a value in pieces is known only from its content."""
    return first_byte not in _EXTENSION_HEADERS


def unread_in(blobs: Iterable[bytes | None]) -> list[Stored]:
    """Those of the values, and of their parts, whose content is still in the store."""
    found: dict[int, Large] = {}
    left = [blob for blob in cast(Iterable[object], blobs) if isinstance(blob, Large)]
    while left:
        if id(value := left.pop()) not in found:
            found[id(value)] = value
            left += value.parts
    return [value for value in found.values() if type(value) is Stored and value._read]


def digest_of(packed: bytes, parts: bytes) -> bytes:
    (digest := sha256(packed)).update(parts)
    return digest.digest()


def pack_apart(plain: object) -> tuple[bytes, list[Large]]:
    """What `pack` takes, with a hole for each `Large` in it, and those in order."""
    parts: list[Large] = []

    def hole(value: object) -> object:
        if not isinstance(value, Large):
            return packable(value)
        parts.append(value)
        return _HOLE

    return packer(hole)(plain), parts


def unpack_with(packed: bytes, parts: Iterable[Any], **options: Any) -> Any:
    """With these in its holes."""
    rest = iter(parts)
    return unpack(packed, ext_hook=lambda code, data: next(rest) if code == PART else ExtType(code, data), **options)


def large_text(text: str | bytes) -> Large:
    """It holds the text itself, which nobody can change, so passing one on copies nothing."""
    length, key = len(text), _key_of_text(text)
    if (known := _alive.get(key)) is None or known.text != text:
        is_a_byte_each = isinstance(text, bytes) or text.isascii()
        size = length + _header_size(length) if is_a_byte_each else len(pack(text))
        known = _alive[key] = Large(text, b"", (), size)
    return known


def _key_of_text(text: str | bytes) -> object:
    return type(text), len(text), text[:64], text[:: len(text) // 256 + 1], text[-64:]  # Hashing it all takes longer.


def _header_size(length: int) -> int:
    """In the msgpack of a long text."""
    return 3 if length < 2**16 else 5


def large_from(packed: bytes, parts: Sequence[Large] = ()) -> Large:
    """The one with that `packed` and those `parts`."""
    if packed[0] in _TEXT_HEADERS:
        return large_text(unpack(packed))
    if parts and packed[0] in _EXTENSION_HEADERS and (extension := unpack(packed)).code == _PIECED:
        return Pieced(packed, unpack(extension.data), tuple(parts))
    key = packed, *map(id, parts)  # It keeps its parts alive, and so their ids.
    if (known := _alive.get(key)) is None:
        size = len(packed) + sum(len(part) - _HOLE_SIZE for part in parts)
        known = _alive[key] = Large(None, packed, tuple(parts), size)
    return known


def large_around(plain: object) -> Large:
    """Of what `pack` takes. Each `Large` in it is a part."""
    return large_from(*pack_apart(plain))


def shared(blob: bytes) -> bytes:
    """For an encoded value that came inline, as from the cache."""
    return cast(bytes, large_from(blob)) if len(blob) >= LARGE and type(blob) is bytes else blob
