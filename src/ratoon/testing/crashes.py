"""Finds out whether a workflow survives a crash at any point."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any, TypeAlias

from ratoon.client.blocking import block_on
from ratoon.errors import RatoonError, UsageError
from ratoon.ledger.history import History
from ratoon.ledger.recorded import Recorded
from ratoon.ledger.resets import ids_upwards
from ratoon.ledger.results import RunResult
from ratoon.stores.in_memory import MemoryStore
from ratoon.stores.protocol import Batch, Committed, Job
from ratoon.testing.clock import Clock
from ratoon.testing.harness import Harness
from ratoon.testing.script import given_replies
from ratoon.values.codec import encode
from ratoon.values.fingerprint import difference, fingerprint

_THREAD = "crash-test"
_Kind: TypeAlias = tuple[str, ...]


@dataclass(frozen=True)
class Cut:
    commit: int
    """The crash came right after this commit, counted from 1."""
    after: str
    """The path of the last call that had finished."""
    problem: str


class CrashUnsafe(AssertionError):
    """Some crashes change the result, or repeat finished work. `cuts` lists them."""

    def __init__(self, cuts: list[Cut], total: int) -> None:
        lines = [f"  after commit {cut.commit} ({cut.after}): {cut.problem}" for cut in cuts[:10]]
        super().__init__("\n".join([f"{len(cuts)} of {total} crashes end differently:", *lines]))
        self.cuts = cuts


class _Remembering(MemoryStore):
    """Keeps what each commit left behind, which is all that a crash right after it would leave."""

    def __init__(self, clock: Clock) -> None:
        super().__init__()
        self._clock, self.is_on = clock, False
        self.moments: list[tuple[MemoryStore, float]] = []

    def commit(self, batches: Sequence[Batch], jobs: Sequence[Job] = ()) -> Committed:
        outcome = super().commit(batches, jobs)
        if self.find(_THREAD) and self.is_on:
            self.moments.append((self.crashed(), self._clock.now()))
        return outcome


def check_crash_safety(workflow: Any, node_input: Any = None, *, state: Any = None, **options: Any) -> int:
    """Runs the workflow, and then resumes it from every one of its commits, as after a crash there.

    Raises `CrashUnsafe` if a resume ends with another output or state, or runs a finished call again.
    Otherwise returns the number of crashes that it tried. `options` are those of `Harness`::

        check_crash_safety(workflow, "order 7", answers=[True])

    The nodes really run, many times over. Give those with outside effects stand-ins.
    """
    return block_on(_check(workflow, node_input, state, options))


async def _check(workflow: Any, node_input: Any, state: Any, options: dict[str, Any]) -> int:
    if "store" in options:
        raise UsageError("check_crash_safety takes no store: it needs its own, to copy at every commit.")
    given_replies.set({})
    clock = options.pop("clock", None) or Clock()
    harness = Harness(workflow, store=(store := _Remembering(clock)), clock=clock, **options)
    await harness.submit(node_input, thread_id=_THREAD, state=state)
    await harness._send_messages(_THREAD)
    store.is_on = True
    expected, work = await harness.play_on(_THREAD), _tally(_finished(store))
    cuts = []
    for number, (left, now) in enumerate(store.moments, 1):
        before, later = _finished(left), Clock(datetime.fromtimestamp(now, UTC))
        try:
            result = await Harness(workflow, store=left, clock=later, **options).play_on(_THREAD)
            problems = [*_repeats(before, _finished(left), work), *_differences(expected, result)]
        except RatoonError as error:
            problems = [f"{type(error).__name__}: {error}"]
        if problems:
            cuts.append(Cut(number, before[-1].path if before else "the start", "; ".join(problems)))
    if cuts:
        raise CrashUnsafe(cuts, len(store.moments))
    return len(store.moments)


def _differences(expected: RunResult, result: RunResult) -> Iterator[str]:
    for part in ("status", "output", "state"):
        old, new = encode(getattr(expected, part)), encode(getattr(result, part))
        if fingerprint(old) != fingerprint(new):
            yield difference(part, old, new)


def _repeats(before: list[Recorded], after: list[Recorded], usual: Counter[_Kind]) -> list[str]:
    """A repeat ends a second time, or is one more of its kind than a run without a crash has."""
    ends, extra = {call.id: call.end for call in after}, _tally(after) - usual
    again = [call for call in before if ends.get(call.id) != call.end or extra[_kind(call)]]
    # A parent that failed runs again if the crash came while its children were being undone.
    redone = {call.parent.id for call in after if call.was_undone and call.parent}
    again = [call for call in again if redone.isdisjoint(ids_upwards(call))]
    return [f"{call.path} had finished, and ran again" for call in again[:1]]


def _finished(store: MemoryStore) -> list[Recorded]:
    """In the order in which they did."""
    thread = store.find(_THREAD)
    calls = History(0, store.read(thread.key, 0) if thread else []).calls.values()
    return sorted((call for call in calls if call.output is not None and not call.built_in), key=lambda call: call.end)


def _tally(calls: list[Recorded]) -> Counter[_Kind]:
    return Counter(map(_kind, calls))


def _kind(call: Recorded) -> _Kind:
    """The names in its path. The run ids may depend on timing."""
    return (*_kind(call.parent), call.name) if call.parent else ()
