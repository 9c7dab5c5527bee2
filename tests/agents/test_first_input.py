import pytest

from ratoon import Agent, FunctionTool, UsageError
from ratoon.testing import ScriptedModel


def test_state_that_a_first_agents_instruction_lacks_begins_no_turn(chain):
    thread = chain(Agent("greeter", "Greet {who} in {language?}.", model=ScriptedModel(["Hello"])))
    with pytest.raises(UsageError, match=r"\{who\}"):
        thread.run("Hi")
    assert thread.run("Hi", state={"who": "Ann"}).output == "Hello"


def test_arguments_that_a_first_tool_cannot_take_begin_no_turn(chain):
    def double(number: int):
        return 2 * number

    thread = chain(FunctionTool(double))
    with pytest.raises(UsageError, match="unfit arguments"):
        thread.run({"number": "two"})
    assert thread.run({"number": 2}).output == 4
