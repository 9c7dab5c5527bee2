"""Tells stores when their process forks. A connection must not be used, or even closed, on both sides of a fork."""

import os
from weakref import WeakSet


class ForkAware:
    def watch_forks(self) -> None:
        _watching.add(self)

    def before_fork(self) -> None:
        """Called in the thread that forks."""

    def after_fork(self, *, in_child: bool) -> None:
        """Called on both sides, for each object whose `before_fork` was."""


_watching: WeakSet[ForkAware] = WeakSet()
_forking: list[ForkAware] = []


def _before_fork() -> None:
    _forking[:] = _watching
    for each in _forking:
        each.before_fork()


def _after_fork(in_child: bool) -> None:
    while _forking:
        _forking.pop().after_fork(in_child=in_child)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=lambda: _after_fork(False), after_in_child=lambda: _after_fork(True)
    )
