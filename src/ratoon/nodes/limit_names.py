"""What the processes of a fleet know a node's limits by. In one process, the node object is enough.

It has to outlast a deploy, or old and new workers would each use the whole limit. So no code or line number is in it.
"""

import sys
from pathlib import PurePath


class LimitName:
    """The file that gives a node its limits, and the node's name there. Renamed copies keep it."""

    def __init__(self, name: str) -> None:
        self._origin = _calling_file(), name

    def __call__(self) -> object:
        return self._origin


def _calling_file() -> str:
    """Without its folder, which differs between machines, as a module's name does with the way it is started."""
    frame = sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in ("ratoon", "typing"):
        frame = frame.f_back
    return PurePath(frame.f_code.co_filename).stem
