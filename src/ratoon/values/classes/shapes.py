"""What a model, a dataclass or a NamedTuple declares, as far as its stored objects depend on it.

A digest of this is stored with each object, to tell later whether the class has changed. It covers the names,
types, limits and kinds of validators. Defaults, aliases, order and documentation can change without harm.
"""

import dataclasses
import sys
from collections.abc import Callable, Collection
from contextlib import suppress
from enum import Enum
from functools import cached_property, lru_cache, partial
from hashlib import sha256
from typing import Annotated, Any, NamedTuple, TypeAlias

from typing_extensions import is_typeddict

from ratoon.values.classes.annotations import VALIDATORS, described, hints_of, parts_of
from ratoon.values.json.core_schemas import nodes_in

Rule: TypeAlias = bool | str | list[str]
"""How a field is shown without its class: False omits it, True masks it, and text is its name ("" in a RootModel).

A list is that name, and then the only fields that are shown of the objects in it.
"""

METADATA_RULES = frozenset({"exclude", "alias", "serialization_alias"})
_SETTINGS = ("extra", "str_to_lower", "str_to_upper", "str_strip_whitespace", "str_min_length", "str_max_length")
_SERIALIZERS = ("PlainSerializer", "WrapSerializer")
_SIMPLE = (str, bytes, int, float, bool, type(None))


def extends(cls: type, module: str, base: str) -> bool:
    """No value can be a library's before that is loaded, and loading it may take longer than all of ratoon."""
    return issubclass(cls, getattr(sys.modules.get(module), base, ()))


def is_model(cls: type) -> bool:
    return extends(cls, "pydantic.main", "BaseModel")


def is_dataclass(cls: type) -> bool:
    # One that extends a dict or an exception holds more than its attributes.
    return dataclasses.is_dataclass(cls) and not issubclass(cls, dict | list | set | tuple | str | BaseException)


def is_named_tuple(cls: type) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_fields")


def _digest(value: object) -> str:
    return sha256(ascii(value).encode()).hexdigest()[:10]


class Declared(NamedTuple):
    """A field or a private attribute."""

    hint: Any
    default: Any = dataclasses.MISSING
    factory: Callable[..., Any] | None = None
    info: Any = None
    """pydantic's FieldInfo, if it has one."""


class Shape:
    """Owns what has been worked out about one class. Get it from `shape_of`."""

    def __init__(self, cls: Any) -> None:
        self.cls = cls
        self.is_pydantic = is_model(cls) or "__pydantic_fields__" in vars(cls)
        if is_model(cls) and not cls.__pydantic_complete__:
            cls.model_rebuild(raise_errors=False)
        self.config = getattr(cls, "model_config" if is_model(cls) else "__pydantic_config__", {})
        self.fields = _fields(cls, self.is_pydantic)
        self.private = {name: _declared(Any, each) for name, each in getattr(cls, "__private_attributes__", {}).items()}
        self.digest = self.digest_of(self.fields)

    def decorators(self, kind: str, field: str | None = None) -> list[Any]:
        """What pydantic knows of the class's validators or serializers, or of one field's."""
        infos = [each.info for each in getattr(getattr(self.cls, "__pydantic_decorators__", None), kind, {}).values()]
        return [info for info in infos if field is None or {field, "*"} & {*info.fields}]

    def digest_of(self, names: Collection[str]) -> str:
        """The digest that the class had when it had only these of its fields."""
        whole = _digest([self._descriptions.get(name) for name in ["", *sorted(names)]])
        return ".".join([whole, *(self.validated[name] for name in sorted(names) if name in self.validated)])

    @cached_property
    def validated(self) -> dict[str, str]:
        """A digest of each field that has validators, by which they are not applied twice if another field changes."""
        return {
            name: _digest(self._descriptions[name])[:5]
            for name, field in self._origin.fields.items()
            if self.decorators("field_validators", name)
            or any(type(part).__name__ in VALIDATORS for part in parts_of(field.hint))
        }

    @property
    def _origin(self) -> "Shape":
        """A reader may have `Page` without `Page[int]`, so both have one digest. The parameters are in the name."""
        origin = getattr(self.cls, "__pydantic_generic_metadata__", {}).get("origin")
        return self if origin is None else shape_of(origin)

    @cached_property
    def _descriptions(self) -> dict[str, object]:
        settings = [(key, self.config[key]) for key in _SETTINGS if self.config.get(key) not in (None, "ignore")]
        return {"": (settings, sorted(each.mode for each in self.decorators("model_validators")))} | {
            name: (name, described(field.hint), sorted(each.mode for each in self.decorators("field_validators", name)))
            for name, field in self._origin.fields.items()
        }

    @cached_property
    def shown(self) -> dict[str, Rule]:
        """The rule of each field that does not leave as it is. That of "*" is for extra fields."""
        shown = dict(self._hidden_or_renamed)
        if shown or self.is_pydantic or self.config:
            for name, field in self.fields.items():
                outward = shown.get(name, name)
                if isinstance(outward, str) and (keys := _declared_keys(field.hint)) is not None:
                    shown[name] = [outward, *keys]
        return shown

    @cached_property
    def _hidden_or_renamed(self) -> dict[str, Rule]:
        shown: dict[str, Rule] = {"*": True} if self.decorators("model_serializers") else {}
        for name, field in self.fields.items():
            infos = [field.info, *getattr(field.hint, "__metadata__", ())]
            if any(map(_excludes, infos)):
                shown[name] = False
            elif self._is_serialized(name):
                shown[name] = True
            elif getattr(self.cls, "__pydantic_root_model__", False):
                shown[name] = ""
            elif alias := next(filter(None, (getattr(each, "serialization_alias", None) for each in infos)), None):
                shown |= {name: alias} if alias != name else {}
        return shown

    def _is_serialized(self, name: str) -> bool:
        encoded = list(self.config.get("json_encoders") or ())
        return bool(self.decorators("model_serializers") or self.decorators("field_serializers", name)) or any(
            type(part).__name__ in _SERIALIZERS
            or _excludes(part)
            or part in encoded
            or (self.is_pydantic and _brings_serializer(part))
            for part in parts_of(self.fields[name].hint)
        )


