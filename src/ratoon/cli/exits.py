"""How the process ends: its exit code, and a message in place of a traceback."""

import io
import os
import signal
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from ratoon.cli.render.output import coloured, remark, safe
from ratoon.errors import NodeFailed, RatoonError

COMPLETED, FAILED, WRONG_USAGE, PAUSED = range(4)
SIGNALLED = 128
GRACE = 2.0
"""How long nodes get to clean up. A thread survives a crash, so leaving without them loses no finished work."""


def guarded(command: Callable[[], object]) -> None:
    """Runs a command. An error that reaches here came before any node ran, so it is wrong usage."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        command()
    except RatoonError as error:
        report(error)
        sys.exit(WRONG_USAGE)
    except SystemExit as end:
        _leave_stuck_nodes(end.code if isinstance(end.code, int) else FAILED)
        raise


def lose_no_interrupt() -> None:
    """Python prints and drops an exception in a finalizer, and an import runs many. Ctrl-C may land in one."""
    usual = sys.unraisablehook

    def hook(lost: "sys.UnraisableHookArgs") -> None:
        if lost.exc_type is KeyboardInterrupt:
            exit_now(SIGNALLED + signal.SIGINT)
        usual(lost)

    sys.unraisablehook = hook


def code_of(status: str) -> int:
    return {"completed": COMPLETED, "paused": PAUSED}.get(status, FAILED)


def report(error: RatoonError) -> None:
    if isinstance(error, NodeFailed) and error.traceback:
        remark(safe(error.traceback))
    remark(f"{coloured('Error:', 'failed')} {safe(str(error))}")


def exit_now(code: int) -> NoReturn:
    """Ends the process without waiting for its threads."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, RuntimeError, ValueError):
            stream.flush()
    os._exit(code)


def after_grace(action: Callable[[], object]) -> None:
    timer = threading.Timer(GRACE, action)
    timer.daemon = True
    timer.start()


def _leave_stuck_nodes(code: int) -> None:
    """Python waits for pool threads at exit, and a sync node that timed out may never return."""

    def leave() -> None:
        if any(thread.name.startswith("ratoon_") for thread in threading.enumerate()):
            exit_now(code)

    signal.signal(signal.SIGINT, signal.SIG_DFL)
    after_grace(leave)
