"""Reruns many threads, and says whether they have got worse."""

import asyncio
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import fmean
from typing import TYPE_CHECKING, Any

from ratoon.agents.models import needs_extra
from ratoon.client.threads import Threads
from ratoon.errors import RatoonError
from ratoon.nodes.base import BaseNode
from ratoon.stores.protocol import ThreadInfo
from ratoon.testing.fresh_names import check_spelling
from ratoon.testing.paid_work import PaidWork
from ratoon.testing.past import read_past
from ratoon.testing.rerun_results import Rerun
from ratoon.testing.reruns import play

if TYPE_CHECKING:
    from ratoon.testing.scoring import Score


@dataclass(frozen=True)
class Evaluated:
    thread_id: str
    rerun: Rerun | None = None
    scores: "Mapping[int, Sequence[Score]]" = field(default_factory=dict)
    """By the turn's number."""
    problem: str | None = None
    """Why it could not be played."""

    @property
    def has_broken(self) -> bool:
        """Whether a turn fails that did not."""
        turns = self.rerun.turns if self.rerun else ()
        return any(turn.new.status == "failed" != turn.old.status for turn in turns)


@dataclass(frozen=True)
class MeanScore:
    """Over the turns that have the score on both sides. True counts as 1, and False as 0."""

    name: str
    old: float | None
    new: float | None
    turns: int
    lost: int
    """How many turns had it, and did not complete in the rerun."""
    errors: int
    has_dropped: bool


class Evaluation:
    def __init__(
        self,
        workflows: Sequence[BaseNode[Any]],
        evaluators: Any,
        paid: PaidWork,
        live: Collection[str],
        fresh: Collection[str],
    ) -> None:
        check_spelling(fresh, workflows)
        self._workflows, self._paid = {each.name: each for each in workflows}, paid
        self._live, self._fresh, self._scorer = live, fresh, None
        if evaluators is not None:
            with needs_extra("evals", "Scoring with `evaluators`"):
                from ratoon.testing.scoring import Scorer
            self._scorer = Scorer(evaluators, paid)

    async def run(
        self,
        threads: Threads,
        chosen: Sequence[ThreadInfo],
        options: dict[str, Any],
        concurrency: int,
        on_done: Callable[[Evaluated], None],
    ) -> list[Evaluated]:
        """`options` are the runners'."""
        left, done = iter(chosen), dict[str, Evaluated]()

        async def work() -> None:
            for thread in left:
                try:
                    done[thread.thread_id] = await self._of(threads, thread, options)
                except RatoonError as error:
                    done[thread.thread_id] = Evaluated(thread.thread_id, problem=str(error))
                on_done(done[thread.thread_id])

        async with asyncio.TaskGroup() as group:
            for _ in range(min(concurrency, len(chosen))):
                group.create_task(work())
        return [done[thread.thread_id] for thread in chosen]

    async def _of(self, threads: Threads, thread: ThreadInfo, options: dict[str, Any]) -> Evaluated:
        past, paid = await read_past(threads, thread_id := thread.thread_id), self._paid
        around = partial(paid.reply, thread_id)
        rerun = await play(
            self._workflows[thread.workflow], past, self._live, self._fresh, options, around_sending=around
        )
        turns = [replace(t, new=replace(t.new, seconds=paid.seconds_of(thread_id, t.number))) for t in rerun.turns]
        scores = {}
        for before, turn in zip(past.turns, turns, strict=False) if self._scorer else ():
            assert self._scorer
            scores[turn.number] = await self._scorer.scores(thread_id, before, turn)
        return Evaluated(thread_id, replace(rerun, turns=turns), scores)


def mean_scores(results: Iterable[Evaluated]) -> list[MeanScore]:
    """A score that is lost counts as a drop, or a change that stops every hard thread would look like a gain."""
    by_name: dict[str, list[tuple[Score, bool]]] = {}
    for result in results:
        for turn in result.rerun.turns if result.rerun else ():
            for score in result.scores.get(turn.number, ()):
                if not isinstance(score.old, str):
                    by_name.setdefault(score.name, []).append((score, turn.new.status == "completed"))
    means = []
    for name, scores in by_name.items():
        pairs = [(s.old, s.new) for s, _ in scores if isinstance(s.old, int | float) and isinstance(s.new, int | float)]
        old, new = (round(fmean(side), 9) for side in zip(*pairs, strict=True)) if pairs else (None, None)
        lost = sum(not has_completed and score.old is not None for score, has_completed in scores)
        errors = sum(score.error is not None for score, _ in scores)
        has_dropped = lost > 0 or (old is not None and new is not None and new < old)
        means.append(MeanScore(name, old, new, len(pairs), lost, errors, has_dropped))
    return means
