"""The tree of calls on a terminal while a run goes on. It keeps unfinished calls and counts the rest."""

import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from time import time

from rich.console import Console, ConsoleOptions, RenderResult
from rich.live import Live
from rich.text import Text

from ratoon.cli.render.output import MARKS, duration, line
from ratoon.ledger.events import LIVE, StreamEvent
from ratoon.ledger.recorded import Recorded

_FEW, _BAR = 4, 20
_TOKENS = 48
"""How much of a reply is shown: its end, which must fit beside a name on 80 columns."""
_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"


@dataclass(eq=False, slots=True)
class _Row:
    label: str
    siblings: "_Siblings"
    status: str = "running"
    began: float = field(default_factory=time)
    took: float | None = None
    note: str = ""
    is_thinking: bool = False
    """Whether the note is a model's reasoning."""
    children: dict[str, "_Siblings"] = field(default_factory=dict)


@dataclass(slots=True)
class _Siblings:
    """One parent's calls of one node."""

    total: int = 0
    completed: int = 0
    first: list[_Row] = field(default_factory=list)
    running: dict[str, _Row] = field(default_factory=dict)
    failed: dict[str, _Row] = field(default_factory=dict)


class LiveTree:
    """Owns the rows, and the terminal while they are shown."""

    def __init__(self) -> None:
        self._top = _Row("", _Siblings())
        self._open: dict[str, _Row] = {}
        self._lock = threading.Lock()  # rich draws from a thread of its own.
        self._live: Live | None = None

    def recall(self, call: Recorded) -> None:
        """Adds what ran before a resume, since replay repeats no event."""
        row = self._begin(call.path, call.name)
        if call.output is None:
            for child in call.children:
                if not child.built_in:
                    self.recall(child)
        row.began = call.started_at
        if call.output is not None or call.failure:
            self._end(call.path, row, "failed" if call.failure else "completed", call.ended_at or time())
        else:
            row.status = "interrupted"

    def add(self, event: StreamEvent) -> None:
        with self._lock:
            row = self._open.get(event.path)
            if row and event.kind not in LIVE and row.is_thinking:
                row.note, row.is_thinking = "", False
            if event.kind in ("started", "resumed"):
                row = row or self._begin(event.path, event.name or "")
                row.status, row.note, row.began, row.took = "running", "", time(), None
                row.siblings.failed.pop(event.path, None)
                row.siblings.running[event.path] = row
            elif event.kind == "result" and event.data.questions:
                for waiting in self._open.values():
                    if waiting.status == "running":
                        waiting.status = "paused"
            elif row is not None:
                self._update(row, event)

    @contextmanager
    def shown(self) -> Iterator[None]:
        # What nodes print appears above the tree, unless stdout is meant for a file.
        self._live = Live(self, console=Console(stderr=True), redirect_stdout=sys.stdout.isatty(), transient=True)
        try:
            self._live.start(refresh=True)
            yield
        finally:
            self.hide()

    def hide(self) -> None:
        """Gives the terminal back, and leaves the last picture on it."""
        live, self._live = self._live, None
        if live:
            live.stop()
            live.console.print(self)

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        with self._lock:
            lines = list(self._lines(self._top, ""))
        room = max(options.size.height - 2, 3)
        if len(lines) > room:
            lines[1 : 2 - room or None] = [Text("  …", "dim")]
        for each in lines:
            each.truncate(options.max_width, overflow="ellipsis")
            yield each

    def _update(self, row: _Row, event: StreamEvent) -> None:
        match event.kind:
            case "output":
                row.note = ""
                self._end(event.path, row, "completed", time())
            case "failed":
                row.note = f"{event.data['error_type']}: {event.data['message']}"
                if event.data["retry"]:
                    row.note = f"retrying after {row.note}"
                else:
                    self._end(event.path, row, "failed", time())
            case "question":
                row.status = "paused"
            case "token" | "thinking":
                if row.is_thinking != (event.kind == "thinking"):
                    row.note, row.is_thinking = "", not row.is_thinking
                row.note = re.sub(r"\s+", " ", row.note + event.data)[-_TOKENS:]
            case "void":
                row.note = ""
            case "message" if isinstance(event.data, str):
                row.note = event.data
            case "custom":
                row.note = event.name or ""

    def _begin(self, path: str, name: str) -> _Row:
        cut = len(path)
        # A run id may hold slashes, so the parent is the longest prefix that is a known call.
        while (cut := path.rfind(f"/{name}@", 0, cut)) > 0 and path[:cut] not in self._open:
            pass
        parent = self._open[path[:cut]] if cut > 0 else self._top
        siblings = parent.children.setdefault(name, _Siblings())
        row = self._open[path] = siblings.running[path] = _Row(path[cut + 1 :].removesuffix("@1"), siblings)
        siblings.total += 1
        if siblings.total <= _FEW:
            siblings.first.append(row)
        return row

    def _end(self, path: str, row: _Row, status: str, at: float) -> None:
        row.status, row.took = status, at - row.began
        row.siblings.running.pop(path, None)
        if status == "failed":
            row.siblings.failed[path] = row  # It stays open, since it may run again.
        else:
            row.siblings.completed += 1
            del self._open[path]

    def _lines(self, parent: _Row, margin: str) -> Iterator[Text]:
        for name, siblings in parent.children.items():
            rows, inner = siblings.first, margin
            if siblings.total > _FEW:
                yield _progress(name, siblings, margin)
                unfinished = (row for each in (siblings.running, siblings.failed) for row in each.values())
                rows, inner = list(islice(unfinished, _FEW)), margin + "  "
            for row in rows:
                yield self._line(row, inner, self._live is not None and parent.took is None)
                yield from self._lines(row, inner + "  ")

    def _line(self, row: _Row, margin: str, moving: bool) -> Text:
        sign, colour = MARKS[row.status]
        took = row.took
        if row.status == "running" and moving:
            sign, took = _SPINNER[int(time() * 4) % len(_SPINNER)], time() - row.began
        note = f"thinks: {row.note}" if row.is_thinking else row.note
        details = f"  {'' if took is None else duration(took)}  {line(note, 200)}".rstrip()
        return Text.assemble(margin, (sign, colour), " ", line(row.label, 200), (details, "dim"))


def _progress(name: str, siblings: _Siblings, margin: str) -> Text:
    filled = _BAR * siblings.completed // siblings.total
    failed = f", {len(siblings.failed):,} failed" if siblings.failed else ""
    counts = f"{line(name)} {siblings.completed:,}/{siblings.total:,}"
    return Text.assemble(margin, counts, (failed, "red"), " ", ("━" * filled, "green"), ("─" * (_BAR - filled), "dim"))
