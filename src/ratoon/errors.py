"""Every error that ratoon raises. A recorded one knows its classes only by name, so those names are made here."""

import sys
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import PurePath


class RatoonError(Exception):
    """The base of ratoon's own errors. They pass through nodes unwrapped."""

    thread_id: str | None = None
    """The thread whose run it ended, so that one with a generated id can be resumed."""


class UsageError(RatoonError, ValueError):
    """The program uses ratoon in a way that cannot work. The message shows what to write instead."""


class RequestReused(UsageError):
    """A request id came again with another input or state."""


class NotAllowed(UsageError):
    """The thread is another user's, or the question is addressed to somebody else."""


class GraphError(UsageError):
    """A workflow's edges are wrong in a way that shows when it is built."""


class UnknownRouteTarget(RatoonError):
    """A route matches no edge, or a goto names no node."""


class NodeNotFound(RatoonError):
    """`run_node` was given a name that the caller's graph lacks."""


class NodeTimeoutError(RatoonError, TimeoutError):
    """A node ran past its `timeout`."""


class StateConflict(RatoonError):
    """Parallel nodes wrote different values to a key that has no reducer."""


class ReplayDivergence(RatoonError):
    """A resumed node made a call that may be finished work under another input."""


class InvalidAnswer(RatoonError, ValueError):
    """An answer is unfit, contradicts an earlier one, or names no open question. Nothing was stored."""


class UnsupportedValue(RatoonError, TypeError):
    """A value cannot be stored, or its class is not loaded where it is read."""


class LimitExceeded(RatoonError):
    """A stated limit was passed. The message names the option that raises it."""


class ThreadBusy(RatoonError):
    """The thread is unfinished, or another executor owns it."""


class ThreadExists(ThreadBusy):
    """A new thread was asked for, under an id that one has already."""


class ThreadNotFound(RatoonError, LookupError):
    """The store has no such thread."""


class StoreError(RatoonError):
    """The store cannot be opened, read or written. What was committed before is intact."""


class Damaged(StoreError):
    """The store answers, but what it holds for one thread cannot be read. Its other threads may be whole."""


class NodeFailed(RatoonError):
    """A node raised an exception of its own.

    The original is `__cause__` in the process where it happened. A replay has only what was recorded,
    so test it with `caused_by`, which works in both::

        try:
            await ctx.run_node(charge, order)
        except NodeFailed as error:
            if not error.caused_by(ConnectionError):
                raise
    """

    advice = ""

    def __init__(
        self, path: str, error_type: str, message: str, lineage: Iterable[str] = (), traceback: str = ""
    ) -> None:
        self.path, self.error_type, self.message = path, error_type, message
        self.lineage = tuple(lineage)
        self.traceback = traceback
        super().__init__(path, error_type, message, self.lineage, traceback)

    def __str__(self) -> str:
        said = f"{self.path} raised {self.error_type}" + (f": {self.message}" if self.message else "")
        return f"{said}\n{self.advice}" if self.advice else said

    def caused_by(self, cls: type[BaseException] | tuple[type[BaseException], ...]) -> bool:
        """Whether the original exception was an instance of `cls`."""
        names = [class_name(c) for c in (cls if isinstance(cls, tuple) else (cls,))]
        return any(same_class(name, ancestor) for name in names for ancestor in self.lineage)


def near_misses(word: object, known: Iterable[object]) -> str:
    """The sentence that follows "no such name": the likely ones, or else some of those that exist."""
    names = {str(name): name for name in known}
    if close := get_close_matches(str(word)[:200], names):
        return f"Did you mean {' or '.join(repr(names[name]) for name in close)}?"
    shown = ", ".join(repr(name) for name in list(names.values())[:20])
    return f"Known: {shown}{', ...' if len(names) > 20 else ''}." if names else "There are none."


def class_name(cls: type) -> str:
    """`module:qualname`, where a script counts as the module that its file would be."""
    module = cls.__module__
    if module in ("__main__", "__mp_main__"):
        module = PurePath(getattr(sys.modules.get(module), "__file__", None) or "__main__").stem
    return f"{module}:{cls.__qualname__}"


def same_class(first: str, second: str) -> bool:
    """Whether two names can be one class, loaded in different ways."""
    (a, _, a_name), (b, _, b_name) = first.partition(":"), second.partition(":")
    return a_name == b_name and (a == b or a.endswith("." + b) or b.endswith("." + a) or "__main__" in (a, b))
