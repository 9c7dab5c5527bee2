"""A body that runs again emits its events again. Listeners must get each of them once."""

from collections import deque

from ratoon.engine.replay import Replay
from ratoon.ledger.recorded import REQUEST, Recorded
from ratoon.ledger.records import Emitted
from ratoon.values.fingerprint import fingerprint


class EventDeduplicator:
    """Owns which of the events that a call made before it was cut off have been made again."""

    def __init__(self, record: Recorded) -> None:
        self._by_data: dict[object, deque[int]] = {}
        self._by_name: dict[object, deque[int]] = {}
        self._repeated: set[int] = set()
        self._children = [each for each in reversed(record.children) if not each.abandoned and each.name != REQUEST]
        for seq, event in record.events:
            self._by_data.setdefault((event.kind, event.name, fingerprint(event.data)), deque()).append(seq)
            self._by_name.setdefault((event.kind, event.name), deque()).append(seq)

    def is_repeat(self, event: Emitted, replay: Replay | None) -> bool:
        if not (seq := self._first(self._by_data.get((event.kind, event.name, fingerprint(event.data))))):
            # Its data may have drifted, as a time does. It is the same event if it stands at the same place.
            seq = self._first(self._by_name.get((event.kind, event.name)))
            if not seq or seq >= self._next_child(replay):
                return False
        self._repeated.add(seq)
        return True

    def _first(self, seqs: deque[int] | None) -> int:
        while seqs and seqs[0] in self._repeated:
            seqs.popleft()
        return seqs[0] if seqs else 0

    def _next_child(self, replay: Replay | None) -> int:
        while replay and self._children and not replay.matcher.is_ahead(self._children[-1]):
            self._children.pop()
        return self._children[-1].id if self._children else 0
