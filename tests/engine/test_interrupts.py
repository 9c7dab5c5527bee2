import pytest

from ratoon import END, Event, GraphError, JoinNode, Workflow


def draft(ctx, node_input):
    ctx.state["tone"] = "plain"
    return "text"


def send(node_input, tone):
    return f"{tone} {node_input}"


@pytest.mark.parametrize("where", [{"interrupt_before": [send]}, {"interrupt_after": ["draft"]}])
def test_state_that_comes_with_the_answer_reaches_the_next_node_at_any_depth(chain, where):
    thread = chain(Workflow("inner", [("START", draft, send)], **where))
    paused = thread.run()
    assert (paused.questions[0].payload, paused.state) == ("text", {"tone": "plain"})
    done = thread.answer(None, state={"tone": "warm"})
    assert (done.output, done.state) == ("warm text", {"tone": "warm"})


def test_every_arrival_in_a_cycle_pauses_and_keeps_its_state(graph):
    seen = []

    def step(n=0):
        seen.append(n)
        return Event(route="again" if len(seen) < 3 else "done")

    thread = graph(("START", step, {"again": step, "done": END}), interrupt_before=[step], interrupt_after=[step])
    result, ids = thread.run(), set()
    while result.status == "paused":
        ids.add(result.questions[0].id)
        result = thread.answer(None, state={"n": len(ids)})
    assert (seen, result.state) == ([1, 3, 5], {"n": 6})


def test_parallel_branches_pause_together_and_keep_their_state_apart(graph):
    def left(x="none"):
        return x

    def right(x="none"):
        return x

    thread = graph(("START", (left, right), JoinNode("j")), interrupt_before=[left, right], max_concurrency=1)
    first, second = thread.run().questions
    assert thread.resume({first.id: None}, state={"x": "given"}).questions == [second]
    assert thread.answer(None).output == {"left": "given", "right": "none"}


def test_an_interrupt_at_an_unknown_node_is_refused():
    with pytest.raises(GraphError, match="send"):
        Workflow("w", [("START", draft, send)], interrupt_before=["sned"])
