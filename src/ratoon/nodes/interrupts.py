"""A node that gives `NodeOutput.interrupt` runs again, though it has not said so beforehand.

For an increment that it repeats to count once, its first run must already note where each was made. That would slow
every node, so it is done for those whose code names the method.
"""

import inspect
from dataclasses import replace
from functools import partial
from types import CodeType
from typing import Any

from ratoon.engine.call import Call
from ratoon.engine.questions import allow_rerun
from ratoon.engine.runnable import Body, Runnable

_METHODS = frozenset({"interrupt", "interrupt_with_data"})


def ready_for_interrupt(node: Runnable, function: Any) -> Runnable:
    def start(call: Call) -> Body:
        allow_rerun(call)
        return node.start(call)

    while isinstance(function := inspect.unwrap(function), partial):
        function = function.func
    code = getattr(function if inspect.isroutine(function) else type(function).__call__, "__code__", None)
    return replace(node, start=start) if code and not node.rerun_on_resume and _names_it(code) else node


def _names_it(code: CodeType) -> bool:
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return not _METHODS.isdisjoint(code.co_names) or any(map(_names_it, inner))
