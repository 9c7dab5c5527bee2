"""A function's instructions, for the questions about a node's code that nothing at run time can answer."""

import dis
from functools import lru_cache
from types import CodeType


def instructions_of(code: CodeType) -> list[dis.Instruction]:
    """Without those that only widen the next one's argument, so that neighbours in the source are neighbours here."""
    return [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]


@lru_cache(1024)
def is_in_try_or_with(code: CodeType, at: int) -> bool:
    """Whether an exception at that place would come to any code of the function's own."""
    left = list(dis.Bytecode(code).exception_entries)  # type: ignore[attr-defined]
    while entry := next((each for each in left if each.start <= at < each.end), None):
        if dis.opname[code.co_code[entry.target]] == "PUSH_EXC_INFO":
            return True
        left.remove(entry)  # That handler is the compiler's, and raises the exception again.
        at = entry.target
    return False
