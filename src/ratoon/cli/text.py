"""Stored text on its way to a terminal. Anyone may have written it, so nothing in it may act on the screen."""

import json
import re
import unicodedata
from datetime import datetime
from typing import Any

from ratoon.values.json.outward import jsonable

_BEYOND_ASCII = re.compile(r"[^\n\t -~]")
_JOINERS = "\u200c\u200d"  # Emoji and Persian are written with them.


def safe(text: str) -> str:
    """Controls, bidi marks and lone surrogates become JSON's escapes, so JSON stays JSON."""
    return _BEYOND_ASCII.sub(_visible, text.replace("\r\n", "\n"))


def line(text: str, width: int | None = None) -> str:
    """Safe text on one line, so that it cannot pass for the lines around it."""
    shown = safe(text[: width and width + 1]).replace("\n", "\\n").replace("\t", "\\t")
    return shown if width is None or len(shown) <= width else shown[: width - 1] + "…"


def value_line(value: Any, width: int | None = None) -> str:
    return line(json.dumps(jsonable(value), ensure_ascii=False), width)


def value_block(value: Any) -> str:
    """Text as it is, and anything else as indented JSON."""
    plain = jsonable(value)
    return safe(plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False, indent=2))


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    for size, unit in ((86400, "d"), (3600, "h"), (60, "min"), (1, "s")):
        if seconds >= size:
            return f"{seconds / size:.1f} {unit}"
    return f"{max(seconds, 0) * 1000:.0f} ms"


def moment(timestamp: float) -> str:
    return datetime.fromtimestamp(timestamp).isoformat(" ", "seconds")


def _visible(match: re.Match[str]) -> str:
    char = match[0]
    harmless = char.isprintable() or char in _JOINERS or unicodedata.category(char) == "Zs"
    return char if harmless else json.dumps(char)[1:-1]
