"""`ctx.run_node(lambda: fetch(url))` hides its real input. What can be seen of it keeps such calls apart."""

from contextlib import suppress
from functools import partial
from typing import Any
from zlib import crc32

from ratoon.engine.call import Runnable
from ratoon.values.codec import SCALARS, pack


def captured_by(function: Any, caller: Runnable) -> int:
    """A checksum of a partial's plain arguments, or of those of the caller's own variables that a closure holds.

    Other closures are left out. Their variables outlive the caller, so a replay does not bring them back.
    """
    if isinstance(function, partial):
        held = [*function.args, *function.keywords.values()]
    else:
        outer = getattr(getattr(caller, "func", None), "__qualname__", None)
        if outer is None or not function.__qualname__.startswith(outer + ".") or not hasattr(function, "__code__"):
            return 0
        held = [function.__code__.co_firstlineno, *(function.__defaults__ or ())]
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # The variable is not set yet.
                held.append(cell.cell_contents)
    return crc32(pack([value[:1000] if type(value) in (str, bytes) else value for value in held if _is_plain(value)]))


def _is_plain(value: Any) -> bool:
    return type(value) in SCALARS or (type(value) is tuple and len(value) < 20 and set(map(type, value)) <= SCALARS)
