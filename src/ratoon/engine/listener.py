"""Hands a run's events to whoever streams it. The run only appends to a queue, so a listener cannot hold it up."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Mapping

from ratoon.ledger.events import EventBuilder, StreamEvent
from ratoon.ledger.recorded import Recorded
from ratoon.ledger.records import Row, from_row


class Listener:
    """Owns the events that are not heard yet. Each waits for its record's commit, so no crash takes it back."""

    def __init__(self) -> None:
        self.seq = 0
        """That of the last record that was handed over."""
        self.queued_as: tuple[str, str] | None = None
        """The thread and request id of a queued input. Anybody may run its turn, so it is followed from outside."""
        self._builder = EventBuilder({})
        self._records: deque[Row] = deque()
        self._tokens: deque[StreamEvent] = deque()
        self._news = asyncio.Event()
        self._listening, self._has_begun = True, False

    def begin(self, seq: int, earlier: Mapping[int, Recorded]) -> None:
        if not self._has_begun:  # A run that goes on at once after a pause has one listener throughout.
            self.seq, self._builder, self._has_begun = seq, EventBuilder(earlier), True

    def hand_over(self, thread_id: str, request_id: str) -> None:
        self.queued_as = thread_id, request_id
        self._news.set()

    def committed(self, records: list[Row]) -> None:
        if self._listening:
            self._records += records
            self._news.set()

    def token(self, event: StreamEvent) -> None:
        if self._listening:
            self._tokens.append(event)
            self._news.set()

    async def events(self, run: "asyncio.Task[object]") -> AsyncGenerator[StreamEvent, None]:
        run.add_done_callback(lambda _: self._news.set())
        try:
            while True:
                if self._tokens and self._tokens[0].seq <= self.seq:
                    yield self._tokens.popleft()
                elif self._records:
                    self.seq += 1
                    if event := self._builder.event(self.seq, from_row(self._records.popleft())):
                        yield event
                elif run.done() or self.queued_as:
                    return
                else:
                    self._news.clear()
                    await self._news.wait()
        finally:
            self._listening = False
            self._records.clear()
