"""How each type that msgpack lacks is taken apart and put together again.

A form has a code, which is part of the stored format. The codes 16 to 23 are for large values. Those above
`REGISTERED` are for objects whose tag holds a label.
"""

import builtins
import dataclasses
import datetime as dt
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from decimal import Decimal
from enum import Enum, Flag
from functools import lru_cache
from itertools import chain
from pathlib import Path, PosixPath, PurePosixPath, PureWindowsPath, WindowsPath
from typing import Any, NamedTuple, TypeVar
from uuid import UUID, SafeUUID
from zoneinfo import ZoneInfo

from ratoon.errors import UnsupportedValue, UsageError, class_name, same_class
from ratoon.values import arrays
from ratoon.values.classes import objects
from ratoon.values.classes.labels import MASK, Label, label_of, remember
from ratoon.values.classes.shapes import extends, is_dataclass, is_model, is_named_tuple

T = TypeVar("T")
_combine = dt.datetime.combine  # It changes the zone several times as quickly as `replace`.
_UNKNOWN_SAFETY = SafeUUID.unknown


class Form(NamedTuple):
    code: int
    split: Callable[[Any], Iterable[Any]]
    build: Callable[..., Any]
    """Takes the parts. A form that has `plain` stands for many classes, and takes a `Label` first."""
    plain: Callable[..., Any] | None = None
    """What a reader without the class shows."""


def _is_url(cls: type) -> bool:
    return extends(cls, "pydantic.networks", "AnyUrl")


def _is_secret(cls: type) -> bool:
    return any(extends(cls, "pydantic.types", base) for base in ("SecretStr", "SecretBytes", "Secret"))


def _build_secret(label: Label, value: Any) -> Any:
    return label.cls(_is_secret, "secret")(value)


def _is_enum(cls: type) -> bool:
    return issubclass(cls, Enum)


def _split_enum(member: Enum) -> tuple[Any, ...]:
    return member.name, value if type(value := member.value) in (str, int, float, bool) else None


def _build_enum(label: Label, member: str, value: Any) -> Any:
    cls = label.cls(_is_enum, "Enum")
    if issubclass(cls, Flag):
        return cls(value)
    if (found := cls.__members__.get(member)) is not None:
        return found
    if renamed := [each for each in cls if value is not None and each.value == value]:
        return renamed[0]
    raise UnsupportedValue(f"A stored value is {label.name}.{member}, and the Enum has no such member now.")


def _split_offset(zone: dt.tzinfo) -> tuple[Any, ...]:
    return zone.__getinitargs__() if type(zone) is dt.timezone else (zone.utcoffset(None),)  # type: ignore[attr-defined]


def _split_zone(zone: ZoneInfo) -> tuple[str]:
    if zone.key is None:
        raise UnsupportedValue("a ZoneInfo that was read from a file and has no key")
    return (zone.key,)


def _split_time(value: dt.datetime | dt.time) -> tuple[Any, ...]:
    zone = value.tzinfo
    if zone is not None and type(zone) is not dt.timezone and not (type(zone) is ZoneInfo and zone.key):
        zone = zone if type(zone) in _registered else _standard_zone(value)
    naive = _combine(value, value.time()) if type(value) is dt.datetime else value.replace(tzinfo=None)
    return naive.isoformat(), zone, value.fold


def _standard_zone(value: dt.datetime | dt.time) -> dt.tzinfo | None:
    """For another library's zone: the ZoneInfo of its name if that surely means the same, or else its offset."""
    zone, name = value.tzinfo, None
    if (offset := value.utcoffset()) is None:
        return None
    if extends(type(zone), "pydantic_core", "TzInfo"):
        return dt.timezone(offset)
    # pytz has `zone`, and dateutil the path of a file.
    key = getattr(zone, "key", None) or getattr(zone, "zone", None) or getattr(zone, "_filename", None)
    if isinstance(key, str) and isinstance(value, dt.datetime):
        with suppress(LookupError, ValueError, OSError):
            named = ZoneInfo(key.rpartition("zoneinfo/")[2])
            if all(value.replace(tzinfo=named, fold=fold).utcoffset() == offset for fold in (0, 1)):
                return named
    with suppress(NotImplementedError):
        name = value.tzname()
    return dt.timezone(offset, name) if name else dt.timezone(offset)


def _build_time(text: str, zone: dt.tzinfo | None, fold: int) -> dt.time:
    return dt.time.fromisoformat(text).replace(tzinfo=zone, fold=fold)


def _build_datetime(text: str, zone: dt.tzinfo | None, fold: int) -> dt.datetime:
    naive = dt.datetime.fromisoformat(text)
    return _combine(naive, naive.time().replace(fold=fold) if fold else naive.time(), zone)


def _build_uuid(data: bytes) -> UUID:
    """`UUID(bytes=data)`, in a third of the time."""
    if type(data) is not bytes or len(data) != 16:
        raise ValueError("bytes is not a 16-char string")
    value = object.__new__(UUID)
    object.__setattr__(value, "int", int.from_bytes(data))
    object.__setattr__(value, "is_safe", _UNKNOWN_SAFETY)
    return value


