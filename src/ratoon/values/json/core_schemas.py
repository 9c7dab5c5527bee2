"""What a type's rules are, read from pydantic's core schema: there, generics and alias generators are resolved."""

from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

Node: TypeAlias = dict[str, Any]
OBJECTS = ("model-fields", "dataclass-args", "typed-dict")
_NO_SCHEMAS = ("metadata", "default", "config", "expected", "members", "serialization")


class Keys(NamedTuple):
    """The keys under which one field is written and read."""

    name: str
    outward: str
    inward: list[list[Any]]
    """Paths. Most have one step."""
    schema: Node
    is_excluded: bool

    @property
    def is_renamed(self) -> bool:
        return [self.outward] not in self.inward

    @property
    def has_own_serializer(self) -> bool:
        """Not counting those of the fields of classes that it holds."""
        return any("serialization" in node for node in nodes_in(self.schema, ("model", "dataclass")))


def nodes_in(schema: Any, closed: tuple[str, ...] = ()) -> Iterator[Node]:
    """It does not look inside the nodes whose type is among `closed`."""
    queue = [schema]
    for each in queue:
        if isinstance(each, list | tuple):
            queue += each
        elif isinstance(each, dict):
            is_node = isinstance(each.get("type"), str)  # The fields of a model may have any names.
            if each.get("type") not in closed:
                queue += [inner for key, inner in each.items() if not (is_node and key in _NO_SCHEMAS)]
            if is_node:
                yield each


def object_in(node: Node) -> Node | None:
    """The part of a model's or a dataclass's schema that has its fields."""
    while node["type"] not in OBJECTS:
        if "schema" not in node or node.get("root_model"):
            return None
        node = node["schema"]
    return node


def keys_of(node: Node) -> list[Keys]:
    listed = node["fields"]
    named = listed.items() if isinstance(listed, dict) else [(field["name"], field) for field in listed]
    return [
        Keys(
            name,
            field.get("serialization_alias") or name,
            _paths(field.get("validation_alias") or name),
            field["schema"],
            bool(field.get("serialization_exclude")),
        )
        for name, field in named
    ]


def computed_keys(node: Node) -> list[str]:
    return [field.get("alias") or field["property_name"] for field in node.get("computed_fields") or ()]


def _paths(alias: Any) -> list[list[Any]]:
    if isinstance(alias, str):
        return [[alias]]
    return alias if isinstance(alias[0], list) else [alias]
