"""What the shared SQL needs of a database: its dialect, its named statements, and a way to run them."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from string import Template
from typing import Any, ClassVar, Protocol, TypeVar

from ratoon.stores.rows import INFO_COLUMNS

T = TypeVar("T")


def named_statements(file: str) -> dict[str, str]:
    _, *parts = re.split(r"^-- name: (\w+)\n", (Path(__file__).parent / file).read_text("utf-8"), flags=re.M)
    return dict(zip(parts[::2], map(str.strip, parts[1::2]), strict=True))


def shared_queries(schema: str) -> dict[str, str]:
    """Each table is named with its schema, because a search path would not last behind a connection pooler."""
    statements = named_statements("queries.sql")
    words = {"schema": schema, "info": INFO_COLUMNS, "stamp": Template(statements["stamp"]).substitute(schema=schema)}
    return {name: Template(sql).substitute(words) for name, sql in statements.items()}


class Cursor(Protocol):
    @property
    def rowcount(self) -> int: ...
    def fetchall(self) -> list[Any]: ...


class Database(ABC):
    queries: ClassVar[dict[str, str]]
    searched = "instr(CAST(lower(name) AS BLOB), ?) > 0"
    limit_of_tagged = "?"
    for_update = ""
    """What locks the rows that a query finds, where a transaction does not lock the whole store."""

    @abstractmethod
    def execute_many(self, sql: str, rows: Sequence[Sequence[Any]]) -> None: ...

    @abstractmethod
    def execute(self, sql: str, arguments: Sequence[Any] = ()) -> Cursor:
        """Works only inside `reading` or `writing`."""

    @abstractmethod
    def reading(self, work: Callable[[], T], if_missing: T) -> T:
        """Does the work with a connection. It does not make a store that is not there."""

    @abstractmethod
    def writing(self, work: Callable[[], T], statements: int) -> T:
        """Does the work in a transaction. One statement is a transaction by itself, and quicker so."""
