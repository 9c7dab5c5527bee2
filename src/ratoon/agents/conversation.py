"""The thread's messages. They are state under a key of ratoon's own, so they flow, merge and replay as state does.

Decoding every entry for every turn would cost more than the turn, so recent chats are kept decoded. State stays the
truth: a kept chat is used only if its entries are still the first ones there.
"""

from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakKeyDictionary

from pydantic_ai.messages import ModelMessage, ModelRequest, ModelResponse, TextPart, UserPromptPart

from ratoon.agents.entries import messages_in
from ratoon.agents.sendable import sendable
from ratoon.agents.sizes import tokens_in, without_files
from ratoon.agents.transcript import Transcript
from ratoon.engine.context import Context, call_of
from ratoon.ledger.conversation import Entry, with_gaps_filled
from ratoon.ledger.writes import MESSAGES, Write
from ratoon.state.cells import Cell, root_of

_MOST_KEPT_BYTES = 64_000_000
_BYTES_PER_MESSAGE = 2_000
"""About what a decoded message takes besides its text."""
NO_FILES, NOTHING = 1, 2
"""What is sent of an entry that a provider has refused."""
_WITHHELD = "[A message that could not be sent is left out here.]"
_CHANGE_THE_PAST = frozenset({"until", "withheld", "unsent", "fills"})
"""The notes that change how the entries before them are shown."""


class Viewer(NamedTuple):
    """An agent, or all of a team. Tool calls and summaries are shown only to the viewer that made them."""

    names: frozenset[str]
    has_tools: bool


@dataclass(slots=True)
class Shown:
    """An entry that is sent to the model."""

    index: int
    entry: Entry
    begin: int
    """Where its messages are in the transcript."""
    end: int
    tokens: int


class Chat:
    """Owns the messages that a viewer is shown on one branch: its latest summary, and the entries that this lacks."""

    def __init__(self, ctx: Context, viewer: Viewer, withheld: Mapping[int, int] | None = None) -> None:
        self.viewer, self.entries = viewer, entries_of(ctx).copy()
        self.transcript, self.tokens, self.size, self.summary = Transcript(), 0, _BYTES_PER_MESSAGE, ""
        self.shown: list[Shown] = []
        self.size += len(saved.blob) * 3 if (saved := _saved_in(call_of(ctx).open_scope().cell(MESSAGES))) else 0
        self._withheld: dict[int, int] = {}
        visible, until, depth = list(_visible(ctx, self.entries, 0)), 0, 0
        for index, entry in visible:
            if "unsent" in entry.notes:
                self._withheld[_last_prompt(visible, index)] = NOTHING
            if entry.notes and entry.agent in viewer.names:
                self._withheld.update(entry.notes.get("withheld", ()))
                if "until" in entry.notes:
                    self.summary, until, depth = entry.notes["summary"], entry.notes["until"], len(entry.branch or "")
        self._withheld |= {at: max(level, self._withheld.get(at, 0)) for at, level in (withheld or {}).items()}
        if self.summary:
            said = UserPromptPart(f"This is a summary of the conversation so far:\n{self.summary}")
            self._extend([ModelRequest(parts=[said]), ModelResponse(parts=[TextPart("I will go on from there.")])])
        for index, entry in visible:
            if index >= until or len(entry.branch or "") > depth:  # A summary knows nothing of branches below its own.
                self._show(index, entry)

    def catch_up(self, ctx: Context) -> bool:
        """Takes the entries that have been added. False if it has to be made anew."""
        entries, known = entries_of(ctx), len(self.entries)
        if self.entries != entries[:known]:
            return False
        if len(entries) > known:
            added = list(_visible(ctx, entries, known))
            if any(entry.notes.keys() & _CHANGE_THE_PAST for _, entry in added):
                return False
            for index, entry in added:
                self._show(index, entry)
        self.entries = entries.copy()  # Next time most will be the same objects, which are quick to compare.
        return True

    def add(self, entry: Entry, working: Sequence[ModelMessage]) -> None:
        """Spares the next turn from decoding it."""
        if _CHANGE_THE_PAST.isdisjoint(entry.notes):
            self._show(len(self.entries), entry, working)
            self.entries.append(entry.stored())

    def _show(self, index: int, entry: Entry, working: Sequence[ModelMessage] | None = None) -> None:
        shows_tools = self.viewer.has_tools and entry.agent in self.viewer.names
        messages = messages_in(entry, shows_tools, working)
        if level := self._withheld.get(index):
            messages = without_files(messages)
            if level == NOTHING and entry.prompt is not None:
                messages[0] = ModelRequest(parts=[UserPromptPart(_WITHHELD)])
        if messages:
            begin, tokens = len(self.transcript), self._extend(messages)
            self.shown.append(Shown(index, entry, begin, begin + len(messages), tokens))
            self.size += _bytes_of_files(entry)

    def _extend(self, messages: list[ModelMessage]) -> int:
        self.transcript.extend(sendable(messages))
        self.tokens += (tokens := tokens_in(messages))
        self.size += 12 * tokens + len(messages) * _BYTES_PER_MESSAGE
        return tokens


