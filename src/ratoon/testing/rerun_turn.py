"""Decides, for each attempt at each call of one rerun turn, whether it runs, gets a recorded result, or is held.

    a graph, an agent, a join                       runs
    a function that called nodes in the original    runs
    a function that only asked                      runs up to its last question, and then gets its recorded result
    a model request                                 is sent, unless the thread is an export
    anything else                                   gets its recorded result, or runs if it is `live`, or is held

A held call waits for good, as for an answer. So no node can catch that, and the turn pauses once all else is done.
"""

import asyncio
import datetime as dt
import math
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn

from ratoon.agents.agent import ModelNode
from ratoon.agents.tool_runs import current_run
from ratoon.engine.call import Call
from ratoon.engine.outcome import Outcome
from ratoon.engine.questions import Ask
from ratoon.engine.runnable import Policy, Runnable
from ratoon.errors import NodeTimeoutError
from ratoon.graph.targets import name_of
from ratoon.ledger.failures import error_of, failure_of
from ratoon.ledger.recorded import ASK, BEFORE_TOOL, MODEL_REQUEST, UNDO
from ratoon.ledger.records import Asked, Failure
from ratoon.ledger.writes import MESSAGES
from ratoon.nodes.base import policies_of
from ratoon.testing import kinds
from ratoon.testing.counterparts import Counterparts
from ratoon.testing.past import PastCall, PastTurn, schema_checksum, telling_input
from ratoon.testing.recorded_order import RecordedOrder
from ratoon.testing.rerun_results import Difference, Kind, Unrecorded
from ratoon.testing.state_changes import Same, StateChanges
from ratoon.values.answers import checked
from ratoon.values.codec import NONE, decode
from ratoon.values.conversion import Unfit
from ratoon.values.json.outward import readable

GoOn = Callable[[], Awaitable[Outcome]]
Change = Callable[[Runnable], Runnable]


@dataclass(frozen=True)
class Rules:
    """What the turns of one rerun share."""

    live: Collection[str]
    fresh: Collection[str]
    same: Same
    state: StateChanges
    parents: Collection[tuple[str | None, str]]
    """The functions that called nodes each time, by their parent's name and their own."""
    is_export: bool
    compares_prompts: bool = False
    around_sending: Callable[..., Any] | None = None
    """See `agents.requests`. It gets the turn's number first."""


