"""What a newcomer is likely to get wrong is met with the line to write instead."""

import pytest

from ratoon import (
    Agent,
    BaseNode,
    JoinNode,
    NodeOutput,
    RatoonError,
    Runner,
    UnknownRouteTarget,
    UsageError,
    Workflow,
    node,
)


def run(workflow):
    return Runner(workflow, store="memory").run_sync()


@pytest.mark.parametrize(
    ("given", "advice"),
    [
        (JoinNode, "Make an instance"),
        (dict, "Wrap it in a function"),
        ("triage", r"@node\(name='triage'\)"),
        ({len, abs}, "write a tuple"),
        (42, "without calling it"),
    ],
)
def test_what_is_no_node_gets_advice_that_fits_it(given, advice):
    with pytest.raises(UsageError, match=advice):
        node(given)


@pytest.mark.parametrize("body", [lambda context: None, lambda tool_context: None, lambda state: None])
def test_a_parameter_named_as_in_another_library_is_pointed_to_ctx(body):
    with pytest.raises(UsageError, match="name it `ctx`"):
        run(body)


@pytest.mark.parametrize("attribute", ["start", "results", "throttle", "policy", "binds", "find", "queue", "_start"])
def test_a_subclass_may_name_its_attributes_as_it_likes(attribute):
    class Mine(BaseNode):
        def __init__(self):
            super().__init__("mine")
            setattr(self, attribute, [1])

        async def run(self, ctx, node_input):
            return getattr(self, attribute)

    assert run(Mine()).output == [1]


def test_a_goto_to_an_unknown_node_names_both_ways_to_reach_it():
    inner = Workflow("inner", [("START", lambda: NodeOutput().with_goto("escalate"))])
    with pytest.raises(UnknownRouteTarget, match=r"`nodes=`.*`with_goto_parent`"):
        run(Workflow("outer", [("START", inner)], nodes=[node(lambda: None, name="escalate")]))


def test_a_missing_key_names_its_variable_and_no_other_librarys_agent(monkeypatch):
    for variable in ("OPENAI_API_KEY", "OPENAI_BASE_URL"):
        monkeypatch.delenv(variable, raising=False)
    with pytest.raises(UsageError, match="OPENAI_API_KEY") as caught:
        run(Agent("a", "Hello.", model="openai:gpt-5"))
    assert "Agent('test')" not in str(caught.value)


def test_calling_a_node_like_a_function_shows_run_node():
    work = node(lambda node_input: node_input, name="work")
    with pytest.raises(UsageError, match=r"await ctx.run_node\(work, value\)"):
        work(1)
    assert work.func(1) == 1


@pytest.mark.parametrize("method", ["ask", "receive"])
def test_a_forgotten_await_approves_nothing(method):
    paid = []

    @node(rerun_on_resume=True)
    async def pay(ctx):
        if getattr(ctx, method)("Pay?"):
            paid.append(True)

    with pytest.raises(UsageError, match=f"Write `await ctx.{method}"):
        run(pay)
    assert paid == []


def test_state_that_is_set_as_an_attribute_is_not_lost_in_silence():
    def note(ctx):
        ctx.state.reason = "late"

    with pytest.raises(RatoonError, match="has no attribute 'reason'"):
        run(note)
