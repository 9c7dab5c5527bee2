"""The AG-UI endpoint, as npm's @ag-ui/client sees it over a real socket."""

import asyncio
import base64
import json
import operator
import shutil
import socket
import subprocess
import threading
import urllib.error
import urllib.request
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, TypedDict

import pydantic_ai
import pytest
import uvicorn
from pydantic_ai.exceptions import ModelHTTPError
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import DeltaThinkingPart, FunctionModel

from ratoon import Agent, Event, FunctionTool, History, RetryConfig, UsageError, Workflow, node
from ratoon.server import create_app
from ratoon.stores.subscribers import Subscribers
from ratoon.testing import ScriptedModel, ToolCall

CLIENT = Path(__file__).parent / "agui_client"


@pytest.fixture(scope="module")
def installed(lacking):
    if not shutil.which("node"):
        lacking("The AG-UI client needs Node.js.")
    if not (CLIENT / "node_modules").exists():
        lacking("The AG-UI client is not installed. Run `npm install` in tests/server/agui_client.")


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def serve(stack, tmp_path):
    def serve(workflows, **options):
        app = create_app(workflows, store=tmp_path / "threads.db", token="secret", **options)
        listening = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        server = uvicorn.Server(uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=1))
        (thread := threading.Thread(target=server.run, args=([listening],))).start()
        stack.callback(thread.join)
        stack.callback(setattr, server, "should_exit", True)
        return f"http://127.0.0.1:{listening.getsockname()[1]}/api/agui"

    return serve


@pytest.fixture
def front_end(installed, serve, stack):
    def front_end(workflows, path="", **options):
        command = ["node", CLIENT / "front_end.js", serve(workflows, **options) + path, "secret"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "encoding": "utf-8"}
        client = stack.enter_context(subprocess.Popen(command, **pipes))
        stack.callback(client.kill)

        def run(say=None, **parameters):
            print(json.dumps({"say": say, **parameters}), file=client.stdin, flush=True)
            seen = SimpleNamespace(**json.loads(client.stdout.readline()))
            assert seen.refused is None
            seen.last = seen.events[-1]
            seen.texts = [m["content"] for m in seen.messages if m["role"] == "assistant" and m.get("content")]
            seen.of = lambda kind: [event for event in seen.events if event["type"] == kind]
            return seen

        return run

    return front_end


def flow(*nodes, name="flow", **options):
    return Workflow(name, [("START", *nodes)], **options)


def answering(seen, value):
    return [{"interruptId": each["id"], "status": "resolved", "payload": value} for each in seen.interrupts]


listeners = []


@pytest.fixture(autouse=True)
def noted_listeners(monkeypatch):
    listen = Subscribers.listen

    @contextmanager
    def noted(*arguments):
        with listen(*arguments) as subscriber:
            listeners.append(subscriber)
            try:
                yield subscriber
            finally:
                listeners.remove(subscriber)

    monkeypatch.setattr(Subscribers, "listen", noted)


def speaking(*attempts, in_step=None):
    """A model that streams once somebody listens, and raises the pieces that are exceptions."""
    left = iter(attempts)

    async def stream(messages, info):
        async with asyncio.timeout(30):
            while not listeners:
                await asyncio.sleep(0.005)
        for piece in next(left):
            if isinstance(piece, Exception):
                raise piece
            yield piece
            await (in_step.wait() if in_step else asyncio.sleep(0))

    return FunctionModel(stream_function=stream)


def shout(node_input: str):
    return node_input.upper()


@node(rerun_on_resume=True)
async def approve(ctx, node_input: str):
    return "sent" if await ctx.ask("Send it?", payload=node_input, response_schema=bool) else "kept"


def test_a_workflow_without_agents_shows_its_steps_its_events_and_its_output(front_end):
    def report(ctx, node_input):
        ctx.emit("progress", {"done": 1})
        yield Event(message="Working \ud800")
        yield node_input

    seen = front_end(flow(report, shout))("007")
    assert seen.texts == ["Working ?", "007"]
    assert [e["stepName"] for e in seen.of("STEP_STARTED")] == ["flow@1", "flow@1/report@1", "flow@1/shout@1"]
    assert [(e["name"], e["value"]) for e in seen.of("CUSTOM")] == [("progress", {"done": 1})]
    assert (seen.last["type"], seen.last["result"]) == ("RUN_FINISHED", "007")


def test_a_message_is_json_if_the_first_node_takes_no_text(front_end):
    def total(node_input: list[int]):
        return {"sum": sum(node_input)}

    run = front_end([flow(shout), flow(total, name="adding")], "/adding")
    assert "must be JSON" in run("one and two").last["message"]
    assert run("[1, 2]").texts == ['{"sum": 3}']


