"""Where each of a function's parameters comes from."""

import inspect
from collections import abc
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, is_dataclass
from functools import partial
from types import NoneType, SimpleNamespace, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

from ratoon.engine.call import Call
from ratoon.engine.context import Context, is_context
from ratoon.engine.outputs import RESULTS
from ratoon.errors import UsageError, near_misses
from ratoon.ledger.writes import ARGUMENTS, MESSAGES, UNSET
from ratoon.state.cells import Cells, arguments_in
from ratoon.values.codec import decode
from ratoon.values.conversion import Converter, NodeConverter, Unfit
from ratoon.values.copies import copy_of
from ratoon.values.json.outward import brief_outward

Binding = Literal["state", "node_input"]
_REQUIRED = inspect.Parameter.empty
_STREAMS = (abc.Generator, abc.AsyncGenerator, abc.Iterator, abc.AsyncIterator)
_FIELDS = NodeConverter(dict)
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
    if binding not in ("state", "node_input"):
        raise UsageError(f"parameter_binding is 'state' or 'node_input', not {binding!r}.")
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
        if each.name == "ctx" or is_context(hint):
            source = "context"
        convert = None if hint is Any or source == "context" else NodeConverter(hint)
        parameters.append(Parameter(each.name, source, convert, each.default, each.kind is each.POSITIONAL_ONLY))
    return parameters


def returned_model(function: Callable[..., Any]) -> Any:
    """The pydantic model, or union of them, that a function says it outputs. None if it says something else.

    `Any` where it says so by a name that does not exist, or not yet.
    """
    if (annotation := inspect.signature(function).return_annotation) in (_REQUIRED, Any):
        return None
    try:
        hint = _resolved(annotation, function)
    except (TypeError, AttributeError, SyntaxError):  # Text that only a type checker can read.
        return None
    if get_origin(hint) in _STREAMS and get_args(hint):
        hint = get_args(hint)[0]
    members = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
    outputs = tuple(each for each in members if each not in (NoneType, *RESULTS))
    classes = [each.__origin__ if get_origin(each) is Annotated else each for each in outputs]
    if hint is Any or (classes and all(hasattr(each, "model_validate") for each in classes)):
        return Union[outputs]  # noqa: UP007
    return None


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
        name, source = parameter.name, parameter.source
        try:
            if source == "input":
                value = _whole(call.draft.input or call.spec.input, parameter)
            elif source == "context":
                value = Context(call)
            elif source == "error":
                value = call.attempt.error
            elif source == "field":
                fields = _fields(call.draft.input or call.spec.input, call) if fields is None else fields
                value = _field(fields, parameter, call)
            elif ARGUMENTS in call.spec.cells and _is_argument(call, name):
                value = _field(copy_of(arguments_in(call.spec.cells)), parameter, call)
            elif (value := call.open_scope().read(name, parameter.convert)) is UNSET:
                value = _default(parameter, "the state", call.cells, call)
        except Unfit as error:
            raise _unfit(parameter, error, call) from None
        arguments[name] = value
    return arguments


def _is_argument(call: Call, name: str) -> bool:
    """Whether a mapping input fills the parameter. State comes first for a node that can take its input whole."""
    node = call.spec.node
    if name not in node.fills or name not in arguments_in(call.spec.cells):
        return False
    return node.lays_input_over_state or call.open_scope().cell(name) is None


def check_arguments(parameters: list[Parameter], blob: bytes, cells: Cells, path: str) -> None:
    """Raises what `arguments_for` would, for a call that has not been made."""
    arguments, takes_input = arguments_in(cells), any(each.source == "input" for each in parameters)
    for parameter in parameters:
        is_argument = parameter.name in arguments and not (takes_input and parameter.name in cells)
        try:
            if parameter.source == "field" or (parameter.source == "state" and is_argument):
                _field(_fields(blob, path), parameter, path)
            elif parameter.source == "state" and parameter.name not in cells:
                _default(parameter, "the state", cells, path)
            elif parameter.source == "state" and parameter.convert:
                parameter.convert(copy_of(cells[parameter.name].value))
            elif parameter.convert:
                _whole(blob, parameter)
        except Unfit as error:
            raise _unfit(parameter, error, path) from None


def _unfit(parameter: Parameter, error: Unfit, where: object) -> UsageError:
    return UsageError(f"The parameter {parameter.name!r} of {where} got an unfit value: {error}.")


def _whole(blob: bytes, parameter: Parameter) -> Any:
    if (value := decode(blob)) is None and parameter.default is not _REQUIRED:
        return parameter.default
    return parameter.convert.from_input(value) if isinstance(parameter.convert, NodeConverter) else value


def _field(fields: Mapping[str, Any], parameter: Parameter, where: object) -> Any:
    if parameter.name not in fields:
        return _default(parameter, "its input", fields, where)
    return parameter.convert(fields[parameter.name]) if parameter.convert else fields[parameter.name]


def _fields(blob: bytes, where: object) -> Mapping[str, Any]:
    if isinstance(value := decode(blob), str):
        with suppress(Unfit):
            value = _FIELDS.from_input(value)
    if value is None or isinstance(value, Mapping):
        return value or {}
    if is_dataclass(value) or hasattr(type(value), "model_fields"):
        return {name: getattr(value, name) for name in getattr(value, "__dict__", None) or value.__slots__}
    raise UsageError(
        f"{where} takes its parameters from its input, which must be a mapping, not {brief_outward(value)}."
    )


def _default(parameter: Parameter, source: str, keys: Iterable[str], where: object) -> Any:
    if not parameter.required:
        return parameter.default
    known = sorted((key for key in keys if key not in (MESSAGES, ARGUMENTS)), key=str)
    hint = f"{near_misses(parameter.name, known)} " if known else ""
    rename = _MEANT.get(parameter.name, "`node_input` to take the node's input")
    raise UsageError(
        f"{where} needs its parameter {parameter.name!r}, and {source} has no such key. "
        f"{hint}Set the key, give the parameter a default, or name it {rename}."
    )
