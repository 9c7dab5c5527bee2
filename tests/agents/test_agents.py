import asyncio
import datetime

import pytest
from pydantic import BaseModel
from pydantic_ai.models.test import TestModel as MadeUpModel

from ratoon import Agent, Context, LimitExceeded, NodeFailed, RequestInput, SubgraphNode, UsageError, Workflow, node
from ratoon.agents.prompts import filled
from ratoon.testing import ScriptedModel, ToolCall

parent = node(rerun_on_resume=True)


class Grade(BaseModel):
    score: int


def said(request):
    return [part.content for message in request.messages for part in message.parts if hasattr(part, "content")]


@pytest.mark.parametrize(
    ("instruction", "expected"),
    [
        ("{a} and {b}", '{b} and [1, "é"]'),
        ("{a?}{missing?}.", "{b}."),
        ('{"x": {b}} {{a}} { a } {} {1} {a.b}', '{"x": [1, "é"]} {{a}} { a } {} {1} {a.b}'),
    ],
)
def test_an_instruction_is_filled_once_and_other_braces_stay(instruction, expected):
    assert filled(instruction, {"a": "{b}", "b": [1, "é"]}, "w@1") == expected


def test_a_missing_key_names_the_agent_and_the_key(chain):
    with pytest.raises(UsageError, match=r"w@1/writer@1 has \{topci\}.*'topic'"):
        chain(Agent("writer", "On {topci}.", model=ScriptedModel([]))).run(state={"topic": 1})


@pytest.mark.parametrize(
    ("given", "instruction", "prompt"),
    [
        ("hello", "Be kind.", "hello"),
        (None, None, "Be kind."),
        (
            {"on": datetime.date(2026, 1, 2), "grade": Grade(score=1)},
            "Be kind.",
            '{"on": "2026-01-02", "grade": {"score": 1}}',
        ),
    ],
)
def test_the_input_is_the_users_message(chain, given, instruction, prompt):
    model = ScriptedModel(["hi"])
    result = chain(Agent("a", "Be kind.", model=model, output_key="reply")).run(given)
    assert (result.output, result.state, result.usage.requests) == ("hi", {"reply": "hi"}, 1)
    assert (model.requests[0].instruction, model.requests[0].prompt) == (instruction, prompt)


@pytest.mark.parametrize("tools", [[], [lambda: None]])
@pytest.mark.parametrize(
    ("schema", "reply", "output"),
    [
        (Grade, {"score": 3}, Grade(score=3)),
        (Grade, 'So:\n```json\n{"score": 3}\n```', Grade(score=3)),
        (list[int], [1], [1]),
    ],
)
def test_a_reply_that_does_not_fit_is_sent_back(chain, tools, schema, reply, output):
    model = ScriptedModel([{"score": "high"}, reply])
    assert chain(Agent("a", "Grade.", model=model, output_schema=schema, tools=tools)).run().output == output
    assert "cannot be used" in model.requests[1].prompt


def test_a_model_without_json_output_gives_the_schema_through_a_tool(chain):
    assert chain(Agent("a", "Grade.", model=MadeUpModel(), output_schema=Grade)).run().output == Grade(score=0)


def test_repairs_are_bounded_and_a_resume_asks_once_more(chain):
    model = ScriptedModel(["no", "no", "no", {"score": 1}])
    thread = chain(Agent("grader", "Grade.", model=model, output_schema=Grade))
    with pytest.raises(NodeFailed, match="'grader' still cannot be used after 2 repairs"):
        thread.run()
    done = thread.resume()
    assert (done.output, done.usage.requests, len(model.requests)) == (Grade(score=1), 4, 4)


def test_requests_are_bounded(chain):
    model = ScriptedModel([ToolCall("lambda")] * 9)
    with pytest.raises(LimitExceeded, match="max_requests=3"):
        chain(Agent("a", "Loop.", model=model, tools=[lambda: 1], max_requests=3)).run()
    assert len(model.requests) == 3


