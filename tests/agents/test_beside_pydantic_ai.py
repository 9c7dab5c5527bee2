"""The same wire replies, played to ratoon's agent and to a bare pydantic-ai agent. Each difference is intended."""

import asyncio
from dataclasses import dataclass, field

import pydantic_ai
import pytest
from provider import Call, Refusal, Reply
from pydantic import BaseModel

from ratoon import Agent, NodeFailed, Runner
from ratoon.testing import Clock


class Grade(BaseModel):
    score: int


@dataclass
class Case:
    replies: list
    ours: tuple
    """The output or the error's class, the number of requests, and what the tool saved."""
    theirs: tuple | None = None
    why: str = ""
    output_type: type = str
    formats: tuple = field(default=("openai", "anthropic", "google"))


SAVE, FINAL = Call("save", {"text": "a"}), Call("final_result", {"score": 4})
CASES = {
    "text": Case(["Done"], ("Done", 1, [])),
    "thinking and text": Case([Reply("Done", thinking="Hm")], ("Done", 1, [])),
    "a tool call": Case([SAVE, "Done"], ("Done", 2, ["a"])),
    "an unknown tool": Case([Call("sav"), "Done"], ("Done", 2, [])),
    "unfit arguments": Case([Call("save", {"text": []}), SAVE, "Done"], ("Done", 3, ["a"])),
    "structured output": Case([FINAL], (Grade(score=4), 1, []), output_type=Grade),
    "unfit output": Case([Call("final_result", {"score": "x"}), FINAL], (Grade(score=4), 2, []), output_type=Grade),
    "empty once": Case([Reply(), "Done"], ("Done", 2, [])),
    "only thinking": Case([Reply(thinking="Hm"), "Done"], ("Done", 2, [])),
    "a paused turn": Case([Reply("So ", "suspended"), Reply("far", id="2")], ("So far", 2, []), formats=("anthropic",)),
    "a refused key": Case([Refusal(401)], ("ModelAuthenticationError", 1, [])),
    "cut off while thinking": Case([Reply("", "cut off", "Hm")], ("OutputTokenLimitExceeded", 1, [])),
    "cut-off text": Case(
        [Reply("Take no more th", "cut off")],
        ("OutputTokenLimitExceeded", 1, []),
        ("Take no more th", 1, []),
        "The next node could not tell half an answer from a whole one.",
    ),
    "a cut-off tool call": Case(
        [Reply("", "cut off", call=Call("save")), "Done"],
        ("OutputTokenLimitExceeded", 1, []),
        ("Done", 2, [""]),
        "Arguments that were cut away would get their defaults.",
    ),
    "filtered text": Case(
        [Reply("First, take", "refused")],
        ("ContentFilterError", 1, []),
        ("First, take", 1, []),
        "Providers say to discard it.",
    ),
    "text before a malformed call": Case(
        [Reply("I will save", "malformed"), "Done"],
        ("Done", 2, []),
        ("I will save", 1, []),
        "The model had not finished.",
        formats=("google",),
    ),
    "only white space": Case([" ", "Done"], ("Done", 2, []), (" ", 1, []), "It answers nothing.", formats=("google",)),
    "empty twice": Case(
        [Reply(), Reply(), "Done"],
        ("Done", 3, []),
        ("OutputRetriesExceeded", 2, []),
        "A reply is asked for again twice, not once.",
    ),
    "a server error": Case(
        [Refusal(500), "Done"],
        ("Done", 2, []),
        ("ModelServerError", 1, []),
        "ratoon retries in place of the SDK, whose own retries are off on both sides.",
    ),
}


@pytest.mark.parametrize(
    ("name", "case"),
    [pytest.param(name, case, id=f"{title}, {name}") for title, case in CASES.items() for name in case.formats],
)
def test_the_two_differ_only_as_intended(sdks, provider, name, case):
    def outcome(run):
        saved = []

        def save(text: str = ""):
            saved.append(text)
            return "saved"

        provider.replies[:], provider.requests[:] = case.replies, []
        try:
            result = run(save).output
        except Exception as error:
            result = error.error_type if isinstance(error, NodeFailed) else type(error).__name__
        return result, len(provider.requests), saved

    def ours(save):
        agent = Agent("a", "Help.", tools=[save], output_schema=case.output_type)
        return Runner(agent, store="memory", model=f"{name}:small", clock=Clock()).run_sync("Hi")

    async def theirs(save):
        options = {"tools": [save], "output_type": case.output_type, "model_settings": {"max_retries": 0}}
        async with pydantic_ai.Agent(f"{name}:small", instructions="Help.", **options) as agent:
            return await agent.run("Hi")

    pydantic_ai.BANNER_ENABLED = False
    assert outcome(ours) == case.ours
    assert outcome(lambda save: asyncio.run(theirs(save))) == (case.theirs or case.ours)
    assert bool(case.why) == bool(case.theirs)
