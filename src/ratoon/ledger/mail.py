"""What reaches a thread from outside. Only its owner writes the ledger, so these wait beside it until they are used.

An item is a tuple whose first field is its kind, and it has a number, counted from 1 per thread. The commit that
records its use also removes it. Like `records`, this is part of the stored format.
"""

from typing import Any, TypeAlias

Item: TypeAlias = tuple[Any, ...]
Mail: TypeAlias = list[tuple[int, Item]]

ANSWER = 0
"""`call, value, state`: `state` is pairs of a key and a value. A value of None says that the deadline came first.

For a call that ran on another queue the value is `[usage, failure, output, steering, writes]`, None if somebody
cancelled it, or `WITHDRAWN`.
"""
WITHDRAWN = b""
"""The call stopped because its caller had. A caller that has been resumed since sends it off again."""
MESSAGE = 1
"""`topic, value`"""
CANCEL = 2
"""`turn`: the seq of the turn's record, so that a late one cannot end the next turn. A third field, True, says that
it comes from the caller of a queued call."""


def answers_in(mail: Mail) -> dict[int, Item]:
    return {item[1]: item for _, item in mail if item[0] == ANSWER}
