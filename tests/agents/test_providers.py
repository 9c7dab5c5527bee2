"""Agents over real HTTP, with the providers' own SDKs."""

import base64
import json
import re
import signal
import subprocess
import sys
import textwrap

import pytest
from anthropic import AsyncAnthropic
from google import genai
from openai import AsyncOpenAI
from provider import KEY, Call, Cut, Refusal
from pydantic import BaseModel, create_model
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.google import GoogleModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.google import GoogleProvider
from pydantic_ai.providers.openai import OpenAIProvider

from ratoon import Agent, NodeFailed, RetryConfig, Runner, Usage, UsageError

QUICK = RetryConfig(max_attempts=3, initial_delay=0.001)


@pytest.fixture
def store(tmp_path):
    return str(tmp_path / "ledger.db")


@pytest.fixture
def ledger(tmp_path):
    return lambda: b"".join(path.read_bytes() for path in tmp_path.glob("ledger.db*") if path.is_file()).decode(
        "latin-1"
    )


@pytest.fixture
def ask(thread_of):
    """ask(model, **agent_options): a new thread of one agent."""
    return lambda model, **options: thread_of(Agent("poet", "Be brief.", model=model, **options))


@pytest.fixture
def python(tmp_path):
    def run(source, *arguments):
        (script := tmp_path / "app.py").write_text(textwrap.dedent(source))
        command = [sys.executable, "-W", "default", script, *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=100)

    return run


def test_an_address_names_the_server_and_the_model(provider, ask):
    result = ask(provider.will("Hello there")).run("Hi")
    (request,) = provider.requests
    assert (request.path, request.body["model"], request.streams) == ("/v1/chat/completions", "small", False)
    assert [(each["role"], each["content"]) for each in request.body["messages"]] == [
        ("system", "Be brief."),
        ("user", "Hi"),
    ]
    assert result.output == "Hello there"


def test_the_query_of_an_address_is_sent_as_a_query(provider, ask):
    provider.will("Hello")
    ask(f"{provider.url}?api-version=2#small").run("Hi")
    assert provider.requests[0].path == "/v1/chat/completions?api-version=2"


def test_ollama_is_found_at_its_base_url(provider, ask, monkeypatch):
    monkeypatch.setenv("OLLAMA_BASE_URL", provider.url)
    provider.will(Cut("Hello there", cleanly=True), "Hello")
    assert ask("ollama:llama3:8b", retry_config=QUICK).events("Hi")[-1].data.output == "Hello"
    assert provider.requests[0].body["model"] == "llama3:8b"


def test_a_changed_base_url_takes_effect_in_a_running_program(provider, ask, monkeypatch):
    async def twice(runner):
        for version in ("v1", "v2"):
            monkeypatch.setenv("OLLAMA_BASE_URL", f"http://{provider.host}/{version}")
            await runner.run("Hi")

    provider.will("One", "Two")
    ask("ollama:small").with_runner(twice)
    assert [request.path[:3] for request in provider.requests] == ["/v1", "/v2"]


def test_the_agents_model_comes_before_the_runners_and_that_before_the_environments(provider, thread_of, monkeypatch):
    provider.will("a", "b", "c")
    monkeypatch.setenv("RATOON_MODEL", f"{provider.url}#environment")
    thread_of(Agent("poet", "Hi", model=f"{provider.url}#agent"), model=f"{provider.url}#runner").run()
    thread_of(Agent("poet", "Hi"), model=f"{provider.url}#runner").run()
    thread_of(Agent("poet", "Hi")).run()
    assert [request.body["model"] for request in provider.requests] == ["agent", "runner", "environment"]


@pytest.mark.parametrize(
    ("given", "named"),
    [
        (None, r"poet@1 has no model.*Runner\(model=\).*RATOON_MODEL"),
        ("openai:gpt-5", "OPENAI_API_KEY"),
        ("anthropic:small", "ANTHROPIC_API_KEY"),
        ("google:small", "GOOGLE_API_KEY"),
        ("small", "provider:name"),
        ("opneai:small", "opneai"),
        ("http://", "address"),
        ("http://127.0.0.1:port/v1", "address"),
    ],
)
def test_a_model_that_cannot_be_used_says_what_is_missing(ask, given, named):
    with pytest.raises(UsageError, match=named):
        ask(given).run("Hi")


