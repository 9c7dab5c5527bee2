"""A workflow's `input_schema` is what a model fills, whatever its first function takes."""

import pytest
from pydantic import BaseModel

from ratoon import Agent, Runner, Workflow, node
from ratoon.testing import ScriptedModel, ToolCall


class Trip(BaseModel):
    city: str
    days: int = 3


def only_context(ctx):
    return "begun"


def by_name(days):
    return f"{days} days"


@pytest.mark.parametrize(("first", "output"), [(only_context, "begun"), (by_name, "3 days")])
def test_the_model_fills_the_schema(first, output):
    plan = Workflow("plan", [("START", first)], input_schema=Trip)
    model = ScriptedModel([ToolCall("plan", {"city": "Oslo"}), lambda asked: asked.prompt])
    assert Runner(Agent("desk", "Plan.", tools=[plan]), store="memory", model=model).run_sync("Go").output == output


def test_json_text_fills_parameters_that_come_from_the_input():
    step = node(by_name, parameter_binding="node_input")
    assert Runner(step, store="memory").run_sync('{"days": 2}').output == "2 days"
