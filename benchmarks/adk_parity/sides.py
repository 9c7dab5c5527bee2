"""One workflow, run to its end on each library. No model is reached: a function stands in for it."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

from google.adk import Runner as AdkRunner
from google.adk.models import BaseLlm, LlmResponse
from google.adk.sessions import InMemorySessionService
from google.genai import types
from pydantic import BaseModel

import ratoon
from ratoon.testing import ScriptedModel, ToolCall

_MODULES = ("google.adk", "google.adk.workflow", "google.adk.events", "google.adk.tools")
_NAMES = (
    "Agent", "BaseNode", "Context", "DEFAULT_ROUTE", "Edge", "Event", "FunctionNode", "FunctionTool", "JoinNode",
    "RequestInput", "RetryConfig", "START", "Workflow", "node",
)  # fmt: skip
ADK = SimpleNamespace(
    **{
        name: next(getattr(m, name) for m in map(importlib.import_module, _MODULES) if hasattr(m, name))
        for name in _NAMES
    }
)
RATOON = SimpleNamespace(**{name: getattr(ratoon, name) for name in _NAMES})
Reply = Callable[[str, str], Any]
"""Given a model's instruction and its latest message, the text or the `ToolCall` that it answers with."""


def echo(instruction: str, prompt: str) -> str:
    return f"<{prompt}>"


@dataclass
class Script:
    """All that comes from outside."""

    text: str = "go"
    state: dict[str, Any] = field(default_factory=dict)
    answers: list[Any] = field(default_factory=list)
    reply: Reply = echo


def plain(value: Any) -> Any:
    """ADK dumps the models that ratoon passes on, so both are compared as data."""
    if isinstance(value, types.Content):
        return {"Content": plain(value.parts)}
    if isinstance(value, types.Part):
        return value.text or "<data>"
    if isinstance(value, BaseModel):
        value = value.model_dump()
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, list) else value


def _observed(lib: Any, root: Any, seen: dict[str, Any]) -> Any:
    """ADK reports no output for a whole run, so a node after the workflow notes it."""

    def note(node_input: Any) -> None:
        seen["output"] = plain(node_input)

    return lib.Workflow(name="observed", edges=[("START", root, note)])


async def on_ratoon(root: Any, script: Script) -> dict[str, Any]:
    seen: dict[str, Any] = {"messages": []}
    model = ScriptedModel(iter(lambda: lambda asked: script.reply(asked.instruction or "", asked.prompt), None))
    async with ratoon.Runner(_observed(RATOON, root, seen), store="memory", model=model) as runner:
        events, answers = runner.stream(script.text, thread_id="t", state=script.state), list(script.answers)
        while True:
            async for event in events:
                if event.kind == "message":
                    parts = plain(getattr(event.data, "parts", event.data))
                    seen["messages"].append("".join(parts) if isinstance(parts, list) else parts)
            if not (result := event.data).questions:
                return seen | {"state": plain(result.state)}
            events = runner.stream_resume("t", {result.questions[0].id: answers.pop(0)})


class _Model(BaseLlm):
    reply: Any

    async def generate_content_async(self, llm_request: Any, stream: bool = False) -> Any:
        last = llm_request.contents[-1].parts if llm_request.contents else []
        prompt = "".join(part.text or str(part.function_response.response) for part in last)
        said = self.reply(str(llm_request.config.system_instruction), prompt)
        if isinstance(said, ToolCall):
            part = types.Part.from_function_call(name=said.name, args=said.args)
        else:
            part = types.Part(text=said)
        yield LlmResponse(content=types.Content(role="model", parts=[part]), finish_reason="STOP")


async def on_adk(root: Any, script: Script) -> dict[str, Any]:
    seen: dict[str, Any] = {"messages": []}
    ADK.Agent.set_default_model(_Model(model="scripted", reply=script.reply))
    sessions, who = InMemorySessionService(), {"user_id": "u", "session_id": "t"}
    runner = AdkRunner(node=_observed(ADK, root, seen), app_name="parity", session_service=sessions)
    await sessions.create_session(app_name="parity", state=script.state, **who)
    part, answers, asked = types.Part(text=script.text), list(script.answers), []
    while True:
        async for event in runner.run_async(new_message=types.Content(role="user", parts=[part]), **who):
            if new := [call.id for call in event.get_function_calls() if call.name == "adk_request_input"]:
                asked += [each for each in new if each not in asked]
            elif event.content and not (event.partial or event.finish_reason or event.get_function_responses()):
                seen["messages"].append("".join(plain(event.content.parts)))
        if not asked:
            return seen | {"state": plain((await sessions.get_session(app_name="parity", **who)).state)}
        answer = answer if isinstance(answer := answers.pop(0), dict) else {"result": answer}
        part = types.Part(
            function_response=types.FunctionResponse(id=asked.pop(0), name="adk_request_input", response=answer)
        )


async def outcomes(build: Callable[[Any], Any], script: Script) -> list[dict[str, Any]]:
    """ADK's and then ratoon's, without what is empty. A workflow that fails has only the class of its error."""
    both = []
    for lib, run in (ADK, on_adk), (RATOON, on_ratoon):
        try:
            seen = await run(build(lib), script)
        except Exception as error:
            seen = {"error": type(error).__name__}
        both.append({key: value for key, value in seen.items() if value not in ([], {}) or key == "output"})
    return both
