"""New calls of a parent that runs again, held back while any record that binds is unclaimed (see `ledger.binding`).

If the parent's lanes come to rest like that, this decides what follows: lanes get past a semaphore, a record is
reused, a question is asked anew, or the code has left its recorded path.
"""

import asyncio
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple, NoReturn, Protocol, TypeAlias

from ratoon.asyncio_internals import Task
from ratoon.engine.divergence import diverge, passed_over
from ratoon.engine.execution import Execution
from ratoon.engine.gates import Gates
from ratoon.engine.lanes import Lanes, Parent
from ratoon.engine.replay_order import patience_for
from ratoon.ledger.binding import Binding, Weight
from ratoon.ledger.matching import Group, Leeway, Matcher, Written, group, misread
from ratoon.ledger.recorded import Recorded
from ratoon.ledger.records import Abandoned, CallStarted, Claimed, Patched
from ratoon.values.packing import unpack

GateMode: TypeAlias = Literal["kept", "checked", "opened"]
"""How an attempt treats the locks and semaphores of its lanes.

- kept: if they keep lanes from claiming their records, it lets those in only to look, and then starts over.
- checked: that look has shown that every record will be claimed, so lanes are not held back.
- opened: it lets lanes past semaphores for good, because their results are needed in the recorded order.
"""
_NEVER_HELD = ("$now", "$uuid")


class Replaying(Parent, Protocol):
    record: Recorded | None

    @property
    def varies(self) -> bool: ...
    def rewind(self, gates: GateMode) -> None: ...
    def set_waiting(self, waiting: bool) -> None: ...


class Found(NamedTuple):
    """For a call that matches nothing: a record that it takes all the same, or one whose questions it asks anew."""

    reused: Recorded | None = None
    replaced: Recorded | None = None


@dataclass(eq=False)
class _Held:
    call: CallStarted
    written: Written
    schema: bytes | None
    """For a question, that of its answer."""
    released: "asyncio.Future[None]"
    found: Found = Found()  # noqa: RUF009


