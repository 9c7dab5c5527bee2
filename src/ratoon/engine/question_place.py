"""Where a question is asked, which tells another question from the same one in other words."""

import sys
from zlib import crc32

from ratoon.ledger.records import Held


def place_in_code() -> Held:
    """Where the user's code that led here stands. It says which question is asked, while that code is unchanged."""
    frame, function, code, place = sys._getframe(2), 0, 0, 0
    while not frame.f_globals.get("__name__", "").startswith(("ratoon.", "asyncio.")) and frame.f_back:
        function = crc32(frame.f_code.co_qualname.encode(), function)
        code = crc32(frame.f_code.co_linetable, crc32(frame.f_code.co_code, code))
        place, frame = crc32(str(frame.f_lineno - frame.f_code.co_firstlineno).encode(), place), frame.f_back
    return (("function", function, False), ("code", code, False), ("place", place, False)) if code else ()
