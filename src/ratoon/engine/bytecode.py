"""A function's instructions, for the questions about a node's code that nothing at run time can answer."""

import dis
from functools import lru_cache
from types import CodeType


def instructions_of(code: CodeType) -> list[dis.Instruction]:
    """Without those that only widen the next one's argument, so that neighbours in the source are neighbours here."""
    return [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]


@lru_cache(1024)
def handles_errors(code: CodeType) -> bool:
    """Whether it has a `try` or a `with`."""
    return any(each.opname == "PUSH_EXC_INFO" for each in instructions_of(code))
