"""Where each of a function's parameters comes from."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, is_dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any, Literal, get_args, get_type_hints

from ratoon.core.conversion import Converter, Unfit
from ratoon.core.errors import UsageError, near_misses
from ratoon.core.fingerprint import brief
from ratoon.core.state import public_keys
from ratoon.core.values import decode
from ratoon.runtime.call import Call
from ratoon.runtime.context import Context

Binding = Literal["state", "node_input"]
_REQUIRED = inspect.Parameter.empty
_MEANT = {
    "context": "`ctx` to take the context",
    "tool_context": "`ctx` to take the context",
    "state": "`ctx` and read `ctx.state`",
}
"""Names that other libraries give a meaning to."""


@dataclass(frozen=True, slots=True)
class Parameter:
    name: str
    source: Literal["context", "input", "state", "field", "error"]
    """A field is one entry of a mapping input."""
    convert: Converter | None
    default: Any
    positional: bool

    @property
    def required(self) -> bool:
        return self.default is _REQUIRED


def parameters_of(function: Callable[..., Any], binding: Binding) -> list[Parameter]:
    parameters = []
    fixed = function.keywords if isinstance(function, partial) else {}
    try:
        signature = inspect.signature(function)
    except ValueError as error:
        raise UsageError(f"{error}. Wrap it in a function of your own that takes `node_input`.") from None
    for each in signature.parameters.values():
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) or each.name in fixed:
            continue
        hint = _resolved(each.annotation, function)
        source: Any = "input" if each.name == "node_input" else "state" if binding == "state" else "field"
        if each.name == "ctx" or hint is Context or get_args(hint) == (Context, type(None)):
            source = "context"
        convert = None if hint is Any or source == "context" else Converter(hint)
        parameters.append(Parameter(each.name, source, convert, each.default, each.kind is each.POSITIONAL_ONLY))
    return parameters


def _resolved(annotation: Any, function: Any) -> Any:
    """An annotation that names what does not exist at run time, under TYPE_CHECKING say, checks nothing."""
    if annotation is _REQUIRED:
        return Any
    if type(annotation) is type:
        return annotation
    while isinstance(function := inspect.unwrap(function), partial):
        function = function.func
    function = inspect.unwrap(function if inspect.isroutine(function) else type(function).__call__)
    names = {"Context": Context} | getattr(function, "__globals__", {})
    with suppress(TypeError, ValueError):
        names |= inspect.getclosurevars(function).nonlocals if function.__closure__ else {}
    try:
        return get_type_hints(SimpleNamespace(__annotations__={"it": annotation}), names, None, True)["it"]
    except NameError:
        return Any


def arguments_for(call: Call, parameters: list[Parameter]) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    fields: Mapping[str, Any] | None = None
    for parameter in parameters:
        name, source, convert = parameter.name, parameter.source, parameter.convert
        try:
            if source == "input":
                value = decode(call.input)
                if value is None and parameter.default is not _REQUIRED:
                    value = parameter.default
                elif convert is not None:
                    value = convert(value)
            elif source == "context":
                value = Context(call)
            elif source == "error":
                value = call.recovering
            elif source == "state":
                found = name in call.cells if call.reads is None else name in call.state()
                value = call.state().read(name, convert) if found else _default(call, parameter, None)
            elif name in (fields := _fields(call) if fields is None else fields):
                value = convert(fields[name]) if convert else fields[name]
            else:
                value = _default(call, parameter, fields)
        except Unfit as error:
            raise UsageError(f"The parameter {name!r} of {call} got an unfit value: {error}.") from None
        arguments[name] = value
    return arguments


def _fields(call: Call) -> Mapping[str, Any]:
    value = decode(call.input)
    if value is None or isinstance(value, Mapping):
        return value or {}
    if is_dataclass(value) or hasattr(type(value), "model_fields"):
        return {name: getattr(value, name) for name in getattr(value, "__dict__", None) or value.__slots__}
    raise UsageError(f"{call} takes its parameters from its input, which must be a mapping, not {brief(value)}.")


def _default(call: Call, parameter: Parameter, fields: Mapping[str, Any] | None) -> Any:
    if not parameter.required:
        return parameter.default
    where, known = ("the state", public_keys(call.cells)) if fields is None else ("its input", list(fields))
    hint = f"{near_misses(parameter.name, known)} " if known else ""
    rename = _MEANT.get(parameter.name, "`node_input` to take the node's input")
    raise UsageError(
        f"{call} needs its parameter {parameter.name!r}, and {where} has no such key. "
        f"{hint}Set the key, give the parameter a default, or name it {rename}."
    )
