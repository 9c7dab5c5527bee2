"""From what a user gives as `model` to a pydantic-ai model."""

import asyncio
import os
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import parse_qsl, urlsplit

from ratoon.agents.connections import KeptConnections
from ratoon.engine.context import Context, call_of
from ratoon.errors import UsageError

if TYPE_CHECKING:
    from pydantic_ai.models import Model

T = TypeVar("T")
_EXTRAS = {"openai": "openai", "ollama": "openai", "anthropic": "anthropic", "google": "google"}
sends_nothing: ContextVar[bool] = ContextVar("sends_nothing", default=False)
"""Whether every reply comes from a record, as when an exported thread is played."""
_made: dict[asyncio.AbstractEventLoop, dict[Hashable, Any]] = {}


def model_for(given: Any, ctx: Context) -> "Model":
    """The agent's own model, else the runner's, else that of RATOON_MODEL."""
    try:
        return _chosen(given, ctx)
    except UsageError:
        if not (call_of(ctx).execution.settings.dry_run or sends_nothing.get()):
            raise
    from pydantic_ai.models.test import TestModel

    # No request is sent, so neither a model nor a key is needed.
    return TestModel(profile={"supports_json_schema_output": True, "supports_json_object_output": True})


def _chosen(given: Any, ctx: Context) -> "Model":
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
        for client in filter(None, map(client_of, members_of(chosen))):
            per_loop(KeptConnections, KeptConnections).add(client)
        return chosen
    if not isinstance(chosen, str):
        raise UsageError(f"A model is a string or a pydantic-ai Model, but {ctx.node_path} has a {type(chosen)}.")
    # Providers read their keys and addresses from the environment, so a change there needs a new client.
    return per_loop((chosen, *os.environ.items()), lambda: _named(chosen.strip(), ctx.node_path))


def members_of(model: Any) -> "list[Model]":
    """The models that may answer for this one, which may be a wrapper or a FallbackModel."""
    while hasattr(model, "wrapped"):
        model = model.wrapped
    if models := getattr(model, "models", None):
        return [member for each in models for member in members_of(each)]
    return [model]


def judges_replies(model: Any) -> bool:
    """Whether it is or holds a FallbackModel that may pass a reply over, which it cannot do to one that is streamed."""
    while hasattr(model, "wrapped"):
        model = model.wrapped
    rules = getattr(model, "_predicates", None)  # pydantic-ai has no public way to tell.
    kinds = "response_handlers", "content_filter", "output_token_limit", "empty_error_response"
    return any(getattr(rules, each, None) for each in kinds) or any(map(judges_replies, getattr(model, "models", ())))


def setting_of(model: "Model", settings: dict[str, Any], name: str) -> Any:
    """The request's, else that of one of the models themselves."""
    own: list[Any] = [each.settings for each in members_of(model)]
    return next((each[name] for each in (settings, *own) if each and name in each), None)


def client_of(model: "Model") -> Any:
    client = getattr(model, "client", None)
    return getattr(client, "_api_client", client)  # Google's


def per_loop(key: Hashable, make: Callable[[], T]) -> T:
    """Clients are slow to make, and their connections belong to one event loop."""
    if (loop := asyncio.get_running_loop()) not in _made:
        for closed in [each for each in list(_made) if each.is_closed()]:
            _made.pop(closed, None)
    made = _made.setdefault(loop, {})
    if key not in made:
        made[key] = make()
    return made[key]  # type: ignore[no-any-return]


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
    if name.startswith("gemini-") and ":" not in name:  # As ADK writes it.
        name = f"google:{name}"
    provider, _, rest = name.partition(":")
    try:
        with needs_extra(_EXTRAS.get(provider.partition("-")[0]), f"The model {name!r} of {path}"):
            if provider == "ollama" and not os.environ.get("OLLAMA_BASE_URL"):
                from pydantic_ai.providers.ollama import OllamaProvider

                return infer_model(name, lambda _: OllamaProvider("http://localhost:11434/v1"))
            return infer_model(name)
    except UserError as error:
        # pydantic-ai goes on to advise its own `Agent('test')`, which means something else here.
        why = str(error).partition(" To try Pydantic AI")[0] if rest else "Write provider:name, as in 'openai:gpt-5'."
        raise UsageError(f"{path} cannot use the model {name!r}. {why}") from None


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