def test_a_missing_extra_is_named(python, provider):
    source = """
        import sys
        sys.modules.update(dict.fromkeys(["openai", "anthropic", "google.genai", "mcp", "fastmcp"]))
        from ratoon import Agent, MCPServer, Runner, UsageError
        from ratoon.testing import ScriptedModel

        agents = [Agent("a", "Hi", model=model) for model in sys.argv[1:]]
        for agent in [*agents, Agent("a", "Hi", model=ScriptedModel([]), tools=[MCPServer(["server"])])]:
            try:
                Runner(agent, store="memory").run_sync()
            except UsageError as error:
                print(str(error).split("`")[-2])
    """
    done = python(source, provider.url, "ollama:x", "openai:x", "anthropic:x", "google:x")
    expected = ["openai", "openai", "openai", "anthropic", "google", "mcp"]
    assert done.stdout.split() == [f"ratoon[{extra}]" for extra in expected], done.stderr


def test_every_provider_replies_whole_and_streamed(model, provider, ask):
    provider.will("Hello there", "Hello again")
    whole, events = ask(model).run("Hi"), ask(model).events("Hi")
    assert (whole.output, whole.usage) == ("Hello there", Usage(1, 7, 3))
    assert [event.data for event in events if event.kind == "token"] == ["Hello", " again"]
    assert (events[-1].data.output, events[-1].data.usage) == ("Hello again", Usage(1, 7, 3))
    assert len(provider.requests) == 2


@pytest.mark.parametrize("cleanly", [False, True])
def test_a_stream_cut_short_is_never_the_reply(model, provider, ask, ledger, cleanly):
    provider.will(Cut("Truncated reply", cleanly), "Whole reply")
    assert ask(model, retry_config=QUICK, mode="single_turn").events("Hi")[-1].data.output == "Whole reply"
    assert len(provider.requests) == 2
    assert "Truncated" not in ledger()


@pytest.mark.parametrize("status", [429, 500])
def test_passing_errors_are_retried_in_one_layer(model, provider, ask, status):
    provider.will(*[Refusal(status)] * 4, "At last")
    thread = ask(model, retry_config=QUICK)
    with pytest.raises(NodeFailed, match=str(status)):
        thread.run("Hi")
    assert len(provider.requests) == 3
    assert thread.resume().output == "At last"
    assert len(provider.requests) == 5


def test_an_agent_without_a_retry_config_tries_five_times(provider, ask, monkeypatch):
    monkeypatch.setattr("random.uniform", lambda low, high: 0)
    with pytest.raises(NodeFailed, match="500"):
        ask(provider.will(*[Refusal(500)] * 20)).run("Hi")
    assert len(provider.requests) == 5


def test_a_retry_waits_as_long_as_the_provider_asks(model, provider, ask):
    provider.will(Refusal(429, {"Retry-After": "1"}), "Hello")
    assert ask(model, retry_config=QUICK).run("Hi").output == "Hello"
    first, second = provider.requests
    assert second.at - first.at >= 1


@pytest.mark.parametrize("status", [400, 401])
@pytest.mark.parametrize("retry_config", [None, QUICK])
def test_refusals_are_not_retried(provider, ask, status, retry_config):
    with pytest.raises(NodeFailed, match=str(status)):
        ask(provider.will(Refusal(status), "Hello"), retry_config=retry_config).run("Hi")
    assert len(provider.requests) == 1


def test_an_error_that_quotes_the_key_keeps_its_class(provider, ask, monkeypatch):
    monkeypatch.setenv("RATOON_MODEL_KEY", KEY)
    only = RetryConfig(initial_delay=0, exceptions=["ModelRateLimitError"])
    with pytest.raises(NodeFailed) as raised:
        ask(provider.will(Refusal(429), Refusal(401)), retry_config=only).run("Hi")
    assert raised.value.__cause__.status_code == 401
    assert KEY not in repr(raised.value.__cause__) + str(raised.value.__cause__.body)


