"""What a runner runs, and how."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from ratoon.core.schema import Schema
from ratoon.core.values import Encoder
from ratoon.runtime.call import Runnable
from ratoon.runtime.clock import Clock
from ratoon.runtime.rehearsal import Rehearsal

OnDivergence: TypeAlias = Literal["fail", "reuse", "rerun"]


@dataclass(frozen=True)
class Program:
    root: Runnable
    schema: Schema
    encoder: Encoder
    max_depth: int
    model: Any
    as_node: Callable[[Any], Runnable]
    clock: Clock
    in_place: float = float("inf")
    """The longest that a run waits for a timer. For a longer one it pauses, and something else must wake it."""
    hold: float = 2.0
    """How long a call that matches no record waits for other lanes to claim theirs."""
    stand_ins: Mapping[str, Runnable] = field(default_factory=dict)
    rehearsal: Rehearsal | None = None
