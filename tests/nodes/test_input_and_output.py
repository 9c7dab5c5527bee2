"""What a node takes and gives: `input_schema`, `output_schema`, and annotations that are models."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

import pytest
from google.genai.types import Content, Part
from pydantic import AfterValidator, BaseModel, Field

from ratoon import (
    Agent,
    BaseNode,
    CachePolicy,
    Event,
    JoinNode,
    NodeFailed,
    RequestInput,
    RetryConfig,
    Runner,
    SubgraphNode,
    UsageError,
    Workflow,
    node,
)
from ratoon.cli.parsing.values import input_value
from ratoon.server.describing import described
from ratoon.testing import ScriptedModel, ToolCall


class Order(BaseModel):
    count: int


class Parcel(BaseModel):
    count: int
    carrier: str = "post"
    code: str = Field("none", exclude=True)


class Label(BaseModel):
    items: int = Field(alias="count")
    code: str = "missing"


class Settings(BaseModel):
    colour: str = "red"


@dataclass
class Box:
    count: int


def echo(node_input):
    return node_input


class Echo(BaseNode):
    async def run(self, ctx, node_input):
        return node_input


KINDS = {
    "function": lambda **options: node(echo, **options),
    "subclass": lambda **options: Echo("echo", **options),
    "workflow": lambda **options: Workflow("flow", [("START", echo)], **options),
    "subgraph": lambda **options: SubgraphNode(Workflow("flow", [("START", echo)]), **options),
    "copy": lambda **options: node(Workflow("flow", [("START", echo)]), **options),
}


def output(root, given=None, **options):
    return Runner(root, store=":memory:", **options).run_sync(given).output


def line(*nodes, **options):
    return Workflow("line", [("START", *nodes)], **options)


@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_node_converts_by_its_schemas(kind):
    for option, error in ("input_schema", UsageError), ("output_schema", NodeFailed):
        made = KINDS[kind](**{option: Order})
        assert getattr(made, option) is Order
        assert output(made, {"count": "2"}) == Order(count=2)
        with pytest.raises(error, match="count: Field required"):
            output(line(lambda: {"wrong": 1}, made))


def test_an_unfit_input_starts_no_thread():
    runner = Runner(line(echo, input_schema=Order), store=":memory:")
    with pytest.raises(UsageError, match="input_schema"):
        runner.run_sync({"count": "many"}, thread_id="t")
    assert runner.run_sync('{"count": 3}', thread_id="t").output == Order(count=3)


def test_a_schema_is_a_type():
    with pytest.raises(UsageError, match="is a type"):
        node(echo, input_schema={"type": "object"})


def test_an_input_is_converted_once_however_often_the_node_runs(thread_of):
    seen = []

    @node(
        input_schema=Annotated[int, AfterValidator(lambda n: n * 2)],
        rerun_on_resume=True,
        retry_config=RetryConfig(initial_delay=0),
    )
    async def work(ctx, node_input):
        seen.append(node_input)
        if len(seen) == 1:
            raise OSError
        return await ctx.ask("Go on?")

    thread = thread_of(work)
    thread.run(2)
    assert thread.answer("yes").output == "yes"
    assert seen == [4, 4, 4]


def test_a_node_with_a_schema_is_cached():
    seen = []
    work = node(lambda node_input: seen.append(1) or {"count": 1}, name="work", cache=CachePolicy(key="shared"))
    runner = Runner(node(work, input_schema=int, output_schema=Order), store=":memory:")
    assert [runner.run_sync("1").output for _ in range(2)] == [Order(count=1)] * 2
    assert seen == [1]


def test_a_fallback_and_a_delegate_are_converted_too():
    assert output(node(echo, output_schema=Order, on_error=lambda error: {"count": "0"}), "junk") == Order(count=0)

    @node(rerun_on_resume=True)
    async def parent(ctx) -> Order:
        await ctx.run_node(echo, {"count": "5"}, use_as_output=True)

    assert output(parent) == Order(count=5)


def test_a_joins_input_schema_is_for_each_branch():
    left, right = node(lambda: {"count": "1"}, name="left"), node(lambda: Parcel(count=2), name="right")
    joined = output(line((left, right), JoinNode("both", input_schema=Order)))
    assert joined == {"left": Order(count=1), "right": Order(count=2)}


def test_a_workers_schemas_are_for_each_item_and_one_item_is_a_list_of_one():
    worker = node(echo, parallel_worker=True, input_schema=Order)
    assert output(worker, [{"count": "1"}, {"count": 2}]) == [Order(count=1), Order(count=2)]
    assert output(worker, {"count": 1}) == [Order(count=1)]
    assert output(node(echo, parallel_worker=True), "word") == ["word"]
    with pytest.raises(UsageError, match="its input is a list"):
        output(worker, {1, 2})


def test_an_input_schema_reaches_the_command_line_the_form_and_a_model():
    flow = line(echo, input_schema=Order)
    assert input_value(flow, '{"count": 4}') == Order(count=4)
    assert described(flow)["needs_input"] and described(flow)["input_schema"] == Order.model_json_schema()
    model = ScriptedModel([ToolCall("line", {"count": 4}), "done"])
    assert output(Agent("clerk", tools=[flow]), "four", model=model) == "done"


@pytest.mark.parametrize("body", [lambda node_input: node_input.count, lambda count: count, lambda ctx: 4])
def test_a_function_with_an_input_schema_is_a_tool_however_it_takes_its_input(body):
    model = ScriptedModel([ToolCall("order", {"count": 4}), lambda request: request.prompt])
    clerk = Agent("clerk", tools=[node(body, name="order", input_schema=Order)])
    assert output(clerk, "four", model=model) == "4"


def test_a_return_annotation_that_is_a_model_converts():
    def returns() -> Order:
        return {"count": "1"}

    def later() -> "Order | RequestInput | None":
        return Event(output=Parcel(count=1))

    def yields() -> Iterator[Order]:
        yield Event(message="working")
        yield Box(1)

    assert [output(each) for each in (returns, later, yields)] == [Order(count=1)] * 3


def test_other_return_annotations_and_no_output_are_left_alone():
    def number() -> int:
        return "one"

    def either() -> Order | str:
        return "none"

    def nothing() -> Order:
        return Event(state={"done": True})

    def unknown() -> "Elsewhere":  # noqa: F821
        return 1

    assert [output(each) for each in (number, either, nothing, unknown)] == ["one", "none", None, 1]


def test_an_unfit_output_is_retried():
    replies = [{"count": 1}, {"count": "many"}]

    @node(retry_config=RetryConfig(initial_delay=0))
    def fetch() -> Order:
        return replies.pop()

    assert output(fetch) == Order(count=1)


@pytest.mark.parametrize(
    ("hint", "given", "taken"),
    [
        (dict, Parcel(count=1, code="secret"), {"count": 1, "carrier": "post"}),
        (list[dict[str, int]], [Order(count=1), Box(2)], [{"count": 1}, {"count": 2}]),
        (Order, Parcel(count=1), Order(count=1)),
        (Label, Parcel(count=1, code="x"), Label(count=1, code="x")),
        (dict[str, Box], {"a": Order(count=1)}, {"a": Box(1)}),
        (Order | dict, Order(count=1), Order(count=1)),
        (Order, '{"count": 1}', Order(count=1)),
        (str | Order, '{"count": 1}', '{"count": 1}'),
    ],
)
def test_a_model_fits_a_dict_or_a_class_with_its_fields(hint, given, taken):
    def take(node_input: hint):
        assert node_input == taken
        return True

    assert output(take, given)


def test_a_model_in_state_fits_a_dict_parameter_and_stays_a_model():
    def take(order: dict):
        return order["count"]

    result = Runner(take, store=":memory:").run_sync(state={"order": Order(count=1)})
    assert (result.output, result.state) == (1, {"order": Order(count=1)})


def test_a_content_is_text_as_an_input_and_a_message_as_a_result(chain):
    def shout(node_input: str):
        return Content(parts=[Part(text=node_input.upper())])

    events = chain(shout).events(Content(parts=[Part(text="h"), Part(text="i")]))
    assert [event.data.parts[0].text for event in events if event.kind == "message"] == ["HI"]
    assert events[-1].data.output is None
    with pytest.raises(UsageError, match="is no str"):
        output(shout, Content(parts=[Part.from_bytes(data=b"1", mime_type="image/png")]))


def test_a_join_has_the_workflows_input_under_adks_name():
    join = JoinNode("join")
    assert output(Workflow("w", [("START", join), ("START", echo, join)]), 1) == {"__START__": 1, "echo": 1}


def test_a_model_does_not_fit_an_unrelated_one_whose_fields_have_defaults():
    def take(node_input: Settings):
        return node_input

    with pytest.raises(UsageError, match="is no Settings"):
        output(take, Order(count=1))
