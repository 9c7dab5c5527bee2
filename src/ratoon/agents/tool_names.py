"""The names under which tools are sent, which every provider must accept."""

import re
import unicodedata
from collections.abc import Callable, Collection
from hashlib import sha256

_LONGEST = 64
_ACCEPTED = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")


def sent_names(names: Collection[str], is_taken: Callable[[str], bool]) -> dict[str, str]:
    """For each name, one of its own. They do not depend on the order, since a recorded reply holds them."""
    safe = {name: name if is_accepted(name) else _accepted(name) for name in names}
    every = list(safe.values())
    return {
        name: set_apart(sent, name) if is_taken(sent) or (sent != name and every.count(sent) > 1) else sent
        for name, sent in safe.items()
    }


def is_accepted(name: str) -> bool:
    return _ACCEPTED.fullmatch(name) is not None


def plain_name(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)[:_LONGEST]


def set_apart(name: str, original: str) -> str:
    return f"{name[: _LONGEST - 9]}_{sha256(original.encode(errors='replace')).hexdigest()[:8]}"


def _accepted(name: str) -> str:
    letters = "".join(each for each in unicodedata.normalize("NFKD", name) if not unicodedata.combining(each))
    return plain_name(letters if re.match(r"[A-Za-z_]", plain_name(letters)) else f"_{letters}")
