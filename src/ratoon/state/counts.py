"""Recognises `state[key] = (state.get(key) or 0) + amount` in the code that is running it.

While the key is unset or zero, `or` puts a plain 0 in the place of what was read. The value then looks like one that
is simply set, and only the statement itself shows that it adds to a count.
"""

import dis
import re
from functools import lru_cache
from types import CodeType, FrameType

_NO_MEANING = frozenset({"PRECALL", "COPY", "TO_BOOL", "POP_TOP", "NOT_TAKEN", "EXTENDED_ARG"})
_VALUE = r"(?:name|constant):\S+ (?:attribute:\S+ )*"
_COUNTING = re.compile(
    rf"(?<!\S)(?P<state>{_VALUE})attribute:get (?P<key>{_VALUE})CALL:1 or constant:0(?:\.0)? "
    rf"target {_VALUE}(?:{_VALUE}\[\] )?[+-] (?P=state)(?P=key)STORE_SUBSCR:None $"
)
_LONGEST = 40


def is_count_from_zero(frame: FrameType) -> bool:
    """For a frame that is assigning to a key of the state."""
    return _counts_at(frame.f_code, frame.f_lasti)


@lru_cache(maxsize=256)
def _counts_at(code: CodeType, offset: int) -> bool:
    instructions = list(dis.get_instructions(code))
    targets = [each.argval for each in instructions if each.opcode in dis.hasjrel]
    words: list[str] = []
    for each in instructions:
        if each.offset <= offset:
            # Each jump that leads here is a word, so that no other branch can have made the value.
            words += ["target"] * targets.count(each.offset) + _words_for(each)
    return bool(_COUNTING.search("".join(f"{word} " for word in words[-_LONGEST:])))


def _words_for(instruction: dis.Instruction) -> list[str]:
    """The same on every version of Python."""
    name, value = instruction.opname, instruction.argval
    if name in ("LOAD_CONST", "LOAD_SMALL_INT"):
        return [f"constant:{value!r}".replace(" ", r"\x20")]
    if name in ("LOAD_ATTR", "LOAD_METHOD"):
        return [f"attribute:{value}"]
    if "LOAD_FAST" in name or name in ("LOAD_GLOBAL", "LOAD_DEREF"):
        return [f"name:{each}" for each in (value if isinstance(value, tuple) else [value])]
    if name in ("JUMP_IF_TRUE_OR_POP", "POP_JUMP_IF_TRUE"):
        return ["or"]
    if name in ("BINARY_OP", "BINARY_SUBSCR"):
        return [instruction.argrepr or "[]"]
    return [] if name in _NO_MEANING else [f"{name}:{instruction.arg}"]
