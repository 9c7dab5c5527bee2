import json

import pytest

from ratoon import NodeFailed, RetryConfig, UsageError, node
from ratoon.values.secrets import masked

SECRET = "s3cr" + "et/va+lue9"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("at postgresql://ann:p@ss/w0rd@db:5432/x: refused", "at postgresql://ann:***@db:5432/x: refused"),
        ("redis://:hunter2@cache", "redis://:***@cache"),
        ("smtp://ann@corp.invalid:it's@mail", "smtp://ann@corp.invalid:***@mail"),
        ("Authorization: Basic YTpi, Password=abc", "Authorization: Basic *** Password=***"),
        ("'https://a.invalid/?q=shoes&apiKey=abc&page=2'", "'https://a.invalid/?q=shoes&apiKey=***&page=2'"),
        ("/b?X-Amz-Signature=abc&access_token=def", "/b?X-Amz-Signature=***&access_token=***"),
        ("/go?next=https://a.invalid/?key=abc", "/go?next=https://a.invalid/?key=***"),
        ("https://ghp_0123456789abcdefghij@git.invalid/r", "https://***@git.invalid/r"),
        ("{'Authorization': 'Bearer abc.def'}", "{'Authorization': 'Bearer ***'}"),
        ("host=db password=abc user=ann", "host=db password=*** user=ann"),
    ],
)
def test_passwords_and_keys_in_addresses_are_masked(text, expected):
    assert masked(text) == expected


def test_what_is_no_secret_stays(monkeypatch):
    monkeypatch.setenv("MAX_TOKENS", "4096")
    monkeypatch.setenv("AUTH_MODE", "users")
    monkeypatch.setenv("USE_API_KEY", "true")
    monkeypatch.setenv("DB_PASS", "test")
    text = "true: 4096 in tests at http://localhost:8080/users/@ann?keyword=a&author=b&design=c, ann@example.com"
    assert masked(text) == text


@pytest.mark.parametrize("name", ["MAPS_API_KEY", "PGPASSWORD", "github_token", "CLIENT_SECRET_2", "DATABASE_URL"])
def test_a_secret_of_the_environment_is_in_no_attempts_error_or_traceback(chain, monkeypatch, name):
    quoted = SECRET.replace("/", "%2F").replace("+", "%2B")
    monkeypatch.setenv(name, f"postgresql://ann:{quoted}@db/x" if name == "DATABASE_URL" else SECRET)

    @node(retry_config=RetryConfig(max_attempts=2, initial_delay=0))
    def fetch():
        try:
            raise KeyError(SECRET)
        except KeyError as error:
            raise ConnectionError(f"GET /v1/{quoted}/items") from error

    thread = chain(fetch)
    with pytest.raises(NodeFailed, match=r"/v1/\*\*\*/items"):
        thread.run()

    async def records(runner):
        return await runner._committer.read(runner.store.read, (await runner.info(thread.id)).key, 0)

    assert "lue9" not in repr(thread.with_runner(records))


def test_ratoons_own_errors_are_stored_masked_too(chain, monkeypatch):
    monkeypatch.setenv("API_KEY", SECRET)

    def refuse():
        raise UsageError(f"bad {SECRET}")

    thread = chain(refuse)
    with pytest.raises(UsageError):
        thread.run()
    assert thread.get().error == "bad ***"


@pytest.mark.parametrize("quoted", [json.dumps, lambda text: repr(text.encode())])
def test_a_secret_is_masked_as_json_and_as_bytes(monkeypatch, quoted):
    monkeypatch.setenv("DB_PASSWORD", 'grü"n-lue9')
    assert "lue9" not in masked(quoted('grü"n-lue9'))
