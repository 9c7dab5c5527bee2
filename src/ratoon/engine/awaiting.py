"""A coroutine is true, so `if ctx.ask("Pay?")` without `await` would pay and ask nobody. This makes it an error."""

import dis
import sys
from bisect import bisect
from collections.abc import Callable, Coroutine, Generator
from functools import wraps
from operator import attrgetter
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any, NoReturn, Protocol, TypeVar, cast

from ratoon.engine.bytecode import instructions_of
from ratoon.errors import UsageError
from ratoon.values.forms import register_type

F = TypeVar("F", bound=Callable[..., Coroutine[Any, Any, Any]])


class Caller(Protocol):
    @property
    def activity(self) -> int: ...
    def note_unawaited(self, method: str, made_at: int | None) -> None: ...


def unawaited(where: object, method: str) -> UsageError:
    return UsageError(f"{where} does not await ctx.{method}(...). Write `await ctx.{method}(...)`, in an `async def`.")


_cleared: dict[int, CodeType] = {}
"""The places whose calls may be awaited, by the code's id plus the place, since hashing a code object is slow."""


def _is_never_awaited(code: CodeType, at: int) -> bool:
    """Whether the call at that place is assigned to a variable that is only ever tested, or not used at all.

    A result may rightly be kept and awaited after other calls, so nothing at run time shows this before the end.
    """
    steps = instructions_of(code)
    now = bisect([each.offset for each in steps], at) - 1
    store = next(iter(steps[now + 1 + (steps[now].opname == "PRECALL") :]), None)
    return store is not None and store.opname == "STORE_FAST" and _is_only_tested(store.argval, steps)


def _is_only_tested(variable: Any, steps: list[dis.Instruction]) -> bool:
    for before, step, after, next_but_one in zip(steps, steps[1:], steps[2:], [*steps[3:], steps[-1]], strict=False):
        if "LOAD_FAST" in step.opname and variable in (step.argval if type(step.argval) is tuple else [step.argval]):
            is_compared = "NONE" in after.opname or (after.opname, next_but_one.opname) == ("LOAD_CONST", "IS_OP")
            if not is_compared and before.argval != "isinstance":
                return False
    return True


class Pending(Coroutine[Any, Any, Any]):
    """What a method of `ctx` returns. It tells its caller's call if it is used as a value, or dropped unstarted."""

    __slots__ = ("_caller", "_inner", "_made_at")

    def __init__(self, inner: Any, caller: Caller, made_in: FrameType) -> None:
        self._inner, self._made_at = inner, caller.activity
        self._caller: Caller | None = caller
        code, at = made_in.f_code, made_in.f_lasti
        if _cleared.get(id(code) + at) is not code:
            if _is_never_awaited(code, at):
                self.refuse()
            if len(_cleared) > 10_000:
                _cleared.clear()
            _cleared[id(code) + at] = code

    def __await__(self) -> Generator[Any, None, Any]:
        self._caller = None
        return self._inner.__await__()  # type: ignore[no-any-return]

    if not TYPE_CHECKING:  # A task steps the coroutine itself, with no function of this class in between.
        send, throw, close = (property(attrgetter(f"_inner.{name}")) for name in ("send", "throw", "close"))
    else:

        def send(self, value: Any) -> Any: ...
        def throw(self, *error: Any) -> Any: ...
        def close(self) -> None: ...

    def __del__(self) -> None:
        if self._caller and self._is_unstarted():
            self._caller.note_unawaited(self._method, self._made_at)
            self._inner.close()

    def refuse(self, *_: object) -> NoReturn:
        if self._caller and self._is_unstarted():
            self._caller.note_unawaited(self._method, None)
            self._inner.close()
        raise unawaited(self._caller, self._method)

    __format__ = __getitem__ = __lt__ = __gt__ = __le__ = __ge__ = __contains__ = __len__ = refuse

    def __bool__(self) -> bool:
        return not self._is_unstarted() or self.refuse()

    def __str__(self) -> str:
        return self.refuse() if self._is_unstarted() else repr(self)

    def __eq__(self, other: object) -> bool:
        return self is other if isinstance(other, Coroutine) or not self._is_unstarted() else self.refuse()

    __hash__ = object.__hash__

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("__", "_asyncio", "cr_", "gi_", "ag_")) or not self._is_unstarted():
            return getattr(self._inner, name)  # asyncio and anyio look into a task's coroutine.
        self.refuse()

    def _is_unstarted(self) -> bool:
        return self._inner.cr_frame is not None and not (self._inner.cr_suspended or self._inner.cr_running)

    @property
    def _method(self) -> str:
        return str(self._inner.__name__)


register_type(Pending, Pending.refuse, Pending.refuse)  # So that one inside an input or an output is noticed too.


def must_be_awaited(method: F) -> F:
    @wraps(method)
    def guarded(ctx: Any, *args: Any, **kwargs: Any) -> Pending:
        return Pending(method(ctx, *args, **kwargs), ctx._call, sys._getframe(1))

    return cast(F, guarded)