class TurnPlayer:
    """Owns what was decided for each call, and what has turned out to differ."""

    def __init__(self, turn: PastTurn, rules: Rules) -> None:
        self._turn, self._rules, self._state = turn, rules, rules.state
        self._records, self._order = Counterparts(turn, rules.same), RecordedOrder()
        self._decided: dict[tuple[int, bool], Change] = {}
        self._held: list[tuple[Call, PastCall | None, Unrecorded]] = []
        self._has_stopped = asyncio.Event()
        self._last_questions: dict[PastCall, Callable[[], object]] = {}
        self._previous: dict[object, PastCall] = {}
        self._redone = {each.parent for each in self._records.calls if each.is_spare}
        """The parents whose records come from several attempts, and so are in no one order."""
        self._added: dict[int, tuple[PastCall | None, str, Difference]] = {}
        self._differences: list[Difference] = []
        self.replayed: set[PastCall] = set()
        """The records below those whose results were handed back."""
        self.untried: set[str] = set()
        """The agents and workflows among those, whose calls are not in this thread."""

    def __call__(self, call: Call) -> Runnable:
        if (key := (call.id, call.attempt.error is not None)) not in self._decided:
            if call.execution.settings.dry_run:  # The search for an undo, which tries stages that never were.
                return _with_body(_wait_for_good, call.node)
            self._decided[key] = self._for_handler(call) if call.attempt.error else self._decide(call)
        return self._decided[key](call.node)

    def unrecorded(self, status: str) -> list[Unrecorded]:
        """Given how the turn has ended."""
        before = self._turn.status
        was_cut_short = before == "cancelled" or before == status == "failed"
        was_cut_short |= before == "running" and self._rules.is_export
        makes_up = any(
            not record and (call.attempt.error or call.spec.run_id == UNDO) for call, record, _ in self._held
        )
        if was_cut_short and not (makes_up or self._missed()):  # The original never got as far as the new calls.
            for call, _, _ in self._held:
                self._added.pop(call.id, None)
            return []
        is_stuck = status == "paused" and before in ("completed", "failed")
        return [
            each
            for call, record, each in self._held
            if (record is None and not each.name.startswith("$timeout")) or (is_stuck and call.state == "halted")
        ]

    def differences(self, *, has_stopped: bool) -> list[Difference]:
        """A turn that stopped has not shown that it would leave out the later calls."""
        missed: dict[tuple[PastCall | None, str], list[PastCall]] = {}
        for record in reversed(self._missed()):
            missed.setdefault((record.parent, record.name), []).append(record)
        found = []
        for parent, name, added in self._added.values():
            old = readable(others.pop().input) if (others := missed.get((parent, name))) else added.new
            is_other = others is not None and repr(old) != repr(added.new)
            found.append(replace(added, kind="input", old=old) if is_other else added)
        left = sorted((each for records in missed.values() for each in records), key=lambda each: each.began)
        number = self._turn.number
        removed = [Difference(number, "removed", each.path, readable(each.input)) for each in left if not has_stopped]
        return [*self._differences, *found, *removed]

    def _missed(self) -> list[PastCall]:
        return [each for each in self._records.missed() if self._is_compared(each.name, each.parent)]

    def _is_compared(self, name: str, parent: PastCall | None) -> bool:
        if name in ("$allowed", "$decided") or (name == MODEL_REQUEST and not self._rules.is_export):
            return False
        return not (self._rules.is_export and parent and parent.name == MODEL_REQUEST)  # No after_model hook runs.

    # What becomes of a call.

    def _decide(self, call: Call) -> Change:
        node, rules, records = call.node, self._rules, self._records
        blob = telling_input(node.name, call.spec.input, kinds.is_tool_of_agent(call))
        if node.name[0] == "$":
            return self._for_built_in(call, blob)
        if kinds.is_model_request(call):
            return self._for_request(call, blob)
        is_hook, is_own = kinds.is_before_tool(call), kinds.only_calls(call)
        names = {node.name, decode(blob, plain=True)[0]} if is_hook else {node.name}  # A tool never runs unguarded.
        is_fresh = not names.isdisjoint(rules.fresh)
        may_call = node.rerun_on_resume and not (is_hook or kinds.acts_itself(call))

        def runs_anyway(record: PastCall) -> bool:
            # One of ratoon's own without children came from the cache, or ran on a queue.
            has_run = bool(record.children) or not record.has_result
            return is_fresh or kinds.only_computes(call) or (is_own and has_run) or (may_call and record.calls_nodes)

        def fits(record: PastCall) -> bool:
            if runs_anyway(record):
                return self._state.is_given_the_same(call, record)
            return self._state.reads_the_same(call, record) and kinds.is_confirmed_alike(call, record)

        record = records.exact(call, blob, fits)
        if record and runs_anyway(record):
            return self._running(call, blob, record, is_exact=True)
        is_live = is_fresh or not names.isdisjoint(rules.live)
        if record and not (is_live and self._was_left_unfinished(record)):
            self._pair(call, record, is_exact=True)
            if is_own:
                self.untried.add(node.name)
            questions = [each for each in record.children if each.name == ASK and not each.is_spare]
            if may_call and questions and not record.fell_back_from:
                return partial(_with_policy, partial(self._up_to, questions[-1], record))
            return partial(_with_body, partial(self._replay, record))
        above = call.parent.node.name if call.parent and call.depth > 1 else None
        if is_own or kinds.only_computes(call) or (may_call and (above, node.name) in rules.parents):
            return self._running(call, blob, records.next_named(call), is_exact=False)
        if is_live:
            return self._running(call, blob, record, is_exact=record is not None)
        if is_hook:  # Allowing the tool is what somebody will want, unless only the hook is new.
            tool, arguments = readable(blob)
            is_known = any(each.name == BEFORE_TOOL for each in getattr(records.of(call.parent), "children", ()))
            is_known = is_known or not any(each.name == tool for each in records.calls)
            return self._without_record(call, blob, (tool, arguments) if is_known else None)
        return self._without_record(call, blob)

    def _was_left_unfinished(self, record: PastCall) -> bool:
        is_given_up = _withdrawn_after(record) is not None or self._turn.status in ("cancelled", "completed")
        return not (record.has_result or record.fell_back_from or is_given_up)

    def _for_handler(self, call: Call) -> Change:
        """It goes by its function's name, so that allowing a node does not allow what makes up for its failure."""
        assert call.attempt.error
        name, record = name_of(policies_of(call.spec.node.source).on_error), self._records.of(call)
        old, new = record and record.fell_back_from, failure_of(call.attempt.error, call.path)
        is_same = old and old.error_type == new.error_type and (not old.lineage or old.message == new.message)
        if record and is_same and self._records.is_exact(call) and name not in self._rules.fresh:
            return partial(_with_body, partial(self._replay, record))
        if name in self._rules.live or name in self._rules.fresh:
            return partial(_with_policy, partial(self._noting_writes, record))
        return self._without_record(call, NONE, (name, str(call.attempt.error)))

    def _for_built_in(self, call: Call, blob: bytes) -> Change:
        name, ask, asker = call.node.name, call.node.start, call.parent
        if name == "$allowed":
            return _unchanged
        # The same words may be about something else if the asker was given something else. ratoon's own say all.
        is_same_asker = self._records.is_exact(asker) or (asker is not None and kinds.only_calls(asker))
        fits = partial(_fits_answer, ask) if isinstance(ask, Ask) else lambda _: True
        if record := self._records.exact(call, blob, fits) if is_same_asker or not isinstance(ask, Ask) else None:
            self._pair(call, record, is_exact=True)
            return partial(_with_body, partial(self._answer, ask, record))
        if name not in ("$now", "$uuid", "$sleep"):
            return self._without_record(call, blob)
        self._note_added(call, blob)
        return _unchanged if name == "$uuid" else partial(_with_body, self._pass_time)

    def _for_request(self, call: Call, blob: bytes) -> Change:
        if record := self._records.exact(call, blob, lambda _: True):
            self._pair(call, record, is_exact=True)
        if record and not record.has_result and (self._rules.is_export or self._turn.status == "cancelled"):
            return partial(_with_body, partial(self._replay, record))
        if not self._rules.is_export:
            around = self._rules.around_sending
            return partial(_with_policy, partial(_sending_through, around and partial(around, self._turn.number)))
        if record is None:
            return self._without_record(call, blob)
        return lambda node: replace(_with_policy(partial(self._replay_reply, record), node), retry=None)

    def _running(self, call: Call, blob: bytes, record: PastCall | None, *, is_exact: bool) -> Change:
        if record is None:
            self._note_added(call, blob)
        else:
            self._pair(call, record, is_exact=is_exact)
            if self._rules.is_export and call.spec.via is None and not self._rules.same(record.input, blob):
                self._note("input", call.path, readable(record.input), readable(blob))
        self._state.note_running(call, record, is_exact)
        is_live = call.node.name in self._rules.live or call.node.name in self._rules.fresh

        def change(node: Runnable) -> Runnable:
            if self._rules.is_export and isinstance(node.source, ModelNode):
                from ratoon.testing.offline import without_servers

                node = without_servers(node, record)
            if (retry := node.retry) and not is_live:  # What failed on record will not get better by waiting.
                node = replace(node, retry=lambda number, error: None if retry(number, error) is None else 0)
            return _with_policy(partial(self._noting_writes, record), node)

        return change

    def _without_record(self, call: Call, blob: bytes, shown: tuple[str, Any] | None = None) -> Change:
        name, given = shown or (call.node.name, readable(blob))
        self._note_added(call, blob)
        self._held.append((call, None, Unrecorded(self._turn.number, call.path, name, given)))
        self._has_stopped.set()
        return partial(_with_body, _wait_for_good)

    # What differs.

    def _pair(self, call: Call, record: PastCall, *, is_exact: bool) -> None:
        self._records.pair(call, record, is_exact=is_exact)
        lane = (call.start.parent, call.task) if call.spec.via is None else None
        before = self._previous.get(lane or call.spec.via)
        self._previous[lane or call.id] = record
        if before is None or before.parent is not record.parent or record.is_undo or record.parent in self._redone:
            return
        if 0 < record.ended < before.began and all(self._is_compared(e.name, e.parent) for e in (record, before)):
            self._note("moved", call.path, [record.path, before.path], [before.path, record.path])

    def _note_added(self, call: Call, blob: bytes) -> None:
        if self._is_compared(call.node.name, parent := self._records.of(call.parent)):
            added = Difference(self._turn.number, "added", call.path, None, readable(blob))
            self._added.setdefault(call.id, (parent, call.node.name, added))

    def _note(self, kind: Kind, path: str, old: Any, new: Any) -> None:
        self._differences.append(Difference(self._turn.number, kind, path, old, new))

    async def _noting_writes(self, record: PastCall | None, call: Call, go_on: GoOn) -> Outcome:
        outcome = await go_on()
        for key, *blobs in self._state.note_finished(record, outcome.writes):
            if record and record.output is not None:
                self._note("state", call.path, *({key: readable(each)} if each else {} for each in blobs))
        if self._rules.compares_prompts and record and record.output and isinstance(call.node.source, ModelNode):
            chats = any(each.key == MESSAGES and not each.ref for each in outcome.writes)
            if chats != record.chats:  # The next turn's model would be sent another conversation.
                modes = ({"mode": "chat" if each else "single_turn"} for each in (record.chats, chats))
                self._note("prompt", call.path, *modes)
        return outcome

    # The bodies that stand in.

    async def _replay(self, record: PastCall, call: Call) -> Outcome:
        below = self._records.take_below(record)
        self.replayed.update(below)
        failure = record.failure if call.attempt.error or not record.fell_back_from else record.fell_back_from
        if failure is None and record.output is None:
            await self._hold(record, call)
        await self._order.reach(record.ended, call.execution.journal)
        if record.is_tool and (run := current_run.get()) and run.call and run.call.id == call.id:
            run.decision = kinds.decision_in(record)  # The model is told if a person edited the arguments.
        if failure:
            raise error_of(failure)
        self._state.note_replayed([record, *below])
        writes = call.new_scope().rewritten(write.entry() for write in record.writes)
        return Outcome(record.output or NONE, record.steering, writes, read=record.read)

    async def _hold(self, record: PastCall, call: Call) -> NoReturn:
        """For a call that never came to a result. What stopped it then gets its chance to do so again."""
        self._held.append((call, record, Unrecorded(self._turn.number, call.path, record.name, readable(record.input))))
        if timed_out := next((each for each in call.ancestors() if self._timed_out(each)), None):
            await self._order.reach(record.ended, call.execution.journal)
            timed_out.stop("timed_out")
        elif (after := _withdrawn_after(record)) is not None and self._turn.status != "cancelled":
            with suppress(TimeoutError):  # The parent's own timer may be what cancels it, and a pause would not wait.
                await asyncio.wait_for(self._has_stopped.wait(), 1.25 * after + 1.5)
        await _wait_for_good(call)

    def _timed_out(self, call: Call) -> bool:
        record = self._records.of(call)
        failure: Failure | None = (record.fell_back_from or record.failure) if record else None
        is_own = record and failure and (failure.error_type, failure.path) == (NodeTimeoutError.__name__, record.path)
        return bool(is_own and call.node.inner_policies)

    async def _answer(self, ask: object, record: PastCall, call: Call) -> Outcome:
        if stop_asker := self._last_questions.pop(record, None):
            stop_asker()
            await asyncio.Future()
        outcome = await self._replay(record, call)
        if isinstance(ask, Ask):  # `resume_inputs` looks for it.
            wanted = ask.request
            call.execution.journal.append(
                Asked(call.id, f"q{call.id}", None, wanted.schema, wanted.type, ask.path, wanted.to)
            )
        return outcome

    async def _up_to(self, question: PastCall, record: PastCall, call: Call, go_on: GoOn) -> Outcome:
        """Its questions must be the same. It is not given the last answer, since it would act on that."""
        self._state.note_running(call, record, True)
        task = call.task
        self._last_questions[question] = task.cancel
        try:
            return await self._noting_writes(record, call, go_on)
        except asyncio.CancelledError:
            if question in self._last_questions or call.stopped or task.uncancel():
                raise
        await call.open_children().stop("cancelled")
        return await self._replay(record, call)

    async def _pass_time(self, call: Call) -> dt.datetime | None:
        """A new sleep ends once nothing on record is left to come before it."""
        if call.node.name == "$now":
            return dt.datetime.fromtimestamp(self._turn.started_at, dt.UTC)
        await self._order.reach(math.inf, call.execution.journal)
        return None

    async def _replay_reply(self, record: PastCall, call: Call, go_on: GoOn) -> Outcome:
        from ratoon.testing.offline import prompt_of

        sent = await prompt_of(call, go_on)
        if isinstance(sent, Outcome):  # A hook has answered in the model's place.
            return sent
        if record.output and self._rules.compares_prompts:
            old = decode(record.output)["sent"]
            old = old[: len(sent)] if record.was_retried else old  # A retry adds a complaint.
            encode = call.execution.encoder.encode
            if not self._rules.same(encode(old), encode(sent)):
                self._note("prompt", call.path, old, sent)
        return await self._replay(record, call)


