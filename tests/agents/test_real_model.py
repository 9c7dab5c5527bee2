"""Against a real model. It may be tiny, so these check the shape of its replies and not their wit."""

import asyncio
import json
import os
import runpy
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Literal

import pytest
from pydantic import BaseModel

from ratoon import Agent, NodeFailed, Runner, Workflow, node
from ratoon.testing import ScriptedModel, ToolCall, check_export, rerun

URL = os.environ.get("RATOON_TEST_MODEL_URL")
pytestmark = [pytest.mark.real_model, pytest.mark.skipif(not URL, reason="RATOON_TEST_MODEL_URL is not set")]


class Verdict(BaseModel):
    mood: Literal["happy", "sad"]
    sure: bool


@pytest.fixture
def store(tmp_path):
    return str(tmp_path / "ledger.db")


def agent(max_tokens=300, **options):
    settings = {"max_tokens": max_tokens, "temperature": 0}
    return Agent("writer", "Answer in one sentence.", model=URL, model_settings=settings, **options)


def test_a_reply_is_text_and_its_tokens_are_counted(thread_of):
    result = thread_of(agent()).run("What is the capital of France?")
    assert "Paris" in result.output
    assert result.usage.requests == 1 and result.usage.input_tokens > 0 and 0 < result.usage.output_tokens <= 300


def test_streamed_tokens_add_up_to_the_reply(thread_of):
    events = thread_of(agent()).events("What is the capital of Italy?")
    tokens, result = [event.data for event in events if event.kind == "token"], events[-1].data
    assert len(tokens) > 1
    assert "".join(tokens) == result.output
    assert result.usage.output_tokens > 1


def test_a_reply_that_is_cut_off_fails_the_agent(thread_of):
    with pytest.raises(NodeFailed, match="max_tokens=2"):
        thread_of(agent(2)).run("Describe the sea.")


def test_the_output_fits_its_schema(thread_of):
    assert isinstance(thread_of(agent(output_schema=Verdict)).run("I won! What is my mood?").output, Verdict)


def test_a_resume_makes_no_second_request(thread_of, provider):
    writer = agent()

    @node(rerun_on_resume=True)
    async def review(ctx):
        draft = await ctx.run_node(writer, "What is the capital of Spain?")
        return draft if await ctx.ask("Send it?", payload=draft) else None

    thread = thread_of(review)
    (question,) = thread.run().questions
    writer.model = provider.will()  # It would see a second request.
    done = thread.answer(True)
    assert done.output == question.payload
    assert done.usage.requests == 1
    assert provider.requests == []


@pytest.mark.parametrize("options", [{}, {"output_schema": Verdict}], ids=["text", "schema"])
def test_a_rerun_sends_its_requests_and_an_export_sends_none(options, store, tmp_path, monkeypatch):
    """Nothing here rests on what the model says."""
    sent = []

    def send(node_input):
        sent.append(node_input)

    def flow(instruction):
        writer = Agent("writer", instruction, model_settings={"max_tokens": 1000, "temperature": 0}, **options)
        return Workflow("flow", [("START", send), ("START", writer, node(lambda node_input: None, name="post"))])

    monkeypatch.delenv("RATOON_MODEL", raising=False)
    with suppress(NodeFailed):  # It may ramble past its limit.
        Runner(flow("Answer in one word."), store=store, model=URL).run_sync("Is snow cold?", thread_id="t")
    result = asyncio.run(rerun(flow("Answer in two words."), "t", store=store, model=URL))
    assert result.usage.requests >= 1 and result.usage.output_tokens > 0 and result.turns[0].new.seconds > 0
    assert [each.name for each in result.unrecorded] in ([], ["post"])
    path = tmp_path / "t.json"
    subprocess.run([sys.executable, "-m", "ratoon", "export", "t", "--store", store, "-o", path], check=True)
    assert check_export(flow("Answer in one word."), path).usage.requests == 0
    assert sent == ["Is snow cold?"]


def test_eval_tries_the_model_on_a_thread_of_the_support_desk(store, tmp_path):
    app = str(Path(__file__).parents[2] / "examples/support.py")
    model = ScriptedModel([ToolCall("lookup", {"order": 1001}), "It was delivered."])
    runner = Runner(runpy.run_path(app)["desk"], store=store, model=model)
    runner.run_sync("Where is order 1001?", thread_id="t", state={"customer": "c-1"})
    command = [sys.executable, "-m", "ratoon", "eval", app, "--store", store, "--model", URL, "--json"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    report = json.loads(done.stdout)
    (turn,) = report["threads"][0]["turns"]
    assert done.returncode == (turn["new"]["status"] == "failed"), done.stderr
    assert turn["old"]["output"] == "It was delivered." and turn["new"]["usage"]["output_tokens"] > 0
    assert runner.resume_sync("t").output == "It was delivered."
