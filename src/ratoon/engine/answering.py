"""Checks answers and posts them. Whoever owns the thread, now or next, takes them from the mail."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from ratoon.engine.loading import LoadedThread
from ratoon.errors import InvalidAnswer, UnsupportedValue, UsageError
from ratoon.ledger.history import History
from ratoon.ledger.mail import Answer, answers_in, mail_row
from ratoon.ledger.recorded import REQUEST, Recorded
from ratoon.state.schema import Schema
from ratoon.stores.committer import Committer
from ratoon.values.answers import checked
from ratoon.values.codec import NONE, Encoder, decode
from ratoon.values.conversion import Unfit
from ratoon.values.fingerprint import fingerprint
from ratoon.values.json.outward import brief_outward, readable
from ratoon.values.sameness import same_value


@dataclass(frozen=True)
class Answers:
    values: Mapping[str, Any]
    state: Mapping[str, Any]
    encoder: Encoder
    now: float
    schema_at: Callable[[Recorded], Schema]
    by: str | None = None
    may_answer: Callable[[Recorded], None] = lambda question: None
    """Raises unless whoever answers may. It sees the question as it stands when the answer is stored."""

    async def post(self, committer: Committer, loaded: LoadedThread) -> bool:
        """All or none. False if other mail came in the meantime, so that they must be checked again."""
        if self.state and len(self.values) != 1:
            raise UsageError("state= counts as a write of the node that asked, so it goes with exactly one answer.")
        if not self.values:
            return True
        asked = questions_in(loaded.history)
        asked |= self._by_interrupt_id(asked, loaded)
        if not loaded.is_whole and not asked.keys() >= self.values.keys():
            asked = questions_in((await LoadedThread.of(committer, loaded.thread, 0)).history) | asked
        elif loaded.unread and loaded.unread.has_any:
            calls = [asked[key] for key in self.values if key in asked]
            await loaded.unread.read(blob for call in calls for blob in (call.start.input, call.output))
        posted = answers_in(loaded.mail)
        items = [item for key in self.values if (item := self._item(key, asked.get(key), posted, loaded))]
        if not items:
            return True
        if len({item.call for item in items}) < len(items):
            raise InvalidAnswer("One question is answered twice: by its id, and by its interrupt_id.")
        thread = loaded.thread
        if first := await committer.carry_out(
            partial(committer.store.post, thread.key, list(map(mail_row, items)), loaded.posted)
        ):
            loaded.note_posted(first, items)
        return bool(first)

    def _by_interrupt_id(self, asked: Mapping[str, Recorded], loaded: LoadedThread) -> dict[str, Recorded]:
        if not (unknown := self.values.keys() - asked.keys()):
            return {}
        requests = [call for call in loaded.turn.open.values() if call.name == REQUEST and call.start.input]
        named = [(decode(call.start.input or NONE, plain=True)[2], call) for call in requests]
        found = {key: [call for name, call in named if name == key] for key in unknown}
        for key, calls in found.items():
            if len(calls) > 1:
                ids = ", ".join(call.asked.id for call in calls[:20] if call.asked)
                raise InvalidAnswer(f"{len(calls)} open questions have the interrupt_id {key!r}. Use their ids: {ids}.")
        return {key: calls[0] for key, calls in found.items() if calls}

    def _item(self, key: str, call: Recorded | None, posted: dict[int, Answer], loaded: LoadedThread) -> Answer | None:
        turn = loaded.history.turns[-1]
        if call is None or (call.output is None and call.id not in turn.open):
            ids = [each.asked.id for each in turn.open.values() if each.asked and each.id not in posted]
            what = "has no question" if call is None else "has withdrawn the question"
            what = "has stopped waiting for" if call and call.failure else what
            raise InvalidAnswer(
                f"The thread {loaded.thread.thread_id!r} {what} {key!r}. Open: {', '.join(ids[:20]) or 'none'}."
            )
        self.may_answer(call)
        value, state = self.values[key], self.state
        if call.name.startswith(("$before", "$after")) and isinstance(value, dict) and list(value) == ["state"]:
            state, value = value["state"], None
        blob = self._encoded(call, value)
        first: bytes | None
        if call.output is None and call.id not in posted:
            deadline = call.wait and call.wait.until
            if deadline is None or self.now < deadline:
                return Answer(call.id, blob, self._encoded_state(call, state), self.by, self.now)
            first = None
        else:
            first = posted[call.id].value if call.output is None else None if call.steering else call.output
        if first is None:
            raise InvalidAnswer(f"The question {key} has passed its deadline.")
        if not same_value(first, blob):
            shown = brief_outward(readable(first))
            raise InvalidAnswer(f"The question {key} was answered with {shown}, and an answer is final.")
        kept = [(write.key, write.blob) for write in call.writes] if call.output else posted[call.id].state
        if state and _prints(self._encoded_state(call, state)) != _prints(kept):
            raise InvalidAnswer(f"The question {key} was answered without that state, and an answer is final.")
        return None

    def _encoded(self, call: Recorded, value: Any) -> bytes:
        assert call.asked
        whose = f"The answer to {call.asked.id} at {call.asker}"
        try:
            self.encoder.encode(value, whose)  # Limits first: validating a value that is too deep could crash.
            return self.encoder.encode(checked(value, call.asked.schema, call.asked.type, _payload(call)), whose)
        except Unfit as error:
            raise InvalidAnswer(f"{whose} does not fit: {error}.") from None
        except UnsupportedValue as error:
            raise InvalidAnswer(str(error)) from None

    def _encoded_state(self, call: Recorded, state: Any) -> tuple[tuple[str, bytes], ...]:
        if not isinstance(state, Mapping):
            raise InvalidAnswer(f"The state of an answer is a dict, not {brief_outward(state)}.")
        schema, by = self.schema_at(call), f"The answer at {call.asker}"
        try:
            return tuple((k, schema.write(k, v, by, self.encoder.encode, _no_cell).blob) for k, v in state.items())
        except (UsageError, UnsupportedValue) as error:
            raise InvalidAnswer(str(error)) from None


def _payload(call: Recorded) -> Any:
    """None without its classes: what is read then holds masks, which must not pass for the real values."""
    try:
        return decode(call.start.input)[1] if call.start.input else None
    except UnsupportedValue:
        return None


def _prints(state: Iterable[tuple[str, bytes]]) -> dict[str, object]:
    return {key: fingerprint(blob) for key, blob in state}


def _no_cell(key: str) -> None:
    return None


def questions_in(history: History) -> dict[str, Recorded]:
    return {call.asked.id: call for call in history.calls.values() if call.asked}
