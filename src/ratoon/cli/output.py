"""The two streams. Results go to stdout, and remarks about them to stderr. Text must have been made `safe`."""

import json
import os
import sys
from typing import Any, TextIO

import typer

from ratoon.values.json.outward import jsonable

MARKS = {
    "completed": ("✓", "green"),
    "failed": ("✗", "red"),
    "paused": ("?", "yellow"),
    "running": ("•", "cyan"),
    "cancelled": ("-", "magenta"),
    "interrupted": ("!", "magenta"),
}
"""The sign and the colour of each status."""

_reserved: TextIO | None = None


def say(text: str) -> None:
    _write(text, _reserved or sys.stdout)


def say_json(value: Any) -> None:
    say(json.dumps(jsonable(value)))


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


def _write(text: str, stream: TextIO) -> None:
    plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    try:
        typer.echo(text, stream, color=False if plain else None)
    except BrokenPipeError:  # The reader, `head` say, has enough. The exit code still tells how the run went.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