class HeldCalls:
    """Owns one parent's calls and patches that are held back, and lets them go."""

    def __init__(
        self,
        execution: Execution,
        parent: Replaying,
        matcher: Matcher,
        lanes: Lanes,
        mode: GateMode,
        began: float,
        running: Callable[[], int],
        claim: Callable[[CallStarted, Written, Leeway], Recorded | None],
    ) -> None:
        """The replay `began` at that time of the loop. `running` counts the parent's open calls that do not wait."""
        self._execution, self._parent, self._matcher, self._lanes = execution, parent, matcher, lanes
        self._mode, self._began, self._running, self._claim = mode, began, running, claim
        self._held: dict[Group, dict[_Held, None]] = {}
        self._count = 0
        """How many calls stand still here."""
        self._patches: list[asyncio.Future[bool]] = []
        self._passed: set[str] = set()
        self._gave_up: _Held | None = None
        """A call that was cancelled while it was held."""
        self._gates, self._is_looking, self._met_semaphore = Gates(), False, False
        self._watch: asyncio.Task[None] | None = None

    @cached_property
    def _binding(self) -> Binding:
        record = self._parent.record
        started_over = record.started_over if record else 0
        return Binding(self._matcher.ahead(), self._matcher.is_ahead, started_over, self._execution.mailbox.answers)

    @property
    def is_deciding(self) -> bool:
        return bool(self._patches)

    def passed_over(self) -> Iterable[Recorded]:
        """The records that would hold back any new call."""
        return self._binding.all(self._parent.varies)

    def expected_until(self) -> float:
        """The loop's time by which the lanes should have claimed the next record."""
        record = next(self._matcher.ahead(), None)
        return self._began + patience_for(record) if record else 0.0

    async def resolve(self, call: CallStarted, written: Written, schema: bytes | None, lane: Task) -> Found | None:
        """For a call that matches nothing. None if it is new work that nothing holds back."""
        among = group(call)
        if call.name in _NEVER_HELD:
            return None
        if self._mode == "checked" and lane is not self._parent.task:
            # The lanes come in another order than in the look, so other lanes may have written other state by now.
            record = self._claim(call, written, Leeway.OTHER_STATE) if written else None
            return Found(record) if record else None
        if self._parent.varies:
            self._binding.note_drift(call)
        if not (self._is_looking or self._in_the_way(among)):
            record = self._claim(call, written, Leeway.CUT_OFF) if call.held or written else None
            return Found(record) if record else None
        held = _Held(call, written, schema, self._execution.loop.create_future())
        self._held.setdefault(among, {})[held] = None
        try:
            await self._stand_still(held.released)
        except asyncio.CancelledError:
            self._held.get(among, {}).pop(held, None)
            if not self._matcher.claim(call, written, Leeway.CUT_OFF):
                self._gave_up = self._gave_up or held
            raise
        return held.found

    async def admit(self, call: Replaying) -> None:
        """Before a call's body runs."""
        while self._passed:  # Not before, since a run that diverges may have come to the patch by a wrong way.
            self._execution.journal.append(Patched(self._parent.id, self._passed.pop(), False))
        if self._is_looking:
            await self._stand_still(self._execution.loop.create_future())
        elif self._mode == "opened":
            await self._gates.wait_for_turn(call.task, call.set_waiting)

    async def has_passed(self, patch: str) -> bool:
        """Whether the parent had got beyond this patch when it ran before."""
        if not self._has_any_ahead():
            return False
        decided: asyncio.Future[bool] = self._execution.loop.create_future()
        self._patches.append(decided)
        self._watch = self._watch or self._lanes.watch(self._decide())
        if has_passed := await decided:
            self._passed.add(patch)
        return has_passed

    def check_end(self) -> None:
        """The body has returned."""
        if not (missed := list(self.passed_over())):
            return
        if self._execution.on_divergence == "rerun":
            self.abandon(missed)
        elif self._gave_up:
            self._diverge(self._gave_up)
        elif answer := next(filter(None, map(self._binding.answer_in, missed)), None):
            passed_over(self._execution, f"{self._parent} ends", answer)

    def check_failure(self) -> None:
        """The body has raised an error of its own. That may be only because calls were held back."""
        held = self._gave_up or (next(iter(self._all_held()), None) if self._is_looking else None)
        if held and self._in_the_way(group(held.call)) and self._execution.on_divergence == "fail":
            self._diverge(held)

    def abandon(self, records: Iterable[Recorded]) -> None:
        self._execution.journal.append(Abandoned(self._parent.id, self._matcher.abandon(records)))

    def note_claim(self) -> None:
        if self._watch:
            self._release()

    # Holding calls back.

    def _in_the_way(self, among: Group) -> Recorded | None:
        varies = self._parent.varies
        return self._binding.first(among, varies) or self._binding.first(None, varies)

    def _has_any_ahead(self) -> bool:
        """A time or an id says nothing of where the parent had got to, since a deploy may drop it freely."""
        return any(each.name not in _NEVER_HELD for each in self._matcher.ahead())

    def _all_held(self) -> list[_Held]:
        return [held for calls in self._held.values() for held in calls if not held.released.done()]

    async def _stand_still(self, released: "asyncio.Future[None]") -> None:
        self._count += 1
        self._watch = self._watch or self._lanes.watch(self._decide())
        try:
            await self._lanes.stand_still(released)
        finally:
            self._count -= 1

    def _release(self) -> None:
        if self._patches and not self._has_any_ahead():
            self._settle_patches(False)
        if not self._held or self._binding.first(None, self._parent.varies):
            return
        free = [among for among in self._held if not self._in_the_way(among)]
        if not self._is_looking:
            self._let_go(held for among in free for held in self._held.pop(among))
        elif len(free) == len(self._held):
            self._execution.loop.call_soon(self._parent.rewind, "checked")

    def _let_go(self, calls: Iterable[_Held]) -> None:
        self._lanes.note_activity()
        for held in calls:
            if not held.released.done():
                held.released.set_result(None)

    def _settle_patches(self, has_passed: bool) -> None:
        self._lanes.note_activity()
        while self._patches:
            if not (decided := self._patches.pop()).done():
                decided.set_result(has_passed)

    # When the lanes have come to rest.

    async def _decide(self) -> None:
        def matters() -> bool:
            return bool(self._count or self._patches) and not self._parent.stopped

        def is_working() -> bool:
            return self._running() > self._count

        by_timeout = False
        while await self._lanes.at_rest(matters, self.expected_until(), is_working, by_timeout, slow_lanes=True):
            was_last_wait, by_timeout = by_timeout, False
            if self._give_likely_records() or self._get_past_gates():
                continue
            if self._patches:
                self._settle_patches(True)
                continue
            with suppress(asyncio.CancelledError):  # The run has ended with a divergence.
                if (blocked := self._judge()) and was_last_wait:
                    self._diverge(blocked)
                # In a loop that runs until its time is up, the timeout is what leads on to the next record.
                by_timeout = blocked is not None
        self._watch = None

    def _give_likely_records(self) -> bool:
        if self._lanes.survey.gates and self._mode != "checked":
            return False  # A call that fits better may be waiting there.
        held, missed = self._all_held(), list(self.passed_over())
        # A call that gets a cut-off record acts, which it must not do if the run is going to diverge.
        may_act = all(each.was_cut_off for each in missed) and not any(_fits_none(each, held) for each in missed)
        for leeway in (Leeway.OTHER_STATE, Leeway.CUT_OFF) if may_act else (Leeway.OTHER_CODE,):
            for each in held:
                if not each.found.reused and (record := self._matcher.claim(each.call, each.written, leeway)):
                    self._give(record, each)
        return self._go_on_with_reused(held)

    def _go_on_with_reused(self, held: Sequence[_Held]) -> bool:
        """The other calls stay held, and may be free once these have gone on."""
        if reused := [each for each in held if each.found.reused]:
            if self._is_looking:
                self._parent.rewind("kept")
            else:
                self._let_go(reused)
                self._release()
        return bool(reused)

    def _get_past_gates(self) -> bool:
        if not (waiting := self._lanes.survey.gates):
            return False
        if self._mode == "opened":
            return self.at_gap()
        if self._mode == "checked":
            self._let_go(held := self._all_held())
            return bool(held)
        self.at_gap()
        self._is_looking = True
        self._gates.let_in(waiting)
        return True

    def at_gap(self) -> bool:
        waiting = [each for each in self._lanes.survey.gates if isinstance(each[1], asyncio.Semaphore)]
        self._met_semaphore |= bool(waiting)
        if self._mode == "opened":
            self._gates.let_in(waiting)
        return self._mode == "opened" and bool(waiting)

    def _judge(self) -> _Held | None:
        """Lets the held calls go on if it can, or returns one that would pass over a record."""
        choice, varies, held = self._execution.on_divergence, self._parent.varies, self._all_held()
        if self._met_semaphore and self._mode != "opened" and choice == "fail":
            self._parent.rewind("opened")
            return None
        self._ask_anew(held)
        for each in held if choice == "reuse" else ():
            rival = self._binding.first(group(each.call), varies)
            if rival and rival.id in self._matcher.unclaimed and not each.found.replaced and not rival.built_in:
                self._give(self._matcher.take(rival), each)
        if self._go_on_with_reused(held):
            return None
        for each in held:
            while record := self._in_the_way(group(each.call)):
                if choice != "rerun" and self._binding.weight(record) > Weight.QUESTION:
                    if not each.found.replaced or self._binding.first(None, varies):
                        return each
                    break
                self.abandon([record])
        self._held.clear()
        self._parent.rewind("checked") if self._is_looking else self._let_go(held)
        return None

    def _give(self, record: Recorded, held: _Held) -> None:
        call, held.found = held.call, Found(record)
        self._execution.journal.append(Claimed(record.id, (call.input, call.via, call.bound, call.held)))

    def _ask_anew(self, held: Sequence[_Held]) -> None:
        """A question, or a child that got no further than one, may take the place of one that differs."""
        varies, questions = self._parent.varies, []
        acting_after = {each.call.after for each in held if each.call.name[0] != "$"}
        for each in held:
            rival, first = self._binding.first(group(each.call), varies), self._binding.first(None, varies)
            if each.found.replaced or rival is None or self._binding.weight(rival) == Weight.WORK:
                continue
            is_passed_over = self._binding.weight(rival) == Weight.ANSWER and rival.built_in
            # A call that comes where the question stood is more likely its lane, going on without it.
            is_passed_over = is_passed_over and (rival.start.after in acting_after or _is_another_question(rival, each))
            if (first is None or first.id >= rival.id) and not is_passed_over:
                each.found = Found(None, self._matcher.take(rival))
                questions += [rival] if rival.built_in else []
        if questions:  # What followed an answer is no longer on the way.
            since = min(each.end or math.inf for each in questions)
            self.abandon([*questions, *(each for each in self._matcher.ahead() if each.id > since)])

    def _diverge(self, held: _Held) -> NoReturn:
        call, varies = held.call, self._parent.varies
        rival, first = self._binding.first(group(call), varies), self._binding.first(None, varies)
        if rival and not rival.built_in and (self._binding.weight(rival) == Weight.WORK or first is None):
            diverge(self._execution, self._parent, call, rival, held.written)
        missed = first or rival
        assert missed is not None
        passed_over(self._execution, f"{self._parent} {_does(call)}", missed, call)


def _fits_none(record: Recorded, held: Sequence[_Held]) -> bool:
    """Whether there are calls of its name, and it has read other state than each of them has."""
    rivals = [each for each in held if group(each.call) == group(record.start)] if record.state_read else []
    return bool(rivals) and all(misread(record, each.written) for each in rivals)


def _is_another_question(old: Recorded, new: _Held) -> bool:
    """Rather than the same one in other words. The function that asks shows that, and the line if it is unchanged."""
    before, now = old.start.held, new.call.held
    if before and now and (before[0] != now[0] or before[1] == now[1]):
        return before != now
    if not (old.asked and old.start.input and new.call.input and new.schema):
        return False
    return old.asked.schema != new.schema and unpack(old.start.input)[0] != unpack(new.call.input)[0]


def _does(call: CallStarted) -> str:
    return f"calls {call.name!r}" if call.name[0] != "$" else f"comes to a new {call.name[1:].split()[0]!r}"
