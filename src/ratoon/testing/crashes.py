"""Finds out whether a workflow survives a crash at any point."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from ratoon.blocking import block_on
from ratoon.core import records as r
from ratoon.core.errors import RatoonError
from ratoon.core.fingerprint import difference, fingerprint
from ratoon.core.history import History
from ratoon.core.records import Record
from ratoon.core.values import encode
from ratoon.stores.memory import MemoryStore
from ratoon.stores.protocol import Batch, Job, Lease
from ratoon.testing.clock import Clock
from ratoon.testing.harness import Harness

_THREAD = "crash-test"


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

    def commit(self, batches: Sequence[Batch], jobs: Sequence[Job] = ()) -> tuple[list[Lease], list[Any]]:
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
    clock = options.pop("clock", None) or Clock()
    harness = Harness(workflow, store=(store := _Remembering(clock)), clock=clock, **options)
    await harness.submit(node_input, thread_id=_THREAD, state=state)
    await harness.send_messages(_THREAD)
    store.is_on = True
    expected = await harness.play_on(_THREAD)
    expected_work = _work(History(0, _records(store)))
    cuts = []
    for number, (left, now) in enumerate(store.moments, 1):
        before = History(0, _records(left))
        finished = {call.id: call for call in before.calls.values() if call.output is not None and not call.built_in}
        later = Clock(datetime.fromtimestamp(now, UTC))
        try:
            result = await Harness(workflow, store=left, clock=later, **options).play_on(_THREAD)
        except RatoonError as error:
            problems = [f"{type(error).__name__}: {error}"]
        else:
            records = _records(left)
            again = [
                finished[each[2]].path for each in records[before.seq :] if each[0] == r.RESTART and each[2] in finished
            ]
            extra = _work(History(0, records)) - expected_work
            again += [call.path for call in finished.values() if extra[_kind(call.path)]][:1]
            problems = [f"{path} had finished, and ran again" for path in again]
            for part in ("status", "output", "state"):
                old, new = encode(getattr(expected, part)), encode(getattr(result, part))
                if fingerprint(old) != fingerprint(new):
                    problems.append(difference(part, old, new))
        if problems:
            last = max(finished.values(), key=lambda call: call.end, default=None)
            cuts.append(Cut(number, last.path if last else "the start", "; ".join(problems)))
    if cuts:
        raise CrashUnsafe(cuts, len(store.moments))
    return len(store.moments)


def _records(store: MemoryStore) -> list[Record]:
    thread = store.find(_THREAD)
    return store.read(thread.key, 0) if thread else []


def _work(history: History) -> Counter[str]:
    return Counter(_kind(call.path) for call in history.calls.values() if call.output is not None)


def _kind(path: str) -> str:
    """A path without its run ids, which may depend on timing."""
    return "/".join(part.partition("@")[0] for part in path.split("/"))
