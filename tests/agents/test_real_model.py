"""Against a real model. It may be tiny, so these check the shape of its replies and not their wit."""

import os
from typing import Literal

import pytest
from pydantic import BaseModel

from ratoon import Agent, NodeFailed, node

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
