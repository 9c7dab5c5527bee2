"""A thread is paused by one version of a program, and checked and resumed by the next, in another process."""

import subprocess
import sys

import pytest
from preloading import COMMAND

pytestmark = pytest.mark.preloaded(*COMMAND)

APP = """
import asyncio, operator, sys
from dataclasses import dataclass, field
from typing import Annotated
from uuid import UUID, uuid4
from pydantic import *
from ratoon import *
from ratoon.client.checking import check_threads

{classes}

def load():
    print("loaded")
    return Order(qty="3")

def use(node_input=None, order=None, orders=None):
    print("used")

def approve():
    return RequestInput("Go?")

{flow}

async def main():
    async with Runner(flow, store="s.db") as runner:
        if sys.argv[1] == "run":
            result = await runner.run(thread_id="t")
        elif sys.argv[1] == "check":
            return [each.problem async for each in check_threads(runner)]
        else:
            questions = (await runner.get("t")).questions
            result = await runner.resume("t", {{each.id: eval(sys.argv[1]) for each in questions}})
        return result.output or result.status
print(asyncio.run(main()))
"""
ORDER = "class Order(BaseModel): qty: str; off: int = 0"


@pytest.fixture
def app(tmp_path):
    def run(classes, flow, command="True"):
        (tmp_path / "app.py").write_text(APP.format(classes=classes, flow=flow))
        done = subprocess.run([sys.executable, "-B", "app.py", command], cwd=tmp_path, capture_output=True, text=True)
        return (done.stdout + done.stderr[-2000:]).strip()

    return run


PARENT = """
class State(BaseModel):
    order: object = None
    orders: Annotated[list, operator.add] = []

@node(rerun_on_resume=True)
async def body(ctx):
    order = await ctx.run_node(load)
    await ctx.run_node(use, [Order(qty="1")], run_id="own")
    for question in ("First?", "Second?"):
        await ctx.run_node(use, order)
        for value in (order, [order] * 4, [order] * 50, [Order(qty=str(n)) for n in range(50)]):
            ctx.state["order"] = value
            ctx.state["orders"] = [order]
            await ctx.run_node(use)
        await ctx.ask(question, payload=order)
    return order.qty
flow = Workflow("flow", [("START", body)], state_schema=State)
"""


@pytest.mark.parametrize(
    ("old", "more"),
    [
        (ORDER, "note: str = 'none'; _seen: int = 0"),
        (ORDER, "id: UUID = Field(default_factory=uuid4)"),
        ("@dataclass\nclass Order: qty: str", "id: UUID = field(default_factory=uuid4)"),
    ],
)
def test_a_new_field_repeats_no_call_and_no_question(app, old, more):
    flow = PARENT if "UUID" not in more else PARENT.replace(", [Order(qty=str(n)) for n in range(50)]", "")
    app(old, flow, "run")
    assert app(f"{old}; {more}", flow, "check") == "[None]"
    assert app(f"{old}; {more}", flow).split() == ["used"] * (4 if "UUID" in more else 5) + ["paused"]
    assert app(f"{old}; {more}", flow) == "3"


@pytest.mark.parametrize(
    "flow",
    [
        PARENT,
        "flow = Workflow('w', [('START', (load, approve), JoinNode(name='j'), use)])",
        "def keep(ctx): ctx.state['order'] = load()\nflow = Workflow('w', [('START', keep, approve, use)])",
        "def fail(node_input): 1 / 0\nflow = Workflow('w', [('START', load, fail)])",
        "@node(rerun_on_resume=True)\nasync def flow(ctx): await ctx.run_node(load); 1 / 0",
    ],
    ids=["parent", "join", "state", "failed step", "failed parent"],
)
def test_a_check_finds_a_field_that_a_resume_would_drop(app, flow):
    app(ORDER, flow, "run")
    assert "Order has the field 'off'" in app("class Order(BaseModel): qty: str", flow, "check")


def test_a_check_passes_over_a_value_that_no_resume_reads(app):
    flow = "flow = Workflow('w', [('START', load, use, approve)])"
    app(ORDER, flow, "run")
    assert app("class Order(BaseModel): qty: str", flow, "check") == "[None]"


def test_a_new_state_key_has_its_default_in_a_paused_thread_and_in_later_turns(app):
    old = "class State(BaseModel): n: int = 0\nflow = Workflow('w', [('START', approve)], state_schema=State)"
    new = """
class State(BaseModel): n: int = 0; limit: int = 5; log: Annotated[list, operator.add] = ["begun"]
def last(ctx, limit):
    ctx.state["log"] = [limit]
    return ctx.state["log"]
flow = Workflow('w', [('START', approve, last)], state_schema=State)
"""
    app("", old, "run")
    assert app("", new) == "['begun', 5]"
    app("", new, "run")
    assert app("", new) == "['begun', 5, 5]"


def test_classes_of_one_name_are_told_apart_after_a_restart(app):
    classes = "kinds = [create_model('Extract', kind=(str, kind), n=(int, 0)) for kind in 'abc']"
    flow = """
@node(rerun_on_resume=True)
async def flow(ctx):
    made = await ctx.run_node(node(lambda: [kind() for kind in kinds], name="make"))
    made.append(await ctx.ask("Which?", response_schema=kinds[1]))
    return [(kinds.index(type(each)), each.kind) for each in made]
"""
    app(classes, flow, "run")
    assert app(classes, flow, "{'n': 1}") == "[(0, 'a'), (1, 'b'), (2, 'c'), (1, 'b')]"


def test_a_converted_value_is_the_same_input_bound_state_and_payload(app):
    flow = """
@node(rerun_on_resume=True)
async def flow(ctx):
    ctx.state["orders"] = orders = await ctx.run_node(node(lambda: [Order(qty="3", off=5)] * 50, name="many"))
    await ctx.run_node(use, orders[0])
    await ctx.ask("Go?", payload=orders[0])
    return orders[0].qty * orders[0].rebate
"""
    app(ORDER, flow, "run")
    new = "class Order(BaseModel): qty: int; rebate: int = Field(0, validation_alias=AliasChoices('rebate', 'off'))"
    assert app(new, flow) == "15"
