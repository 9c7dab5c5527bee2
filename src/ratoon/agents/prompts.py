"""Text for a model: an instruction filled from state, and values as messages."""

import json
import re
from collections import ChainMap
from collections.abc import Callable, Mapping
from typing import Any

from ratoon.errors import UsageError, near_misses
from ratoon.state.cells import arguments_in
from ratoon.state.scope import Scope
from ratoon.values.json.outward import jsonable

# The first alternative takes `{{key}}` out of the way, so that it stays as it is.
_PLACEHOLDER = re.compile(r"\{\{[\w:]+\??\}\}|\{((?:user:|app:|temp:)?[^\W\d]\w*)(\?)?\}")


def placeholders(instruction: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(match[1] for match in _PLACEHOLDER.finditer(instruction) if match[1]))


def as_text(value: Any) -> str:
    """Text as it is, and anything else as JSON."""
    plain = jsonable(value)
    return plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)


def filled(instruction: str, state: Mapping[str, Any], path: str, show: Callable[[Any], str] = as_text) -> str:
    """One pass, so that what is filled in is never expanded again. A mapping input fills what state lacks."""
    if isinstance(state, Scope):
        state = ChainMap(state, arguments_in(state.cells()))

    def fill(match: re.Match[str]) -> str:
        key, optional = match.groups()
        if key is None:
            return match[0]
        if optional and state.get(key) is None:
            return ""
        if key not in state:
            raise UsageError(
                f"The instruction of {path} has {{{key}}}, and the state has no such key. "
                f"{near_misses(key, state)} Set the key, or write {{{key}?}} if it may be missing."
            )
        return show(state[key])

    return _PLACEHOLDER.sub(fill, instruction)
