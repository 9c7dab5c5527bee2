"""From what a user gives as `model` to a pydantic-ai model."""

import asyncio
import os
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import urldefrag

from ratoon.core.errors import UsageError
from ratoon.runtime.context import Context

if TYPE_CHECKING:
    from pydantic_ai.models import Model

T = TypeVar("T")
_EXTRAS = {"openai": "openai", "ollama": "openai", "anthropic": "anthropic", "google": "google"}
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
    return per_loop((chosen, *secrets()), lambda: _named(chosen.strip(), ctx.node_path))


def per_loop(key: Hashable, make: Callable[[], T]) -> T:
    """Clients are slow to make, and their connections belong to one event loop."""
    if (loop := asyncio.get_running_loop()) not in _made:
        for closed in [each for each in list(_made) if each.is_closed()]:
            _made.pop(closed, None)
    made = _made.setdefault(loop, {})
    if key not in made:
        made[key] = make()
    return made[key]  # type: ignore[no-any-return]


def secrets() -> list[str]:
    """The values of environment variables that hold keys."""
    names = [name for name in os.environ if name.upper().endswith(("_KEY", "_TOKEN", "_SECRET"))]
    return [value for name in names if len(value := os.environ[name].strip()) >= 8]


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
        from pydantic_ai.models.openai import OpenAIChatModel
        from pydantic_ai.providers.openai import OpenAIProvider
    url, name = urldefrag(address)
    # Not OPENAI_API_KEY: that is for OpenAI, and this may be anyone's server.
    provider = OpenAIProvider(base_url=url, api_key=os.environ.get("RATOON_MODEL_KEY") or "none")
    return OpenAIChatModel(name or "default", provider=provider)