def _withdrawn_after(record: PastCall) -> float | None:
    return next((each.withdrawn_after for each in record.upwards() if each.withdrawn_after is not None), None)


def _unchanged(node: Runnable) -> Runnable:
    return node


def _with_body(body: Callable[[Call], Awaitable[Any]], node: Runnable) -> Runnable:
    """Without its cache, limits, retries and hooks, which the record has been through."""
    return replace(node, start=body, retry=None, outer_policies=(), inner_policies=())


def _with_policy(policy: Policy, node: Runnable) -> Runnable:
    return replace(node, outer_policies=(policy, *node.outer_policies))


async def _wait_for_good(call: Call) -> NoReturn:
    while True:
        await call.execution.wait(call, object(), None, pauses=True)


async def _sending_through(around: Any, call: Call, go_on: GoOn) -> Outcome:
    from ratoon.agents.requests import around_sending

    token = around_sending.set(around)
    try:
        return await go_on()
    finally:
        around_sending.reset(token)


def _fits_answer(ask: Ask, record: PastCall) -> bool:
    wanted = ask.request
    if record.answer_schema and record.to != wanted.to:
        return False
    has_expired = record.steering is not None or record.failure is not None
    if has_expired:
        return ask.timeout is not None and (ask.default is None) == (record.output is None)
    if record.output is None or record.answer_schema == schema_checksum(wanted.schema, wanted.type):
        return True
    try:
        checked(decode(record.output), wanted.schema, wanted.type, decode(wanted.shown)[1])
    except Unfit:
        return False
    return True
