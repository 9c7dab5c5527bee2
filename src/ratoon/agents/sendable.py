"""Text that no request can carry, such as a file name that is not UTF-8, is mended on its way to the model.

Otherwise one such tool result in a chat would fail every later turn.
"""

import re
from copy import copy
from typing import Any, TypeVar

from pydantic_ai.messages import ModelMessage

T = TypeVar("T")
_HAS_SURROGATE = re.compile("[\ud800-\udfff]").search
_NEVER_TEXT = frozenset({type(None), bool, int, float, bytes})


def sendable(messages: list[ModelMessage]) -> list[ModelMessage]:
    """It runs over the whole history for each request, so plain text takes a short cut."""
    result = messages
    for index, message in enumerate(messages):
        for part in message.parts:
            text = getattr(part, "content", None)
            if type(text) is str and text.isascii() and "\0" not in text:
                continue
            if mended(part) is not part:
                result = messages.copy() if result is messages else result
                result[index] = mended(message)
                break
    return result


def mended(value: T, nul: str = "\ufffd") -> T:
    """The value itself if nothing in it needs mending, and else a copy."""
    given: Any = value
    new: Any
    if isinstance(given, str):
        new = given.replace("\0", nul) if "\0" in given and nul != "\0" else given
        if not new.isascii() and _HAS_SURROGATE(new):  # Two halves that arrived apart are joined.
            new = new.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    elif type(given) in _NEVER_TEXT:
        new = given
    elif isinstance(given, list | tuple):
        items = [mended(each, nul) for each in given]
        new = given if all(a is b for a, b in zip(items, given, strict=True)) else items
    elif isinstance(given, dict):
        pairs = [(mended(key, nul), mended(each, nul)) for key, each in given.items()]
        new = given if all(a[0] is b and a[1] is given[b] for a, b in zip(pairs, given, strict=True)) else dict(pairs)
    elif hasattr(given, "__dataclass_fields__") and hasattr(given, "__dict__") and not isinstance(given, type):
        new = given
        if (fields := mended(vars(given), nul)) is not vars(given):
            vars(new := copy(given)).update(fields)
    else:
        new = given
    return new  # type: ignore[no-any-return]
