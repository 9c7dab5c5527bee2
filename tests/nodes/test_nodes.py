from __future__ import annotations

import asyncio
import functools
import sys
from dataclasses import dataclass
from typing import TYPE_CHECKING, NotRequired, TypedDict

import pytest
from pydantic import BaseModel

from ratoon import (
    BaseNode,
    Context,
    Event,
    FunctionNode,
    GraphError,
    NodeFailed,
    NodeOutput,
    NodeTimeoutError,
    RequestInput,
    RetryConfig,
    StreamEvent,
    UsageError,
    node,
)

if TYPE_CHECKING:
    from decimal import Decimal

AT_ONCE = RetryConfig(max_attempts=3, initial_delay=0)


class Order(BaseModel):
    count: int


class Address(TypedDict):
    number: int
    floor: NotRequired[int]


@dataclass
class Parcel:
    to: Address


@dataclass(slots=True)
class Pair:
    a: int
    b: int


def test_parameters_come_from_state_then_defaults_and_are_converted(chain):
    def read(c: Context, node_input: int, order: Order, unit: str = "kg"):
        return c.node_path, node_input, order, unit

    assert chain(read).run("7", state={"order": {"count": "2"}}).output == ("w@1/read@1", 7, Order(count=2), "kg")


@pytest.mark.parametrize("state", [{}, {"order": {"count": "many"}}])
def test_a_missing_or_unfit_parameter_names_itself_and_its_node(chain, state):
    def read(order: Order): ...

    with pytest.raises(UsageError, match=r"read@1.*'order'|'order'.*read@1"):
        chain(read).run(state=state)


def test_a_typed_dict_parameter_may_lack_what_is_not_required(chain):
    def read(node_input: list[Address]):
        return node_input

    assert chain(read).run([{"number": "1"}]).output == [{"number": 1}]


@pytest.mark.skipif(sys.version_info >= (3, 12), reason="pydantic takes any TypedDict from Python 3.12 on")
def test_an_annotation_that_pydantic_cannot_check_shows_its_advice(chain):
    def read(node_input: Parcel):
        return node_input

    with pytest.raises(UsageError, match=r"Parcel.*typing_extensions"):
        chain(read).run({"to": {"number": 1}})


def test_an_annotation_that_exists_only_for_type_checkers_checks_nothing(chain):
    def read(node_input: Decimal):
        return node_input

    assert chain(read).run("x").output == "x"


@pytest.mark.parametrize("given", [{"a": "1", "b": 2}, Pair(1, 2)])
def test_parameters_can_come_from_the_input(chain, given):
    @node(parameter_binding="node_input")
    def add(a: int, /, b: int, *, c: int = 4):
        return a + b + c

    assert chain(add).run(given, state={"c": 100}).output == 7


def test_partials_methods_and_callable_objects_are_nodes(chain):
    async def scale(factor, node_input: int, offset):
        return node_input * factor + offset

    class Doubler:
        async def __call__(self, node_input: int):
            return node_input * 2

        def order(self, node_input: int):
            return {"count": node_input}

    @Traced
    def count(node_input: Order):
        return node_input.count

    thread = chain(functools.partial(scale, 10, offset=1), Doubler(), Doubler().order, count)
    assert thread.run("2", state={"offset": 5}).output == 42


class Traced:
    def __init__(self, func):
        functools.update_wrapper(self, func)

    def __call__(self, **arguments):
        return self.__wrapped__(**arguments)


def test_a_function_without_a_signature_is_refused():
    with pytest.raises(UsageError, match="Wrap it"):
        node(max)


def test_every_kind_of_function_gives_its_output(chain):
    async def coroutine(node_input):
        return node_input + 1

    def generator(node_input):
        yield Event(state={"seen": True})
        return node_input + 1

    async def async_generator(node_input):
        yield Event(message="working")
        yield node_input + 1

    result = chain(coroutine, generator, async_generator, lambda node_input: coroutine(node_input)).run(0)
    assert (result.output, result.state) == (4, {"seen": True})


@pytest.mark.parametrize("value", [None, 0, False, "", []])
def test_an_empty_output_is_passed_on(chain, value):
    assert chain(node(lambda: value, name="a"), lambda node_input: [node_input]).run("input").output == [value]


def test_a_second_output_is_refused(chain):
    def twice():
        yield 1
        return 2

    with pytest.raises(UsageError, match="twice@1 gave a second output"):
        chain(twice).run()


def test_a_node_output_carries_output_updates_and_events(chain):
    def build():
        result = NodeOutput().with_output(1).with_update("a", 1).with_updates({"b": 2})
        return result.with_event(StreamEvent.custom("step", 3))

    events = chain(build).events()
    assert [(e.name, e.data) for e in events if e.kind == "custom"] == [("step", 3)]
    assert (events[-1].data.output, events[-1].data.state) == (1, {"a": 1, "b": 2})


def test_a_node_output_with_a_request_pauses_and_keeps_its_updates(chain):
    thread = chain(lambda: NodeOutput().with_interrupt(RequestInput("Go?", payload=5)).with_update("asked", True))
    assert [(q.message, q.payload) for q in thread.run().questions] == [("Go?", 5)]
    done = thread.answer("yes")
    assert (done.output, done.state) == ("yes", {"asked": True})


