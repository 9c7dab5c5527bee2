"""What stands in for a turn's past steps, in a checkpoint and in a pruned ledger. These are stored formats."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ratoon.ledger.records import OnDivergence, StoredWrites


class Bookmark(NamedTuple):
    """A step that was all that was left of its graph's walk when it began. A replay can start there."""

    passed: int
    """The graph's children up to this id are past, except for the `unclaimed`."""
    unclaimed: Sequence[int]
    node: str
    input: bytes
    via: int
    place: int
    reach: int
    counted: int
    """The steps that counted towards `max_steps`."""
    writes: Sequence[tuple[int, int, bool]]
    """Those of the past steps: the seq and index at which each is stored, and whether it is an update."""
    read: Sequence[str]
    """The keys that they have read and, in `keys_read`, with those of the branches that were dropped."""
    keys_read: Sequence[str]
    numbers: Mapping[str, int]
    """The last automatic run id of each name."""


class Standing(NamedTuple):
    """What a turn's records have added up to, for when some of them are left out."""

    progress: StoredWrites
    questions: Sequence[int]
    usage: Sequence[Any]
    restarts: int
    on_divergence: OnDivergence
    have_work: Sequence[int]
    have_waited: Sequence[int]
