"""A database of the benchmark's own, so that nothing else on the server is touched."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import parse_qs, urlsplit
from uuid import uuid4


def connect(url: str) -> Any:
    import psycopg  # Only a run with --postgres needs it.

    return psycopg.connect(url, autocommit=True)


def is_server_url(url: str) -> bool:
    """A `dbname` parameter would override the path, and lead `empty` to somebody else's database."""
    parts = urlsplit(url)
    return parts.scheme == "postgresql" and "dbname" not in parse_qs(parts.query)


@contextmanager
def own_database(server: str) -> Iterator[str]:
    import psycopg

    name, parts = f"ratoon_benchmark_{uuid4().hex[:12]}", urlsplit(server)
    try:
        with connect(server) as db:
            db.execute(f"CREATE DATABASE {name}")
            print(f"PostgreSQL {db.info.parameter_status('server_version')}\n", flush=True)
    except psycopg.Error as error:
        sys.exit(f"--postgres needs a server on which it may create a database: {error}")
    try:
        yield f"postgresql://{parts.netloc}/{name}?{parts.query}".rstrip("?")
    finally:
        with connect(server) as db:
            db.execute(f"DROP DATABASE {name} WITH (FORCE)")


def empty(url: str) -> None:
    """Removes every engine's tables from a database that `own_database` made."""
    with connect(url) as db:
        db.execute("DROP SCHEMA IF EXISTS ratoon, dbos, public CASCADE; CREATE SCHEMA public")
