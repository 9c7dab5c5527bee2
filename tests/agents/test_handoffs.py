"""Agents that hand the conversation to each other."""

import pytest
from chatting import Chatting, texts

from ratoon import Agent, FunctionTool, LimitExceeded, NodeFailed, NodeOutput, ReplayDivergence, UsageError, Workflow
from ratoon.testing import ScriptedModel, ToolCall


def to(name):
    return ToolCall("transfer_to_agent", {"agent_name": name})


def lookup():
    return "order 7"


def team(*tools, **options):
    disputes = Agent("disputes", "Settle.")
    billing = Agent("billing", "Bill.", description="Money matters.", tools=tools, sub_agents=[disputes])
    return Agent("triage", "Sort.", tools=[lookup], sub_agents=[billing, Agent("tech", "Mend.")], **options)


def speakers(chat):
    return [request.instruction for request in chat.model.requests]


@pytest.mark.parametrize("is_declared", [False, True])
def test_a_specialist_sees_the_conversation_keeps_it_and_hands_it_back_or_on(is_declared, tmp_path):
    model = ScriptedModel([ToolCall("lookup"), to("billing"), "Paid.", "Yes.", to("tech"), to("triage"), "Hi.", "Bye."])
    root = team(output_key="said")
    chat = Chatting(Workflow("w", [("START", root)]) if is_declared else root, model, tmp_path)
    results = [chat.say(text) for text in ("Refund", "Sure?", "Other", "Bye")]
    assert [(each.output, each.state["said"]) for each in results] == [(s, s) for s in ("Paid.", "Yes.", "Hi.", "Bye.")]
    assert speakers(chat) == ["Sort.", "Sort.", "Bill.", "Bill.", "Bill.", "Mend.", "Sort.", "Sort."]
    assert texts(model.requests[2])[:2] == ["Refund", "order 7"]
    assert "billing: Money matters." in model.requests[0].tools["transfer_to_agent"].description
    assert [each.agent for each in chat.messages() if each.role == "assistant"] == ["billing"] * 2 + ["triage"] * 2
    assert [each.content for each in chat.messages() if each.role == "user"] == ["Refund", "Sure?", "Other", "Bye"]


def test_only_the_first_transfer_of_a_reply_to_a_known_agent_counts(tmp_path):
    chat = Chatting(team(), ScriptedModel([to("disputes"), [to("tech"), to("billing")], "Mended.", "Yes."]), tmp_path)
    chat.say("Help")
    chat.say("Sure?")
    assert speakers(chat) == ["Sort.", "Sort.", "Mend.", "Mend."]


def test_endless_transfers_end_the_turn(tmp_path):
    chat = Chatting(team(max_requests=4), ScriptedModel([to("tech"), to("triage")] * 2 + ["At last."]), tmp_path)
    with pytest.raises(LimitExceeded, match="transferred the conversation"):
        chat.say("Help")
    chat.root = team(max_requests=5)
    assert chat.resume().output == "At last."


def paused_in_billing(tmp_path, *replies):
    paid = []
    refund = FunctionTool(lambda: paid.append(1), require_confirmation=True, name="refund")
    chat = Chatting(team(refund), ScriptedModel([to("billing"), ToolCall("refund"), *replies]), tmp_path)
    return chat, chat.say("Refund").questions[0], paid


def test_a_pause_inside_a_specialist_repeats_nothing(tmp_path):
    chat, question, paid = paused_in_billing(tmp_path, "Paid.")
    assert [each.content for each in chat.messages()] == ["Refund"]
    assert (chat.resume({question.id: True}).output, paid) == ("Paid.", [1])


def test_a_specialist_that_was_stopped_still_has_the_conversation(tmp_path):
    chat, _, paid = paused_in_billing(tmp_path, "Not yet.")
    chat.cancel()
    chat.say("Was I?")
    assert (speakers(chat)[-1], texts(chat.model.requests[-1])[0], paid) == ("Bill.", "Refund", [])
    assert [(each.content, each.cut_off) for each in chat.messages()][:2] == [("Refund", False), ("", True)]


