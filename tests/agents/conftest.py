import os

import pytest
from provider import Provider


@pytest.fixture(autouse=True)
def no_real_provider(monkeypatch):
    """The developer's own keys and addresses stay out of the tests."""
    for name in list(os.environ):
        if name.startswith(("OPENAI_", "ANTHROPIC_", "GOOGLE_", "GEMINI_", "OLLAMA_", "RATOON_MODEL")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")


@pytest.fixture
def provider():
    with Provider() as server:
        yield server
        server.shutdown()
