"""What reaches a thread from outside. Only its owner writes the ledger, so mail waits beside it until it is used.

Items are numbered from 1 per thread, and the commit that records an item's use also removes it. A store holds
each as a row, `(kind, *fields)`. Like `records`, this is part of the stored format.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, get_args

from ratoon.ledger.records import Row, StoredFailure, StoredSteering


class Answer(NamedTuple):
    call: int
    value: bytes | None
    """None says that the deadline came first. For a remote call it is a `Reply`, `WITHDRAWN`, or None if cancelled."""
    state: tuple[tuple[str, bytes], ...] = ()
    by: str | None = None
    at: float | None = None


class Message(NamedTuple):
    topic: str
    value: bytes
    sent_at: float | None = None
    """By the sender's clock. None in format 1."""


class Cancel(NamedTuple):
    turn: int
    """The seq of the turn's record, so that a late one cannot end the next turn."""
    by_caller: bool = False
    """Whether it comes from the caller of a remote call."""
    undoes: bool = True
    """False for a thread that is about to be erased."""


class Queued(NamedTuple):
    """An input that came while the thread was busy. It becomes a turn when those before it have ended."""

    request_id: str
    input: bytes
    state: tuple[tuple[str, bytes], ...]
    labels: Mapping[str, str]
    priority: int | None


class Reply(NamedTuple):
    """The result of a remote call: one that ran on another queue."""

    usage: Sequence[Any] = ()
    failure: StoredFailure | None = None
    output: bytes | None = None
    steering: StoredSteering | None = None
    writes: Sequence[tuple[Any, ...]] = ()
    overdue: bool = False
    """Whether it failed for want of a worker, and so without its retries and its `on_error`."""
    read: Sequence[str] = ()
    touched: Sequence[tuple[Any, ...]] = ()
    """How it has used keys of memory, each as a `Touched` without its turn."""


WITHDRAWN = b""
"""A remote call stopped because its caller had. A caller that has been resumed since sends it off again."""
Item: TypeAlias = Answer | Message | Cancel | Queued
"""In the order of their kinds, from 0."""
Mail: TypeAlias = list[tuple[int, Item]]
_TYPES: tuple[Any, ...] = get_args(Item)


def mail_row(item: Item) -> Row:
    fields = item[:1] if isinstance(item, Cancel) and item[1:] == (False, True) else item
    return (_TYPES.index(type(item)), *fields)


def read_mail(rows: Iterable[tuple[int, Row]]) -> Mail:
    return [(number, _TYPES[kind](*fields)) for number, (kind, *fields) in rows]


def count_queued(rows: Iterable[Row]) -> int:
    return sum(_TYPES[row[0]] is Queued for row in rows)


def queued_in(mail: Mail) -> list[tuple[int, Queued]]:
    return [(number, item) for number, item in mail if isinstance(item, Queued)]


def answers_in(mail: Mail) -> dict[int, Answer]:
    return {item.call: item for _, item in mail if isinstance(item, Answer)}
