"""One tool call as a child of its agent, for ratoon's agents and pydantic-ai's alike: its turn, hooks and record.

Whatever can see state takes turns: the tools that take `ctx`, and the hooks. One that waits gives its turn up, and
looks at the state afresh when it has the turn again. What a tool reads is therefore no part of its call's identity,
as it would be under `ctx.run_node`. The model's reply alone says which calls there are.

A tool's writes reach the others only once `after_tool` has ended. So one that has written keeps its turn until then.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from ratoon.agents.arguments import with_numbers_read
from ratoon.agents.confirmation import Decision, arguments_after, decision_on_its_queue, recorded_decision
from ratoon.agents.finished_work import (
    LOST,
    Work,
    is_under_review,
    on_record,
    stored_result,
    work_on_record,
    writes_on_record,
)
from ratoon.agents.hooks import Hooks, call_hook, leave_behind, start_review
from ratoon.agents.tool_undo import ToolUndo
from ratoon.agents.turn_taking import TurnQueue
from ratoon.engine.call import OUTSIDE, Call
from ratoon.engine.child_calls import child_spec
from ratoon.engine.context import Context, call_of
from ratoon.engine.dry_run import hold_back_tool
from ratoon.engine.lifecycle import FinalError, run_call
from ratoon.engine.outcome import Outcome
from ratoon.engine.questions import Ask
from ratoon.engine.runnable import Body, CallSpec, Policy, Runnable
from ratoon.errors import NodeFailed, UsageError
from ratoon.ledger.matching import NOTHING_WRITTEN
from ratoon.ledger.recorded import BEFORE_TOOL, Recorded
from ratoon.ledger.records import JobChanged
from ratoon.ledger.writes import MESSAGES, Write
from ratoon.nodes.base import policies_of
from ratoon.state.cells import without_arguments
from ratoon.values.codec import decode
from ratoon.values.conversion import Unfit

current_run: "ContextVar[ToolRun | None]" = ContextVar("current_run", default=None)


@dataclass(frozen=True)
class Admitted:
    """What the `before_tool` hooks made of a call."""

    arguments: dict[str, Any]
    stand_in: Any = None
    complaint: str | None = None
    """The message of a `ToolFailed` or `ModelRetry` that one raised."""


class ToolRuns:
    """Owns what the tool calls of one call of an agent share."""

    def __init__(self, ctx: Context, hooks: Hooks) -> None:
        self.agent, self.hooks, self.queue = call_of(ctx), hooks, TurnQueue()
        self.failure: Exception | None = None
        """That of a tool which takes turns. Those behind it do not start."""
        self.open: dict[ToolRun, asyncio.Event] = {}
        """Each with what is set when it ends."""
        self.are_writes_missing = False
        """Whether `failure` is that of `after_tool`, for a tool that has written. Then no other may even go on."""
        self.behind: list[Call] = []
        """The calls that have begun, and need the turn."""
        self._is_held_up = False

    def note_held_up(self, is_held_up: bool) -> None:
        """A hook waits and keeps the turn. Those behind it count as waiting too, or the run could not pause."""
        self._is_held_up = is_held_up
        for call in self.behind:
            call.set_waiting(is_held_up)

    async def take_turn_for(self, run: "ToolRun", call: Call) -> None:
        self.behind.append(call)
        try:
            if self._is_held_up:
                call.set_waiting(True)
            await self.queue.take(run)
        finally:
            call.set_waiting(False)
            self.behind.remove(call)
        if self.are_writes_missing:
            raise FinalError from self.failure

    def all_take_turns(self, use_state: Iterable[bool]) -> bool:
        """Whether all of a reply's calls do, given which of them use state.

        The result of a tool would otherwise wait, off the record, for a slow one to let `after_tool` have a turn.
        """
        return bool(self.hooks.after_tool) and any(use_state)

    async def all_ended(self) -> None:
        while self.open:
            await next(iter(self.open.values())).wait()

    def record_of(self, node: Runnable, given: Any) -> Recorded | None:
        """One that such a call would claim."""
        if (replay := self.agent.open_children().replay) is None or not replay.matcher.has_any_left:
            return None
        blob = self.agent.execution.encoder.encode(given, "A tool's arguments", self.agent)
        spec = CallSpec(node, blob, self.agent.spec.cells, self.agent.spec.schema, None)
        return replay.matcher.expects(spec.start(self.agent.id, 0))


class ToolRun:
    """Owns one tool call's place in the queue. Enter it before the lane's first `await`, to keep the model's order."""

    def __init__(self, runs: ToolRuns, name: str, call_id: str | None, *, in_order: bool, alone: bool = False) -> None:
        """`alone` says that the reply calls nothing else."""
        self.runs, self._hooks, self._queue, self._agent = runs, runs.hooks, runs.queue, runs.agent
        self.name, self.call_id, self._alone, self._in_order = name, call_id, alone, in_order and not alone
        self.call: Call | None = None
        """Its first attempt."""
        self.decision: Decision | None = None
        """What a person said to it."""
        self._has_waited = self._has_asked = False
        self._is_hidden = False
        """Whether `after_tool` has changed its result."""
        self._reviewed: Outcome | None = None
        self._written: Sequence[Write] = ()
        """By the tool, once it is under review."""
        self._seen: object = None
        """The agent's state as the running call last took it over."""

    def __enter__(self) -> Self:
        if self._in_order or (self._hooks.before_tool and not self._alone):
            self._queue.join(self)
        self._token, self.runs.open[self] = current_run.set(self), asyncio.Event()
        return self

    def __exit__(self, *_: object) -> None:
        current_run.reset(self._token)
        self.runs.open.pop(self).set()
        self._queue.leave(self)

    def note_failure(self, error: Exception) -> None:
        if self._in_order:
            self.runs.failure = self.runs.failure or error

    # The hooks.

    async def admit(
        self,
        reply: int,
        arguments: dict[str, Any],
        check: Callable[[Any], object],
        begun: Callable[[], Recorded | None],
    ) -> Admitted:
        """Runs the `before_tool` hooks as a call of their own, since a tool starts over after its confirmation.

        `reply` numbers the model's replies. `check` raises `Unfit`. `begun` finds the record of the tool's call:
        one that began before the agent had hooks goes on without them.
        """
        hooks = self._hooks.before_tool
        if not hooks and BEFORE_TOOL not in self._agent.open_children().numbers:
            return Admitted(arguments)
        node = Runnable(
            BEFORE_TOOL, lambda call: self._run_before_hooks(call, check), rerun_on_resume=True, has_context=True
        )
        given, admitted = [reply, self.call_id, self.name, arguments], Admitted(arguments)
        if self.runs.record_of(node, given) or (hooks and not _began_unchecked(begun())):
            admitted = Admitted(**decode((await self._run(node, given, takes_turns=not self._alone)).output))
        if not self._in_order:
            self._queue.leave(self)
        return admitted

    async def _run_before_hooks(self, call: Call, check: Callable[[Any], object]) -> dict[str, Any]:
        from pydantic_ai.exceptions import ModelRetry, ToolFailed

        ctx, arguments = Context(call), decode(call.spec.input)[-1]
        with suppress(Unfit):
            arguments = with_numbers_read(arguments, check(deepcopy(arguments)))
        for hook in self._hooks.before_tool:
            try:
                if (stand_in := await call_hook(hook, ctx, self.name, arguments)) is None:
                    continue
                blocked = {"stand_in": stand_in}
            except (ModelRetry, ToolFailed) as error:
                blocked = {"complaint": error.message}
            self._excuse_answers(call)
            return {"arguments": arguments, **blocked}
        try:
            check(arguments)
        except Unfit as error:
            raise UsageError(f"before_tool left the tool {self.name!r} with unfit arguments: {error}.") from None
        return {"arguments": arguments}

    async def reviewed(self, call: Call, arguments: dict[str, Any], work: Work, result: Any) -> Any:
        """The result as the `after_tool` hooks leave it. The call's scope then has their writes after the tool's."""
        call.restart_scope(work.rest.writes)
        self._is_hidden, self._written = True, work.rest.writes  # Also if one raises ToolFailed.
        async with on_record(call, work):
            if not (self._in_order or self._alone):
                await self._queue.take(self)
                call.watch(partial(self._on_waiting, call))  # Or the others would keep the run from pausing.
                if not work.rest.writes:  # Or it would hide a clash of its own writes.
                    self._look_afresh(call)
                    call.restart_scope(())
            for hook in self._hooks.after_tool:
                replaced = await call_hook(hook, start_review(call), self.name, arguments, result)
                result = result if replaced is None else replaced
        self._is_hidden = work.result is None or stored_result(call, result) != work.result
        return result

    async def reviewed_again(self, call: Call, arguments: dict[str, Any], work: Work) -> Any:
        """The same for a tool that has finished in an earlier attempt."""
        await hold_back_tool(call)
        if work.result is not None:
            return await self.reviewed(call, arguments, work, decode(work.result))
        start_review(call)
        call.restart_scope(work.rest.writes)
        self._is_hidden = True
        return LOST

    def _with_review(self, node: Runnable) -> Runnable:
        """The hooks as a policy, which also sees what a cache or a question gives as the tool's result."""
        if node.outer_policies and policies_of(node.source).cache:
            cache, *others = node.outer_policies
            node = replace(node, outer_policies=(cache, self._before_caching, *others))
        return _with_policy(node, self._reviewing)

    async def _reviewing(self, call: Call, go_on: Callable[[], Awaitable[Outcome]]) -> Outcome:
        self._reviewed, self._outside_cache = None, call.enclosure
        if call.record and (work := work_on_record(call)):
            self.decision = recorded_decision(call.record, call.node.name)
            return await self._review(call, work, is_repeat=True)
        outcome = await go_on()
        return self._reviewed or await self._review(call, Work(outcome.output, outcome))

    async def _before_caching(self, call: Call, go_on: Callable[[], Awaitable[Outcome]]) -> Outcome:
        """The cache gets the tool's own outcome, and only if the hooks have nothing to hide in it."""
        outcome, spec = await go_on(), call.spec
        with call.enclosed(self._outside_cache):
            self._reviewed = await self._review(call, Work(outcome.output, outcome))
        call.spec = spec  # The entry must name the state that the tool saw.
        if self._is_hidden:
            call.depends_on(OUTSIDE)
        return outcome

    async def _review(self, call: Call, work: Work, *, is_repeat: bool = False) -> Outcome:
        if self.decision and not self.decision.approved:
            return work.rest
        arguments = arguments_after(self.decision, decode(call.spec.input))
        try:
            if is_repeat:
                result = await self.reviewed_again(call, arguments, work)
            else:
                result = await self.reviewed(call, arguments, work, decode(work.rest.output))
            output = call.execution.encoder.encode(result, "The result of after_tool", call)
        except Exception as error:
            if refused := await _refusal_that_keeps_work(call, work, error):
                return refused
            raise FinalError from error  # The tool has acted, so its retries are not for this.
        scope = call.open_scope()
        return Outcome(output, work.rest.steering, scope.writes(), read=tuple({*work.rest.read, *scope.keys_read()}))

    async def _veiling(self, call: Call, go_on: Callable[[], Awaitable[Outcome]]) -> Outcome:
        """See `ledger.veils`."""
        if not (call.record and call.record.job):
            call.execution.journal.append(JobChanged(call.id, b""))
        token = is_under_review.set(True)
        try:
            outcome = await go_on()
        finally:
            is_under_review.reset(token)
        if not self._is_hidden:
            call.execution.journal.append(JobChanged(call.id, None))
        return outcome

    # The call.

    async def run(self, node: Runnable, given: Any, *, reviews_itself: bool = False) -> Outcome:
        """Unlike `ctx.run_node`, it lets the tool have a goto. A body that `reviews_itself` calls `reviewed`."""
        if substitute := self._agent.execution.settings.substitute:
            may_ask_elsewhere = node.queue and getattr(node.source, "require_confirmation", False)
            node = substitute(node)
            node = _with_policy(node, self._learning_decision) if may_ask_elsewhere and not node.queue else node
        if self._in_order:
            node = replace(node, start=partial(self._start_excusing, node.start))
        if node.undo:
            node = replace(node, undo=ToolUndo(node.undo))
        # A deploy may have dropped the hook that failed after the tool had finished.
        if self._hooks.after_tool or ((record := self.runs.record_of(node, given)) and record.job):
            node = _with_policy(node if reviews_itself else self._with_review(node), self._veiling)
        return await self._run(node, given, takes_turns=self._in_order)

    async def _run(self, node: Runnable, given: Any, *, takes_turns: bool) -> Outcome:
        agent, queue = self._agent, self._queue
        # A call that is on record starts at once, since a replay keeps to the order in which the records came.
        record = self.runs.record_of(node, given) if takes_turns else None
        if takes_turns and record is None:
            await self._wait_until_replayed()
            await queue.take(self)
            if self._in_order and self.runs.failure:
                raise self.runs.failure
        spec = child_spec(
            agent, _with_policy(node, self._in_turn) if takes_turns else node, given, None, None, True, ()
        )
        if spec.written or spec.seen:
            spec = replace(spec, written=NOTHING_WRITTEN, seen=0)
        call = self.call = Call(agent.execution, agent, spec)
        if takes_turns:
            call.watch(partial(self._on_waiting, call))
        if record and record.settled:
            queue.join(call, at_front=True)  # Nothing goes on until these writes are back.
        elif writes_on_record(record):
            queue.overtake(self)  # It has kept its turn. Only the writes of finished calls come before.
        (scope := agent.open_scope()).open_child(call)
        outcome = Outcome()
        try:
            outcome = await run_call(call)
        except NodeFailed as error:
            outcome = Outcome(writes=self._writes_despite(error, call))
            raise
        finally:
            if call.record and call.record.settled and (takes_turns or self._hooks.after_tool):
                scope.move_to_now(call)
            scope.read_by_child(outcome.read, call.spec.cells)
            scope.close_child(call, outcome.writes)
            queue.leave(call)
            if call.record and not self.decision:
                self.decision = recorded_decision(call.record, node.name)
        return outcome

    def _writes_despite(self, error: NodeFailed, call: Call) -> Sequence[Write]:
        """If `after_tool` has refused the result, the agent goes on, and the tool has still acted. A handoff is off."""
        from pydantic_ai.exceptions import ModelRetry, ToolFailed

        entries = [write.entry() for write in self._written] or writes_on_record(call.record)
        if error.caused_by((ModelRetry, ToolFailed)):
            # It is the call's answer. Or it would run again if another of the reply's calls failed the agent.
            self._agent.open_children().failures.record_handled(self._agent.task, is_call=True)
            return call.new_scope().rewritten(each for each in entries if each[0] != MESSAGES)
        self.runs.are_writes_missing |= bool(entries) and self._in_order
        return ()

    async def _learning_decision(self, call: Call, go_on: Callable[[], Awaitable[Outcome]]) -> Outcome:
        from pydantic_ai.exceptions import ModelRetry, ToolFailed

        try:
            outcome = await go_on()
        except FinalError as error:
            if isinstance(failed := error.__cause__, NodeFailed) and failed.caused_by((ModelRetry, ToolFailed)):
                self.decision = await decision_on_its_queue(call, call.node.name)
            raise
        self.decision = await decision_on_its_queue(call, call.node.name)
        if self.decision and not self.decision.approved:
            call.forgo_undo()
        return outcome

    def _start_excusing(self, start: Callable[[Call], Body], call: Call) -> Body:
        async def excusing(body: Awaitable[Any]) -> Any:
            result = await body
            self._excuse_answers(call)
            return result

        body = start(call)
        return excusing(body) if call.record and isinstance(body, Coroutine) else body

    def _excuse_answers(self, call: Call) -> None:
        """One that starts over may find the budget spent by another meanwhile, and end before its question."""
        if call.record and self._agent.open_scope().so_far() and (replay := call.open_children().replay):
            leave_behind(call, (each for each in replay.matcher.ahead() if each.asked))

    async def _wait_until_replayed(self) -> None:
        if replay := self._agent.open_children().replay:
            await replay.order.wait_until_replayed()

    async def _in_turn(self, call: Call, go_on: Callable[[], Awaitable[Outcome]]) -> Outcome:
        async def go_on_after_waiting() -> None:
            if not self._has_waited:
                return
            await self.runs.take_turn_for(self, call)
            has_asked, self._has_waited, self._has_asked = self._has_asked, False, False
            if self._agent.open_scope().cells() is self._seen:
                return
            if call.scope is None:
                self._look_afresh(call)
            elif has_asked:  # What it has read may be out of date. A tool that asks is written to start over.
                call.rewind("kept")
                await asyncio.sleep(0)

        if call is not self.call:
            call.watch(partial(self._on_waiting, call))
        await self._wait_until_replayed()
        await self.runs.take_turn_for(self, call)
        self._has_waited = self._has_asked = False
        self._look_afresh(call)
        with call.enclosed(call.enclosure._replace(permits=(*call.enclosure.permits, go_on_after_waiting))):
            return await go_on()

    def _on_waiting(self, call: Call, is_waiting: bool) -> None:
        if self._in_order and self._written:
            self.runs.note_held_up(is_waiting)
        elif is_waiting and call not in self.runs.behind:
            self._has_waited, self._has_asked = True, _asks(call)
            self._queue.leave(self)

    def _look_afresh(self, call: Call) -> None:
        scope = self._agent.open_scope()
        self._seen = scope.cells()
        call.spec = replace(call.spec, cells=without_arguments(self._seen))
        scope.move_to_now(self.call)


