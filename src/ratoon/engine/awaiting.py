"""A coroutine is true, so `if ctx.ask("Pay?")` without `await` would pay and ask nobody. This makes it an error."""

from collections.abc import Callable, Coroutine, Generator
from functools import wraps
from typing import Any, TypeVar, cast

from ratoon.errors import UsageError

F = TypeVar("F", bound=Callable[..., Coroutine[Any, Any, Any]])


class _Pending(Coroutine[Any, Any, Any]):
    def __init__(self, inner: Coroutine[Any, Any, Any], method: str) -> None:
        self._inner, self._method = inner, method

    def __bool__(self) -> bool:
        self.close()
        raise UsageError(
            f"The result of ctx.{self._method}(...) is tested without being awaited. "
            f"Write `await ctx.{self._method}(...)`, in an `async def`."
        )

    def __await__(self) -> Generator[Any, None, Any]:
        return self._inner.__await__()

    def send(self, value: Any) -> Any:
        return self._inner.send(value)

    def throw(self, *error: Any) -> Any:
        return self._inner.throw(*error)

    def close(self) -> None:
        self._inner.close()


def must_be_awaited(method: F) -> F:
    @wraps(method)
    def guarded(*args: Any, **kwargs: Any) -> _Pending:
        return _Pending(method(*args, **kwargs), method.__name__)

    return cast(F, guarded)
