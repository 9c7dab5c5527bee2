"""The query that finds threads in a SQL store. Users, labels and roles are found through the table `tags`."""

from collections.abc import Mapping, Sequence
from hashlib import sha256
from typing import Any

from ratoon.ledger.records import ENDED
from ratoon.stores.database import Database
from ratoon.stores.protocol import ThreadFilter, name_of
from ratoon.values.packing import pack

TAG_SIZE, ROLE_SIZE = 16, 17
"""Roles come and go apart from a thread's other tags, and their length tells them from those."""
_COMMON = 2000
"""A search counts up to this many threads for each of its tests, to begin with the rarest."""


def index_entries(user: str | None, labels: Mapping[str, str]) -> list[bytes]:
    """Digests, since an index takes only short entries. The user's comes first."""
    return [sha256(pack(each)).digest()[:TAG_SIZE] for each in [*([] if user is None else [user]), *labels.items()]]


def role_entries(roles: Sequence[str]) -> list[bytes]:
    return [sha256(pack([role])).digest()[:ROLE_SIZE] for role in roles]


def search(store: Database, limit: int, only: ThreadFilter) -> list[Any]:
    """Call it inside `reading`."""
    queries, role = store.queries, only.get("to")
    tags = index_entries(only.get("user"), only.get("labels") or {}) + role_entries([role] if role else [])
    first = _rarest(store, tags, only)
    tests = _tests_of_columns(store, only)
    tests += [(queries["has_tag"].format(id="d.thread" if first else "id"), [tag]) for tag in tags if tag != first]
    if (before := only.get("before")) is not None:
        tests.append(("d.thread < ?" if first else "id < ?", [before]))
    filters = "".join(f" AND {test}" for test, _ in tests)
    sql = queries["tagged" if first else "threads"].format(filters=filters, limit=store.limit_of_tagged)
    arguments = [*([first] if first else []), *(value for _, values in tests for value in values), limit]
    return store.execute(sql, arguments).fetchall()


def _tests_of_columns(store: Database, only: ThreadFilter) -> list[tuple[str, Sequence[Any]]]:
    status, at = only.get("status"), only.get("at")
    given = {
        "status = ?": status if at is None or status != "running" else None,
        store.queries["counts_as_running"]: at if status == "running" else None,
        "posted <= seen AND (wake_at IS NULL OR wake_at > ?)": at if status == "paused" else None,
        "queued < ?": 1 if at is not None and status in ENDED else None,
        "workflow = ?": only.get("workflow"),
        store.searched: name_of(text).lower() if (text := only.get("search")) else None,
    }
    tests: list[tuple[str, Sequence[Any]]] = [(test, [value]) for test, value in given.items() if value is not None]
    return [*tests, ("questions > 0", ())] if only.get("asking") else tests


def _rarest(store: Database, tags: Sequence[bytes], only: ThreadFilter) -> bytes | None:
    """The tag whose index leads through the fewest threads, or None if another index does better."""
    ways: list[tuple[bytes | None, str, Sequence[Any]]] = [(tag, "tags WHERE tag = ?", [tag]) for tag in tags]
    ways += [(None, "threads WHERE questions > 0", [])] if only.get("asking") else []
    ways += [
        (None, f"threads WHERE {name} = ?", [value]) for name in ("status", "workflow") if (value := only.get(name))
    ]
    if not tags or len(ways) == 1:
        return tags[0] if tags else None
    count = store.queries["count"].format
    return min(ways, key=lambda way: store.execute(count(rows=way[1]), [*way[2], _COMMON]).fetchall()[0][0])[0]
