"""What stands in for a turn's past steps, in a checkpoint and in a pruned ledger. These are stored formats."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

from ratoon.ledger.records import OnDivergence, StoredWrites

WritePlaces = Sequence[tuple[int, int, bool]]
"""For each of some writes, the seq and index at which it is stored, and whether it is an update."""


class Shortcut(NamedTuple):
    """Leads over steps that one branch took in a row, while others were beside it."""

    after: int
    """The call that led to the first of them. The next four fields are of the step that follows the last."""
    node: str
    input: bytes
    via: int
    place: int
    writes: WritePlaces
    read: Sequence[str]
    """The keys that the branch has read since it began."""
    upstream: bytes | None = None
    """As in a bookmark."""


class Bookmark(NamedTuple):
    """A step that was all that was left of its graph's walk when it began. A replay can start there.

    If there has been none, `via` is 0, and a replay starts at the graph's first nodes.
    """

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
    writes: WritePlaces
    """Those of the past steps."""
    read: Sequence[str]
    """The keys that they have read and, in `keys_read`, with those of the branches that were dropped."""
    keys_read: Sequence[str]
    numbers: Mapping[str, int]
    """The last automatic run id of each name."""
    shortcuts: Sequence[Sequence[Any]] = ()
    """On the way from there."""
    skipped_until: int = 0
    """They lead over the children after `passed` up to this id, except for the `kept`."""
    kept: Sequence[int] = ()
    upstream: bytes | None = None
    """If its input is None and the graph has a use for it, the nearest value before."""

    def leaves_out(self, children: Iterable[int]) -> set[int]:
        return {each for each in children if each <= max(self.passed, self.skipped_until)} - {
            *self.unclaimed,
            *self.kept,
        }

    def places(self) -> Iterator[tuple[int, int, bool]]:
        return chain(self.writes, *(Shortcut(*each).writes for each in self.shortcuts))


class Standing(NamedTuple):
    """What a turn's records have added up to, for when some of them are left out."""

    progress: StoredWrites
    questions: Sequence[int]
    usage: Sequence[Any]
    restarts: int
    on_divergence: OnDivergence
    have_work: Sequence[int]
    have_waited: Sequence[int]
