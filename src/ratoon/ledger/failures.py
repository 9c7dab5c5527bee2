"""Exceptions on their way into the ledger and out of it."""

import traceback
from pathlib import Path
from types import TracebackType

from ratoon import errors
from ratoon.errors import NodeFailed, RatoonError, class_name
from ratoon.ledger.records import Failure
from ratoon.values.secrets import masked

_PACKAGE = str(Path(errors.__file__).parent)
_LONGEST = 20_000


def is_ratoons(error: BaseException) -> bool:
    """Whether it is one of ratoon's errors, or a TaskGroup's group of them."""
    return (
        error.split(RatoonError)[1] is None if isinstance(error, BaseExceptionGroup) else isinstance(error, RatoonError)
    )


def wrapped(error: BaseException, path: str) -> RatoonError:
    """What a caller gets for an exception that left the node at `path`."""
    if isinstance(error, RatoonError):
        return error
    if isinstance(error, BaseExceptionGroup) and is_ratoons(error):
        return wrapped(error.exceptions[0], path)  # A TaskGroup's children were wrapped where they failed.
    error.__traceback__ = _from_users_frames(error.__traceback__)
    lineage = [class_name(cls) for cls in type(error).__mro__[:-1]]
    shown = masked("".join(traceback.format_exception(error))[-2 * _LONGEST :])[-_LONGEST:]
    failed = NodeFailed(path, type(error).__name__, _text(error), lineage, shown)
    failed.__cause__ = error
    return failed


def failure_of(error: RatoonError, path: str) -> Failure:
    if isinstance(error, NodeFailed):
        return Failure(error.path, error.error_type, masked(error.message), error.lineage, masked(error.traceback))
    own = next(cls for cls in type(error).__mro__ if cls.__module__ == errors.__name__)
    return Failure(path, own.__name__, _text(error))


def error_of(failure: Failure) -> RatoonError:
    """The error again, from its record."""
    if failure.lineage:
        return NodeFailed(*failure)
    cls = vars(errors).get(failure.error_type)
    return (cls if isinstance(cls, type) and issubclass(cls, RatoonError) else RatoonError)(failure.message)


def _text(error: BaseException) -> str:
    try:
        return masked(str(error)[: 2 * _LONGEST])[:_LONGEST]  # Cut last, or half a secret could be left.
    except Exception:
        return "<its __str__ failed>"


def _from_users_frames(frames: TracebackType | None) -> TracebackType | None:
    first = frames
    while first is not None and first.tb_frame.f_code.co_filename.startswith(_PACKAGE):
        first = first.tb_next
    return first or frames
