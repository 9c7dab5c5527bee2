"""A coroutine is true, so `if ctx.ask("Pay?")` without `await` would pay and ask nobody. This makes it an error."""

from collections.abc import Callable, Coroutine, Generator
from functools import wraps
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NoReturn, Protocol, TypeVar, cast

from ratoon.errors import UsageError
from ratoon.values.forms import register_type

F = TypeVar("F", bound=Callable[..., Coroutine[Any, Any, Any]])


class Caller(Protocol):
    @property
    def activity(self) -> int: ...
    def note_unawaited(self, method: str, made_at: int | None) -> None: ...


def unawaited(where: object, method: str) -> UsageError:
    return UsageError(f"{where} does not await ctx.{method}(...). Write `await ctx.{method}(...)`, in an `async def`.")


class Pending(Coroutine[Any, Any, Any]):
    """What a method of `ctx` returns. It tells its caller's call if it is used as a value, or dropped unstarted."""

    __slots__ = ("_caller", "_inner", "_made_at")

    def __init__(self, inner: Any, caller: Caller) -> None:
        self._inner, self._made_at = inner, caller.activity
        self._caller: Caller | None = caller

    def __await__(self) -> Generator[Any, None, Any]:
        self._caller = None
        return self._inner.__await__()  # type: ignore[no-any-return]

    if not TYPE_CHECKING:  # A task steps the coroutine itself, with no function of this class in between.
        send, throw, close = (property(attrgetter(f"_inner.{name}")) for name in ("send", "throw", "close"))
        __name__ = property(attrgetter("_inner.__name__"))
    else:

        def send(self, value: Any) -> Any: ...
        def throw(self, *error: Any) -> Any: ...
        def close(self) -> None: ...

    def __del__(self) -> None:
        if self._caller and self._inner.cr_frame and not self._inner.cr_suspended:
            self._caller.note_unawaited(self._method, self._made_at)
            self._inner.close()

    def refuse(self, *_: object) -> NoReturn:
        if self._caller:
            self._caller.note_unawaited(self._method, None)
        raise unawaited(self._caller, self._method)

    __bool__ = __format__ = __getitem__ = __lt__ = __gt__ = __le__ = __ge__ = __contains__ = __len__ = refuse

    def __eq__(self, other: object) -> bool:
        return self is other if isinstance(other, Coroutine) else self.refuse()

    __hash__ = object.__hash__

    @property
    def _method(self) -> str:
        return str(self._inner.__name__).lstrip("_")


register_type(Pending, Pending.refuse, Pending.refuse)  # So that one inside an input or an output is noticed too.


def must_be_awaited(method: F) -> F:
    @wraps(method)
    def guarded(ctx: Any, *args: Any, **kwargs: Any) -> Pending:
        return Pending(method(ctx, *args, **kwargs), ctx._call)

    return cast(F, guarded)
