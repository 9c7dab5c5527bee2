"""Text on its way to a terminal. Results go to stdout, and remarks about them to stderr.

Anyone may have written what is stored, so it is made `safe` first: nothing in it may act on the screen.
"""

import json
import os
import re
import sys
import unicodedata
from collections.abc import Mapping
from datetime import datetime
from typing import Any, TextIO

import typer

from ratoon.values.json.files import described, map_files, without_bytes
from ratoon.values.json.outward import jsonable

_BEYOND_ASCII = re.compile(r"[^\n\t -~]")
_JOINERS = "\u200c\u200d"  # Emoji and Persian are written with them.
MARKS = {
    "completed": ("✓", "green"),
    "failed": ("✗", "red"),
    "paused": ("?", "yellow"),
    "running": ("•", "cyan"),
    "cancelled": ("-", "magenta"),
    "interrupted": ("!", "magenta"),
    "undone": ("<", "magenta"),
}
"""The sign and the colour of each status."""

_reserved: TextIO | None = None


def say(text: str | bytes) -> None:
    _write(text, _reserved or sys.stdout)


def say_json(value: Any) -> None:
    say(json.dumps(without_bytes(jsonable(value))))


def remark(text: str) -> None:
    _write(text, sys.stderr)


def dim(text: str) -> str:
    return typer.style(text, dim=True)


def bold(text: str) -> str:
    return typer.style(text, bold=True)


def coloured(text: str, status: str) -> str:
    return typer.style(text, fg=MARKS[status][1])


def mark(status: str) -> str:
    return coloured(MARKS[status][0], status)


def reserve_stdout() -> None:
    """From now on only `say` reaches stdout. What the app and its subprocesses print goes to stderr."""
    global _reserved
    sys.stdout.flush()
    _reserved = os.fdopen(os.dup(1), "w", encoding=sys.stdout.encoding, errors="backslashreplace")
    os.dup2(2, 1)
    sys.stdout = sys.stderr


def _write(text: str | bytes, stream: TextIO) -> None:
    plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    try:
        typer.echo(text, stream, color=False if plain else None)
    except BrokenPipeError:  # The reader, `head` say, has enough. The exit code still tells how the run went.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


def safe(text: str) -> str:
    """Controls, bidi marks and lone surrogates become JSON's escapes, so JSON stays JSON."""
    return _BEYOND_ASCII.sub(_visible, text.replace("\r\n", "\n"))


def line(text: str, width: int | None = None) -> str:
    """Safe text on one line, so that it cannot pass for the lines around it."""
    shown = safe(text[: width and width + 1]).replace("\n", "\\n").replace("\t", "\\t")
    return shown if width is None or len(shown) <= width else shown[: width - 1] + "…"


def value_line(value: Any, width: int | None = None) -> str:
    return line(json.dumps(map_files(jsonable(value), _file_label), ensure_ascii=False), width)


def value_block(value: Any) -> str:
    """Text as it is, and anything else as indented JSON."""
    plain = map_files(jsonable(value), _file_label)
    return safe(plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False, indent=2))


def _file_label(file: dict[str, Any]) -> str:
    return f"<{file.get('identifier') or 'file'}, {file['media_type']}, {counted(described(file)['size'], 'byte')}>"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def duration(seconds: float) -> str:
    for size, unit in ((86400, "d"), (3600, "h"), (60, "min"), (1, "s")):
        if seconds >= size:
            return f"{seconds / size:.1f} {unit}"
    return f"{max(seconds, 0) * 1000:.0f} ms"


def moment(timestamp: float) -> str:
    return datetime.fromtimestamp(timestamp).isoformat(" ", "seconds")


def labels_text(labels: Mapping[str, str]) -> str:
    return line(" ".join(f"{key}={value}" for key, value in labels.items()))


def tags_text(user: str | None, labels: Mapping[str, str]) -> str:
    """What follows a thread's name and workflow on their line."""
    return (f"  user {line(user)}" if user else "") + (f"  {labels_text(labels)}" if labels else "")


def _visible(match: re.Match[str]) -> str:
    char = match[0]
    harmless = char.isprintable() or char in _JOINERS or unicodedata.category(char) == "Zs"
    return char if harmless else json.dumps(char)[1:-1]
