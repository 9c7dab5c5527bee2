"""A pydantic-ai agent as a node."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Unpack

from ratoon.agents.agent import Mode, ModelNode
from ratoon.agents.confirmation import checked_role
from ratoon.agents.history import History
from ratoon.agents.hooks import Hook, Hooks
from ratoon.engine.context import Context
from ratoon.engine.runnable import Runnable
from ratoon.errors import UsageError
from ratoon.nodes.function import adapters
from ratoon.nodes.options import NodeOptions


class PydanticAgent(ModelNode[Any]):
    """Runs a pydantic-ai `Agent` with its model requests and tool calls as children in the ledger.

    Such an agent can stand wherever a node does; wrap it yourself only to give it `deps` or options. If its
    `deps_type` is ratoon's `Context`, each tool finds its own in `ctx.deps`. With another type and no `deps`, it gets
    the runner's. `to` is the role that approves its tool calls. `mode` and `history` are as for an `Agent`.
    """

    def __init__(
        self,
        agent: Any,
        *,
        name: str | None = None,
        deps: Any = None,
        to: str | None = None,
        before_model: Hook | Sequence[Hook] | None = None,
        after_model: Hook | Sequence[Hook] | None = None,
        before_tool: Hook | Sequence[Hook] | None = None,
        after_tool: Hook | Sequence[Hook] | None = None,
        mode: Mode | None = None,
        history: History | None = None,
        **options: Unpack[NodeOptions],
    ) -> None:
        if not _is_theirs(agent):
            raise UsageError(f"PydanticAgent takes a pydantic-ai Agent, not {agent!r}.")
        description = getattr(agent, "description", None)
        super().__init__(name or agent.name or "agent", description=description, **options)
        self.agent, self.deps, self.to = agent, deps, checked_role(self.name, to)
        self._hooks = Hooks.of(
            self.name,
            before_model=before_model,
            after_model=after_model,
            before_tool=before_tool,
            after_tool=after_tool,
        )
        self._set_chat_options(mode, history)

    def _as_runnable(self) -> Runnable:
        return replace(super()._as_runnable(), takes_upstream=True)

    async def run(self, ctx: Context, node_input: Any) -> Any:
        from ratoon.agents.capability import run_recorded

        return await run_recorded(
            self.agent, self.name, self.deps, self.retry_config, ctx, node_input, self, self._hooks, self.to
        )


def _is_theirs(given: object) -> bool:
    return isinstance(given, getattr(sys.modules.get("pydantic_ai.agent"), "AbstractAgent", ()))


adapters.append(lambda given: PydanticAgent(given) if _is_theirs(given) else None)
