"""A function's instructions, for the questions about a node's code that nothing at run time can answer."""

import dis
from types import CodeType


def instructions_of(code: CodeType) -> list[dis.Instruction]:
    """Without those that only widen the next one's argument, so that neighbours in the source are neighbours here."""
    return [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
