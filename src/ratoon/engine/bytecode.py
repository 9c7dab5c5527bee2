"""A function's instructions, for the questions about a node's code that nothing at run time can answer."""

import dis
import inspect
from contextlib import suppress
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FunctionType
from typing import NamedTuple

from ratoon.engine.checksums import checksum

EVERY_PART = "*"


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


class CodeFacts(NamedTuple):
    """Of a function with those that are defined in it. No line number plays a part."""

    names: int
    """A checksum of what it names."""
    operations: int
    """A checksum of what it does."""
    words: frozenset[str]
    """Its globals, attributes and constant texts."""
    assigns: frozenset[str]
    """The shared variables that it assigns."""
    sets: frozenset[str]
    """The attributes that it assigns, of anything."""
    sets_keys: frozenset[str]
    """The same for constant keys, other than those of `ctx.state`."""
    refills: tuple[tuple[str, str, int], ...]
    """Where its own lines overwrite a part of a variable: that, the attribute or key or `EVERY_PART`, and the place."""


@lru_cache(1024)
def facts_about(code: CodeType) -> CodeFacts:
    inner = [facts_about(each) for each in code.co_consts if isinstance(each, CodeType)]
    constants = [each for each in code.co_consts if not isinstance(each, CodeType)]
    steps = [each for each in dis.get_instructions(code) if each.opname != "NOP"]
    sets, sets_keys, refills, plain = set(), set(), [], instructions_of(code)
    for before, step, after in zip(plain, plain[1:], plain[2:], strict=False):
        if step.opname == "STORE_ATTR":
            sets.add(key := str(step.argval))
        elif (step.opname, after.opname) == ("LOAD_CONST", "STORE_SUBSCR") and before.argval != "state":
            sets_keys.add(key := str(step.argval))
        elif step.opname in ("LOAD_METHOD", "LOAD_ATTR") and step.argval in ("update", "clear"):
            key = EVERY_PART
        else:
            continue
        if before.opname != "LOAD_ATTR" and (loaded := _loaded_by(before)):
            refills.append((loaded[-1], key, step.offset))
    return CodeFacts(
        checksum([code.co_name, code.co_names, code.co_freevars, constants, [each.names for each in inner]]),
        checksum([[(each.opname, each.arg) for each in steps], [each.operations for each in inner]]),
        frozenset(each for each in (*code.co_names, *constants) if type(each) is str).union(*(f.words for f in inner)),
        frozenset(each.argval for each in steps if each.opname == "STORE_DEREF").union(*(f.assigns for f in inner)),
        frozenset(sets).union(*(each.sets for each in inner)),
        frozenset(sets_keys).union(*(each.sets_keys for each in inner)),
        tuple(refills),
    )


def _loaded_by(step: dis.Instruction) -> tuple[str, ...]:
    """Variables. From Python 3.13 one instruction may load two."""
    if not any(kind in step.opname for kind in ("LOAD_FAST", "LOAD_DEREF", "LOAD_GLOBAL")):
        return ()
    return step.argval if type(step.argval) is tuple else (step.argval,)


class ClassFacts(NamedTuple):
    """Which attributes an object gives itself."""

    changing: frozenset[str]
    """Its methods assign them once it is made, as with a counter or a token."""
    preset: frozenset[str]
    """It starts them at a constant."""
    made_up: frozenset[str]
    """It starts them at something that it gets without its arguments, as with a session's id."""
    optional: frozenset[str]
    """It may do so, since they need not be given."""


@lru_cache(1024)
def facts_about_class(cls: type) -> ClassFacts:
    changing, preset, made_up, given, optional = (set[str]() for _ in range(5))
    for name, member in (each for base in cls.__mro__ for each in vars(base).items()):
        if type(member) is not FunctionType or type(method := inspect.unwrap(member)) is not FunctionType:
            continue
        code, kind = method.__code__, preset
        if not name.endswith("init__"):
            changing |= facts_about(code).sets
            continue
        has_stored = False
        for step, after in pairwise(instructions_of(code)):
            if step.opname.startswith(("STORE_", "POP_TOP")):
                kind.update([step.argval] if step.opname == "STORE_ATTR" else ())
                has_stored = True
            elif (loads := len(_loaded_by(step)) - (after.opname == "STORE_ATTR")) or after.opname != "STORE_ATTR":
                # Other than the `self` before a store, so that `self.a, self.b = a, b` is one statement.
                kind, has_stored = preset if has_stored else kind, False
                if "GLOBAL" in step.opname:
                    kind = made_up if kind is preset else kind
                elif loads > 0:
                    kind = given
    with suppress(TypeError, ValueError):  # A class that is written in C has no signature.
        parameters = inspect.signature(cls).parameters.values()
        optional.update(each.name for each in parameters if each.default is not each.empty)
    return ClassFacts(frozenset(changing), frozenset(preset - given), frozenset(made_up - given), frozenset(optional))
