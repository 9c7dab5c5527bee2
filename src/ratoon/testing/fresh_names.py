"""Refuses a name in `fresh` that would not run. The rerun would report no change, without having tried it."""

from collections.abc import Collection, Sequence
from difflib import get_close_matches
from string import digits
from typing import Any

from ratoon.errors import UsageError
from ratoon.testing.names import names_in_reach, node_names_in_reach
from ratoon.testing.past import PastCall, PastThread

_SURELY_A_SLIP = 0.8


def check_spelling(fresh: Collection[str], workflows: Sequence[Any], past: PastThread | None = None) -> None:
    """Only a near miss is refused, since the code does not show every name, such as those of an MCP server's tools."""
    recorded = {call.name for turn in past.turns for call in turn.calls()} if past and fresh else set()
    unknown = set(fresh) - recorded
    for name in sorted(unknown and unknown - names_in_reach(workflows)):
        for close in get_close_matches(name, node_names_in_reach(workflows) - {*fresh}, cutoff=_SURELY_A_SLIP):
            if name.rstrip(digits) != close.rstrip(digits):  # Numbered nodes are alike on purpose.
                raise UsageError(
                    f"`fresh` has {name!r}, but the code has no such node or tool. Did you mean {close!r}?"
                )


def check_reached(fresh: Collection[str], replayed: Collection[PastCall]) -> None:
    """`replayed` are the records below the calls that got their recorded results."""
    if inner := min((each for each in replayed if each.name in fresh), key=lambda each: each.began, default=None):
        outer = next(each for each in inner.upwards() if each not in replayed)
        raise UsageError(
            f"`fresh` has {inner.name!r}, which did not run: it is called by {outer.path}, and that got its recorded "
            f"result. Add {outer.name!r} to `fresh` too, if it may really run."
        )
