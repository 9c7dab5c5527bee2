"""Functions that stand between an agent and its model or its tools."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self, TypeAlias, TypedDict, Unpack

from ratoon.errors import UsageError

if TYPE_CHECKING:
    from pydantic_ai.messages import ModelMessage
    from pydantic_ai.tools import ToolDefinition

Hook: TypeAlias = Callable[..., Any]


@dataclass
class PendingRequest:
    """What `before_model` gets. Changes to it hold for this request alone."""

    messages: "list[ModelMessage]"
    instruction: str | None
    tools: "list[ToolDefinition]"
    settings: dict[str, Any]

    @property
    def prompt(self) -> str:
        """The text of the user's latest message."""
        for message in reversed(self.messages):
            if said := [part.content for part in message.parts if part.part_kind == "user-prompt"]:
                items = (item for each in said for item in ([each] if isinstance(each, str) else each))
                return "\n".join(item for item in items if isinstance(item, str))
        return ""


class HookOptions(TypedDict, total=False):
    before_model: Hook | Sequence[Hook] | None
    after_model: Hook | Sequence[Hook] | None
    before_tool: Hook | Sequence[Hook] | None
    after_tool: Hook | Sequence[Hook] | None


@dataclass(frozen=True)
class Hooks:
    before_model: tuple[Hook, ...] = ()
    after_model: tuple[Hook, ...] = ()
    before_tool: tuple[Hook, ...] = ()
    after_tool: tuple[Hook, ...] = ()

    @classmethod
    def of(cls, agent: str, **given: Unpack[HookOptions]) -> Self:
        listed: dict[str, Any] = {name: _listed(hooks) for name, hooks in given.items()}
        for name, hooks in listed.items():
            if not all(map(callable, hooks)):
                raise UsageError(f"The agent {agent!r} takes a function or a list of them as {name}, not {hooks!r}.")
        return cls(**listed)


def _listed(given: Any) -> tuple[Any, ...]:
    return () if given is None else tuple(given) if isinstance(given, list | tuple) else (given,)


async def call_hook(hook: Hook, *arguments: Any) -> Any:
    result = hook(*arguments)
    return await result if inspect.isawaitable(result) else result