def _saved_in(cell: Cell | None) -> Write | None:
    """The entries that a snapshot holds. Each turn loads that anew, though it seldom changes."""
    root = root_of(cell) if cell else None
    return root if isinstance(root, Write) and not root.adds else None


def _last_prompt(visible: list[tuple[int, Entry]], index: int) -> int:
    return max((at for at, entry in visible if at <= index and entry.prompt is not None), default=index)


def _bytes_of_files(entry: Entry) -> int:
    contents = [entry.prompt, *(each[2] for each in (entry.working[1] if isinstance(entry.working, list) else ()))]
    parts = (part for content in contents if isinstance(content, list) for part in content)
    return sum(len(part.get("data", b"")) for part in parts if isinstance(part, dict))


def _visible(ctx: Context, entries: list[Any], start: int) -> Iterator[tuple[int, Entry]]:
    """Those on this branch and its ancestors, each with its index."""
    placed = list(with_gaps_filled(entries, start))
    branches = {branch for branch in {entry[0] for _, entry in placed} if ctx.is_within(branch)}
    return ((at, Entry(*entry)) for at, entry in placed if entry[0] in branches)


_Key: TypeAlias = tuple[str, str | None, Viewer]
"""The thread, the branch and the viewer."""


class _RecentChats:
    """Owns the chats that no agent is using. One that is taken has a single user until it is put back."""

    def __init__(self) -> None:
        self._chats: OrderedDict[_Key, Chat] = OrderedDict()
        self._size = 0
        self.cells: dict[str, Cell | None] = {}
        """For each thread with a chat here, its conversation as state last had it."""

    def take(self, key: _Key) -> Chat | None:
        if chat := self._chats.pop(key, None):
            self._size -= chat.size
            self.cells.pop(key[0], None)
        return chat

    def put_back(self, key: _Key, chat: Chat, cell: Cell | None) -> None:
        self.take(key)
        self._chats[key], self.cells[key[0]] = chat, cell
        self._size += chat.size
        while self._size > _MOST_KEPT_BYTES:
            self.take(next(iter(self._chats)))


# A committer is one store on one event loop. So its chats need no lock, and they go when it does.
_recent: "WeakKeyDictionary[object, _RecentChats]" = WeakKeyDictionary()


def take_chat(ctx: Context, viewer: Viewer) -> Chat:
    execution = call_of(ctx).execution
    recent = _recent.get(execution.committer)
    chat = recent.take((execution.thread_id, ctx.branch, viewer)) if recent else None
    return chat if chat and chat.catch_up(ctx) else Chat(ctx, viewer)


def keep_chat(ctx: Context, chat: Chat) -> None:
    """Not after a failure, when a model may still be at work on the messages."""
    execution = call_of(ctx).execution
    if (recent := _recent.get(execution.committer)) is None:
        recent = _recent[execution.committer] = _RecentChats()
    recent.put_back((execution.thread_id, ctx.branch, chat.viewer), chat, call_of(ctx).open_scope().cell(MESSAGES))


def entries_of(ctx: Context) -> list[Any]:
    """Those of all branches. They are state's own, not copies, so nothing may change them."""
    (call := call_of(ctx)).depends_on(MESSAGES)
    cell = call.open_scope().cell(MESSAGES)
    recent = _recent.get(call.execution.committer)
    if recent and (saved := _saved_in(cell)) and (before := _saved_in(recent.cells.get(call.execution.thread_id))):
        saved.take_value_from(before)
    return cell.value if cell else []


def add_entry(ctx: Context, entry: Entry) -> None:
    """Not by way of `ctx.state`: an entry holds times, which would become part of later children's identities."""
    call = call_of(ctx)
    scope, encode = call.open_scope(), call.execution.encoder.encode
    scope.add([call.spec.schema.write_checked(MESSAGES, [entry.stored()], call.path, encode, scope.cell)])