def _as_text(value: object) -> tuple[str]:
    return (str(value),)


def _split_pairs(mapping: dict[Any, Any]) -> Iterable[Any]:
    return chain.from_iterable(mapping.items())


def _paired(*parts: Any) -> dict[Any, Any]:
    return dict(zip(parts[::2], parts[1::2], strict=True))


_FACTORY_NAMES = ("list", "dict", "set", "frozenset", "tuple", "int", "float", "bool", "str", "bytes")
_FACTORIES: dict[str | None, Any] = {name: getattr(builtins, name) for name in _FACTORY_NAMES}
_FACTORIES |= {None: None, "Counter": Counter, "OrderedDict": OrderedDict, "deque": deque, "Decimal": Decimal}


def _split_defaultdict(value: defaultdict[Any, Any]) -> Iterable[Any]:
    name = getattr(value.default_factory, "__name__", None)
    if _FACTORIES.get(name) is not value.default_factory:
        raise UnsupportedValue(
            f"a defaultdict of {name or 'a callable'}, which cannot be stored. "
            "Give it a builtin such as list or int, or put `dict(...)` around it."
        )
    return name, *_split_pairs(value)


def _build_defaultdict(name: Any, *parts: Any) -> defaultdict[Any, Any]:
    if name not in _FACTORIES:
        raise ValueError("a defaultdict names no known factory")
    return defaultdict(_FACTORIES[name], _paired(*parts))


_registered: dict[type, tuple[str, Callable[[Any], Any]]] = {}
_decoders: dict[str, Callable[[Any], Any]] = {}


def register_type(
    cls: type[T], encode: Callable[[T], Any], decode: Callable[[Any], T], *, name: str | None = None
) -> None:
    """Lets instances of exactly `cls` be inputs, outputs and state.

    `encode` returns any value that ratoon can store, and `decode` gets it back. The ledger knows the type
    by `name`, which defaults to its module and class name::

        register_type(Fraction, lambda f: (f.numerator, f.denominator), lambda pair: Fraction(*pair))
    """
    if not isinstance(cls, type) or cls in BUILT_IN or cls in (str, bytes, int, float, bool, list):
        raise UsageError(f"register_type takes a class that ratoon does not store by itself, not {cls!r}.")
    name = name or class_name(cls)
    _registered[cls], _decoders[name] = (name, encode), decode
    as_scalar.cache_clear()
    open_form.cache_clear()


def _build_registered(label: Label, data: Any) -> Any:
    name = label.name
    decode = _decoders.get(name) or next((d for n, d in _decoders.items() if same_class(n, name)), None)
    if decode is None:
        raise UnsupportedValue(f"A stored value is a {name}. Call register_type for it before it is read.")
    try:
        return decode(data)
    except Exception as error:
        raise UnsupportedValue(
            f"The decoder that register_type was given for {name} raised {type(error).__name__}: {error}. "
            "It must accept all that the encoder returns, and once returned."
        ) from error


SET = Form(2, iter, lambda *items: set(items))
FROZENSET = Form(3, iter, lambda *items: frozenset(items))
PAIRS = Form(4, _split_pairs, _paired)
COUNTER = Form(24, _split_pairs, lambda *parts: Counter(_paired(*parts)))
DEFAULTDICT = Form(27, _split_defaultdict, _build_defaultdict)
_OFFSET = Form(9, _split_offset, dt.timezone)
_PATH = Form(13, _as_text, Path)

BUILT_IN: dict[type, Form] = {
    tuple: Form(1, iter, lambda *items: items),
    set: SET,
    frozenset: FROZENSET,
    dict: PAIRS,
    dt.datetime: Form(5, _split_time, _build_datetime),
    dt.time: Form(6, _split_time, _build_time),
    dt.date: Form(7, _as_text, dt.date.fromisoformat),
    dt.timedelta: Form(8, lambda d: (d.days, d.seconds, d.microseconds), dt.timedelta),
    dt.timezone: _OFFSET,
    ZoneInfo: Form(10, _split_zone, ZoneInfo),
    Decimal: Form(11, _as_text, lambda text: Decimal(str(text))),  # Given a huge int, Decimal takes minutes.
    UUID: Form(12, lambda value: (value.bytes,), _build_uuid),
    PosixPath: _PATH,
    WindowsPath: _PATH,
    PurePosixPath: Form(14, _as_text, PurePosixPath),
    PureWindowsPath: Form(15, _as_text, PureWindowsPath),
}
IMMUTABLE = frozenset(BUILT_IN) - {tuple, set, frozenset, dict}


# A program may have a registration for one of these, and values that were stored by it.
_COLLECTIONS: dict[type, Form] = {
    Counter: COUNTER,
    OrderedDict: Form(25, _split_pairs, lambda *parts: OrderedDict(_paired(*parts))),
    deque: Form(26, lambda value: (value.maxlen, *value), lambda maxlen, *items: deque(items, maxlen)),
    defaultdict: DEFAULTDICT,
}


