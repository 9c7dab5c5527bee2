"""From what a user gives as `model` to a pydantic-ai model."""

import asyncio
import os
import re
import traceback
from base64 import b64encode
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import parse_qsl, quote_plus, unquote, urlsplit

from ratoon.core.errors import UsageError
from ratoon.runtime.context import Context

if TYPE_CHECKING:
    from pydantic_ai.models import Model

T = TypeVar("T")
_EXTRAS = {"openai": "openai", "ollama": "openai", "anthropic": "anthropic", "google": "google"}
_SECRET_NAME = re.compile("key|token|secret|auth|pass|sig|cookie", re.I)
_made: dict[asyncio.AbstractEventLoop, dict[Hashable, Any]] = {}


def model_for(given: Any, ctx: Context) -> "Model":
    """The agent's own model, else the runner's, else that of RATOON_MODEL."""
    from pydantic_ai.models import Model

    chosen = next(
        (each for each in (given, ctx.model, os.environ.get("RATOON_MODEL") or None) if each is not None), None
    )
    if chosen is None:
        raise UsageError(
            f"{ctx.node_path} has no model. Give one such as 'openai:gpt-5' as `Agent(model=)` or `Runner(model=)`, "
            "with `--model` on the command line, or in RATOON_MODEL."
        )
    if isinstance(chosen, Model):
        return chosen
    if not isinstance(chosen, str):
        raise UsageError(f"A model is a string or a pydantic-ai Model, but {ctx.node_path} has a {type(chosen)}.")
    # Providers read their keys and addresses from the environment, so a change there needs a new client.
    return per_loop((chosen, *os.environ.items()), lambda: _named(chosen.strip(), ctx.node_path))


def per_loop(key: Hashable, make: Callable[[], T]) -> T:
    """Clients are slow to make, and their connections belong to one event loop."""
    if (loop := asyncio.get_running_loop()) not in _made:
        for closed in [each for each in list(_made) if each.is_closed()]:
            _made.pop(closed, None)
    made = _made.setdefault(loop, {})
    if key not in made:
        made[key] = make()
    return made[key]  # type: ignore[no-any-return]


def keys_in(url: str = "", *named: Mapping[str, Any] | None) -> Iterator[str]:
    """The keys in an address, and in mappings such as headers, in each form in which they may be sent."""
    parts = urlsplit(url)
    if parts.username is not None:
        yield from (given := parts.password or parts.username, unquote(given))
        yield b64encode(unquote(f"{parts.username}:{parts.password or ''}").encode()).decode()
    for name, value in (*parse_qsl(parts.query), *(pair for each in named if each for pair in each.items())):
        if isinstance(value, str) and _SECRET_NAME.search(name):
            key = value.strip().rpartition(" ")[2]  # After "Bearer".
            yield from (key, quote_plus(key))


@contextmanager
def hiding(keys: Iterable[str]) -> Iterator[None]:
    """Takes these keys and the environment's out of an error: a server may quote them, and errors are stored."""
    try:
        yield
    except Exception as error:
        ambient = [
            value.strip() for name, value in os.environ.items() if name.upper().endswith(("_KEY", "_TOKEN", "_SECRET"))
        ]
        known = {each for each in keys if len(each) > 4} | {each for each in ambient if len(each) >= 8}
        pattern = re.compile("|".join(map(re.escape, sorted(known, key=len, reverse=True))))
        if not known or not pattern.search("".join(traceback.format_exception(error))):
            raise
        _masked(error, pattern)  # In place, so that `caused_by` and `RetryConfig(exceptions=)` still see its class.
        if not pattern.search("".join(traceback.format_exception(error))):
            raise
        raise RuntimeError(pattern.sub("<key>", f"{type(error).__name__}: {error}")) from None


def _masked(value: Any, pattern: re.Pattern[str]) -> Any:
    if isinstance(value, str):
        return pattern.sub("<key>", value)
    if type(value) in (list, tuple):
        return type(value)(_masked(each, pattern) for each in value)
    if type(value) is dict:
        return {name: _masked(each, pattern) for name, each in value.items()}
    if isinstance(value, BaseException):
        value.__cause__ = value.__context__ = None
        value.args = _masked(value.args, pattern)
        vars(value).update(_masked(vars(value), pattern))
    return value


@contextmanager
def needs_extra(extra: str | None, who: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        how = f"Install ratoon with its {extra} extra: `ratoon[{extra}]`." if extra else str(error)
        raise UsageError(f"{who} needs a package that is missing. {how}") from error


def _named(name: str, path: str) -> "Model":
    from pydantic_ai.exceptions import UserError
    from pydantic_ai.models import infer_model

    if name.startswith(("http://", "https://")):
        return _at_address(name, path)
    provider, _, rest = name.partition(":")
    if provider == "openai" and os.environ.get("OPENAI_BASE_URL"):
        name = f"openai-chat:{rest}"  # "OpenAI-compatible" means chat completions. Few servers have the newer API.
    try:
        with needs_extra(_EXTRAS.get(provider.partition("-")[0]), f"The model {name!r} of {path}"):
            if provider == "ollama" and not os.environ.get("OLLAMA_BASE_URL"):
                from pydantic_ai.providers.ollama import OllamaProvider

                return infer_model(name, lambda _: OllamaProvider("http://localhost:11434/v1"))
            return infer_model(name)
    except UserError as error:
        hint = "" if rest else " Write provider:name, as in 'openai:gpt-5'."
        raise UsageError(f"{path} cannot use the model {name!r}. {error}{hint}") from None


def _at_address(address: str, path: str) -> "Model":
    with needs_extra("openai", f"The OpenAI-compatible server of {path}"):
        from openai import omit
        from pydantic_ai.models.openai import OpenAIChatModel
        from pydantic_ai.providers.openai import OpenAIProvider
    try:
        parts = urlsplit(address)
        is_whole = parts.hostname and parts.port != 0
    except ValueError:
        is_whole = False
    if not is_whole:  # Not quoted, since it may hold a key.
        raise UsageError(f"The model's address for {path} has a bad host or port. Write http://host:port/v1#name.")
    # The OPENAI_ variables are for OpenAI, and this may be anyone's server.
    key = os.environ.get("RATOON_MODEL_KEY") or "none"
    provider = OpenAIProvider(base_url=parts._replace(query="", fragment="").geturl(), api_key=key)
    # The provider has no options for these two, and it closes only a client that it made itself.
    client: Any = provider.client
    ambient = ("OpenAI-Organization", "OpenAI-Project", *client._custom_headers)
    client._custom_headers = dict.fromkeys(ambient, omit) | {"Authorization": f"Bearer {key}"}
    client._custom_query = dict(parse_qsl(parts.query))
    return OpenAIChatModel(parts.fragment or "default", provider=provider)
