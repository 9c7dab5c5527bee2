"""The names that a workflow's nodes may have, as far as its code shows before it runs."""

from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import CodeType, FunctionType, MethodType
from typing import Any

from ratoon.nodes.base import BaseNode
from ratoon.nodes.workflow import nodes_within


def names_in_reach(root: object) -> set[str]:
    """Those of declared nodes, of the nodes and functions that their code refers to, and the words in that code."""
    return set(_reached(root, with_words=True))


def node_names_in_reach(root: object) -> set[str]:
    """The same without the words."""
    return set(_reached(root, with_words=False))


def _reached(root: object, *, with_words: bool) -> Iterator[str]:
    seen: dict[int, object] = {}
    left: list[Any] = [root]
    while left:
        if id(each := left.pop()) in seen:
            continue
        seen[id(each)] = each
        if isinstance(each, BaseNode):
            yield each.name
            left += [*nodes_within(each), *vars(each).values(), type(each).run]
        elif isinstance(each, FunctionType) and not (each.__module__ or "").startswith("ratoon."):
            words = set(_words(each.__code__))
            yield from (each.__name__, *(words if with_words else ()))
            left += [each.__globals__[word] for word in words & each.__globals__.keys()]
            for cell in each.__closure__ or ():
                with suppress(ValueError):  # It has no value yet.
                    left.append(cell.cell_contents)
        elif isinstance(each, MethodType):
            left.append(each.__func__)
        elif isinstance(each, partial):
            left += [each.func, each.args, each.keywords]
        elif isinstance(each, dict):
            left += each.values()
        elif isinstance(each, list | tuple | set | frozenset):
            left += each


def _words(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant.co_name
            yield from _words(constant)
        elif isinstance(constant, str):
            yield constant