@pytest.mark.parametrize("left", [[], [Agent("tech", "Mend.")]])
def test_the_lead_takes_over_from_a_specialist_that_a_deploy_removed(left, tmp_path):
    chat = Chatting(team(), ScriptedModel([to("billing"), "Paid.", "Yes."]), tmp_path)
    chat.say("Refund")
    chat.root = Agent("triage", "Sort.", sub_agents=left)
    chat.say("Sure?")
    assert (speakers(chat)[-1], texts(chat.model.requests[-1])[-2:]) == ("Sort.", ["Paid.", "Sure?"])


def test_a_turn_that_is_paused_in_a_removed_specialist_diverges(tmp_path):
    chat, question, paid = paused_in_billing(tmp_path, "Sorry.")
    chat.root = Agent("triage", "Sort.", sub_agents=[Agent("tech", "Mend.")])
    with pytest.raises(ReplayDivergence):
        chat.resume({question.id: True})
    assert (chat.resume(on_divergence="rerun").output, paid) == ("Sorry.", [])


def test_a_specialist_that_fails_goes_on_at_a_resume(tmp_path):
    chat = Chatting(team(), ScriptedModel([to("billing"), to("disputes"), ValueError(), "Settled."]), tmp_path)
    with pytest.raises(NodeFailed):
        chat.say("Refund")
    assert chat.resume().output == "Settled."


@pytest.mark.parametrize(
    ("members", "error"),
    [([lookup], "ratoon Agents"), ([Agent("a"), Agent("a")], "two agents"), ([Agent("a", mode="single_turn")], "team")],
)
def test_members_that_do_not_fit_are_refused(members, error):
    with pytest.raises(UsageError, match=error):
        Agent("triage", sub_agents=members)


def test_each_member_has_its_own_hooks_and_a_hook_can_refuse_a_transfer(tmp_path):
    def no_tech(ctx, name, arguments):
        return "Tech is closed." if arguments == {"agent_name": "tech"} else None

    seen = []
    billing = Agent("billing", "Bill.", before_model=lambda ctx, request: seen.append(request.prompt))
    triage = Agent("triage", "Sort.", sub_agents=[billing, Agent("tech")], before_tool=no_tech)
    chat = Chatting(triage, ScriptedModel([to("tech"), to("billing"), "Paid."]), tmp_path)
    assert (chat.say("Refund").output, speakers(chat), seen) == ("Paid.", ["Sort.", "Sort.", "Bill."], ["Refund"])


def test_a_specialists_tool_can_steer_the_graph(tmp_path):
    def escalate():
        return NodeOutput(output="urgent", goto="person")

    def person(node_input):
        return f"A person takes the {node_input} case."

    flow = Workflow("w", [("START", team(escalate))], nodes=[person])
    chat = Chatting(flow, ScriptedModel([to("billing"), ToolCall("escalate")]), tmp_path)
    assert chat.say("Refund").output == "A person takes the urgent case."


@pytest.mark.parametrize("order", [1, -1])
def test_a_goto_beside_a_transfer_ends_the_turn_with_the_tools_output(order, tmp_path):
    def escalate():
        return NodeOutput(output="the fee").with_goto("manager")

    def manager(node_input):
        return f"About {node_input}."

    model = ScriptedModel([to("billing"), [to("tech"), ToolCall("escalate")][::order], "Paid."])
    chat = Chatting(Workflow("w", [("START", team(escalate))], nodes=[manager]), model, tmp_path)
    assert [chat.say(each).output for each in "ab"] == ["About the fee.", "Paid."]
    assert speakers(chat) == ["Sort.", "Bill.", "Bill."]


@pytest.mark.parametrize("way", [["billing"], ["billing", "triage"], ["billing", "triage", "billing"]])
def test_a_cancel_after_a_restart_undoes_the_tool_of_a_member_that_took_over(way, tmp_path):
    released = []
    hold = FunctionTool(lookup, undo=lambda node_input: released.append(node_input))
    tools = [hold, FunctionTool(lambda: None, True, name="pay")]
    root = Agent("triage", tools=tools, sub_agents=[Agent("billing", tools=tools)])
    chat = Chatting(root, ScriptedModel([*map(to, way), ToolCall("lookup"), ToolCall("pay")]), tmp_path)
    chat.say("Refund")
    assert (chat.cancel().status, released) == ("cancelled", ["order 7"])
