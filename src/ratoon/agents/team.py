"""Agents that hand one conversation to each other. The lead is the one that was called, and the rest are its children.

Who has the conversation is read from its entries, so that lasts, forks and replays as they do.
"""

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, NamedTuple, cast

from pydantic_ai.exceptions import ToolFailed

from ratoon.agents.conversation import add_entry, entries_of
from ratoon.agents.members import TRANSFER, Member, Team
from ratoon.agents.openings import fill_gaps
from ratoon.agents.tools import BaseTool
from ratoon.engine.call import Call
from ratoon.engine.context import Context, call_of
from ratoon.engine.runnable import Body, Runnable
from ratoon.errors import LimitExceeded
from ratoon.ledger.conversation import Entry, with_gaps_filled
from ratoon.nodes.base import runnable_of


class Stint(NamedTuple):
    """One member's part of a turn."""

    team: Team
    takes_over: bool
    """Whether another member has had the user's message already."""


_called_by: ContextVar[tuple[Call, Stint] | None] = ContextVar("called_by", default=None)


def stint_of(ctx: Context) -> Stint | None:
    """If it is a lead that has called this agent."""
    called_by = _called_by.get()
    return called_by[1] if called_by and called_by[0] is call_of(ctx).parent else None


async def lead(team: Team, ctx: Context, node_input: Any, speak: Callable[[Stint], Awaitable[Any]]) -> Any:
    """Returns the output of the member that answers. `speak` is the lead's own body."""
    await fill_gaps(ctx)
    call, holder = call_of(ctx), _holder(team, ctx)
    for count in range(team.lead.max_requests):
        before, stint = len(entries_of(ctx)), Stint(team, count > 0)
        if holder is team.lead and not count:
            output = await speak(stint)
        else:
            _called_by.set((call, stint))
            call.draft.delegate_to(None)
            # The lead's timeout, limits and cache are around all of this already.
            is_lead = holder is team.lead
            node = (
                replace(holder._as_runnable(), retry=None, source=holder) if is_lead else runnable_of(cast(Any, holder))
            )
            output = await ctx.run_node(_in_stint(node, stint), None if count else node_input, use_as_output=True)
        # Its last entry decides: a tool's goto ends the turn, even beside a transfer in the same reply.
        own = [at for at, each in enumerate(entries_of(ctx)[before:], before) if Entry(*each).agent == holder.name]
        if (name := _transfer_since(ctx, max(own, default=before), ctx.branch)) is None:
            return output
        holder = team.members.get(name, team.lead)
    raise LimitExceeded(
        f"The agents of {ctx.node_path} have transferred the conversation max_requests={team.lead.max_requests} times "
        "in one turn, and none has answered. Say in their instructions who answers what, or raise "
        f"Agent(max_requests=) of {team.lead.name!r} and resume."
    )


def _in_stint(node: Runnable, stint: Stint) -> Any:
    """The search for an undo replays a member by itself, without its lead's context variables."""

    def start(call: Call) -> Body:
        assert call.parent
        _called_by.set((call.parent, stint))
        return node.start(call)

    return replace(node, start=start)


def _transfer_since(ctx: Context, index: int, branch: str | None) -> str | None:
    """The member that the conversation was handed to in an entry from there on."""
    added = (Entry(*each) for each in entries_of(ctx)[index:])
    return next((entry.notes["to"] for entry in added if "to" in entry.notes and entry.branch == branch), None)


def _holder(team: Team, ctx: Context) -> Member:
    """The lead stands in for a member that a deploy has removed."""
    for entry in (Entry(*each) for _, each in reversed([*with_gaps_filled(entries_of(ctx))])):
        if entry.agent in team.members and "until" not in entry.notes and ctx.is_within(entry.branch):
            return team.members.get(entry.notes.get("to", entry.agent), team.lead)
    return team.lead


class Transfer(BaseTool):
    """A tool like any other, so it is recorded and hooks can refuse it. Its write says that it has run."""

    def __init__(self, team: Team, ctx: Context, agent: str) -> None:
        targets = team.targets[agent]
        listed = "".join(f"\n- {name}: {team.members[name].description or ''}".rstrip(": ") for name in targets)
        choice = {"agent_name": {"type": "string", "enum": targets}}
        super().__init__(
            TRANSFER,
            f"Hands the conversation to an agent that suits it better, who answers the user from then on:{listed}",
            parameters={"type": "object", "properties": choice, "required": [*choice], "additionalProperties": False},
        )
        self._agent, self._branch, self._since, self._targets = agent, ctx.branch, len(entries_of(ctx)), targets

    def made(self, ctx: Context) -> str | None:
        """The member that it has handed the conversation to, if it has run."""
        return _transfer_since(ctx, self._since, self._branch)

    async def call(self, ctx: Context, arguments: Any) -> str:
        if earlier := self.made(ctx):
            raise ToolFailed(f"The conversation has been transferred to {earlier} already.")
        if (name := arguments.get("agent_name")) not in self._targets:
            raise ToolFailed(f"There is no such agent. Choose from: {', '.join(self._targets)}.")
        add_entry(ctx, Entry(self._branch, self._agent, notes={"to": name}))
        return f"The conversation is transferred to {name}, who answers the user now."
