"""Whether a tool call of a pydantic-ai agent needs approval. pydantic-ai decides that again at every replay."""

from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from pydantic_ai import RunContext, ToolApproved, ToolDenied
from pydantic_ai.exceptions import ApprovalRequired
from pydantic_ai.messages import ToolCallPart
from pydantic_ai.toolsets import AbstractToolset, ApprovalRequiredToolset, ToolsetTool, WrapperToolset

from ratoon.agents.confirmation import REFUSED, Decision, confirmed, is_confirmation, is_marked_allowed, mark_allowed
from ratoon.agents.requests import Requests
from ratoon.agents.their_tools import arguments_of
from ratoon.agents.tool_runs import Admitted, ToolRun, ToolRuns
from ratoon.engine.call import Call
from ratoon.engine.context import call_of
from ratoon.ledger.recorded import Recorded
from ratoon.values.codec import decode

_unapproved: ContextVar[Call | None] = ContextVar("unapproved", default=None)
"""The tool call that is on its way through the toolsets, if no person has approved it."""


@dataclass
class Approvals:
    """Holds pydantic-ai to what it first decided of each tool call.

    A tool call on record got past the tool's definition and its validator. A question on record did not.
    """

    requests: Requests
    to: str | None
    """The role that approves."""
    _reached: set[tuple[int, str | None]] = field(default_factory=set)
    _waived: set[str | None] = field(default_factory=set)
    _admitted: dict[tuple[int, str | None], Admitted] = field(default_factory=dict)
    _decisions: dict[tuple[int, str | None], Decision] = field(default_factory=dict)
    tools: dict[str, ToolsetTool[Any]] = field(default_factory=dict)
    """Those that the model was last offered."""

    @cached_property
    def runs(self) -> ToolRuns:
        return ToolRuns(self.requests.ctx, self.requests.hooks)

    async def admit(self, run: ToolRun, arguments: dict[str, Any]) -> Admitted:
        """The hooks see a call once, before any question, though it comes by again when it has been approved."""

        def begun() -> Recorded | None:
            return self._unapproved_run(run.call_id) or self._question_about(run.name, arguments)

        if (key := (self.requests.count, run.call_id)) not in self._admitted:
            check = arguments_of(self.tools[run.name]).converted
            self._admitted[key] = await run.admit(key[0], arguments, check, begun)
        return self._admitted[key]

    def decision_on(self, call_id: str | None) -> Decision | None:
        return self._decisions.get((self.requests.count, call_id))

    async def approve(self, call: ToolCallPart) -> bool | ToolApproved | ToolDenied:
        name, key = call.tool_name, (self.requests.count, call.tool_call_id)
        with ToolRun(self.runs, name, call.tool_call_id, in_order=False) as run:
            admitted = await self.admit(run, call.args_as_dict())
        if admitted.stand_in is not None or admitted.complaint is not None:
            return True  # The tool will not run.
        record = None if key in self._reached else self._unapproved_run(call.tool_call_id)
        if record and (record.output is None or decode(record.output).get("raised") != ApprovalRequired.__name__):
            self._waived.add(call.tool_call_id)
            return True
        agent, takes = call_of(self.requests.ctx), arguments_of(self.tools[name])
        run_on_record = self._run_on_record(call.tool_call_id, approved=True)
        has_begun = bool(run_on_record and (run_on_record.settled or run_on_record.job or run_on_record.has_work))
        decision = self._decisions[key] = await confirmed(agent, name, admitted.arguments, takes, self.to, has_begun)
        if decision.approved:
            return ToolApproved(override_args=decision.arguments)
        return ToolDenied(f"{REFUSED} The reason: {decision.reason}") if decision.reason else False

    def is_approved(self, name: str, arguments: Any, ctx: RunContext[Any]) -> bool:
        """Whether a person approved the call that is about to run. Raises if one was asked and has been skipped."""
        self._reached.add((self.requests.count, call_id := ctx.tool_call_id))
        if call_id in self._waived:
            self._waived.remove(call_id)
            return False
        if not ctx.tool_call_approved and not self._unapproved_run(call_id) and self._question_about(name, arguments):
            raise ApprovalRequired
        return ctx.tool_call_approved

    def _question_about(self, name: str, arguments: Any) -> Recorded | None:
        questions = (each for each in self.requests.records_after_reply() if is_confirmation(each, name))
        return next((each for each in questions if decode(each.start.input or b"")[1] == arguments), None)

    def _unapproved_run(self, call_id: str | None) -> Recorded | None:
        return self._run_on_record(call_id, approved=False)

    def _run_on_record(self, call_id: str | None, *, approved: bool) -> Recorded | None:
        for record in self.requests.records_after_reply():
            match None if record.built_in or not record.start.input else decode(record.start.input, plain=True):
                case [_, recorded_id, was_approved] if recorded_id == call_id and was_approved is approved:
                    return record
        return None


def marking_allowed(toolset: AbstractToolset[Any]) -> AbstractToolset[Any]:
    """If it has an `approval_required` rule, a call that gets past that says so on record before its tool runs."""
    return toolset.visit_and_replace(_PastTheRules) if _has_rule(toolset) else toolset


async def before_the_rules(call: Call, toolset: AbstractToolset[Any], ctx: RunContext[Any]) -> RunContext[Any]:
    """A call that the rules have let through once goes through them as if approved."""
    if is_marked := is_marked_allowed(call):
        await mark_allowed(call)  # Claimed here, since the code may have lost its rule.
    _unapproved.set(None if ctx.tool_call_approved else call)
    return replace(ctx, tool_call_approved=True) if is_marked and _has_rule(toolset) else ctx


def as_approved(ctx: RunContext[Any]) -> RunContext[Any]:
    """For a call that a person has approved after a rule stopped it."""
    _unapproved.set(None)
    return replace(ctx, tool_call_approved=True)


class _PastTheRules(WrapperToolset[Any]):
    async def call_tool(self, name: str, tool_args: dict[str, Any], ctx: RunContext[Any], tool: Any) -> Any:
        if call := _unapproved.get():
            _unapproved.set(None)
            if not (call.record and call.record.children):  # Else it has been here before.
                await mark_allowed(call)
            ctx = replace(ctx, tool_call_approved=False)  # The tool may still ask for approval itself.
        return await self.wrapped.call_tool(name, tool_args, ctx, tool)


def _has_rule(toolset: Any) -> bool:
    inner = [toolset.wrapped] if isinstance(toolset, WrapperToolset) else getattr(toolset, "toolsets", ())
    return isinstance(toolset, ApprovalRequiredToolset) or any(map(_has_rule, inner))
