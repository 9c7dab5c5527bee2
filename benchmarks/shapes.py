"""Workloads shaped like applications: their data, their usual sizes and their right results. It needs no package."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

ROWS = 5_000
TEXT_BYTES = 1_000_000


@dataclass(frozen=True)
class Shape:
    title: str
    """With `{}` for the size."""
    size: int
    """The usual number of steps, rounds, turns or threads. `Trial.work` is called once for each."""
    result: Callable[[int], Any]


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
    "threads": Shape(
        "{} threads of three nodes, one after another", 200, lambda size: [f"total {2 * i}" for i in range(size)]
    ),
}
