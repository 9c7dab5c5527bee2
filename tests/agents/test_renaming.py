"""A pydantic-ai agent's tools and schemas reach a provider under names that it accepts."""

import json
import re

import pydantic_ai
import pytest
from provider import Call
from pydantic import create_model
from pydantic_ai.settings import ToolOrOutput

from ratoon import Runner

ACCEPTED = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")


def names_in(request):
    return re.findall(r'"name": "(.*?)"', json.dumps(request.body))


def tool(name, **options):
    return pydantic_ai.Tool(lambda: f"I am {name}", name=name, **options)


def test_tools_go_under_accepted_names_and_the_right_one_runs_after_a_pause(provider, model):
    def call(index):
        return lambda request: Call(names_in(provider.requests[0])[index])

    provider.will(call(0), call(1), call(2), "Done")
    agent = pydantic_ai.Agent(name="desk", tools=[tool("2fa", requires_approval=True), tool("a.b"), tool("a_b")])
    runner = Runner(agent, store="memory", model=model)
    paused = runner.run_sync("Go")
    assert "tool 2fa" in paused.questions[0].message
    assert runner.resume_sync(paused.thread_id, {paused.questions[0].id: True}).output == "Done"
    assert all(ACCEPTED.fullmatch(name) for request in provider.requests for name in names_in(request))
    assert re.findall(r"I am ([\w.]+)", json.dumps(provider.requests[3].body)) == ["2fa", "a.b", "a_b"]


def test_an_earlier_call_of_a_tool_that_is_gone_has_an_accepted_name(provider):
    model = provider.will(Call("_2fa"), "Done", "Still done")
    runner = Runner(pydantic_ai.Agent(name="desk", tools=[tool("2fa")]), store="memory", model=model)
    runner.run_sync("Go", thread_id="t")
    Runner(pydantic_ai.Agent(name="desk"), store=runner.store, model=model).run_sync("Again", thread_id="t")
    assert names_in(provider.requests[2]) == ["_2fa"]


def test_a_choice_of_tools_follows_their_names(provider):
    settings = {"tool_choice": ToolOrOutput(["2fa"])}
    agent = pydantic_ai.Agent(name="desk", tools=[tool("2fa"), tool("other")], model_settings=settings)
    Runner(agent, store="memory", model=provider.will("Done")).run_sync("Go")
    assert re.findall(r"\w*2fa|other", json.dumps(provider.requests[0].body["tool_choice"])) == ["_2fa"]


@pytest.mark.parametrize("kind", [pydantic_ai.NativeOutput, pydantic_ai.ToolOutput])
def test_an_output_goes_under_an_accepted_name(sdks, provider, kind):
    def answer(request):
        return Call(names_in(request)[0], {"score": 4}) if "tools" in request.body else '{"score": 4}'

    provider.will(answer)
    agent = pydantic_ai.Agent(name="desk", output_type=kind(create_model("Grade", score=int), name="Évaluation"))
    assert Runner(agent, store="memory", model="openai-chat:small").run_sync("Go").output.score == 4
    assert ACCEPTED.fullmatch(names_in(provider.requests[0])[0])
