"""What a runner runs, and how."""

import asyncio
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias, get_args

from ratoon.engine.call import Runnable
from ratoon.engine.clock import Clock
from ratoon.engine.dry_run import Rehearsal
from ratoon.errors import UsageError
from ratoon.ledger.records import Origin
from ratoon.state.schema import OPEN, Schema
from ratoon.values.codec import Encoder

OnDivergence: TypeAlias = Literal["fail", "reuse", "rerun"]


def check_on_divergence(choice: object) -> None:
    if choice not in get_args(OnDivergence):
        raise UsageError(f"on_divergence is 'fail', 'reuse' or 'rerun', not {choice!r}.")


class Shift:
    """What the threads of one worker share."""

    def __init__(self) -> None:
        self.name = os.urandom(6).hex()
        """It stands for the worker's code, which no checksum could: it may be in any module that a node reaches."""
        self.is_over = False
        """Whether the worker is stopping, so that no new call may start."""
        self.quarantine = asyncio.Lock()
        """Threads that were in several crashes run one at a time, so that only the one to blame is in the next."""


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
    substitute: Callable[[Runnable], Runnable] | None = None
    """Gives what runs in a node's place: a test's stand-in, or one that sends the call to another queue."""
    cache_label: str = ""
    """Keeps the results of a program with stand-ins apart from the real one's."""
    schema_for: Callable[[Origin], Schema] = field(default_factory=lambda: lambda _: OPEN)
    shift: Shift | None = None
    rehearsal: Rehearsal | None = None
