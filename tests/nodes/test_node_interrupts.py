"""`NodeOutput.interrupt`, and the other ways in which a node speaks before it is done."""

import copy
import operator
from typing import Annotated, TypedDict

from ratoon import BaseNode, CachePolicy, Event, NodeOutput, RequestInput, RetryConfig, node


class Tally(TypedDict, total=False):
    log: Annotated[list[str], operator.add]
    visits: int
    approved: bool


def test_the_class_makes_an_interrupt_and_an_instance_has_one():
    result = NodeOutput.interrupt("Go?")
    assert (result.interrupt.message, result.interrupt.payload) == ("Go?", None)
    assert copy.deepcopy(result) == result and NodeOutput().interrupt is None
    result.interrupt = None
    assert result == NodeOutput()


def test_the_node_runs_again_until_it_is_content(chain):
    def gate(ctx):
        answers = list(ctx.resume_inputs.values())
        return answers if "yes" in answers else NodeOutput.interrupt_with_data("Pay?", 90)

    thread = chain(gate, lambda node_input: [*node_input, "paid"])
    assert thread.run().questions[0].payload == 90
    assert thread.resume().status == thread.answer("later").status == "paused"
    assert thread.answer("yes").output == ["later", "yes", "paid"]


def test_it_does_not_run_again_before_the_answer(chain):
    runs = []

    def gate(approved: bool = False):
        runs.append(approved)
        return "paid" if approved else NodeOutput.interrupt_with_data("Pay?", ["long" * 5_000, *range(20_000)])

    thread = chain(gate)
    thread.run()
    thread.resume()
    assert thread.answer("fine", state={"approved": True}).output == "paid"
    assert runs == [False, True]


def test_what_it_wrote_before_is_there_and_a_repeated_increment_counts_once(chain):
    def gate(ctx):
        ctx.state["log"] = ["looked"]
        ctx.state["visits"] += 1
        if "approved" not in ctx.state:
            return NodeOutput.interrupt("Pay?").with_update("approved", False)
        return NodeOutput().with_update("log", ["paid"])

    thread = chain(gate, state_schema=Tally)
    thread.run(state={"visits": 0})
    assert thread.answer(True).state == {"log": ["looked", "paid"], "visits": 1, "approved": False}


def hold():
    return NodeOutput.interrupt("Pay?").with_update("log", ["asked"])


class Gate(BaseNode):
    async def run(self, ctx, node_input):
        return NodeOutput("paid").with_update("log", ["paid"]) if ctx.resume_inputs else hold()


def test_any_node_may_have_another_function_make_the_interrupt(chain):
    thread = chain(Gate("gate"), state_schema=Tally)
    thread.run()
    result = thread.answer(True)
    assert (result.output, result.state) == ("paid", {"log": ["asked", "paid"]})


def test_a_retry_after_the_answer_and_a_handler_that_asks_keep_the_answer(chain):
    failures = [OSError()]

    @node(retry_config=RetryConfig(initial_delay=0))
    def pay(ctx):
        if not ctx.resume_inputs:
            return NodeOutput.interrupt("Pay?")
        if failures:
            raise failures.pop()
        return "paid"

    def escalate(error, approved: bool = False):
        return "by hand" if approved else NodeOutput.interrupt("Ship by hand?")

    thread = chain(pay, node(lambda: 1 / 0, name="ship", on_error=escalate))
    thread.run()
    assert thread.answer(True).questions[0].message == "Ship by hand?"
    assert thread.answer(True, state={"approved": True}).output == "by hand"


def test_the_answer_to_a_request_in_the_same_node_is_still_its_output(chain):
    def gate(ctx):
        return RequestInput("Why?") if ctx.resume_inputs else NodeOutput.interrupt("Pay?").with_update("log", ["a"])

    thread = chain(gate, state_schema=Tally)
    thread.run()
    thread.answer(False)
    result = thread.answer("too dear")
    assert (result.output, result.state) == ("too dear", {"log": ["a"]})


def test_an_answer_may_name_its_question_by_the_interrupt_id(chain):
    thread = chain(lambda: RequestInput("Go?", interrupt_id="go"))
    thread.run()
    assert thread.resume({"go": "yes"}).output == "yes"


def test_a_partial_message_is_a_token(chain):
    def talk():
        yield from (Event(message=piece, partial=True) for piece in ("Hel", "lo"))
        yield Event(message="Hello")

    heard = [(event.kind, event.data) for event in chain(talk).events() if event.kind in ("token", "message")]
    assert heard == [("token", "Hel"), ("token", "lo"), ("message", "Hello")]


def test_increments_before_another_functions_interrupt_count_once_and_later_ones_too(chain):
    def gate(ctx):
        for _ in range(2):
            ctx.state["visits"] += 1
        ctx.state["seen"].append("gate")
        if not ctx.resume_inputs:
            ctx.state["fees"] += 5
            return ask()
        ctx.state["fees"] += 5
        return "paid"

    def ask():
        return NodeOutput.interrupt("Pay?")

    thread = chain(gate)
    thread.run(state={"visits": 0, "fees": 0, "seen": []})
    assert thread.answer(True).state == {"visits": 2, "fees": 10, "seen": ["gate"]}


def test_the_invocation_id_outlasts_a_pause_and_no_cache_takes_it_into_another_turn(chain):
    @node(cache=CachePolicy())
    def first(ctx):
        return ctx.invocation_id

    @node(rerun_on_resume=True)
    def review(ctx, node_input):
        if ctx.invocation_id not in ctx.resume_inputs:
            return RequestInput("Fine?", interrupt_id=ctx.invocation_id)
        return [node_input, ctx.invocation_id]

    thread, turns = chain(first, review), []
    for _ in range(2):
        thread.run()
        turns.append(thread.answer(True).output)
    assert turns[0][0] == turns[0][1] != turns[1][0] == turns[1][1]
