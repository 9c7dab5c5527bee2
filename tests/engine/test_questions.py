import asyncio
import contextlib
import dataclasses
from typing import Annotated, Literal

import pytest
from pydantic import BaseModel, Field, field_validator

from ratoon import END, Context, Event, InvalidAnswer, NodeFailed, NodeOutput, RequestInput, UsageError, Workflow, node

parent = node(rerun_on_resume=True)


class Refund(BaseModel):
    amount: int

    @field_validator("amount")
    @classmethod
    def is_even(cls, amount):
        assert amount % 2 == 0, "must be even"
        return amount


@dataclasses.dataclass
class Note:
    text: str


def asker(schema):
    @parent
    async def p(ctx: Context):
        return await ctx.ask("What?", response_schema=schema)

    return p


def test_a_node_that_is_not_rerun_keeps_its_writes_and_route(graph):
    calls = []

    def gate():
        calls.append(1)
        yield Event(state={"draft": "v1"}, route="on")
        yield NodeOutput().with_interrupt(RequestInput("Approve?", payload={"risk": "high"}))

    def after(node_input, draft):
        return node_input, draft

    thread = graph(("START", gate, {"on": after, "off": END}))
    paused = thread.run()
    assert paused == thread.get() == thread.resume()
    assert (paused.state, paused.questions[0].payload) == ({"draft": "v1"}, {"risk": "high"})
    assert (thread.answer("007").output, calls) == (("007", "v1"), [1])


def test_several_requests_of_one_node_give_a_dict(chain):
    def gate():
        yield RequestInput("Who?", interrupt_id="who")
        yield RequestInput("When?", interrupt_id="when")

    thread = chain(gate)
    who, _ = thread.run().questions
    thread.resume({who.id: "me"})
    assert thread.answer("now").output == {"who": "me", "when": "now"}


def test_a_rerun_node_runs_once_more_for_each_answer_and_may_ask_again(chain):
    seen = []

    @parent
    async def gate(ctx: Context):
        seen.append(dict(ctx.resume_inputs))
        if ctx.resume_inputs.get("pin") != 1234:
            return RequestInput("PIN?", interrupt_id="pin", response_schema=int)

    thread = chain(gate)
    first = thread.run().questions[0].id
    assert thread.resume().questions[0].id == first
    assert thread.answer("1").questions[0].id != first
    assert thread.answer(1234).status == "completed"
    assert seen == [{}, {"pin": 1}, {"pin": 1234}]


def test_no_child_starts_after_a_request(chain):
    paid = []

    @parent
    async def p(ctx: Context):
        if not ctx.resume_inputs:
            yield RequestInput("Pay?")
        await ctx.run_node(lambda: paid.append(1))

    thread = chain(p)
    assert (thread.run().status, paid) == ("paused", [])
    assert (thread.answer("yes").status, paid) == ("completed", [1])


def test_each_visit_of_a_cycle_has_a_new_question(graph):
    def gate():
        return RequestInput("Again?")

    def decide(node_input):
        return Event(route=node_input)

    thread = graph(("START", gate, decide, {"yes": gate, "no": END}))
    ids = [thread.run().questions[0].id, thread.answer("yes").questions[0].id]
    thread.answer("no")
    assert len({*ids, thread.run().questions[0].id}) == 3


@pytest.mark.parametrize("style", ["gather", "group", "wait", "generator"])
@pytest.mark.steady
def test_lanes_that_are_busy_between_calls_are_waited_for(chain, style):
    async def p(ctx: Context):
        async def lane(n):
            await asyncio.sleep(0.02 * n)
            return await ctx.ask(f"{n}?")

        if style == "gather":
            return await asyncio.gather(*map(lane, range(3)))
        if style == "wait":
            await asyncio.wait(tasks := [asyncio.create_task(lane(n)) for n in range(3)])
        else:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(lane(n)) for n in range(3)]
        return [task.result() for task in tasks]

    async def generator(ctx: Context):
        yield await p(ctx)

    thread = chain(parent(generator if style == "generator" else p))
    questions = thread.run().questions
    assert [q.message for q in questions] == ["0?", "1?", "2?"]
    assert thread.resume({questions[2].id: "c"}).questions == questions[:2]
    assert thread.resume({questions[0].id: "a", questions[1].id: "b"}).output == ["a", "b", "c"]


def test_a_lane_that_holds_a_semaphore_pauses_those_behind_it(chain):
    @parent
    async def p(ctx: Context):
        slots = asyncio.Semaphore(1)

        async def lane(n):
            async with slots:
                return await ctx.ask(f"{n}?")

        return await asyncio.gather(lane(0), lane(1))

    thread = chain(p)
    thread.run()
    thread.answer("a")
    assert thread.answer("b").output == ["a", "b"]


