"""What a rerun gives back."""

import json
from dataclasses import dataclass, field
from difflib import unified_diff
from typing import Any, Literal, TypeAlias

from ratoon.ledger.records import Status
from ratoon.ledger.results import NO_USAGE, Usage
from ratoon.testing.script import ToolCall
from ratoon.values.json.files import without_bytes
from ratoon.values.json.outward import or_why_not

Kind: TypeAlias = Literal["added", "removed", "moved", "input", "prompt", "state", "output", "status"]
_SAYS: dict[Kind, str] = {
    "added": "is a new call",
    "removed": "is not called",
    "moved": "is called in another order",
    "input": "has another input",
    "prompt": "sends another prompt",
    "state": "writes other state",
    "output": "has another output",
    "status": "ends in another way",
}
_MOST_LINES, _WIDTH = 60, 300


@dataclass(frozen=True)
class Unrecorded:
    """A call that was not run, because it has no recorded result and is not named in `live`."""

    turn: int
    path: str
    name: str
    """The name to put in `live`. One that starts with `$` is a question or a message, which only a record can give."""
    input: Any


@dataclass(frozen=True)
class Difference:
    """One way in which the rerun differs from the original. As text it is a small diff."""

    turn: int
    kind: Kind
    path: str
    old: Any = None
    new: Any = None

    def __str__(self) -> str:
        old, new = ([] if self.kind == absent else _lines(value) for absent, value in self._sides())
        if old == new:  # They differ in type, as 5 and "5" do.
            old, new = [repr(self.old)], [repr(self.new)]
        lines = list(unified_diff(_folded(old), _folded(new), lineterm="", n=2))[3:]
        more = [f"... and {len(lines) - _MOST_LINES:,} more lines"] if len(lines) > _MOST_LINES else []
        return "\n  ".join([f"turn {self.turn}: {self.path} {_SAYS[self.kind]}", *lines[:_MOST_LINES], *more])

    def _sides(self) -> tuple[tuple[Kind, Any], ...]:
        return ("added", self.old), ("removed", self.new)


def _folded(lines: list[str]) -> list[str]:
    """An instruction is often one long line, and the change may be at its end."""
    return [each[at : at + _WIDTH] for each in lines for at in range(0, len(each) or 1, _WIDTH)]


def _lines(value: Any) -> list[str]:
    if type(value) is list and value and all(type(each) is str and each for each in value):
        return [line for each in value for line in each.split("\n")]
    if type(value) is str:
        return value.split("\n")
    shown = without_bytes(or_why_not(value))
    short = json.dumps(shown, ensure_ascii=False)
    return [short] if len(short) < 100 else json.dumps(shown, ensure_ascii=False, indent=1).split("\n")


@dataclass(frozen=True)
class TurnResult:
    """How one turn went, in the original or in the rerun."""

    status: Status | Literal["stopped"]
    output: Any = None
    error: str | None = None
    tools: list[ToolCall] = field(default_factory=list)
    usage: Usage = NO_USAGE
    """Without what was spent inside calls that the rerun took from the record, so that both sides compare."""
    seconds: float = 0.0
    """Those spent in model requests, on the same terms."""


@dataclass(frozen=True)
class RerunTurn:
    number: int
    input: Any
    old: TurnResult
    new: TurnResult


@dataclass(frozen=True)
class Rerun:
    """`status`, `output`, `error` and `state` are those of the last turn that was played."""

    thread_id: str
    status: Status | Literal["stopped"]
    """It is "stopped" if a call had no record."""
    output: Any
    error: str | None
    state: dict[str, Any]
    usage: Usage
    """What the rerun has spent, over all turns."""
    unrecorded: list[Unrecorded]
    differences: list[Difference]
    turns: list[RerunTurn]
    """Those that were played. None follows one that stopped, failed or paused."""
    turns_left: int
    untried: list[str] = field(default_factory=list)
    """The agents and workflows that got their recorded results, since they came from the cache or ran on a queue."""
