"""A tool's confirmation, answered over HTTP."""

import pytest
from fastapi.testclient import TestClient

from ratoon import Agent, FunctionTool
from ratoon.server import create_app
from ratoon.testing import ScriptedModel, ToolCall


def pay(dollars: int):
    return f"Paid {dollars}."


@pytest.mark.parametrize(
    ("answer", "told"),
    [({"approved": True, "arguments": {"dollars": 20}}, "Paid 20."), ({"approved": False, "reason": "Late."}, "Late.")],
)
def test_a_confirmation_can_be_edited_or_refused_with_a_reason(answer, told):
    model = ScriptedModel([ToolCall("pay", {"dollars": 90}), "Done."])
    desk = Agent("desk", model=model, tools=[FunctionTool(pay, require_confirmation=True)])
    with TestClient(create_app(desk, store="memory", token="t"), headers={"Authorization": "Bearer t"}) as client:
        [question] = client.post("/api/threads?wait=30", json={"thread_id": "t", "input": "Pay."}).json()["questions"]

        def answered(value):
            return client.post("/api/threads/t/answers?wait=30", json={"answers": {question["id"]: value}})

        assert answered({"approved": True, "arguments": {"dollars": "all"}}).status_code == 422
        assert answered(answer).json()["output"] == "Done."
    assert told in model.requests[1].prompt