def test_parallel_agents_stream_into_messages_of_their_own(front_end):
    both = asyncio.Barrier(2)
    models = {name: speaking([f"{name}{n} " for n in range(5)], in_step=both) for name in "ab"}
    agents = tuple(Agent(name, "Talk.", model=model) for name, model in models.items())
    seen = front_end(flow(agents))("go")
    said = {m["name"]: m["content"] for m in seen.messages if m.get("name") in ("a", "b")}
    assert said == {"a": "a0 a1 a2 a3 a4 ", "b": "b0 b1 b2 b3 b4 "}
    deltas = [e["delta"] for e in seen.of("TEXT_MESSAGE_CONTENT")]
    assert deltas.index("b0 ") < deltas.index("a4 ") and deltas.index("a0 ") < deltas.index("b4 ")


def test_the_text_of_a_retried_request_is_taken_back(front_end):
    model = speaking(["False ", "start", ModelHTTPError(503, "model")], ["All ", "well."])
    seen = front_end(Agent("bot", "Talk.", model=model, retry_config=RetryConfig(initial_delay=0)))("go")
    assert "False " in [e["delta"] for e in seen.of("TEXT_MESSAGE_CONTENT")]
    assert [(m["role"], m["content"]) for m in seen.messages] == [("user", "go"), ("assistant", "All well.")]


def test_a_reply_that_is_sent_back_is_taken_back(front_end):
    seen = front_end(Agent("bot", "Count.", model=ScriptedModel(["It is seven", "7"]), output_schema=int))("go")
    assert seen.texts == ["7"]


def test_the_text_of_a_model_that_another_stands_in_for_is_taken_back(front_end):
    down = ModelHTTPError(503, "model")
    model = FallbackModel(speaking([thought("Hm"), "False ", down], [down]), speaking(["All ", "well."]))
    seen = front_end(Agent("bot", "Talk.", model=model, retry_config=RetryConfig(initial_delay=0)))("go")
    assert [(m["role"], m["content"]) for m in seen.messages if m["content"]] == [
        ("user", "go"),
        ("assistant", "All well."),
    ]


def test_the_reasoning_of_a_reply_that_is_sent_back_is_taken_back(front_end):
    model = speaking([thought("In words."), "Seven"], [thought("In digits."), "7"])
    seen = front_end(Agent("bot", "Count.", model=model, output_schema=int))("go")
    assert [m["content"] for m in seen.messages if m["content"]] == ["go", "In digits.", "7"]


def refund(order: int):
    return {"refunded": order}


def exchanges(seen):
    results = {m["toolCallId"]: json.loads(m["content"]) for m in seen.messages if m["role"] == "tool"}
    calls = [call for m in seen.messages for call in m.get("toolCalls", ())]
    return [(c["function"]["name"], json.loads(c["function"]["arguments"]), results.get(c["id"])) for c in calls]


@pytest.mark.parametrize(
    "make",
    [
        lambda m: Agent("bot", "Help.", model=m, tools=[refund]),
        lambda m: Agent("bot", "Help.", model=m, tools=[refund], before_tool=lambda *_: None),
        lambda m: pydantic_ai.Agent(m, name="bot", tools=[refund]),
    ],
)
def test_each_tool_call_has_its_own_arguments_and_result(front_end, make):
    model = ScriptedModel([[ToolCall("refund", {"order": n}) for n in (1, 2)], "Both done."])
    seen = front_end(flow(make(model)))("go")
    assert exchanges(seen) == [("refund", {"order": n}, {"refunded": n}) for n in (1, 2)]
    assert seen.texts == ["Both done."]


def test_a_tool_that_needs_approval_gets_its_result_in_the_next_run(front_end):
    model = ScriptedModel([ToolCall("refund", {"order": 7}), "Done."])
    run = front_end(Agent("bot", "Help.", model=model, tools=[FunctionTool(refund, require_confirmation=True)]))
    paused = run("go")
    assert [each["toolCallId"] for each in paused.interrupts] == [paused.of("TOOL_CALL_START")[0]["toolCallId"]]
    done = run(resume=answering(paused, True))
    assert (exchanges(done), done.texts) == ([("refund", {"order": 7}, {"refunded": 7})], ["Done."])


def test_a_question_is_an_interrupt_that_outlasts_an_unfit_answer(front_end):
    run = front_end(flow(shout, approve))
    (asked,) = (paused := run("hi")).interrupts
    assert (asked["message"], asked["metadata"]["payload"]) == ("Send it?", "HI")
    assert asked["responseSchema"] == {"type": "boolean"}
    assert run(resume=answering(paused, "perhaps")).last["code"] == "InvalidAnswer"
    done = run(resume=answering(paused, False))
    assert (done.texts, done.interrupts) == (["kept"], [])
    assert "flow@1/shout@1" not in [e["stepName"] for e in done.of("STEP_STARTED")]


