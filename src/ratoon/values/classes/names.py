"""Names for classes, and the way back from a name.

A store is data, so a name in it never causes an import: only classes that are already loaded are found.
The trap is `__main__`. One file is `__main__` as a script, `app` under the CLI and `shop.app` as a module,
and a thread may pass through all three. A class that its module does not hold, such as one made in a function,
may share its name with others, so a NUL and a digest of its traits follow the name.
"""

import sys
from collections.abc import Iterator
from pathlib import PurePath
from weakref import WeakValueDictionary

from ratoon.errors import UnsupportedValue
from ratoon.values.classes.shapes import traits_of

# Classes that their module does not hold under their name: made in a function, generic, or found by search.
_unlisted: WeakValueDictionary[str, type] = WeakValueDictionary()


def class_name(cls: type) -> str:
    """`module:qualname`, where a script counts as the module that its file would be."""
    module = cls.__module__
    if module in ("__main__", "__mp_main__"):
        module = PurePath(getattr(sys.modules.get(module), "__file__", None) or "__main__").stem
    return f"{module}:{cls.__qualname__}"


def remember(cls: type) -> str:
    """A name by which `find_class` leads back to this very class."""
    name = class_name(cls)
    if not _is_listed(cls):
        name = f"{name}\0{traits_of(cls)}"
    elif name.startswith(cls.__module__ + ":"):
        _unlisted.pop(name, None)
        return name
    _unlisted[name] = cls
    return name


def same_class(first: str, second: str) -> bool:
    """Whether two names can be one class, loaded in different ways."""
    (a, _, a_name), (b, _, b_name) = first.partition(":"), second.partition(":")
    return a_name == b_name and (a == b or a.endswith("." + b) or b.endswith("." + a) or "__main__" in (a, b))


def find_class(name: str) -> type:
    return only_class(name, find_classes(name))


def only_class(name: str, classes: list[type]) -> type:
    if len(classes) != 1:
        raise UnsupportedValue(
            f"A stored value is a {name.partition(chr(0))[0]}. Several classes have that name, and none is the same "
            "as when the value was stored. Give each class a name of its own, and leave this name to the value's."
        )
    return classes[0]


def find_classes(name: str) -> list[type]:
    """The class of that name or, if several different ones have it and the name does not say which, all those."""
    bare, _, traits = name.partition("\0")
    module, _, qualname = bare.partition(":")
    generic = _in_module(module, qualname.partition("[")[0]) if "[" in qualname else None
    found = _unlisted.get(name) or (None if traits else _in_module(module, qualname))
    if found and (generic is None or generic in found.__mro__):
        return [found]
    alike = [cls for cls in _loaded() if cls.__qualname__ == qualname and same_class(bare, class_name(cls))]
    if generic:  # A module that was loaded again leaves the `Page[int]` of its old `Page` behind.
        alike = [cls for cls in alike if generic in cls.__mro__]
    alike = [cls for cls in alike if class_name(cls) == bare] or alike
    exact = [cls for cls in alike if (traits_of(cls) == traits if traits else _is_listed(cls))]
    if not alike and not generic and (found := _in_module(module, qualname)):
        return [found]
    if not alike and "[" in qualname:
        return find_classes(bare.partition("[")[0])  # pydantic makes `Page[int]` only when some code spells it.
    if len({class_name(cls) for cls in exact or alike}) != 1:
        raise UnsupportedValue(
            f"A stored value is a {qualname} from the module {module!r}, and no such class is loaded. "
            f"Import {module} before you open this thread. If the class was renamed or moved, "
            f"keep the old name there: `{qualname.rpartition('.')[2]} = NewName`."
        )
    if exact:
        _unlisted[name] = exact[-1]
        return exact[-1:]
    # A function that runs twice makes its class twice. The one that was in use last stands for both.
    by_traits = {traits_of(cls): cls for cls in alike}
    return [_unlisted.get(f"{class_name(cls)}\0{each}", cls) for each, cls in by_traits.items()]


def _is_listed(cls: type) -> bool:
    return _in_module(cls.__module__, cls.__qualname__) is cls


def _in_module(module: str, qualname: str) -> type | None:
    found: object = sys.modules.get(module)
    for part in qualname.split("."):
        # Not getattr: a module's __getattr__ may import.
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) else None


def _loaded() -> Iterator[type]:
    """Every class in the process; among siblings, the oldest first."""
    seen: set[int] = set()
    queue: list[type] = [object]
    for parent in queue:
        subclasses: list[type] = type.__subclasses__(parent)
        for cls in subclasses:
            if id(cls) not in seen:
                seen.add(id(cls))
                queue.append(cls)
                yield cls
