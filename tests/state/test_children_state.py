"""What a child sees of its caller's state and of a mapping input."""

import pytest

from ratoon import Agent, BaseNode, Context, Runner, Workflow, node
from ratoon.testing import ScriptedModel, ToolCall

parent = node(rerun_on_resume=True)


def called(child, node_input, model=None, **state):
    @parent
    async def caller(ctx: Context):
        return await ctx.run_node(child, node_input)

    return Runner(caller, store="memory", model=model).run_sync(state=state).output


def bare(ctx: Context, role, extra):
    return [role, extra, dict(ctx.state)]


def whole(ctx: Context, node_input, role, extra):
    return [role, extra, dict(ctx.state)]


def peek(ctx: Context):
    return dict(ctx.state)


FORM = {"role": "admin", "extra": 1}


@pytest.mark.parametrize("child", [bare, Workflow("flow", [("START", bare)])])
def test_a_mapping_hides_state_from_a_child_that_has_no_other_way_to_take_it(child):
    assert called(child, FORM, role="guest") == ["admin", 1, FORM]


@pytest.mark.parametrize("child", [whole, Workflow("flow", [("START", whole)])])
def test_a_mapping_fills_only_what_state_lacks_for_a_child_that_takes_it_whole(child):
    assert called(child, FORM, role="guest") == ["guest", 1, {"role": "guest"}]


def test_a_mapping_is_no_state_to_a_node_class():
    class Peek(BaseNode):
        async def run(self, ctx, node_input):
            return dict(ctx.state)

    assert called(Peek("peek"), FORM, role="guest") == {"role": "guest"}


def test_a_mapping_fills_only_the_placeholders_that_state_lacks():
    model = ScriptedModel(["Done."])
    called(Agent("desk", "Serve {role} {extra}."), FORM, model, role="guest")
    assert "Serve guest 1." in repr(model.requests)


def test_items_bind_parameters_and_are_in_no_state_at_any_depth():
    def below(role):
        return role

    @node(parallel_worker=True, rerun_on_resume=True)
    async def work(ctx: Context, role):
        return [role, dict(ctx.state), await ctx.run_node(below)]

    assert called(work, [FORM], role="guest") == [["admin", {"role": "guest"}, "guest"]]


def test_a_models_arguments_bind_only_the_first_function_of_a_workflow():
    seen = []

    def first(ctx: Context, role: str):
        seen.extend([role, ctx.state["role"]])

    def second(role):
        seen.append(role)

    flow = Workflow("flow", [("START", first, Workflow("inner", [("START", second)]))])
    model = ScriptedModel([ToolCall("flow", {"role": "admin"}), "Done."])
    called(Agent("desk", "Help.", tools=[flow]), "Hi", model, role="guest")
    assert seen == ["admin", "guest", "guest"]


def test_a_child_sees_every_change_in_place():
    @parent
    async def talk(ctx: Context, chat: dict):
        turns, seen = chat["turns"], []
        for turn in "abc":
            turns.append(turn)
            seen.append(len((await ctx.run_node(peek))["chat"]["turns"]))
        return seen

    assert called(talk, None, chat={"turns": []}) == [1, 2, 3]
