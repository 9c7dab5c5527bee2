import os
import warnings

import pydantic_ai
import pytest
from provider import KEY, Provider
from pydantic_ai.exceptions import DeprecatedModelWarning

from ratoon import Agent, PydanticAgent


@pytest.fixture(autouse=True)
def no_real_provider(monkeypatch):
    """The developer's own keys and addresses stay out of the tests."""
    for name in list(os.environ):
        if name.startswith(("OPENAI_", "ANTHROPIC_", "GOOGLE_", "GEMINI_", "OLLAMA_", "RATOON_MODEL")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")


@pytest.fixture
def provider(monkeypatch):
    monkeypatch.setattr("ratoon.agents.pacing._paces", {})  # An earlier test's server may have had the same port.
    with Provider() as server:
        yield server
        server.shutdown()


@pytest.fixture
def sdks(provider, monkeypatch):
    """Points each provider's SDK at the stand-in, where no model is retired."""
    warnings.simplefilter("ignore", DeprecatedModelWarning)
    monkeypatch.setenv("OPENAI_BASE_URL", provider.url)
    for name in ("ANTHROPIC_BASE_URL", "GOOGLE_GEMINI_BASE_URL"):
        monkeypatch.setenv(name, f"http://{provider.host}")
    for name in ("OPENAI", "ANTHROPIC", "GOOGLE"):
        monkeypatch.setenv(f"{name}_API_KEY", KEY)


@pytest.fixture(params=["openai-chat:small", "openai:small", "anthropic:small", "google:small"])
def model(request, sdks):
    """The model string for each wire format."""
    return request.param


@pytest.fixture(params=["ratoon", "pydantic-ai"])
def desk(request):
    """desk(tools=(), **options): an agent of each kind, with the instruction "Help."."""
    if request.param == "ratoon":
        return lambda **options: Agent("desk", "Help.", **options)
    return lambda tools=(), **options: PydanticAgent(
        pydantic_ai.Agent(name="desk", instructions="Help.", tools=tools), **options
    )