def test_cancelling_an_interrupt_ends_the_turn_and_frees_the_thread(front_end):
    run = front_end(flow(approve))
    (asked,) = run("one").interrupts
    assert run(resume=[{"interruptId": asked["id"], "status": "cancelled"}]).last["outcome"] == {"type": "cancelled"}
    assert run("two").interrupts[0]["metadata"]["payload"] == "two"


def test_after_a_failure_the_same_message_retries_and_another_starts_afresh(front_end):
    ran = []

    def first(node_input):
        ran.append(node_input)
        return node_input

    def second(node_input):
        ran.append("second")
        if node_input == "bad" or len(ran) == 2:
            raise ValueError("out of paper")
        return node_input

    run = front_end(flow(first, second))
    failed = run("a").last
    assert failed["type"] == "RUN_ERROR" and "out of paper" in failed["message"]
    assert (run().texts, ran) == (["a"], ["a", "second", "second"])
    assert run("bad").last["type"] == "RUN_ERROR"
    assert run("b").texts == ["a", "b"]


class Notes(TypedDict, total=False):
    log: Annotated[list[str], operator.add]
    role: str
    tone: str


def note(ctx, node_input: str, role: str = "guest", tone: str = "plain"):
    ctx.state["log"], ctx.state["role"] = [node_input], role
    return f"{role} {tone}"


@pytest.mark.parametrize(("opened", "said"), [((), "guest plain"), (["tone"], "guest warm")])
def test_state_that_comes_back_writes_only_the_keys_that_were_opened(front_end, opened, said):
    run = front_end(flow(note, state_schema=Notes), client_state=opened)
    assert run("a").state == {"log": ["a"], "role": "guest"}
    seen = run("b", edit={"role": "admin", "tone": "warm"})
    assert (seen.texts[-1], seen.state["log"], seen.state["role"]) == (said, ["a", "b"], "guest")


def test_a_key_with_a_reducer_cannot_be_opened():
    with pytest.raises(UsageError, match="'log': that key has a reducer"):
        create_app(flow(note, state_schema=Notes), store="memory", client_state=["log"])


def opened(url, run_id, *contents, token="secret"):
    messages = [{"id": str(number), "role": "user", "content": each} for number, each in enumerate(contents)]
    body = json.dumps({"threadId": "chat", "runId": run_id, "messages": messages}).encode()
    headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
    return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(urllib.request.Request(url, body, headers))


def post(*arguments, **options):
    with opened(*arguments, **options) as response:
        return [json.loads(line.removeprefix(b"data: ")) for line in response if line.startswith(b"data: ")]


def test_a_repeated_run_id_is_told_again_and_runs_nothing(serve):
    url = serve(flow(note, state_schema=Notes))
    post(url, "one", "a")
    *_, state, last = post(url, "one", "a")
    assert (state["snapshot"]["log"], last["result"]) == (["a"], "guest plain")
    assert "another input" in post(url, "one", "c")[-1]["message"]
    post(url, "two", "b")
    assert "earlier turn" in post(url, "one", "a")[-1]["message"]


def test_a_paused_thread_refuses_a_message_and_shows_its_interrupts_to_a_run_without_one(serve):
    url = serve(flow(approve))
    outcome = post(url, "one", "a")[-1]["outcome"]
    assert outcome["interrupts"][0]["id"] in post(url, "two", "b")[-1]["message"]
    assert post(url, "three")[-1]["outcome"] == outcome


@pytest.mark.parametrize(
    ("path", "token", "status"), [("", "wrong", 401), ("/flow", "", 401), ("/nope", "secret", 404)]
)
def test_a_wrong_token_or_workflow_is_an_http_error(serve, path, token, status):
    with pytest.raises(urllib.error.HTTPError, match=str(status)) as refusal:
        post(serve(flow(shout)) + path, "one", "a", token=token)
    refusal.value.close()


def thought(text):
    return {0: DeltaThinkingPart(content=text)}


def test_reasoning_is_a_message_before_the_reply_whether_it_is_streamed_or_told_again(front_end, serve):
    agent = Agent("desk", "Help.", model=speaking([thought("Let me "), thought("see."), "It ", "ships."]))
    seen = front_end(agent)("When?", runId="one")
    assert [(m["role"], m["content"]) for m in seen.messages[1:]] == [
        ("reasoning", "Let me see."),
        ("assistant", "It ships."),
    ]
    again = post(serve(agent), "one", "When?")
    assert [event["delta"] for event in again if "delta" in event] == ["Let me see.", "It ships."]


