"""Keeps API keys out of errors, and so out of the ledger."""

import traceback
from base64 import b64encode
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from ratoon.agents.models import client_of, members_of
from ratoon.values.secrets import is_secret_name, without_known


def keys_in(url: str = "", *named: Mapping[str, Any] | None) -> Iterator[str]:
    """The keys in an address, and in mappings such as headers, in each form in which they may be sent."""
    parts = urlsplit(url)
    if parts.username is not None:
        yield from (given := parts.password or parts.username, unquote(given))
        yield b64encode(unquote(f"{parts.username}:{parts.password or ''}").encode()).decode()
    for name, value in (*parse_qsl(parts.query), *(pair for each in named if each for pair in each.items())):
        if isinstance(value, str) and is_secret_name(name):
            yield value.strip().rpartition(" ")[2]  # After "Bearer".


def keys_of(model: Any, settings: dict[str, Any]) -> Iterator[str]:
    for each in members_of(model):
        client = client_of(each)
        yield from keys_in(
            str(getattr(client, "base_url", "")),
            {name: getattr(client, name, None) for name in ("api_key", "auth_token")},
            getattr(client, "default_query", None),
            getattr(client, "_custom_headers", None),
            (each.settings or {}).get("extra_headers"),
            settings.get("extra_headers"),
        )


@contextmanager
def hiding(keys: Iterable[str]) -> Iterator[None]:
    """Takes these keys and the environment's out of an error: a server may quote them, and errors are stored."""
    try:
        yield
    except Exception as error:
        hide = partial(without_known, secrets=list(keys), mask="<key>")
        if not _shows_a_key(error, hide):
            raise
        _masked(error, hide)  # In place, so that `caused_by` and `RetryConfig(exceptions=)` still see its class.
        if not _shows_a_key(error, hide):
            raise
        raise RuntimeError(hide(f"{type(error).__name__}: {error}")) from None


def _shows_a_key(error: Exception, hide: Callable[[str], str]) -> bool:
    shown = "".join(traceback.format_exception(error, limit=0))  # A line of source that matches is no leak.
    return hide(shown) != shown


def _masked(value: Any, hide: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return hide(value)
    if type(value) in (list, tuple):
        return type(value)(_masked(each, hide) for each in value)
    if type(value) is dict:
        return {name: _masked(each, hide) for name, each in value.items()}
    if isinstance(value, BaseException):
        value.__cause__ = value.__context__ = None
        value.args = _masked(value.args, hide)
        vars(value).update(_masked(vars(value), hide))
    return value
