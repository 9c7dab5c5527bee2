"""A run's input, checked before the turn begins. A thread whose first node refused it could only be cancelled."""

from typing import Any

from ratoon.errors import UnsupportedValue, UsageError
from ratoon.nodes.base import BaseNode, input_type_of, policies_of
from ratoon.nodes.function import parameters_of_node
from ratoon.nodes.walker import plan_of
from ratoon.values.codec import encode
from ratoon.values.conversion import NodeConverter, Unfit


def needs_input(root: BaseNode[Any]) -> bool:
    """Whether a first node has an `input_schema` or a `node_input` that None does not fit."""
    if policies_of(root).input_schema is not None:
        return not NodeConverter(input_type_of(root)).keeps(None)
    if plan := plan_of(root):
        return any(map(needs_input, plan.first_nodes))
    if (parameters := parameters_of_node(root)) is None:
        return getattr(input_type_of(root), "__origin__", None) is list
    for parameter in parameters:
        if parameter.source == "input" and parameter.required and parameter.convert:
            try:
                parameter.convert(None)
            except Unfit:
                return True
    return False


def fitted_input(root: BaseNode[Any], given: Any) -> Any:
    """Plain data, converted to what the first node takes."""
    convert = NodeConverter(input_type_of(root))
    if given is None:
        if needs_input(root):
            raise UsageError(f"{root.name!r} needs an input: a {convert}.")
        return None
    try:
        encode(value := _converted(root, convert, given))
    except Unfit as error:
        raise UsageError(f"The input for {root.name!r} does not fit: {error}.") from None
    except UnsupportedValue:
        return given  # The node converts it again.
    return value


def _converted(root: BaseNode[Any], convert: NodeConverter, given: Any) -> Any:
    try:
        return convert.from_input(given)
    except Unfit:
        if isinstance(given, list) or not _maps_its_input(root):
            raise
        return convert([given])[0]


def _maps_its_input(root: BaseNode[Any]) -> bool:
    plan = plan_of(root) if policies_of(root).input_schema is None else None
    return any(map(_maps_its_input, plan.first_nodes)) if plan else policies_of(root).parallel_worker
