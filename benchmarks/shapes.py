"""Workloads shaped like applications: their data, their usual sizes and their right results. It needs no package."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from enum import Enum
from typing import Any
from uuid import UUID

ROWS = 5_000
TEXT_BYTES = 1_000_000
PHOTO_BYTES = 20_000
LINES = 20
WORDS = [f" word{i}" for i in range(50)]


@dataclass(frozen=True)
class Shape:
    title: str
    """With `{}` for the size."""
    size: int
    """The usual number of steps, rounds, turns or threads. `Trial.work` is called once for each."""
    result: Callable[[int], Any]


class Stage(Enum):
    DRAFT = "draft"
    CHECKED = "checked"


@dataclass
class Line:
    id: UUID
    price: Decimal
    due: datetime


@dataclass
class Invoice:
    stage: Stage
    total: Decimal
    lines: list[Line]


def invoice() -> Invoice:
    first = datetime(2030, 1, 1, tzinfo=UTC)
    lines = [Line(UUID(int=i), Decimal("9.95"), first + timedelta(days=i)) for i in range(LINES)]
    return Invoice(Stage.DRAFT, Decimal(0), lines)


def charged(before: Invoice, times: int = 1) -> Invoice:
    return replace(before, stage=Stage.CHECKED, total=before.total + times * before.lines[0].price)


def message(number: int) -> dict[str, str]:
    """Not `role` and `content`: LangGraph would spend time on turning such a dict into a message of its own."""
    return {"speaker": "clerk" if number % 2 else "user", "text": f"Message {number}. " + "Some words. " * 16}


def table() -> list[dict[str, Any]]:
    return [{"id": i, "name": f"customer {i}", "score": i / 7, "tags": ["new", f"region {i % 9}"]} for i in range(ROWS)]


def row_number(step: int) -> int:
    return step * 97 % ROWS


def agent_reply(earlier_turns: int, found: str) -> str:
    """It shows both that the model got the whole history and that the tool ran."""
    return f"After {earlier_turns} turns: {found}"


def photo(turn: int) -> bytes:
    """They differ, so that no store gains from sharing them."""
    return turn.to_bytes(4) * (PHOTO_BYTES // 4)


def order_status(order: int) -> str:
    return f"Order {order} ships today."


def _conversation(size: int) -> list[dict[str, str]]:
    return [message(i) for i in range(size)]


SHAPES = {
    "messages": Shape("{} steps, each reads a list of message dicts and adds one", 1000, _conversation),
    "models": Shape("{} steps, each reads a list of pydantic models and adds one", 300, _conversation),
    "rows": Shape(
        f"{{}} steps, each reads one of {ROWS:,} rows in state", 50, lambda size: sum(map(row_number, range(size)))
    ),
    "rounds": Shape("a cycle that pauses for a person in each of {} rounds", 300, lambda size: sum(range(size))),
    "document": Shape("a 1 MB text handed through {} steps", 50, lambda size: True),
    "agent": Shape(
        "a chat agent: {} turns with a tool round each",
        60,
        lambda size: [agent_reply(i, order_status(i)) for i in range(size)],
    ),
    "desk": Shape(
        "a guarded desk: {} turns with a photo, a handoff and a tool round each",
        60,
        lambda size: [f"{order_status(i)} [card]" for i in range(size)],
    ),
    "threads": Shape(
        "{} threads of three nodes, one after another", 200, lambda size: [f"total {2 * i}" for i in range(size)]
    ),
    "invoices": Shape(
        "{} steps that update a dataclass of decimals, dates and ids", 200, lambda size: charged(invoice(), size)
    ),
    "form": Shape("{} steps, each fills its own key of the state", 100, lambda size: list(range(size + 1))),
    "nested": Shape("{} rounds through three nested subgraphs that add to a log", 100, lambda size: list(range(size))),
    "tokens": Shape(f"{{}} steps that stream {len(WORDS)} tokens each", 100, lambda size: WORDS * size),
    "scores": Shape(
        "{} items in parallel, merged into a dict", 300, lambda size: {f"item {i}": i * 2 for i in range(size)}
    ),
    "served": Shape("{} turns of one thread over HTTP", 100, lambda size: list(range(1, size + 1))),
    "backlog": Shape(
        "a worker clears {} threads of three nodes", 200, lambda size: [f"total {2 * i}" for i in range(size)]
    ),
}