def test_a_key_that_the_provider_quotes_stays_out_of_the_ledger(model, provider, ask, ledger):
    provider.will(Refusal(500), Refusal(401), "Hello")
    thread = ask(model, retry_config=QUICK)
    with pytest.raises(NodeFailed, match="Refused") as raised:
        thread.run("Hi")
    thread.resume()
    assert KEY in str(provider.requests[0].headers)
    assert "Refused" in ledger()
    assert KEY not in ledger() + str(raised.value)


@pytest.mark.parametrize(
    "address", ["http://me:{key}@{host}/v1", "http://{key}@{host}/v1", "http://{host}/v1?key={key}"]
)
def test_a_key_in_the_address_stays_out_of_the_ledger(provider, ask, ledger, address):
    provider.will(Refusal(401, message=f"Refused {KEY}."), "Hello")
    thread = ask(address.format(key=KEY, host=provider.host))
    with pytest.raises(NodeFailed, match="Refused"):
        thread.run("Hi")
    assert thread.resume().output == "Hello"
    for form in (KEY, *(base64.b64encode(pair.encode()).decode() for pair in (f"me:{KEY}", f"{KEY}:"))):
        assert form not in ledger()


def test_keys_given_to_model_objects_stay_out_of_the_ledger(provider, ask, ledger):
    first = OpenAIChatModel("small", provider=OpenAIProvider(base_url=provider.url, api_key=KEY + "-first"))
    second = GoogleModel("small", provider=GoogleProvider(base_url=f"http://{provider.host}", api_key=KEY + "-second"))
    provider.will(Refusal(500), Refusal(401), Refusal(401), Refusal(401))
    with pytest.raises(NodeFailed):
        ask(FallbackModel(first, second), retry_config=QUICK).run("Hi")
    assert len(provider.requests) == 4
    assert "Refused" in ledger() and KEY not in ledger()


def test_openais_credentials_are_not_sent_to_another_address(provider, ask, monkeypatch):
    for name in ("OPENAI_API_KEY", "OPENAI_ADMIN_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(name, KEY)
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"X-Gateway: {KEY}\nauthorization: Bearer {KEY}")
    ask(provider.will("Hello")).run("Hi")
    monkeypatch.setenv("RATOON_MODEL_KEY", "for-this-server")
    ask(provider.will("Hello")).run("Hi")
    assert KEY not in str(provider.requests)
    assert provider.requests[1].headers["authorization"] == "Bearer for-this-server"


def test_an_output_schema_goes_as_the_response_format_with_no_tools(provider, ask):
    class Grade(BaseModel):
        score: int

    result = ask(provider.will('{"score": "high"}', '{"score": 4}'), output_schema=Grade).run("Hi")
    assert (result.output, result.usage) == (Grade(score=4), Usage(2, 14, 6))
    for request in provider.requests:
        assert "tools" not in request.body
        assert request.body["response_format"]["json_schema"]["schema"]["required"] == ["score"]


def test_a_streamed_tool_call_runs(provider, ask):
    def double(number: int):
        return 2 * number

    events = ask(provider.will(Call("double", {"number": 4}), "Eight"), tools=[double]).events("Hi")
    assert events[-1].data.output == "Eight"
    assert provider.requests[1].body["messages"][-1]["content"] == "8"


def test_a_kill_in_a_tool_loop_repeats_nothing_that_finished(provider, python):
    source = """
        import os, signal, sys
        from ratoon import Agent, Runner

        def step(number: int):
            print("step", number, flush=True)
            if number == 2 and sys.argv[2] == "first":
                os.kill(os.getpid(), signal.SIGKILL)
            return number

        runner = Runner(Agent("a", "Work.", model=sys.argv[1], tools=[step]), store="ledger.db")
        done = runner.run_sync(thread_id="t") if sys.argv[2] == "first" else runner.resume_sync("t")
        print(done.output, done.usage.requests)
    """
    model = provider.will(Call("step", {"number": 1}), Call("step", {"number": 2}), "Done")
    killed = python(source, model, "first")
    assert (killed.returncode, killed.stdout) == (-signal.SIGKILL, "step 1\nstep 2\n")
    assert python(source, model, "second").stdout == "step 2\nDone 3\n"
    _, before, after = (request.body["messages"] for request in provider.requests)
    assert after[: len(before)] == before