shape_of: Callable[[type], Shape] = lru_cache(1024)(Shape)


def _brings_serializer(part: Any) -> bool:
    """Whether it is somebody's own type, such as a subclass of str, that tells pydantic how to write it."""
    if not (isinstance(part, type) and hasattr(part, "__get_pydantic_core_schema__")):
        return False
    if is_model(part) or part.__module__.startswith("pydantic."):
        return False
    from pydantic import TypeAdapter

    try:
        return any("serialization" in node for node in nodes_in(TypeAdapter(part).core_schema))
    except Exception:
        return True


def _declared_keys(hint: Any) -> list[str] | None:
    """What pydantic writes of the objects in such a field: nothing that a subclass adds. None if it writes all."""
    keys: dict[str, None] | None = None
    for part in parts_of(hint):
        if part is Any or part is object or type(part).__name__ in ("TypeVar", "SerializeAsAny"):
            return None
        if isinstance(part, type) and (is_model(part) or is_dataclass(part) or is_named_tuple(part)):
            shape = shape_of(part)
            rules = shape._hidden_or_renamed
            if (
                shape.config.get("extra") == "allow"
                or shape.config.get("polymorphic_serialization")
                or "" in rules.values()
            ):
                return None
            outward = (rule if isinstance(rule := rules.get(name), str) else name for name in shape.fields)
            keys = (keys or {}) | dict.fromkeys(key for key in outward if rules.get(key) is not False)
    return None if keys is None else list(keys)


def _excludes(info: Any) -> bool:
    return type(info).__name__ == "FieldInfo" and bool(info.exclude or info.exclude_if)


def _declared(hint: Any, info: Any) -> Declared:
    has_default = type(info.default).__name__ != "PydanticUndefinedType"
    notes = getattr(info, "metadata", None)
    hint = Annotated[(hint, *notes)] if notes else hint
    return Declared(hint, info.default if has_default else dataclasses.MISSING, info.default_factory, info)


def _fields(cls: Any, is_pydantic: bool) -> dict[str, Declared]:
    if is_pydantic:
        return {
            name: _declared(info.annotation, info)
            for name, info in cls.__pydantic_fields__.items()
            if not info.init_var
        }
    if is_named_tuple(cls):
        hints = hints_of(cls)
        return {n: Declared(hints.get(n, Any), cls._field_defaults.get(n, dataclasses.MISSING)) for n in cls._fields}
    if is_typeddict(cls):
        return {name: Declared(hint) for name, hint in hints_of(cls).items()}
    if not is_dataclass(cls):
        return {}
    hints, fields = hints_of(cls), {}
    for field in dataclasses.fields(cls):
        hint = hints.get(field.name, Any)
        if type(field.default).__name__ == "FieldInfo":
            fields[field.name] = _declared(hint, field.default)
        else:
            factory = None if field.default_factory is dataclasses.MISSING else field.default_factory
            fields[field.name] = Declared(hint, field.default, factory, _from_metadata(field))
    return fields


def _from_metadata(field: "dataclasses.Field[Any]") -> Any:
    """pydantic takes a dataclass field's metadata for the arguments of a `Field`."""
    rules = {key: field.metadata[key] for key in field.metadata.keys() & METADATA_RULES}
    if not rules:
        return None
    from pydantic import Field

    return Field(**rules, repr=field.repr)


@lru_cache(1024)
def traits_of(cls: Any) -> str:
    """A digest of all that may tell two classes of one name apart: also defaults, constants, methods and bases."""
    shape, trait = shape_of(cls), partial(_trait, depth=3)
    fields = [
        (trait(field.default), getattr(field.info, "description", None), trait(list(parts_of(field.hint))))
        for field in shape.fields.values()
    ]
    members = sorted((name, trait(each)) for name, each in vars(cls).items() if name[0] != "_" or name == "__doc__")
    bases = [base.__name__ for base in cls.__mro__[1:2]]
    arguments = getattr(cls, "__pydantic_generic_metadata__", {}).get("args", ())
    return _digest([shape.digest, shape.shown, fields, members, bases, trait(arguments)])


def _trait(value: Any, depth: int) -> object:
    if type(value) in _SIMPLE:
        return value
    if not depth:
        return None
    if isinstance(value, type):
        return value.__name__, list(getattr(value, "__pydantic_fields__", getattr(value, "__dataclass_fields__", ())))
    if isinstance(value, Enum):
        return _trait(value.value, depth - 1)
    if type(value) in (list, tuple):
        return [_trait(each, depth - 1) for each in value]
    function = getattr(value, "fget", None) if isinstance(value, property) else value
    function = function.__func__ if isinstance(function, classmethod | staticmethod) else function
    if type(function) is not type(_trait):
        return None
    held: list[object] = [each for each in function.__code__.co_consts if type(each) is str]
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # The variable has no value yet.
            held.append(cell.cell_contents if type(cell.cell_contents) in _SIMPLE else None)
    return held
