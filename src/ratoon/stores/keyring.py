"""Whether this process's keys fit a store. Nothing is read or written before that is known.

A store's first write settles for good whether it is encrypted, in a row that only one process can add. So no process
has to be told of a change. Each key that writes adds a row too, with the store's secret encrypted under it.
"""

import os
import re
from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec

from ratoon.errors import StoreError
from ratoon.stores.database import Database
from ratoon.stores.large_values import Unreadable
from ratoon.stores.seals import KEY_ID_SIZE, Cipher, Seal, lacks_key

_STAMP = b""
"""The id of the row that says whether the store is encrypted."""


class Keyring:
    """Owns the keys, and the seal that they give for one store. It holds no store, so a forgotten one closes."""

    def __init__(self, keys: str | None) -> None:
        """`keys` is the text of RATOON_KEY."""
        self._keys = None if keys is None else _parsed(keys)
        self._takes_plain = keys is None
        self.seal = Seal("")
        self.may_read = self.may_write = False

    @property
    def same_stamp(self) -> tuple[bytes, bytes]:
        """The arguments of a statement's test that the store is still the one that the seal is for."""
        return b"", self.seal.stamp

    def accept_plain(self) -> None:
        """For the source of a copy: if it is not encrypted, it is used as it is."""
        self._takes_plain = True

    def drop_keys(self) -> None:
        """For the target of a copy that decrypts."""
        self._keys, self._takes_plain = None, True

    def forget(self) -> None:
        """The next store at that address may be another."""
        self.may_read = self.may_write = False

    def admit_reader(self, store: Database) -> bool:
        """Returns whether there is anything to read."""
        self._check_keys(store)
        rows: dict[bytes | None, bytes] = store.reading(lambda: self._rows(store), {})
        if not rows:
            return False
        if stamp := rows.get(_STAMP):
            self.seal = cipher = self._unlocked(store, stamp, rows)
            self.may_write = cipher.key_ids[0] in rows
        else:
            self.check_plain(str(store))
            self.seal, self.may_write = Seal(str(store)), _STAMP in rows
        self.may_read = _STAMP in rows
        return True

    def admit_writer(self, store: Database) -> None:
        def add(key: bytes, value: bytes) -> int:
            return store.execute(store.queries["add_to_keyring"], (key, value)).rowcount

        def enter(seal: Seal, is_in_use: bool) -> None:
            if (add(_STAMP, seal.stamp) or is_in_use) and isinstance(seal, Cipher):
                add(seal.key_ids[0], seal.close(seal.secret, "secret", 0))

        is_in_use = self.admit_reader(store)
        while not self.may_write:  # If another process gets in first, the next look shows what it chose.
            store.writing(partial(enter, self.seal if is_in_use else self._new_seal(store), is_in_use), 2)
            is_in_use = self.admit_reader(store)

    def check_plain(self, store: str) -> None:
        """Raises unless this process may use a store that is not encrypted."""
        if not self._takes_plain:
            raise StoreError(
                f"RATOON_KEY is set, but the store {store} is not encrypted, and was left as it is. "
                "Make an encrypted copy with `ratoon copy OLD NEW` and use that, or unset RATOON_KEY."
            )

    def check_stamp(self, store: Database, stamp: bytes | None) -> None:
        """A database can be dropped and made again under a process that has it open."""
        if (stamp or b"") != self.seal.stamp:
            self.forget()
            raise StoreError(
                f"The store {store} has been replaced by one that is encrypted otherwise, so nothing was written. "
                "Start this process again, with the new store's RATOON_KEY."
            )

    def check_thread(self, store: Database, key: int) -> None:
        """In a transaction: raises if any of the thread is under a key that this process lacks."""
        if isinstance(seal := self.seal, Cipher) and (lacking := self._rows(store).keys() - {*seal.key_ids, _STAMP}):
            bounds = key << 32, key + 1 << 32
            used = store.execute(store.queries["keys_of_thread"].format(size=KEY_ID_SIZE), (*bounds, *bounds, key))
            if lacking.intersection(key_id for (key_id,) in used.fetchall()):
                raise lacks_key(str(store))

    def _rows(self, store: Database) -> dict[bytes | None, bytes]:
        """With one for None if the store has content. Format 1 has that, and no stamp."""
        return dict(store.execute(store.queries["keyring"]).fetchall())

    def _new_seal(self, store: Database) -> Seal:
        if not self._keys:
            return Seal(str(store))
        cipher = Cipher(str(store), self._keys, os.urandom(16))
        cipher.secret = os.urandom(32)
        return cipher

    def _unlocked(self, store: Database, stamp: bytes, rows: dict[bytes | None, bytes]) -> Cipher:
        if not self._keys:
            raise StoreError(f"The store {store} is encrypted, and was left as it is. Set RATOON_KEY to its key.")
        cipher = Cipher(str(store), self._keys, stamp)
        if not (sealed := next((rows[key_id] for key_id in cipher.key_ids if key_id in rows), None)):
            raise StoreError(
                f"RATOON_KEY is not the key of the store {store}, which was left as it is. "
                "To change keys, give both, with a comma between them and the new one first."
            )
        try:
            cipher.secret = cipher.open(sealed, "secret", 0)
        except Unreadable:  # Not `Damaged`, which is about one thread.
            raise StoreError(f"The row that unlocks the store {store} is damaged. Restore it from a backup.") from None
        return cipher

    def _check_keys(self, store: Database) -> None:
        if self._keys == []:  # An empty one too: that is how a secret looks that a deployment failed to fill in.
            raise StoreError(
                f"RATOON_KEY is not 64 hex digits, or a list of such keys with commas between them, so the store "
                f"{store} was not opened. `openssl rand -hex 32` makes a key. To use none, unset the variable."
            )
        if self._keys and not find_spec("cryptography"):
            raise StoreError("RATOON_KEY is set, and encryption needs the extra `ratoon[encryption]`. Install it.")


def _parsed(text: str) -> Sequence[bytes]:
    """Empty if it is malformed."""
    keys = [each.strip() for each in text.split(",")]
    return list(map(bytes.fromhex, keys)) if all(re.fullmatch("[0-9a-fA-F]{64}", each) for each in keys) else []