def _itself(_: Label, data: Any) -> Any:
    return data


REGISTERED = Form(32, lambda value: (_registered[type(value)][1](value),), _build_registered, _itself)
MODEL = Form(33, objects.split_model, objects.build_model, objects.show_model)
DATACLASS = Form(35, objects.split_dataclass, objects.build_dataclass, objects.show_dataclass)
_NAMED_TUPLE = Form(36, lambda value: (value._asdict(),), objects.build_named_tuple, Label.shown)
ENUM = Form(34, _split_enum, _build_enum, lambda _, member, value: member if value is None else value)
WITH_FIELDS = frozenset({MODEL.code, DATACLASS.code, _NAMED_TUPLE.code})
_BY_KIND: list[tuple[Callable[[type], bool], Form]] = [
    (is_model, MODEL),
    (_is_enum, ENUM),
    (is_dataclass, DATACLASS),
    (is_named_tuple, _NAMED_TUPLE),
    (_is_url, Form(37, _as_text, lambda label, text: label.cls(_is_url, "URL")(text), _itself)),
    (_is_secret, Form(38, lambda value: (value.get_secret_value(),), _build_secret, lambda *_: MASK)),
]
_ARRAY = Form(39, arrays.split_array, arrays.build_array, arrays.show_array)
_FORMS = (*BUILT_IN.values(), *_COLLECTIONS.values(), REGISTERED, _ARRAY, *(form for _, form in _BY_KIND))
BY_CODE = {form.code: form for form in _FORMS}

# Not `str(value)`, which a subclass can override.
_BASES: dict[type, Callable[[Any], Any]] = {
    str: str.__str__,
    int: int.__int__,
    float: float.__float__,
    bytes: bytes.__bytes__,
}


@lru_cache(1024)
def as_scalar(cls: Any) -> Callable[[Any], Any] | None:
    """For a class that is stored as a plain str, bytes or number, what turns its values into one."""
    if cls in _registered or _kind_of(cls) or dataclasses.is_dataclass(cls):
        return None
    if arrays.is_number(cls):
        return cls.item  # type: ignore[no-any-return]
    return next((convert for base, convert in _BASES.items() if issubclass(cls, base)), None)


@lru_cache(1024)
def _kind_of(cls: type) -> Form | None:
    return next((form for fits, form in _BY_KIND if fits(cls)), None)


class Contents(Enum):
    """What can become of a value once it is made."""

    FIXED = "nothing"
    REFERENTS = "It can refer to other objects, which the garbage collector can list."
    HIDDEN = "It can change in ways that only its encoding shows."


_FIXED = frozenset({type(None), bool, int, float, str, bytes}) | IMMUTABLE


def contents_of(cls: Any) -> Contents:
    if cls in _FIXED:
        return Contents.FIXED
    return Contents.HIDDEN if cls in _registered else _contents_of(cls)


@lru_cache(1024)
def _contents_of(cls: Any) -> Contents:
    if extends(cls, "pydantic.types", "Secret"):  # Unlike SecretStr, it may hold a list.
        return Contents.HIDDEN
    form = _kind_of(cls)
    if cls is list or cls in BUILT_IN or cls in _COLLECTIONS or (form and form.code in WITH_FIELDS):
        return Contents.REFERENTS
    return Contents.FIXED if form or issubclass(cls, type) or as_scalar(cls) else Contents.HIDDEN


@lru_cache(1024)
def open_form(cls: Any) -> Form | None:
    """The form of an Enum, a collection or an object with fields: one whose parts are all there is to a value."""
    if cls in _registered:
        return None
    if form := _kind_of(cls):
        return form if form is ENUM or form.code in WITH_FIELDS else None
    return BUILT_IN[cls] if cls in (tuple, set, frozenset) else _COLLECTIONS.get(cls)


def form_of(cls: type) -> tuple[Form, str]:
    """The form of a class, and the label that is stored with it, if it needs one."""
    if form := BUILT_IN.get(cls):
        return form, ""
    if cls in _registered:
        return REGISTERED, _registered[cls][0]
    if form := _kind_of(cls):
        return form, label_of(cls) if form.code in WITH_FIELDS else remember(cls)
    if form := _COLLECTIONS.get(cls) or (_ARRAY if arrays.is_array(cls) else None):
        return form, ""
    if extends(cls, "pydantic_core", "TzInfo"):
        return _OFFSET, ""
    if cls.__name__ == "coroutine":
        raise UnsupportedValue("a coroutine, which cannot be stored. Is an `await` missing?")
    if cls.__name__ == "generator":
        raise UnsupportedValue("a generator, which cannot be stored. Put `list(...)` around it.")
    raise UnsupportedValue(
        f"a {cls.__module__}.{cls.__qualname__}, which cannot be stored. Use plain data, a dataclass or a "
        f"pydantic model, or call ratoon.register_type({cls.__name__}, encode, decode)."
    )
