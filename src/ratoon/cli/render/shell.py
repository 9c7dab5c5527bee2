"""Commands for the user to copy. They must work as printed, in the shell that started this one."""

import os
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from ratoon.stores import store_at


def command(name: str, arguments: Sequence[str], options: Sequence[str] = (), *, store: str | None) -> str:
    # The variable may have been set for one command only. An address may hold a password, so that stays there.
    if store is None and "://" not in (inherited := os.environ.get("RATOON_STORE", "")):
        store = inherited
    elif store and "://" in store:
        store = str(store_at(store))  # With *** for its password.
    options = [*options, "--store", store] if store else options
    dashed = any(each.startswith("-") for each in arguments)
    words = [*options, "--", *arguments] if dashed else [*arguments, *options]
    return " ".join(map(_quoted, [*_program(), name, *words]))


def model_options(model: str | None) -> list[str]:
    """`--model` as it was given. An address with a user or a query may hold a key, so a reminder stands in for it."""
    named = model or os.environ.get("RATOON_MODEL", "")
    if "://" in named and any(sign in named for sign in "@?"):
        return ["--model", "MODEL"] if model else []
    return ["--model", named] if named else []


def _program() -> list[str]:
    started = sys.argv[0]
    if Path(started).name == "__main__.py":
        return [sys.executable, "-m", "ratoon"]
    if shutil.which("ratoon") != started:
        return [started]
    return ["uv", "run", "ratoon"] if "UV_RUN_RECURSION_DEPTH" in os.environ else ["ratoon"]


def _quoted(word: str) -> str:
    if word.isprintable():
        return shlex.quote(word)
    try:
        data = os.fsencode(word)  # An argument that was not UTF-8 gets its own bytes back.
    except UnicodeEncodeError:
        data = word.encode(errors="surrogatepass")
    return "$'" + "".join(f"\\x{byte:02x}" for byte in data) + "'"
