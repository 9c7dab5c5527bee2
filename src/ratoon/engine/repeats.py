"""Whether a request that repeats an id asks for what the first one did. If not, that one's result would be wrong."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ratoon.errors import RequestReused
from ratoon.ledger.history import History
from ratoon.ledger.mail import Queued
from ratoon.ledger.records import Row, TurnStarted, from_row
from ratoon.state.narrowing import with_all_keys
from ratoon.state.schema import ANYTHING, Schema
from ratoon.values.codec import encode
from ratoon.values.conversion import Unfit
from ratoon.values.copies import copy_of
from ratoon.values.sameness import same_as_given


def check_same_input(request_id: str | None, recorded: bytes, blob: bytes) -> None:
    if not same_as_given(recorded, blob):
        raise _reused(request_id, "another input")


def check_same_queued(first: Queued, again: Queued) -> None:
    check_same_input(first.request_id, first.input, again.input)
    old, new = dict(first.state), dict(again.state)
    for key in old.keys() | new.keys():
        if not (key in old and key in new and same_as_given(old[key], new[key])):
            raise _reused(first.request_id, f"another value for the state key {key!r}")


def check_same_request(first: Row, blob: bytes, state: Mapping[str, Any], schema: Schema) -> None:
    """`first` is the record with which the first request began its turn."""
    began = from_row(first)
    assert isinstance(began, TurnStarted)
    check_same_input(began.request_id, began.input, blob)
    # A key's later write is a validator's.
    written = {write.key: write.blob for write in reversed(History(0, [first]).turns[0].writes)}
    state = {schema.aliases.get(key, key): value for key, value in state.items()}
    for key in (*state, *(began.given or ())):
        if key in state and key in written and (began.given is None or key in began.given):
            value = state[key]
            with suppress(Unfit):  # An increment need not be of the key's type.
                value = with_all_keys(schema.fields.get(key, ANYTHING).convert(copy_of(value)), value)
            if same_as_given(written[key], encode(value)) or same_as_given(written[key], encode(state[key])):
                continue
        raise _reused(began.request_id, f"another value for the state key {key!r}")


def _reused(request_id: str | None, what: str) -> RequestReused:
    # The values stay out of it: whoever repeats an id need not be the one who sent them.
    return RequestReused(
        f"The request id {request_id!r} was first used with {what}, so this is no repeat, and nothing was started. "
        "Give a new request a new id. To repeat one, send the same input and state."
    )