async def _refusal_that_keeps_work(call: Call, work: Work, error: Exception) -> Outcome | None:
    """If `after_tool` has refused the result. A call that failed would be undone, though its writes are to count."""
    from pydantic_ai.exceptions import ModelRetry, ToolFailed

    execution = call.execution
    if not (isinstance(error, ModelRetry | ToolFailed) and execution.undoer):
        return None
    if not (await execution.recorded(call.id)).holds_undo:
        return None
    writes = [write for write in work.rest.writes if write.key != MESSAGES]
    return Outcome(
        execution.encoder.encode({"error": error.message}, "The refusal", call), None, writes, read=work.rest.read
    )


def _asks(call: Call) -> bool:
    """Whether a question is open in it, at any depth."""
    calls = [call]
    for each in calls:
        calls += each.children.open if each.children else ()
    return any(isinstance(each.node.start, Ask) for each in calls)


def _began_unchecked(record: Recorded | None) -> bool:
    """Otherwise it may be that of an identical call in the same reply."""
    if record is None or record.parent is None:
        return False
    return not any(each.id == record.start.after and each.name == BEFORE_TOOL for each in record.parent.children)


def _with_policy(node: Runnable, policy: Policy) -> Runnable:
    on_error = node.on_error and _with_policy(node.on_error, policy)
    return replace(node, outer_policies=(policy, *node.outer_policies), on_error=on_error)
