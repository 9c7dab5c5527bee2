"""Functions that stand between an agent and its model or its tools."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn, Self, TypeAlias, TypedDict, Unpack

from ratoon.engine.call import Call
from ratoon.engine.context import Context, call_of
from ratoon.errors import UsageError
from ratoon.ledger.recorded import Recorded
from ratoon.nodes.function_body import on_thread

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


async def call_hook(hook: Hook, ctx: Context, *arguments: Any) -> Any:
    """One that is not async runs on a thread, as a node does, since it may block."""
    bound = partial(hook, ctx, *arguments)
    is_async = inspect.iscoroutinefunction(hook) or inspect.iscoroutinefunction(type(hook).__call__)
    result = bound() if is_async else await on_thread(call_of(ctx), bound)
    return await result if inspect.isawaitable(result) else result


class ReviewContext(Context):
    """What `after_model` and `after_tool` get. What they review is kept off the record, so it cannot wait."""

    __slots__ = ()

    def ask(self, *_: Any, **__: Any) -> NoReturn:
        raise UsageError(
            f"after_model and after_tool cannot use ctx.ask, as one does at {self.node_path}: what they review is "
            "kept off the record, so it cannot wait for an answer. "
            "Ask in before_tool or before_model, or give the tool require_confirmation."
        )


def start_review(call: Call) -> ReviewContext:
    """The children that an earlier attempt's hook has on record were about another result, so they do not bind."""
    call.run_as(replace(call.node, rerun_on_resume=True))  # The hook may call children, though its tool does not.
    if replay := call.record and call.open_children().replay:
        leave_behind(call, replay.matcher.ahead())
    return ReviewContext(call)


def leave_behind(call: Call, records: Iterable[Recorded]) -> None:
    """The call may go on or end without these children. It can still claim them."""
    if (replay := call.open_children().replay) and (left := list(records)):
        replay.held.abandon(left)
