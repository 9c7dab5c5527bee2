"""What stands between a value and its column: a checksum or, with a key, encryption that binds it to its place."""

import os
from collections.abc import Sequence
from hashlib import blake2b
from typing import Literal, TypeAlias
from zlib import crc32

from ratoon.errors import StoreError
from ratoon.stores.large_values import Unreadable

Kind: TypeAlias = Literal[
    "ledger", "mail", "state", "large", "parts", "packed", "digest", "misfit", "request", "cache", "memory", "secret",
    "tokens",
]  # fmt: skip
"""A place is one of these, a number and perhaps a name."""
KEY_ID_SIZE, _SALT_SIZE, _TAG_SIZE = 8, 24, 16
_HEADER_SIZE = KEY_ID_SIZE + _SALT_SIZE
OVERHEAD = _HEADER_SIZE + _TAG_SIZE
"""How many bytes encryption adds to a value."""


class Seal:
    """That of a store without a key. Its checksum finds accidents."""

    encrypts = False
    stamp = b""
    """What tells an encrypted store from all others."""

    def __init__(self, store: str) -> None:
        self._store = store

    def close(self, data: bytes, kind: Kind, number: int, name: bytes = b"") -> bytes:
        return crc32(data).to_bytes(4) + data

    def open(self, sealed: bytes, kind: Kind, number: int, name: bytes = b"") -> bytes:
        if type(sealed) is not bytes or crc32(data := sealed[4:]).to_bytes(4) != sealed[:4]:
            raise self._refusal(sealed, "a row of a thread does not match its checksum")
        return data

    def blind(self, name: bytes, kind: Kind, number: int = 0) -> bytes:
        """What to look a row up by. Without the key, nobody can test a guess against it."""
        return name

    def _refusal(self, sealed: object, damage: str) -> Exception:
        """A key's id has a checksum of its own, so a missing key is never taken for damage, nor damage for that."""
        if type(sealed) is bytes and len(sealed) >= OVERHEAD and _with_checksum(sealed[4:8]) == sealed[:8]:
            return lacks_key(self._store)
        return Unreadable(damage)


class Cipher(Seal):
    """AES-256-GCM. Each value has a key of its own, made from a random salt, so no count of values wears a key out."""

    encrypts = True

    def __init__(self, store: str, keys: Sequence[bytes], stamp: bytes) -> None:
        from cryptography.exceptions import InvalidTag
        from cryptography.hazmat.primitives.ciphers.aead import AESGCM

        super().__init__(store)
        self._aead, self._invalid, self.stamp = AESGCM, InvalidTag, stamp
        self._keys = {_with_checksum(_derived(key, b"id", stamp)[:4]): _derived(key, b"rows", stamp) for key in keys}
        self.key_ids = list(self._keys)
        """The first is that of the key that writes."""
        self.secret = b""
        """The store's own, for `blind`. It stays the same when keys change, or old rows could not be looked up."""

    def close(self, data: bytes, kind: Kind, number: int, name: bytes = b"") -> bytes:
        key_id, salt = self.key_ids[0], os.urandom(_SALT_SIZE)
        aead = self._aead(_derived(self._keys[key_id], b"value", salt))
        return key_id + salt + aead.encrypt(salt[:12], data, _place(kind, number, name))

    def open(self, sealed: bytes, kind: Kind, number: int, name: bytes = b"") -> bytes:
        damage = "an encrypted row has been changed or moved"
        if type(sealed) is not bytes or len(sealed) < OVERHEAD or not (key := self._keys.get(sealed[:KEY_ID_SIZE])):
            raise self._refusal(sealed, damage)
        salt, rest = sealed[KEY_ID_SIZE:_HEADER_SIZE], memoryview(sealed)[_HEADER_SIZE:]
        try:
            return self._aead(_derived(key, b"value", salt)).decrypt(salt[:12], rest, _place(kind, number, name))
        except self._invalid:
            raise Unreadable(damage) from None

    def blind(self, name: bytes, kind: Kind, number: int = 0) -> bytes:
        return _derived(self.secret, b"name", _place(kind, number, name))


def lacks_key(store: str) -> StoreError:
    return StoreError(
        f"What was needed from the store {store} is encrypted with a key that RATOON_KEY lacks. List every key that "
        "has written to the store, with commas between them and the newest first."
    )


def _derived(key: bytes, purpose: bytes, data: bytes) -> bytes:
    return blake2b(data, key=key, person=purpose, digest_size=32).digest()


def _place(kind: Kind, number: int, name: bytes) -> bytes:
    return f"{kind} {number} ".encode() + name


def _with_checksum(data: bytes) -> bytes:
    return crc32(data).to_bytes(4) + data