def test_reasoning_that_a_failure_cuts_off_is_closed(front_end):
    model = speaking([thought("Hm"), ModelHTTPError(503, "m")], [thought("Well."), "Yes."])
    seen = front_end(Agent("desk", "Help.", model=model, retry_config=RetryConfig(initial_delay=0.01)))("So?")
    assert [m["content"] for m in seen.messages[-2:]] == ["Well.", "Yes."]
    assert len(seen.of("REASONING_START")) == len(seen.of("REASONING_END"))


def pay(dollars: int):
    return f"Paid {dollars}."


@pytest.mark.parametrize(
    ("answer", "told"),
    [({"approved": True, "arguments": {"dollars": 20}}, "Paid 20."), ({"approved": False, "reason": "Late."}, "Late.")],
)
def test_a_specialist_speaks_under_its_name_and_its_tool_call_can_be_edited(front_end, answer, told):
    calls = [ToolCall("transfer_to_agent", {"agent_name": "billing"}), ToolCall("pay", {"dollars": 90})]
    model = ScriptedModel([*calls, "Done."])
    billing = Agent("billing", model=model, tools=[FunctionTool(pay, require_confirmation=True)])
    run = front_end(Agent("desk", model=model, sub_agents=[billing]))
    paused = run("Pay me.")
    assert [event["toolCallName"] for event in paused.of("TOOL_CALL_START")] == ["transfer_to_agent", "pay"]
    done = run(resume=answering(paused, answer))
    assert told in model.requests[2].prompt and told in done.of("TOOL_CALL_RESULT")[0]["content"]
    assert (done.texts, done.messages[-1]["name"]) == (["Done."], "billing")


def test_a_summary_of_older_turns_is_not_told_as_a_message(serve):
    def reply(messages, info):
        return pydantic_ai.ModelResponse([pydantic_ai.TextPart("Yes." if info.instructions == "Help." else "Summary.")])

    url = serve(Agent("desk", "Help.", model=FunctionModel(reply), history=History(max_tokens=1000)))
    events = [event for turn in range(5) for event in post(url, str(turn), "Many words. " * 100)]
    assert any("shorten_history" in event.get("stepName", "") for event in events)
    assert [event["delta"] for event in events if "delta" in event] == ["Yes."] * 5


PNG = b"\x89PNG\r\n\x1a\n" + bytes(range(256))
DATA = base64.b64encode(PNG).decode()


def image(kind="data", value=DATA, media_type="image/png"):
    return {"type": "image", "source": {"type": kind, "value": value, "mimeType": media_type}}


def test_a_front_ends_files_reach_the_model_as_files(front_end):
    model = ScriptedModel(["A kettle."])
    link = {"type": "document", "source": {"type": "url", "value": "https://shop.example/receipt.pdf"}}
    said = [{"type": "text", "text": "What?"}, image() | {"metadata": {"filename": "a.png"}}, link]
    assert front_end(Agent("desk", "Look.", model=model))(said).texts == ["A kettle."]
    text, photo, receipt = model.requests[0].messages[-1].parts[-1].content
    assert (text, photo.data, photo.identifier, receipt.kind) == ("What?", PNG, "a.png", "document-url")


@pytest.mark.parametrize(
    "part",
    [
        image(),
        image("url", f"data:image/png;base64,{DATA}", None),
        {"type": "binary", "mimeType": "image/png", "data": DATA, "filename": "a.png"},
    ],
    ids=["data", "data-url", "binary"],
)
def test_a_file_may_come_alone_and_is_told_without_its_bytes(serve, part):
    url = serve(flow(node(lambda node_input: node_input, name="same")))
    for _ in range(2):  # The second is a repeat.
        events = post(url, "one", [part])
        assert events[-1]["result"][0]["size"] == len(PNG) and DATA[:12] not in json.dumps(events)


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        (image(value="not base64!"), "not valid base64"),
        (image(media_type="image/x-odd"), "'image/x-odd'"),
        (image("file", "file-1"), "by its id"),
        (image("url", "http://127.0.0.1/a.png"), "private address"),
    ],
)
def test_an_unfit_file_is_an_http_error(serve, part, cause):
    with pytest.raises(urllib.error.HTTPError, match="422") as refusal:
        post(serve(flow(shout)), "one", [part])
    with refusal.value:
        assert cause in json.load(refusal.value)["detail"]


def test_a_quiet_stream_is_kept_alive(serve, monkeypatch):
    monkeypatch.setattr("fastapi.routing._PING_INTERVAL", 0.02)
    heard = threading.Event()
    with opened(serve(flow(node(lambda: heard.wait(60), name="wait"))), "one", "a") as response:
        assert any(line.startswith(b":") for line in response)
        heard.set()
        assert b"RUN_FINISHED" in response.read()
