"""A parent that runs again, against the records of its children.

Each call claims its record. A call that has none is new work, which `HeldCalls` may have to hold back.
"""

import asyncio
from collections.abc import Callable

from ratoon.engine.divergence import diverge, end_run
from ratoon.engine.doubts import Doubts
from ratoon.engine.execution import Execution
from ratoon.engine.held_calls import GateMode, HeldCalls, Replaying
from ratoon.engine.holdings import Holdings
from ratoon.engine.lanes import Lanes
from ratoon.engine.replay_order import ReplayOrder, patience_for
from ratoon.engine.runnable import CallSpec
from ratoon.ledger.matching import Leeway, Matcher, Written
from ratoon.ledger.recorded import Recorded
from ratoon.ledger.records import CallStarted, Claimed

_LONGEST_DRY_WAIT = 5.0


class Replay:
    """Owns which of one parent's records have been claimed."""

    def __init__(
        self,
        execution: Execution,
        parent: Replaying,
        matcher: Matcher,
        lanes: Lanes,
        running: Callable[[], int],
        mode: GateMode,
    ) -> None:
        """`running` counts the parent's open calls that do not wait."""
        self._execution, self._parent, self._lanes, self._running, self._mode = execution, parent, lanes, running, mode
        self.matcher, self.order = matcher, ReplayOrder(parent, matcher.records, lanes, self._at_gap)
        self._held: HeldCalls | None = None
        self._doubts = Doubts(parent.record) if parent.record and parent.record.set_aside else None

    @property
    def held(self) -> HeldCalls:
        """Made when it is needed, since most replays find a record for every call."""
        if self._held is None:
            self._held = HeldCalls(
                self._execution, self._parent, self.matcher, self._lanes, self._mode, self.order.began, self._running,
                self.claim,
            )  # fmt: skip
        return self._held

    @property
    def is_deciding(self) -> bool:
        return bool(self._held and self._held.is_deciding)

    @property
    def lets_all_in(self) -> bool:
        """Whether a call that has found its record may run without asking `held`."""
        return self._held is None

    def claim(self, call: CallStarted, written: Written, leeway: Leeway) -> Recorded | None:
        if (
            self.matcher.has_guessed
            and call.held
            and call.name[0] != "$"
            and (taken := self.matcher.taken_from(call))
            and self._execution.on_divergence == "fail"
        ):
            diverge(self._execution, self._parent, taken[1], taken[0], written)
        if (record := self.matcher.claim(call, written, leeway)) is not None:
            if self.matcher.is_abandoned(record):
                self._execution.journal.append(Claimed(record.id, None))
            if self._held:
                self._held.note_claim()
        return record

    def claim_doubted(self, spec: CallSpec, call: CallStarted, holdings: Holdings | None) -> Recorded | None:
        if self._doubts is None:
            return None
        from_results = holdings.from_results.get(spec.held, set()) if holdings else set()
        if record := self._doubts.take(spec, call, from_results):
            matched_by = None if call.via is None else (None, call.via, None, call.held)
            self._execution.journal.append(Claimed(record.id, matched_by))
        return record

    async def wait_for_cancel(self, call: Replaying, record: Recorded) -> None:
        """The parent cancelled this call before, and went on without it. Returns only if it is to run all the same."""
        limit, is_dry = patience_for(record), bool(self._execution.settings.dry_run)
        await asyncio.sleep(min(limit, _LONGEST_DRY_WAIT) if is_dry else limit)
        if is_dry and limit > _LONGEST_DRY_WAIT:
            await self._execution.wait(call, call.id, None, pauses=True)
        # One of the results that the order holds back may be what leads to the cancel.
        while await self._lanes.at_rest(lambda: True, insists=False, slow_lanes=True) and self.order.has_waiters():
            await asyncio.sleep(limit)
        if self._execution.on_divergence == "rerun":
            return
        end_run(
            self._execution,
            f"{self._parent} cancelled {record.path} when it ran before, and went on without it, but has not "
            f"cancelled it in {limit:.1f} seconds this time. Keep the old timeout or race for such threads with "
            '`await ctx.patched("name")`, or resume with on_divergence="rerun" to start the call again.',
        )

    def _at_gap(self) -> bool:
        return self.held.at_gap()
