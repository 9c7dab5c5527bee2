"""Notices that a replay has lost what a pydantic-ai tool did to its `deps`, which are not stored.

A tool's record says which plain parts of them it changed, as digests. Clients and the like are not looked into.
"""

import os
from collections.abc import Iterator
from hashlib import sha256
from typing import Any
from weakref import WeakKeyDictionary

from ratoon.errors import RatoonError, UsageError
from ratoon.values.codec import encode
from ratoon.values.fingerprint import fingerprint
from ratoon.values.json.outward import fields_of, has_fields

_MOST_PARTS, _DEEPEST = 64, 3
_lives: WeakKeyDictionary[object, str] = WeakKeyDictionary()
"""A mark for each node. As long as the node lives, so do its deps, with every change."""


class DepsWatch:
    """Owns, for one run of an agent, how its deps began and what its replayed tools once did to them."""

    def __init__(self, node: object, deps: Any) -> None:
        self._deps, self._life = deps, _lives.setdefault(node, os.urandom(8).hex())
        self._at_start = self.digests()
        self._replayed: dict[str, tuple[str, str | None, str | None]] = {}
        """For each part, the first tool that changed it, its digest before that, and that after the last one."""

    def digests(self) -> dict[str, str]:
        return {} if self._deps is None else dict(_digests("deps", self._deps, _DEEPEST))

    def changes_since(self, before: dict[str, str]) -> dict[str, Any]:
        """What to add to the record of a tool that has just run."""
        after = self.digests()
        parts = {key: [before.get(key), after.get(key)] for key in before | after if before.get(key) != after.get(key)}
        return {"deps": [self._life, parts]} if parts else {}

    def note(self, tool: str, recorded: dict[str, Any]) -> None:
        life, parts = recorded.get("deps", (self._life, {}))
        for part, (before, after) in parts.items() if life != self._life else ():
            self._replayed[part] = (*self._replayed.get(part, (tool, before))[:2], after)

    def check(self) -> None:
        """A change is lost if the part is back where it was. Any other value has lived on, or was loaded again."""
        for part, (tool, before, after) in self._replayed.items():
            if self._at_start.get(part) == before != after:
                raise UsageError(
                    f"The tool {tool!r} changed {part}, and that change is lost: deps are not stored, and a replayed "
                    "tool does not run again. Give the agent `deps_type=Context` and keep such data in "
                    '`ctx.deps.state`. To go on without the change, resume with `on_divergence="reuse"`.'
                )


def _digests(place: str, value: Any, depth: int) -> Iterator[tuple[str, str]]:
    parts: dict[str, Any] | None = None
    if depth and has_fields(value):
        parts = {f"{place}.{name}": each for name, each in fields_of(value).items()}
    elif depth and isinstance(value, dict) and len(value) <= _MOST_PARTS:
        parts = {f"{place}[{key!r}]": each for key, each in list(value.items())}
    if parts is not None:
        for inner, each in parts.items():
            yield from _digests(inner, each, depth - 1)
        return
    try:
        yield place, sha256(fingerprint(encode(value))).hexdigest()[:16]
    except (RatoonError, RuntimeError):
        return  # It is no plain data, or another thread is changing it.
