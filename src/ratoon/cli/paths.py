"""A call's path as a person types it: whole, or just its end."""

from collections.abc import Sequence

from ratoon.cli.text import counted
from ratoon.errors import UsageError


def whole_path(given: str, paths: Sequence[str]) -> str:
    """That path, or the only one that ends so."""
    found = [given] if given in paths else [path for path in paths if path.endswith("/" + given)]
    if len(found) != 1:
        some = ", ".join((found or [path for path in paths if given in path] or paths)[:5])
        raise UsageError(f"This turn has {counted(len(found), 'call')} at {given!r}. Give a path such as: {some}")
    return found[0]
