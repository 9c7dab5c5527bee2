"""Where in a node's code a write was made, told in a way that outlasts edits to the rest of that code.

A *site* is a call or an assignment in a function. It is known by the names and literals in it, and by its rank among
the function's sites that read alike. Lines play no part. A *place* is the sites that led to a write, outermost first.
"""

import dis
from collections import defaultdict
from functools import lru_cache
from inspect import CO_VARARGS, CO_VARKEYWORDS
from types import CodeType, FrameType
from typing import TypeAlias
from zlib import crc32

from ratoon.ledger.records import CodePlace
from ratoon.state.totals import is_augmented_assignment

Stack: TypeAlias = tuple[tuple[CodeType, int, bool], ...]
"""A place before it is worked out: each function, its instruction, and whether it is the body of a task."""
_Span: TypeAlias = tuple[tuple[int, int], tuple[int, int]]
_OUTSIDE = ("ratoon.", "asyncio.", "concurrent.")
_SITES = ("CALL", "STORE_SUBSCR", "SEND", "FOR_ITER")
_TAKES_ANYTHING = CO_VARARGS | CO_VARKEYWORDS


def stack_at(frame: FrameType | None) -> Stack:
    """Empty if it is ratoon that writes, or no node at all, as for a result that a module keeps ready."""
    stack: Stack = ()
    while frame and not (module := frame.f_globals.get("__name__", "")).startswith(_OUTSIDE):
        if (code := frame.f_code).co_name == "<module>":
            return ()
        if not (stack and _is_wrapper(code)):
            stack = (code, frame.f_lasti, False), *stack
        frame = frame.f_back
    return ((*stack[0][:2], True), *stack[1:]) if stack and not module.startswith("ratoon.") else stack


def where(writer: FrameType, made_at: Stack | None, is_in_place: bool = False) -> Stack:
    """Of a write, which a result may have brought from elsewhere. Where a value was changed in place is not known."""
    if is_in_place and not is_augmented_assignment(writer):
        return ()
    return stack_at(writer) if made_at is None else made_at


def _is_wrapper(code: CodeType) -> bool:
    """A decorator's, which a deploy may add or remove."""
    return code.co_flags & _TAKES_ANYTHING == _TAKES_ANYTHING and bool(code.co_freevars)


@lru_cache(1024)
def place_of(stack: Stack) -> CodePlace:
    return tuple((code.co_name, is_task, *_site(code, at)) for code, at, is_task in stack)


def may_be_at(stack: Stack, earlier: CodePlace) -> bool:
    """False only if the earlier place is known to be another. One that has been edited could be any."""
    for depth, (new, old, (code, _, _)) in enumerate(zip(place_of(stack), earlier, stack, strict=False)):
        if new[0] != old[0] and (depth or new[1] or old[1]):
            return False  # At the top, that may be the node's own function under a new name.
        if new[2:] != tuple(old[2:]):
            return not new[2] or tuple(old[2:]) not in _sites_in(code).values()
    return True


def _site(code: CodeType, at: int) -> tuple[int, int]:
    return _sites_in(code).get(_span(*list(code.co_positions())[at // 2]), (0, 0))


def _span(line: int | None, last_line: int | None, column: int | None, last_column: int | None) -> _Span:
    return (line or 0, column or 0), (last_line or 0, last_column or 0)


@lru_cache(256)
def _sites_in(code: CodeType) -> dict[_Span, tuple[int, int]]:
    """For each, a checksum of its words and of how many sites have those, and its rank among them."""
    instructions = [(_span(*each.positions), each) for each in dis.get_instructions(code) if each.positions]
    words = [
        (span, each.argval)
        for span, each in instructions
        if each.opname.startswith("LOAD") and type(each.argval) in (str, int, float)
    ]
    alike = defaultdict(list)
    for start, end in sorted({span for span, each in instructions if each.opname.startswith(_SITES)}):
        alike[repr([word for (first, last), word in words if start <= first and last <= end])].append((start, end))
    return {
        span: (crc32(f"{text}{len(spans)}".encode()), rank)
        for text, spans in alike.items()
        for rank, span in enumerate(spans)
    }