def test_the_time_and_uuids_are_recorded(chain):
    drawn = []

    @node(rerun_on_resume=True)
    async def draw(ctx):
        drawn.append((await ctx.now(), await ctx.uuid(), ctx.idempotency_key, ctx.thread_id, ctx.run_id))
        await ctx.ask("Go?")

    thread = chain(draw)
    thread.run()
    thread.answer(True)
    assert drawn[0] == drawn[1]
    assert drawn[0][3:] == (thread.id, "1")


def test_retries_share_an_idempotency_key_that_no_other_call_has(chain):
    seen = []

    def flaky(ctx):
        seen.append((ctx.attempt_count, ctx.idempotency_key))
        if ctx.attempt_count < 3:
            raise OSError

    chain(node(flaky, retry_config=AT_ONCE), node(flaky, name="again", retry_config=AT_ONCE)).run()
    assert [attempt for attempt, _ in seen] == [1, 2, 3, 1, 2, 3]
    assert len({key for _, key in seen[:3]}) == 1
    assert len({key for _, key in seen}) == 2


@pytest.mark.parametrize(("exceptions", "attempts"), [(None, 3), ([LookupError], 3), (["KeyError"], 3), ([OSError], 1)])
def test_only_the_listed_exceptions_are_retried(chain, exceptions, attempts):
    tried = []

    @node(retry_config=RetryConfig(max_attempts=3, initial_delay=0, exceptions=exceptions))
    def fail():
        tried.append(1)
        raise KeyError

    with pytest.raises(NodeFailed):
        chain(fail).run()
    assert len(tried) == attempts


@pytest.mark.steady
def test_a_timeout_names_the_node_and_is_retried(chain):
    tried = []

    @node(timeout=0.02, retry_config=AT_ONCE)
    async def slow():
        tried.append(1)
        await asyncio.Event().wait()

    with pytest.raises(NodeTimeoutError, match="slow@1"):
        chain(slow).run()
    assert len(tried) == 3


def test_a_pause_is_not_retried(chain):
    tried = []

    @node(retry_config=AT_ONCE)
    def ask():
        tried.append(1)
        return RequestInput("Go?")

    assert (chain(ask).run().status, tried) == ("paused", [1])


@pytest.mark.steady
def test_a_parallel_worker_keeps_the_order_and_its_limit(chain):
    running, peaks = set(), []

    @node(parallel_worker=True, max_parallel_workers=2)
    async def square(node_input: int):
        running.add(node_input)
        peaks.append(len(running))
        await asyncio.sleep(0.01 * node_input)
        running.remove(node_input)
        return node_input**2

    assert chain(square).run([3, 1, 2, 0]).output == [9, 1, 4, 0]
    assert max(peaks) == 2
    assert chain(square).run([]).output == []
    with pytest.raises(UsageError, match="its input is a list"):
        chain(square).run({1, 2})


def test_options_given_later_to_a_parallel_worker_apply_to_each_item(chain):
    @node(parallel_worker=True)
    def add(ctx, a, b):
        if ctx.attempt_count == 1:
            raise OSError
        return ctx.node_path, a + b

    changed = node(add, name="sum", parameter_binding="node_input", retry_config=AT_ONCE)
    assert chain(changed).run([{"a": 1, "b": 2}]).output == [("w@1/sum@1/sum@1", 3)]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"timeuot": 1}, "timeout"),
        ({"timeout": "1"}, "number of seconds"),
        ({"retry_config": 3}, "RetryConfig"),
        ({"rerun_on_resume": "yes"}, "True or False"),
        ({"max_parallel_workers": 2}, "parallel_worker=True"),
        ({"parameter_binding": "input"}, "'node_input'"),
        ({"name": "a/b"}, "no '/'"),
    ],
)
@pytest.mark.parametrize("target", [lambda: 1, FunctionNode(func=lambda: 1)])
def test_a_mistyped_option_is_an_error(target, options, message):
    with pytest.raises(UsageError, match=message):
        node(target, **options)


class Scale(BaseNode[float]):
    def __init__(self, name, factor):
        super().__init__(name)
        self.factor = factor

    async def run(self, ctx, node_input):
        yield Event(state={self.name: self.factor})
        yield node_input * self.factor


def test_a_subclass_is_a_node_and_can_be_copied_with_other_options(chain):
    double = Scale("double", 2)
    result = chain(double, node(double, name="again")).run(1)
    assert (result.output, result.state) == (4, {"double": 2, "again": 2})


def test_a_subclass_needs_an_async_body(chain):
    class Blocking(BaseNode):
        def run(self, ctx, node_input):
            return 1

    for mistaken in (Blocking("a"), BaseNode("a")):
        with pytest.raises(UsageError, match="async def run"):
            chain(mistaken).run()


def test_a_subclass_that_skips_the_base_initialiser_is_told_so(chain):
    class Forgetful(BaseNode):
        def __init__(self): ...

    with pytest.raises(GraphError, match=r"super\(\).__init__"):
        chain(Forgetful())
