"""A parent that runs again, against the records of its children: match, hold, or stop the run."""

import asyncio
from collections.abc import Iterable, Sequence
from time import time
from typing import NoReturn

from ratoon.engine.call import Call
from ratoon.engine.children import Children
from ratoon.engine.script import Script
from ratoon.engine.tasks import start_task
from ratoon.errors import ReplayDivergence
from ratoon.ledger import records as r
from ratoon.ledger.history import Recorded
from ratoon.ledger.matching import Group, Identity, Matcher, group, what_changed

ASK = "$ask"
REQUEST = "$request"


def children_of(parent: Call) -> Children:
    """The parent's children, made when it first calls one."""
    if parent.children is None:
        children = parent.children = Children(parent)
        if parent.past and (records := parent.past.children):
            for record in records:
                if type(record.run_id) is int:
                    children.numbers[record.name] = record.run_id
            # A RequestInput is not asked again once its answer is in `resume_inputs`.
            if parent.node.rerun_on_resume:
                records = [each for each in records if each.name != REQUEST or each.output is None]
            if parent.recovering:  # The steps of a graph that failed are nothing to its handler.
                records = [each for each in records if each.via is None]
            children.replay = Replay(children, records)
    return parent.children


class Replay:
    def __init__(self, children: Children, records: Sequence[Recorded]) -> None:
        self._children, self._parent = children, children.parent
        self.matcher, self.script = Matcher(records), Script(children, records)
        self.replaced: dict[Call, Recorded] = {}
        """For each question that is asked anew, the old one."""
        self._holds: dict[Group, asyncio.Task[None]] = {}

    def misses_any(self) -> bool:
        return any(self.matcher.all_missed())

    def expects(self, call: Call) -> bool:
        """Whether there is a record that the call could claim."""
        return bool(self.matcher.expects(call.identity()) or self._recorded_as(call))

    def _recorded_as(self, call: Call) -> Identity | None:
        if call.via is not None or not self.matcher.unclaimed:
            return None
        return self.matcher.recorded_as(group(call.node.name, call.run_id), call.input, call.bound)

    def claim(self, call: Call) -> Recorded | None:
        record = self.matcher.claim(call.identity(), call.after, call.seen)
        if record is None and (earlier := self._recorded_as(call)):
            record = self.matcher.claim(earlier, call.after, call.seen)
        if record is not None and record.left:
            call.execution.journal.append((r.CLAIM, time(), record.id, None))
        return record

    async def resolve(self, call: Call) -> Recorded | None:
        """For a call that matches nothing: None if it is new work, or the record that it is to take."""
        among, execution = group(call.node.name, call.run_id), call.execution
        is_question = call.node.name == ASK
        if (call.node.name[0] == "$" and not is_question) or self.matcher.first_missed(among) is None:
            return None
        if (call.lane is not self._parent.task if is_question else execution.on_divergence != "rerun") and (
            among[1] is None
        ):
            await self._hold(among)
        if (rival := self.matcher.first_missed(among)) is None:
            return None
        if is_question:
            self.replaced[call] = rival
            self.leave(record for record in self.matcher.unclaimed.values() if record.id >= rival.id)
        elif execution.on_divergence == "rerun":
            self.leave(each for each in self.matcher.all_missed() if group(each.name, each.run_id) == among)
        elif execution.on_divergence == "reuse":
            execution.journal.append((r.CLAIM, time(), rival.id, (stored_input(call), call.via, call.bound)))
            return self.matcher.take(rival)
        else:
            diverge(call, rival)
        return None

    def leave(self, records: Iterable[Recorded]) -> None:
        left = [record for record in records if not record.left]
        for record in left:
            record.left = True
        record_left(self._parent, tuple(each.id for each in left))

    async def _hold(self, among: Group) -> None:
        if among not in self._holds:
            self._holds[among] = start_task(self._claimed(among))
        await asyncio.shield(self._holds[among])

    async def _claimed(self, among: Group) -> None:
        """Ends when other lanes have claimed the group's records, or have stopped claiming any."""
        loop, unclaimed, since = self._parent.execution.loop, -1, 0.0
        while self.matcher.first_missed(among) and not self._parent.stopped:
            if unclaimed != len(self.matcher.unclaimed):
                unclaimed, since = len(self.matcher.unclaimed), loop.time()
            elif loop.time() - since > self._parent.execution.hold - 0.05:
                return
            await asyncio.sleep(0 if loop.time() - since < 0.001 else 0.002)


def record_left(parent: Call, calls: tuple[int, ...]) -> None:
    parent.execution.journal.append((r.LEAVE, time(), parent.id, calls))


def stored_input(call: Call) -> bytes | None:
    return call.input if call.via is None else None


def diverge(call: Call, rival: Recorded) -> NoReturn:
    change = what_changed(rival, call.input, call.via, call.bound)
    fix = "Take times and ids from `await ctx.now()` and `await ctx.uuid()`, or make the value in a child."
    end_run(
        call,
        f"{call.parent} calls {call.node.name!r} in a way that matches no record, while {rival.path} has "
        f"finished work that nothing claims: {change}. {fix if call.via is None else 'Restore the edges.'}",
    )


def end_run(call: Call, message: str) -> NoReturn:
    """A divergence ends the run from above, so that no node can catch it."""
    choices = (
        'Nothing is lost. Resume with on_divergence="reuse" to take what was recorded, or "rerun" to run the new call.'
    )
    call.execution.halt(ReplayDivergence(f"{message} {choices}"))
    raise asyncio.CancelledError
