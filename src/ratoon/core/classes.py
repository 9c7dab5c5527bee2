"""Names for classes, and the way back from a name.

A store is data, so a name in it never causes an import: only classes that are already loaded are found.
The trap is `__main__`. One file is `__main__` as a script, `app` under the CLI and `shop.app` as a module,
and a thread may pass through all three.
"""

import sys
from collections.abc import Iterator
from pathlib import PurePath
from weakref import WeakValueDictionary

from ratoon.core.errors import UnsupportedValue

# Classes that their module does not hold under their name: made in a function, generic, or found by search.
_unlisted: WeakValueDictionary[str, type] = WeakValueDictionary()


def class_name(cls: type) -> str:
    """`module:qualname`, where a script counts as the module that its file would be."""
    module = cls.__module__
    if module in ("__main__", "__mp_main__"):
        module = PurePath(getattr(sys.modules.get(module), "__file__", None) or "__main__").stem
    return f"{module}:{cls.__qualname__}"


def remember(cls: type) -> str:
    """The name of a class, after making sure that `find_class` leads back to this very one."""
    name = class_name(cls)
    if _in_module(cls.__module__, cls.__qualname__) is not cls or not name.startswith(cls.__module__ + ":"):
        _unlisted[name] = cls
    else:
        _unlisted.pop(name, None)
    return name


def same_class(first: str, second: str) -> bool:
    """Whether two names can be one class, loaded in different ways."""
    (a, _, a_name), (b, _, b_name) = first.partition(":"), second.partition(":")
    return a_name == b_name and (a == b or a.endswith("." + b) or b.endswith("." + a) or "__main__" in (a, b))


def find_class(name: str) -> type:
    module, _, qualname = name.partition(":")
    if found := _unlisted.get(name) or _in_module(module, qualname):
        return found
    alike = [cls for cls in _loaded() if cls.__qualname__ == qualname and same_class(name, class_name(cls))]
    alike = [cls for cls in alike if class_name(cls) == name] or alike
    if not alike and "[" in qualname:
        return find_class(name.partition("[")[0])  # pydantic makes `Page[int]` only when some code spells it.
    if len({class_name(cls) for cls in alike}) != 1:
        raise UnsupportedValue(
            f"A stored value is a {qualname} from the module {module!r}, and no such class is loaded. "
            f"Import {module} before you open this thread. If the class was renamed or moved, "
            f"keep the old name there: `{qualname.rpartition('.')[2]} = NewName`."
        )
    _unlisted[name] = alike[-1]
    return alike[-1]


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
