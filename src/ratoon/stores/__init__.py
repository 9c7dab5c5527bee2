"""Where ledgers are kept."""

import os
import re
from pathlib import Path

from ratoon.errors import UsageError
from ratoon.stores.in_memory import MemoryStore
from ratoon.stores.protocol import Durability, Store
from ratoon.stores.sqlite import SqliteStore

DEFAULT = ".ratoon/ratoon.db"
_MEANT_FOR_POSTGRES = re.compile(r"^postgres(ql)?:|(^|\s)(password|dbname|host)=")


def store_at(location: str | os.PathLike[str] | None, durability: Durability = "power") -> Store:
    """The store that a `store=` argument names. Nothing is opened or made until it is used."""
    if durability not in ("power", "process"):
        raise UsageError(f"durability is 'power' or 'process', not {durability!r}.")
    if location is None:
        location = os.environ.get("RATOON_STORE") or DEFAULT
    if location in ("memory", ":memory:"):
        return MemoryStore()
    if not isinstance(location, str | os.PathLike) or not os.fspath(location):
        raise UsageError(f"store is 'memory', a SQLite file's path or a postgresql:// address, not {location!r}.")
    scheme, is_url, _ = os.fspath(location).partition("://")
    if is_url and scheme in ("postgresql", "postgres"):
        try:
            from ratoon.stores.postgres import PostgresStore
        except ImportError as error:
            raise UsageError(f"A PostgreSQL store needs the extra `ratoon[postgres]`: {error}") from None
        return PostgresStore(os.fspath(location))
    if is_url:
        raise UsageError(
            f"ratoon has no store for {scheme}:// addresses. Give a postgresql:// address, or a SQLite file's path."
        )
    if _MEANT_FOR_POSTGRES.search(os.fspath(location)):  # As a file's name, it would put the password on the disk.
        raise UsageError("Write a PostgreSQL store's address as postgresql://user:password@host:port/database.")
    return SqliteStore(Path(location).expanduser().resolve(), durability)
