"""Functions that stand between an agent and its model or its tools."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypeAlias, TypedDict, Unpack

from ratoon.errors import UsageError

Hook: TypeAlias = Callable[..., Any]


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
