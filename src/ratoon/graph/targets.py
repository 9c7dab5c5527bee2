"""How users name routes and the nodes to go to."""

from collections.abc import Callable, Iterable, Sequence
from enum import Enum
from typing import Any, Protocol, TypeAlias

from ratoon.errors import UsageError
from ratoon.ledger.records import Route


class Named(Protocol):
    @property
    def name(self) -> str | None: ...


Target: TypeAlias = str | Named | Callable[..., Any]
Routes: TypeAlias = Route | Enum | Sequence[Route | Enum]


def name_of(function: Any) -> str:
    """The name that a function has as a node."""
    while not hasattr(function, "__name__") and hasattr(function, "func"):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")


def target_names(targets: Any) -> list[str] | None:
    if targets is None:
        return None
    if isinstance(targets, Enum) and isinstance(targets.value, str):
        return [targets.value]
    if isinstance(name := getattr(targets, "name", targets), str):
        return [name]
    if callable(targets):
        return [name_of(targets)]
    if not isinstance(targets, Iterable):
        raise UsageError(f"A goto takes nodes or their names, not {targets!r}.")
    names = [name for target in targets for name in target_names(target) or ()]
    return sorted(names) if isinstance(targets, set | frozenset) else names


def routes_of(route: Any) -> tuple[Route, ...] | None:
    """Routes as the ledger keeps them, an Enum's by its value. None if one is not fit to be a route."""
    if type(route) is str:
        return (route,)
    given = route if isinstance(route, list | tuple) else (route,)
    routes = tuple(each.value if isinstance(each, Enum) else each for each in given)
    return routes if all(type(each) in (str, int, bool) for each in routes) else None
