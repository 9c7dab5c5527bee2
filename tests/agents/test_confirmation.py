"""Whether a tool call needs a person's yes is decided once."""

import pydantic_ai
import pytest
from pydantic_ai import ApprovalRequired

from ratoon import Agent, FunctionTool, NodeFailed, RetryConfig
from ratoon.testing import ScriptedModel, ToolCall


class Desk:
    def __init__(self, needed, failures=0):
        self.needed, self.failures, self.paid = needed, failures, []
        self.model = ScriptedModel([ToolCall("refund", {"amount": 90}), "Done."])

    def refund(self, amount: int):
        if self.failures:
            self.failures, self.needed = self.failures - 1, True
            raise ConnectionError
        self.paid.append(amount)

    def validate(self, ctx, amount: int):
        if self.needed and not ctx.tool_call_approved:
            raise ApprovalRequired

    def agent(self, kind, **options):
        model = self.model
        if kind in ("function", "constant"):
            rule = self.needed if kind == "constant" else lambda amount: self.needed
            return Agent("clerk", "Refunds.", model=model, tools=[FunctionTool(self.refund, rule, **options)])
        if kind == "toolset":
            toolset = pydantic_ai.FunctionToolset([self.refund]).approval_required(lambda *_: self.needed)
            return pydantic_ai.Agent(model, name="clerk", toolsets=[toolset])
        options = {"args_validator": self.validate} if kind == "validator" else {"requires_approval": self.needed}
        return pydantic_ai.Agent(model, name="clerk", tools=[pydantic_ai.Tool(self.refund, **options)])


@pytest.mark.parametrize("answer", [True, False])
@pytest.mark.parametrize("kind", ["function", "constant", "validator", "requires_approval", "toolset"])
def test_the_answer_counts_although_the_tool_would_not_ask_any_more(thread_of, kind, answer):
    desk = Desk(needed=True)
    thread = thread_of(desk.agent(kind))
    thread.run("Refund 90")
    desk.needed = False
    thread.workflow = desk.agent(kind)
    assert (thread.answer(answer).output, desk.paid) == ("Done.", [90] * answer)


@pytest.mark.parametrize("kind", ["function", "validator", "requires_approval", "toolset"])
def test_a_tool_that_began_without_a_question_is_resumed_without_one(thread_of, kind):
    desk = Desk(needed=False, failures=1)
    thread = thread_of(desk.agent(kind))
    with pytest.raises(NodeFailed):
        thread.run("Refund 90")
    thread.workflow = desk.agent(kind)
    assert (thread.resume().output, desk.paid) == ("Done.", [90])


def test_a_tool_that_a_rule_let_through_can_still_ask_for_approval_itself(thread_of):
    desk = Desk(needed=False, failures=1)

    def refund(ctx: pydantic_ai.RunContext, amount: int):
        desk.validate(ctx, amount)
        desk.refund(amount)

    toolset = pydantic_ai.FunctionToolset([refund]).approval_required(lambda *_: False)
    thread = thread_of(pydantic_ai.Agent(desk.model, name="clerk", toolsets=[toolset]))
    with pytest.raises(NodeFailed):
        thread.run("Refund 90")
    assert (thread.resume().status, desk.paid) == ("paused", [])
    assert (thread.answer(True).output, desk.paid) == ("Done.", [90])


def test_a_retry_keeps_to_the_decision(thread_of):
    desk = Desk(needed=False, failures=1)
    agent = desk.agent("function", retry_config=RetryConfig(max_attempts=2, initial_delay=0))
    assert (thread_of(agent).run("Refund 90").output, desk.paid) == ("Done.", [90])


def test_a_rule_that_raised_has_decided_nothing(thread_of):
    desk, limits = Desk(needed=False), {}
    thread = thread_of(FunctionTool(desk.refund, lambda amount: amount > limits["refund"]))
    with pytest.raises(NodeFailed):
        thread.run({"amount": 90})
    limits["refund"] = 20
    assert (thread.resume().status, desk.paid) == ("paused", [])


def test_a_tool_that_went_on_to_a_question_of_its_own_is_not_confirmed_afterwards(thread_of):
    async def refund(ctx):
        return await ctx.ask("To which card?")

    thread = thread_of(FunctionTool(refund))
    thread.run()
    thread.workflow = FunctionTool(refund, True)
    assert thread.answer("Visa").output == "Visa"