def test_a_program_with_several_loops_is_quiet_and_reaches_only_its_provider(provider, python):
    source = """
        import gc, json, sys
        reached = set()

        def watch(event, arguments):
            if event == "socket.connect":
                reached.add("%s:%s" % arguments[1][:2])
            elif event == "socket.getaddrinfo":
                reached.add("%s:%s" % arguments[:2])

        sys.addaudithook(watch)
        from ratoon import Agent, Runner
        assert not {"pydantic", "pydantic_ai"} & sys.modules.keys()
        import pydantic_ai

        outputs = []
        for agent in (Agent("ours", "Hi"), pydantic_ai.Agent(name="theirs")):
            runner = Runner(agent, model=sys.argv[1], store="memory")
            outputs += [runner.run_sync("Hi").output, runner.run_sync("Hi").output]
        gc.collect()
        print(json.dumps([outputs, sorted(reached)]))
    """
    done = python(source, provider.will("a", "b", "c", "d"))
    assert done.stderr == ""
    assert json.loads(done.stdout) == [["a", "b", "c", "d"], [provider.host]]


def test_openai_means_the_responses_api_at_any_address(sdks, provider, ask):
    provider.will(Refusal(404))
    with pytest.raises(NodeFailed, match="write 'openai-chat:small'"):
        ask("openai:small").run("Hi")
    assert provider.requests[0].path == "/v1/responses"


@pytest.mark.parametrize("settings", [{}, {"thinking": True}])
@pytest.mark.parametrize("schema", [dict[str, int], dict, create_model("Counts", kettle=dict[str, int] | int)])
def test_a_mapping_is_not_sent_to_claude_as_a_grammar(sdks, provider, ask, schema, settings):
    provider.will(Call("final_result", {"kettle": 3}))
    output = ask("anthropic:claude-sonnet-4-5", output_schema=schema, model_settings=settings).run("Hi").output
    body = provider.requests[0].body
    assert (dict(output), "output_config" in body, "strict" in body["tools"][0]) == ({"kettle": 3}, False, False)


def test_claude_gets_a_grammar_only_for_a_schema_that_it_takes(sdks, provider, ask):
    class Tree(BaseModel):
        branches: "list[Tree]"

    provider.will('{"score": 4}', Call("final_result", {"response": {"branches": []}}))
    for schema in (create_model("Grade", score=int), Tree):
        assert isinstance(ask("anthropic:claude-sonnet-4-5", output_schema=schema).run("Hi").output, schema)
    assert ["output_config" in request.body for request in provider.requests] == [True, False]


@pytest.mark.parametrize("title", ["Évaluation", "评分", "Page[" + "Long" * 20 + "]"])
def test_a_schema_goes_under_a_name_that_providers_allow(provider, ask, title):
    ask(provider.will('{"score": 4}'), output_schema=create_model(title, score=int)).run("Hi")
    assert re.fullmatch(r"[A-Za-z0-9_-]{1,64}", provider.requests[0].body["response_format"]["json_schema"]["name"])


@pytest.mark.parametrize("kind", ["openai", "anthropic", "google"])
def test_ones_own_client_serves_one_run_sync_after_another(provider, desk, kind):
    if kind == "openai":
        client = AsyncOpenAI(base_url=provider.url, api_key=KEY)
        model = OpenAIChatModel("small", provider=OpenAIProvider(openai_client=client))
    elif kind == "google":
        client = genai.Client(api_key=KEY, http_options={"base_url": f"http://{provider.host}"})
        model = GoogleModel("small", provider=GoogleProvider(client=client))
    else:
        client = AsyncAnthropic(base_url=f"http://{provider.host}", api_key=KEY)
        model = AnthropicModel("small", provider=AnthropicProvider(anthropic_client=client))
    provider.will("One", "Two", "Three")
    runner = Runner(desk(retry_config=RetryConfig(max_attempts=1)), store="memory", model=model)
    assert [runner.run_sync("Hi").output for _ in range(3)] == ["One", "Two", "Three"]
