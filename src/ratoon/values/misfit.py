"""Tells a worker that what a thread has on record does not fit the worker's code.

It is told where the error is made, because on its way up a node could catch it and go down another path.
"""

from collections.abc import Callable
from contextvars import ContextVar
from typing import TypeVar

from ratoon.errors import RatoonError

E = TypeVar("E", bound=RatoonError)
on_misfit: ContextVar[Callable[[RatoonError], None] | None] = ContextVar("on_misfit", default=None)


def misfit(error: E) -> E:
    """Returns the error, to be raised. On a worker it also ends the run, so that the error is never recorded."""
    if tell := on_misfit.get():
        tell(error)
    return error
