"""The threads that a polling worker knows to be due, in the order in which it runs them."""

from collections import OrderedDict, deque

from ratoon.stores.protocol import ThreadInfo


class Backlog:
    """The highest priority goes first. Within one, users take turns, and the threads without a user count as one."""

    def __init__(self) -> None:
        self._lines: dict[int, OrderedDict[str | None, deque[tuple[int, str, str]]]] = {}
        self.keys: set[int] = set()

    def add(self, thread: ThreadInfo) -> None:
        self.keys.add(thread.key)
        lines = self._lines.setdefault(thread.tags.priority, OrderedDict())
        lines.setdefault(thread.user, deque()).append((thread.key, thread.workflow, thread.thread_id))

    def pop(self) -> tuple[str, str]:
        """The workflow and the id of the next thread."""
        lines = self._lines[priority := max(self._lines)]
        user, line = lines.popitem(last=False)
        key, workflow, thread_id = line.popleft()
        self.keys.remove(key)
        if line:
            lines[user] = line
        elif not lines:
            del self._lines[priority]
        return workflow, thread_id
