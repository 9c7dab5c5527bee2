"""A check says what a resume would do, inside agents too, and does none of it."""

import pydantic_ai
import pytest
from pydantic_ai import RunContext

from ratoon import Agent, Context, FunctionTool, NodeFailed, node
from ratoon.client.checking import check_threads
from ratoon.testing import ScriptedModel, ToolCall


def check(thread):
    async def verdicts(runner):
        return [each async for each in check_threads(runner) if each.thread_id == thread.id]

    (verdict,) = thread.with_runner(verdicts)
    return verdict


def post_answer(thread, value):
    (question,) = thread.get().questions
    thread.with_runner(lambda runner: runner.answer(thread.id, {question.id: value}))


def clerk(kind, ran, finder="find", order=7, model=None):
    def find():
        ran.append("find")

    def price(node_input):
        ran.append("price")

    async def pay(ctx):
        await ctx.run_node(price, order)
        if await ctx.ask("Pay?"):
            ran.append("pay")

    async def pay_adopted(ctx: RunContext[Context]):
        await pay(ctx.deps)

    if kind == "own":
        return Agent("clerk", "Pay.", model=model, tools=[FunctionTool(find, name=finder), pay])
    tools = [pydantic_ai.Tool(find, name=finder), pydantic_ai.Tool(pay_adopted, name="pay")]
    return pydantic_ai.Agent(model, name="clerk", tools=tools, deps_type=Context)


@pytest.mark.parametrize("kind", ["own", "adopted"])
@pytest.mark.parametrize(("change", "named"), [({}, None), ({"finder": "search"}, "find@1"), ({"order": 8}, "price@1")])
def test_an_agent_is_replayed_with_no_model_and_no_tool_acts(thread_of, kind, change, named):
    ran = []
    thread = thread_of(clerk(kind, ran, model=ScriptedModel([ToolCall("find"), ToolCall("pay"), "Paid."])))
    thread.run("Pay")
    post_answer(thread, True)
    thread.workflow = clerk(kind, ran, **change)
    problem = check(thread).problem
    assert named in problem if named else problem is None
    assert ran == ["find", "price"]


def test_a_confirmed_tool_that_failed_is_not_run_by_a_check(thread_of):
    tries = []

    def pay():
        tries.append(1)
        raise ConnectionError

    thread = thread_of(Agent("clerk", "Pay.", model=ScriptedModel([ToolCall("pay")]), tools=[FunctionTool(pay, True)]))
    thread.run("Pay")
    with pytest.raises(NodeFailed):
        thread.answer(True)
    assert (check(thread).problem, tries) == (None, [1])


def refunds(amount=90, asks=True, schema=None):
    def pay():
        return "paid"

    @node(rerun_on_resume=True)
    async def refund(ctx):
        if not asks or await ctx.ask("Refund?", payload=amount, response_schema=schema):
            await ctx.run_node(pay)

    return refund


def test_a_question_that_would_be_asked_anew_is_listed_and_is_no_problem(thread_of):
    thread = thread_of(refunds())
    thread.run()
    assert check(thread).asked_anew == []
    thread.workflow = refunds(95)
    verdict = check(thread)
    (question,) = verdict.asked_anew
    assert verdict.problem is None and "90" in question.changed


def test_an_answer_in_the_mail_that_no_longer_fits_is_listed(thread_of):
    thread = thread_of(refunds(schema=str))
    thread.run()
    post_answer(thread, "gladly")
    thread.workflow = refunds(schema=int)
    (question,) = check(thread).asked_anew
    assert "does not fit" in question.changed


@pytest.mark.parametrize("is_answered", [True, False])
def test_a_question_that_the_code_would_pass_over_is_a_problem(thread_of, is_answered):
    thread = thread_of(refunds())
    thread.run()
    if is_answered:
        post_answer(thread, False)
    thread.workflow = refunds(asks=False)
    assert "refund@1" in check(thread).problem
