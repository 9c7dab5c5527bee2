"""Whether a tool call needs a person's yes is decided once. The person may edit the call, or say why not."""

from collections.abc import Callable

import pydantic_ai
import pytest
from pydantic import BaseModel, SecretStr, field_validator
from pydantic_ai import ApprovalRequired

from ratoon import Agent, FunctionTool, InvalidAnswer, NodeFailed, RetryConfig
from ratoon.testing import ScriptedModel, ToolCall

THEIRS = ["validator", "requires_approval", "toolset"]
KINDS = ["function", "constant", *THEIRS, *(f"borrowed {kind}" for kind in THEIRS)]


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
        if kind.startswith("borrowed "):
            toolsets = self.agent(kind.removeprefix("borrowed ")).toolsets
            return Agent("clerk", "Refunds.", model=model, tools=toolsets)
        if kind == "toolset":
            toolset = pydantic_ai.FunctionToolset([self.refund]).approval_required(lambda *_: self.needed)
            return pydantic_ai.Agent(model, name="clerk", toolsets=[toolset])
        options = {"args_validator": self.validate} if kind == "validator" else {"requires_approval": self.needed}
        return pydantic_ai.Agent(model, name="clerk", tools=[pydantic_ai.Tool(self.refund, **options)])


@pytest.mark.parametrize("answer", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_the_answer_counts_although_the_tool_would_not_ask_any_more(thread_of, kind, answer):
    desk = Desk(needed=True)
    thread = thread_of(desk.agent(kind))
    thread.run("Refund 90")
    desk.needed = False
    thread.workflow = desk.agent(kind)
    assert (thread.answer(answer).output, desk.paid) == ("Done.", [90] * answer)


@pytest.mark.parametrize("kind", ["function", "validator", "requires_approval", "toolset", "borrowed toolset"])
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


@pytest.mark.parametrize("kind", KINDS)
def test_edited_arguments_are_checked_then_run_and_the_model_is_told(thread_of, kind):
    desk = Desk(needed=True)
    desk.model = ScriptedModel([ToolCall("refund", {"amount": 90}), ToolCall("refund", {"amount": 1}), "Done."])
    thread = thread_of(desk.agent(kind))
    (question,) = thread.run("Refund 90").questions
    for unfit in ({"approved": True, "arguments": {"amount": "all"}}, {"approved": True, "amount": 5}, {}, "no"):
        with pytest.raises(InvalidAnswer):
            thread.resume({question.id: unfit})
    thread.resume({question.id: {"approved": True, "arguments": {"amount": 25}}})
    assert (thread.answer({"approved": True}).output, desk.paid) == ("Done.", [25, 1])
    for request in desk.model.requests[1:]:
        assert 'ran with {"amount": 25}' in request.messages[2].parts[0].content


@pytest.mark.parametrize("kind", KINDS)
def test_the_model_is_told_the_reason_for_a_no(thread_of, kind):
    desk = Desk(needed=True)
    thread = thread_of(desk.agent(kind))
    thread.run("Refund 90")
    thread.answer({"approved": False, "reason": "It was used."})
    assert desk.paid == [] and "It was used." in desk.model.requests[1].prompt


class Transfer(BaseModel):
    amount: int
    pin: SecretStr

    @field_validator("amount")
    @classmethod
    def is_round(cls, amount):
        assert amount % 10 == 0, "it is not round"
        return amount


def test_an_edit_keeps_the_secrets_and_is_asked_for_again_if_a_validator_refuses_it(thread_of):
    def send(transfer: Transfer):
        return [transfer.amount, transfer.pin.get_secret_value() == "1234"]

    def edit(amount):
        return {"approved": True, "arguments": {"transfer": {"amount": amount, "pin": "**********"}}}

    thread = thread_of(FunctionTool(send, True))
    thread.run({"transfer": Transfer(amount=90, pin="1234")})
    with pytest.raises(InvalidAnswer):
        thread.answer(edit("all"))
    assert "not round" in thread.answer(edit(25)).questions[0].changed
    assert thread.answer(edit(20)).output == [20, True]


def test_an_mcp_client_is_shown_a_yes_or_no_form(thread_of):
    from ratoon.server.mcp import Form

    thread = thread_of(FunctionTool(lambda amount: amount, True, name="pay"))
    form = Form(thread.run({"amount": 90}).questions[0])
    assert form.schema["properties"] == {"answer": {"type": "boolean"}}
    assert thread.answer(form.answer({"answer": True})).output == 90


def test_a_question_that_was_asked_as_a_plain_yes_or_no_is_not_asked_anew(thread_of):
    async def pay(ctx, amount):
        return await ctx.ask("Allow the tool pay?", payload={"amount": amount}, response_schema=bool)

    thread = thread_of(FunctionTool(pay))
    asked = thread.run({"amount": 90}).questions
    thread.workflow = FunctionTool(lambda amount: amount, True, name="pay")
    assert thread.resume().questions == asked
    assert thread.answer(True).output == 90


def test_a_tool_without_a_json_schema_can_be_confirmed(thread_of):
    def pay(amount: int, done: Callable[[], None] = print):
        return amount

    thread = thread_of(FunctionTool(pay, True))
    thread.run({"amount": 90})
    assert thread.answer({"approved": True, "arguments": {"amount": 5}}).output == 5
