"""Values for protocols whose libraries write UTF-8, and whose readers want text."""

import json
from typing import Any

from ratoon.values.json.files import without_bytes
from ratoon.values.json.outward import jsonable


def sendable(value: Any) -> Any:
    """Plain JSON data. Stored text may hold lone surrogates, which UTF-8 cannot, so each becomes a `?`."""
    return json.loads(json.dumps(without_bytes(jsonable(value)), ensure_ascii=False).encode(errors="replace"))


def text_of(value: Any) -> str:
    """Text as it is, and anything else as JSON."""
    plain = sendable(value)
    return plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)