def test_placeholders_are_part_of_a_calls_identity(chain):
    topics, model = ["tax", "law"], ScriptedModel([lambda request: request.prompt] * 2)
    writer = Agent("writer", "On {topic}", model=model)

    @parent
    async def p(ctx: Context):
        drafts = {}
        for topic in topics:
            ctx.state["topic"] = topic
            drafts[topic] = await ctx.run_node(writer)
        await ctx.ask("OK?")
        return drafts

    thread = chain(p)
    thread.run()
    topics.reverse()
    assert thread.answer("yes").output == {"tax": "On tax", "law": "On law"}


def test_tokens_come_live_with_the_agents_path_and_branch_and_are_not_replayed(chain):
    agents = [Agent(name, "Talk.", model=ScriptedModel([f"{name} says hi"])) for name in "ab"]
    thread = chain(Workflow("inner", [("START", tuple(agents))]), lambda: RequestInput("OK?"))
    events = thread.events()
    tokens = [e for e in events if e.kind == "token" and (e.path, e.branch) == ("w@1/inner@1/b@1", "b@1")]
    assert [token.data for token in tokens] == ["b", " says", " hi"]
    later = thread.events(answers={events[-1].data.questions[0].id: 1})
    assert "token" not in [event.kind for event in later]
    assert later[-1].data.usage == events[-1].data.usage == thread.get().usage


def test_a_chat_sees_earlier_turns_and_a_single_turn_does_not(chain):
    chat, single = ScriptedModel(["one", "two"]), ScriptedModel(["x", "y"])
    inner = Workflow("inner", [("START", Agent("chat", "Chat.", model=chat, mode="chat"))])
    thread = chain(SubgraphNode(inner, isolated=True), Agent("single", "Note.", model=single))
    thread.run("first")
    assert thread.run("second").state == {}
    assert said(chat.requests[1]) == ["first", "one", "second"]
    assert said(single.requests[1]) == ["two"]


def test_a_chat_sees_its_ancestors_and_never_a_sibling(chain):
    model = ScriptedModel([lambda request: request.prompt.upper()] * 9)
    chat = Agent("chat", "Chat.", model=model, mode="chat")

    @parent
    async def p(ctx: Context):
        await ctx.run_node(chat, "root")
        await ctx.run_node(chat, "left", run_id="bob", use_sub_branch=True)
        await ctx.run_node(chat, "right", run_id="bob.smith", use_sub_branch=True)
        await ctx.run_node(chat, "again", override_branch="chat@bob")
        await ctx.run_node(chat, "top")

    chain(p).run()
    assert [said(request)[::2] for request in model.requests[1:]] == [
        ["root", "left"],
        ["root", "right"],
        ["root", "left", "again"],
        ["root", "top"],
    ]


@pytest.mark.steady
def test_an_agent_that_was_cut_off_leaves_no_call_without_its_result(chain):
    async def slow():
        await asyncio.sleep(30)

    model = ScriptedModel([ToolCall("lambda"), "fine", ToolCall("slow"), "done"])
    chat = Agent("chat", "Chat.", model=model, mode="chat", tools=[slow, lambda: "found"])

    @parent
    async def p(ctx: Context, node_input):
        try:
            await asyncio.wait_for(ctx.run_node(chat, node_input), 0.3 if node_input == "second" else 30)
        except TimeoutError:
            return "gave up"

    thread = chain(p)
    assert [thread.run(text).output for text in ("first", "second", "third")] == [None, "gave up", None]
    assert said(model.requests[-1]) == ["first", "found", "fine", "third"]


def test_the_ledger_grows_linearly_with_a_conversation(thread_of):
    def size(rounds):
        model = ScriptedModel([*[ToolCall("lambda")] * rounds, "done"])
        thread = thread_of(Agent("a", "Work.", model=model, tools=[lambda: "x" * 1000]))
        thread.run()

        async def measure(runner):
            return len(repr(runner.store.read(runner.store.find(thread.id).key, 0)))

        return thread.with_runner(measure)

    assert size(40) < 4.2 * size(10)


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"mode": "task"}, "'single_turn' or 'chat'"),
        ({"tools": print}, "a list"),
        ({"tools": [lambda: 1, lambda: 2]}, "two tools"),
    ],
)
def test_a_bad_option_is_named(options, says):
    with pytest.raises(UsageError, match=says):
        Agent("a", "Hi.", **options)
