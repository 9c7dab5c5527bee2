"""Who is in a team of agents, and who can hand the conversation to whom."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from ratoon.agents.tools import BaseTool
from ratoon.engine.runnable import Runnable
from ratoon.errors import UsageError

TRANSFER = "transfer_to_agent"


class Member(Protocol):
    """What a team needs of an `Agent`."""

    name: str
    description: str | None
    max_requests: int

    @property
    def mode(self) -> str | None: ...
    @property
    def tools(self) -> Mapping[str, BaseTool]: ...
    @property
    def sub_agents(self) -> Sequence["Member"]: ...
    def _as_runnable(self) -> Runnable: ...


class Team:
    """A lead and all the agents below it. Each can hand down to its own, across to its peers, and back up."""

    def __init__(self, lead: Member) -> None:
        self.lead, self.members = lead, {lead.name: lead}
        targets = {lead.name: [each.name for each in lead.sub_agents]}
        found = [lead]
        for above in found:
            if above.mode == "single_turn" or TRANSFER in above.tools:
                fault = 'mode="single_turn"' if above.mode == "single_turn" else f"a tool of its own named {TRANSFER}"
                raise UsageError(f"The agent {above.name!r} is in a team with handoffs, so it cannot have {fault}.")
            for each in above.sub_agents:
                if each.name not in self.members:
                    found.append(each)
                if self.members.setdefault(each.name, each) is not each:
                    raise UsageError(f"The team of {lead.name!r} has two agents named {each.name!r}. Rename one.")
                around = (*each.sub_agents, *above.sub_agents, above, lead)
                targets.setdefault(each.name, []).extend(other.name for other in around if other is not each)
        self.targets = {name: list(dict.fromkeys(names)) for name, names in targets.items()}
        self.names = frozenset(self.members)