@pytest.mark.parametrize(
    ("schema", "bad", "good", "delivered"),
    [
        (bool, "perhaps", "yes", True),
        (Refund, {"amount": 3}, {"amount": "4"}, Refund(amount=4)),
        (list[Refund] | None, [{"amount": 3}], [{"amount": 2}], [Refund(amount=2)]),
        (Note, {"txet": "x"}, {"text": "x"}, Note("x")),
        (Literal["a", "b"], "c", "a", "a"),
        (Annotated[int, Field(gt=0)], 0, "1", 1),
        ({"type": "string", "maxLength": 2}, "abc", "ab", "ab"),
        (None, object(), (1, {2}), (1, {2})),
    ],
)
def test_an_answer_is_checked_before_it_is_stored(chain, schema, bad, good, delivered):
    thread = chain(asker(schema))
    paused = thread.run()
    with pytest.raises(InvalidAnswer, match=paused.questions[0].id):
        thread.answer(bad)
    assert thread.get() == paused
    assert thread.answer(good).output == delivered
    assert thread.resume({paused.questions[0].id: good}).output == delivered


def test_a_schema_is_never_fetched(chain):
    thread = chain(asker({"$ref": "urn:example:elsewhere"}))
    thread.run()
    with pytest.raises(InvalidAnswer, match="not part of it"):
        thread.answer(1)


def test_one_bad_answer_stores_none_of_them(graph):
    thread = graph(("START", (node(asker(int), name="a"), node(asker(int), name="b"))))
    a, b = thread.run().questions
    with pytest.raises(InvalidAnswer):
        thread.resume({a.id: 1, b.id: "x"})
    assert thread.resume({a.id: 2, b.id: 3}).output == {"a": 2, "b": 3}


def test_an_answer_is_final_also_many_turns_later(chain):
    thread = chain(asker(int))
    first = thread.run().questions[0].id
    for _ in range(8):
        thread.answer(1)
        thread.run()
    assert thread.resume({first: 1}).status == "paused"
    with pytest.raises(InvalidAnswer, match="answered with 1"):
        thread.resume({first: 2})


def test_a_childs_question_is_asked_anew_when_its_input_changes(chain):
    amount = [10]

    def approve(node_input):
        return RequestInput("Pay?", payload={"amount": node_input})

    @parent
    async def p(ctx: Context):
        return await ctx.run_node(approve, amount[0])

    thread = chain(p)
    old = thread.run().questions[0]
    amount[0] = 99
    assert thread.resume().questions[0].changed == "The payload['amount'] was 10 and is now 99."
    with pytest.raises(InvalidAnswer, match="withdrawn"):
        thread.resume({old.id: "yes"})


@pytest.mark.parametrize("guard", ["except", "finally", "gather", "return", "shield"])
def test_a_pause_cannot_be_swallowed(chain, guard):
    paid = []

    def pay():
        paid.append(1)

    @parent
    async def p(ctx: Context):
        if guard == "gather":
            await asyncio.gather(ctx.ask("Pay?"), return_exceptions=True)
        elif guard == "finally":
            try:
                return await ctx.ask("Pay?")
            finally:
                await ctx.run_node(pay)
        else:
            with contextlib.suppress(BaseException):
                await (asyncio.shield(ctx.ask("Pay?")) if guard == "shield" else ctx.ask("Pay?"))
        if guard != "return":
            await ctx.run_node(pay)

    thread = chain(p, pay) if guard == "return" else chain(p)
    assert (thread.run().status, paid) == ("paused", [])
    assert (thread.answer("yes").status, paid) == ("completed", [1])


@pytest.mark.steady
def test_waiting_for_a_person_does_not_count_against_a_timeout(graph):
    async def slow():
        await asyncio.sleep(0.3)

    assert graph(("START", (node(asker(int), timeout=0.1), slow))).run().status == "paused"


@pytest.mark.steady
def test_a_question_can_be_answered_while_its_thread_has_failed(graph):
    broken = [True]

    async def flaky():
        await asyncio.sleep(0.02)
        assert not broken[0]

    thread = graph(("START", (Workflow("inner", [("START", asker(int))]), flaky)))
    with pytest.raises(NodeFailed):
        thread.run()
    broken[0] = False
    assert thread.answer(5).output == 5


def test_a_question_that_its_asker_gave_up_is_withdrawn(chain):
    @parent
    async def p(ctx: Context):
        question = asyncio.create_task(ctx.ask("Quick?"))
        await ctx.run_node(lambda: None)
        question.cancel()
        await ctx.ask("Instead?")

    assert [q.message for q in chain(p).run().questions] == ["Instead?"]


def test_the_default_of_a_yes_or_no_question_is_no_truthy_text(chain):
    @node(rerun_on_resume=True)
    async def refund(ctx: Context):
        return await ctx.ask("Pay?", response_schema=bool, timeout=60, default="no")

    with pytest.raises(UsageError, match="True, False or None"):
        chain(refund).run()
