"""A confirmation with `to=` is for that role."""

import pydantic_ai
import pytest

from ratoon import Agent, FunctionTool, MCPServer, NodeFailed, PydanticAgent, UsageError
from ratoon.testing import ScriptedModel, ToolCall

EACH_KIND = pytest.mark.parametrize("kind", ["function", "toolset", "their agent"])


class Bank:
    def __init__(self, kind):
        self.kind, self.paid, self.outages = kind, [], []
        self.model = ScriptedModel([ToolCall("refund", {"amount": 90}), ToolCall("close"), "Done."])

    def agent(self, to):
        def refund(amount: int):
            if self.outages:
                raise self.outages.pop()
            self.paid.append(amount)

        def close():
            return "closed"

        tools = [pydantic_ai.Tool(each, requires_approval=True) for each in (refund, close)]
        if self.kind == "their agent":
            return PydanticAgent(pydantic_ai.Agent(self.model, name="desk", tools=tools), to=to)
        ours = [FunctionTool(each, True, to=to) for each in (refund, close)]
        theirs = [MCPServer(pydantic_ai.FunctionToolset([refund, close]).approval_required(), to=to)]
        return Agent("desk", model=self.model, tools=ours if self.kind == "function" else theirs)


@EACH_KIND
def test_the_question_names_the_role_and_its_edit_runs(thread_of, kind):
    thread = thread_of((bank := Bank(kind)).agent("managers"))
    assert [each.to for each in thread.run("Go.").questions] == ["managers"]
    thread.answer({"approved": True, "arguments": {"amount": 45}})
    assert (thread.answer(True).output, bank.paid) == ("Done.", [45])


@EACH_KIND
@pytest.mark.parametrize("before", [None, "clerks"])
@pytest.mark.parametrize("is_on_record", [False, True])
def test_an_approval_that_was_not_the_roles_is_asked_for_again(thread_of, kind, before, is_on_record):
    thread = thread_of((bank := Bank(kind)).agent(before))
    thread.run("Go.")
    edit = {"approved": True, "arguments": {"amount": 900}}
    if is_on_record:
        bank.outages.append(OSError("The bank is down."))
        with pytest.raises(NodeFailed):
            thread.answer(edit)
    thread.workflow = bank.agent("managers")
    (question,) = (thread.resume() if is_on_record else thread.answer(edit)).questions
    assert (question.to, question.payload, bank.paid) == ("managers", {"amount": 90}, [])
    assert [each.payload for each in thread.resume().questions] == [{"amount": 90}]
    thread.answer(True)
    assert (thread.answer(True).output, bank.paid) == ("Done.", [90])


@EACH_KIND
def test_a_call_that_has_run_is_not_asked_about_again(thread_of, kind):
    thread = thread_of((bank := Bank(kind)).agent(None))
    thread.run("Go.")
    thread.answer(True)
    thread.workflow = bank.agent("managers")
    assert [(each.payload, each.to) for each in thread.resume().questions] == [({}, "managers")]
    assert (thread.answer(True).output, bank.paid) == ("Done.", [90])


@pytest.mark.parametrize(
    "make",
    [
        lambda: FunctionTool(lambda: None, name="refund", to="managers"),
        lambda: FunctionTool(lambda: None, True, name="refund", to=["managers"]),
        lambda: MCPServer(["server"], to="managers"),
        lambda: PydanticAgent(pydantic_ai.Agent(), to=""),
    ],
)
def test_a_role_that_could_guard_nothing_is_refused(make):
    with pytest.raises(UsageError, match=r"asks nobody|one role"):
        make()
