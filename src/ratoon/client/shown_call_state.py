"""A past call's state on its way out, by the rules that a `state_schema` gives its keys."""

from collections.abc import Iterator
from typing import Any

from ratoon.client.call_state import CallStates
from ratoon.client.shown_state import shown_state
from ratoon.ledger.recorded import Recorded
from ratoon.ledger.tree import KnownState
from ratoon.nodes.base import BaseNode


class ShownStates:
    """Without the app there is no `root`, and each write has brought its own rule along."""

    def __init__(self, whole: CallStates, root: BaseNode[Any] | None) -> None:
        self.whole, self._root = whole, root

    def arguments(self, call: Recorded) -> dict[str, Any] | None:
        found = self.whole.arguments(call)
        return shown_state(self._root, found, call.path) if found and self._root else found

    def state(self, call: Recorded) -> KnownState | None:
        if (found := self.whole.state(call)) is None or (root := self._root) is None:
            return found

        def outward(key: str) -> Iterator[str]:
            """Its name in JSON, unless it is excluded."""
            return iter(shown_state(root, {key: found.values.get(key)}, call.path))

        unknown = {name: why for key, why in found.unknown.items() for name in outward(key)}
        summed = [name for key in found.summed for name in outward(key)]
        return KnownState(shown_state(root, found.values, call.path), unknown, summed, found.caveat)
