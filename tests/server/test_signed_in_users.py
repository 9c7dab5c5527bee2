"""What each kind of user can do and see."""

import asyncio
import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
from fastapi import FastAPI, HTTPException
from fastapi.testclient import TestClient
from pydantic_ai import BinaryContent

from ratoon import Agent, Context, FunctionTool, NodeFailed, RequestInput, Schedule, UsageError, Workflow, node
from ratoon.server import User, create_app
from ratoon.testing import ScriptedModel, ToolCall

PEOPLE = {
    "ann": User("ann"),
    "bob": User("bob"),
    "mia": User("mia", ["managers"]),
    "lee": User("lee", ["lawyers", "managers"]),
    "root": User("root", is_admin=True),
}
SECRETS = ("for managers", "for lawyers", "the app's", "select 1", "Traceback", "test_signed_in_users.py")


def prepare(ctx: Context, node_input):
    ctx.state.update({"note": "private note", "app:rule": "the app's"})
    return node_input


def query():
    raise ConnectionError("select 1")


@node(rerun_on_resume=True)
async def review(ctx: Context, node_input):
    with pytest.raises(NodeFailed):
        await ctx.run_node(query)
    await asyncio.gather(
        ctx.ask("Sure?", payload="private payload"),
        ctx.ask("for managers", payload=BinaryContent(b"risk", media_type="text/plain"), to="managers"),
        ctx.ask("for lawyers", response_schema=bool, to="lawyers"),
    )
    return "private output"


def approval():
    return RequestInput("Pay?", interrupt_id="pay", response_schema=bool, to="managers")


def same(node_input):
    return node_input


def tone(ctx: Context):
    return [ctx.state.get("tone"), ctx.user]


@node(rerun_on_resume=True)
async def hear(ctx: Context):
    return await ctx.receive("rating")


WORKFLOWS = [
    Workflow("claim", [("START", prepare, review)]),
    Workflow("pay", [("START", approval)]),
    Workflow("echo", [("START", same)]),
    Workflow("broken", [("START", query)]),
    Workflow("halting", [("START", tone)], interrupt_before=["tone"]),
    Workflow("listen", [("START", hear)]),
]


class Site:
    def __init__(self, client):
        self.client = client

    def __call__(self, who, route, body=None, expect=200, **query):
        method, path = route.split()
        headers = {"authorization": "Bearer token"} if who == "token" else {"x-user": who}
        for _ in range(300):  # A worker may still be letting the thread go.
            response = self.client.request(method, f"/api{path}", json=body, headers=headers, params=query)
            if response.status_code != 409:
                break
            time.sleep(0.1)
        assert expect in (None, response.status_code), response.text
        return response

    def start(self, who, workflow, thread_id=None, expect=200, **more):
        body = {"workflow": workflow, "thread_id": thread_id, **more}
        return self(who, "POST /threads", body, expect, wait=30).json()

    def claim(self, thread_id="t"):
        """The ids of its questions, by role."""
        return {each["to"]: each["id"] for each in self.start("ann", "claim", thread_id)["questions"]}

    def answer(self, who, answers, expect=200, thread_id="t", **more):
        return self(who, f"POST /threads/{thread_id}/answers", {"answers": answers, **more}, expect, wait=30).json()

    def agui(self, who, workflow, run_id, said=None, **more):
        lines = self(who, f"POST /agui/{workflow}", run_input(run_id, said) | more).text.splitlines()
        return [json.loads(line[5:]) for line in lines if line.startswith("data:")]


def run_input(run_id, said=None):
    messages = [{"id": "m", "role": "user", "content": said}] if said else []
    return {"threadId": "t", "runId": run_id, "messages": messages, "tools": [], "context": []}


def signed_in(request):
    return PEOPLE.get(request.headers.get("x-user"))


@pytest.fixture
def serve():
    with ExitStack() as stack:

        def serve(workflows=WORKFLOWS, store="memory", authenticate=signed_in, **options):
            app = create_app(workflows, store=store, token="token", authenticate=authenticate, **options)
            return Site(stack.enter_context(TestClient(app, raise_server_exceptions=False)))

        yield serve


@pytest.fixture
def site(serve):
    return serve()


# For ann's thread "t", which has a question for her and one for managers: the body, then what ann, bob and mia get.
ROUTES = {
    "GET /me": (None, 200, 200, 200),
    "GET /workflows": (None, 200, 200, 200),
    "GET /threads": (None, 200, 200, 200),
    "GET /inbox": (None, 200, 200, 200),
    "POST /threads": ({"thread_id": "t", "if_busy": "queue"}, 200, 404, 404),
    "POST /agui": (run_input("r"), 200, 404, 404),
    "POST /agui/{workflow}": (run_input("r", "Hi"), 200, 404, 404),
    "GET /threads/{thread_id}": (None, 200, 404, 404),
    "GET /threads/{thread_id}/summary": (None, 200, 404, 404),
    "GET /threads/{thread_id}/messages": (None, 200, 404, 404),
    "GET /threads/{thread_id}/history": (None, 200, 404, 404),
    "GET /threads/{thread_id}/calls": (None, 200, 404, 404),
    "GET /threads/{thread_id}/calls/{call_id}": (None, 200, 404, 404),
    "GET /threads/{thread_id}/calls/{call_id}/exchange": (None, 200, 404, 404),
    "GET /threads/{thread_id}/events": (None, 200, 404, 404),
    "GET /threads/{thread_id}/questions/{question_id}": (None, 200, 404, 200),
    "POST /threads/{thread_id}/answers": ({"answers": {"{question_id}": True}}, 403, 404, 200),
    "GET /threads/{thread_id}/chat": (None, 200, 404, 404),
    "GET /inbox/count": (None, 200, 200, 200),
    "POST /threads/{thread_id}/send": ({"topic": "rating"}, 200, 404, 404),
    "POST /threads/{thread_id}/cancel": (None, 200, 404, 404),
    "POST /threads/{thread_id}/resume": (None, 200, 404, 404),
    "POST /threads/{thread_id}/fork": ({"at": "claim@1/review@1"}, 403, 404, 404),
    "DELETE /threads/{thread_id}": (None, 204, 404, 404),
    "DELETE /users/{user}": (None, 403, 403, 403),
    "DELETE /cache": (None, 403, 403, 403),
}


def test_every_route_of_the_schema_gives_each_kind_of_user_their_due(serve, store):
    site = serve(WORKFLOWS[0], store, client_topics=["rating"])
    paths = site("ann", "GET /openapi.json").json()["paths"]
    routes = [f"{method.upper()} {path.removeprefix('/api')}" for path, methods in paths.items() for method in methods]
    assert sorted(routes) == sorted(ROUTES), "Say in ROUTES who may use a new route."

    def fresh():
        site("token", "DELETE /users/ann")
        question, call = site.claim()["managers"], site("ann", "GET /threads/t/calls").json()["calls"][0]["id"]
        return {"thread_id": "t", "workflow": "claim", "user": "ann", "call_id": str(call), "question_id": question}

    names = fresh()
    for route, (body, *statuses) in ROUTES.items():
        works = 204 if 204 in statuses else 200
        expected = {"nobody": 401, **dict(zip(("ann", "bob", "mia"), statuses, strict=True))}
        for who, status in (expected | {"root": works, "token": works}).items():
            filled = re.sub(r"{(\w+)}", lambda name, names=names: names[name[1]], json.dumps([route, body]))
            text = site(who, *json.loads(filled), status).text
            assert who not in ("nobody", "bob", "mia") or "private" not in text, (who, route)
            assert who not in ("nobody", "ann", "bob") or not [each for each in SECRETS if each in text], (who, route)
            if status < 300 and not route.startswith("GET"):
                names = fresh()


def test_anothers_thread_looks_like_one_that_is_not_there(site):
    question = site.claim()[None]
    site.start("token", "echo", "nobodys")
    for route, (body, *_) in ROUTES.items():
        if "{thread_id}" in route:
            filled = [json.dumps([route, body]).replace("{question_id}", question)]
            filled = [
                filled[0].replace("{thread_id}", each).replace("{call_id}", "2") for each in ("t", "no", "nobodys")
            ]
            assert len({site(who, *json.loads(each), 404).text for each in filled for who in ("bob", "mia")}) == 1, (
                route
            )
    for route in ("GET /threads", "GET /inbox"):
        assert site("bob", route, None, 404, before="t").text == site("bob", route, None, 404, before="no").text
        for query in ({}, {"user": "ann"}, {"to": "managers"}, {"search": "t"}):
            assert '"t"' not in site("bob", route, **query).text
    assert site.start("bob", "echo", "t", 404) == site.start("bob", "echo", "t", 404, request_id="r", user="ann")


def test_a_route_that_the_app_adds_is_for_admins(site):
    site.client.app.get("/api/report")(lambda: "all")
    assert [site(who, "GET /report", expect=None).status_code for who in ("nobody", "ann", "root")] == [401, 403, 200]


def test_a_request_id_is_each_users_own_and_its_thread_cannot_be_taken_first(site):
    first, second = (site.start(who, "echo", input=who, request_id="r") for who in ("ann", "bob"))
    assert (first["output"], second["output"]) == ("ann", "bob")
    assert site.start("ann", "echo", first["thread_id"], input="more")["output"] == "more"
    site("ann", f"DELETE /threads/{first['thread_id']}", expect=204)
    for kept in (first["thread_id"], "call-" + "0" * 32, "daily-20300101T000000Z"):
        assert "keeps ids like" in site.start("bob", "echo", kept, 422)["detail"]


def test_an_owner_sees_that_a_question_waits_for_others_and_not_what_it_says(site):
    ids = site.claim()
    site.answer("mia", {ids["managers"]: "for managers only"})
    seen = [site("ann", f"GET /threads/t{route}", files=True).text for route in ("", "/history", "/events")]
    seen += [site("ann", f"GET /threads/t/questions/{each}").text for each in ids.values()]
    for call in site("ann", "GET /threads/t/calls").json()["calls"]:
        seen.append(site("ann", f"GET /threads/t/calls/{call['id']}").text)
    seen.append(json.dumps(site.agui("ann", "claim", "r")))
    assert [each for each in SECRETS if each in "".join(seen)] == []
    assert all(each in "".join(seen) for each in ("private note", "private payload", "ConnectionError", "mia"))
    whole = site("root", "GET /threads/t/history").text
    assert [each for each in SECRETS if each not in whole] == []
    assert [each["question"]["id"] for each in site("ann", "GET /inbox").json()["questions"]] == [ids[None]]


def test_what_a_hook_takes_out_of_a_tools_result_is_not_in_a_users_history(serve):
    tool = Workflow("find", [("START", node(lambda: "card 4111", name="look_up"), same)])
    model = ScriptedModel([ToolCall("find"), "Done."])
    site = serve(Agent("desk", model=model, tools=[tool], after_tool=lambda *_: "hidden"))
    assert site.start("ann", "desk", "t", input="Go.")["output"] == "Done."
    calls = [f"calls/{call['id']}" for call in site("ann", "GET /threads/t/calls").json()["calls"]]
    assert [
        each for each in ("history", "events", *calls) if "card 4" in site("ann", f"GET /threads/t/{each}").text
    ] == []
    assert "card 4111" not in site("root", "GET /threads/t/history").text


def test_a_failure_tells_a_user_only_where_it_was(site):
    assert site.start("ann", "broken", "t")["error"] == "broken@1/query@1 raised ConnectionError"
    assert "select 1" not in site("ann", "GET /threads/t/events").text + json.dumps(site.agui("ann", "broken", "r"))
    assert "select 1" in site("root", "GET /threads/t").json()["error"]
    for options in ({"retry": "failed"}, {"on_divergence": "reuse"}):
        site("ann", "POST /threads/t/resume", options, 403)


def test_a_role_holder_gets_the_questions_of_their_roles_and_no_more(site):
    ids = site.claim()
    for answers in ({ids[None]: 1}, {ids["lawyers"]: True}, {ids["managers"]: 1, ids[None]: 1}, {"q1": 1}, {}):
        assert site.answer("mia", answers, 404)["detail"] == "There is no such thread."
    site.answer("mia", {ids["managers"]: 1}, 403, state={"note": "mine"})
    site.answer("mia", {ids["managers"]: 1}, 403, by="lee")
    assert site.answer("lee", {ids["lawyers"]: [1]}, 422)["error"] == "InvalidAnswer"
    left = site.answer("lee", {ids["lawyers"]: True})
    assert (list(left), [each["id"] for each in left["questions"]]) == (["thread_id", "questions"], [ids["managers"]])
    assert site("root", f"GET /threads/t/questions/{ids['lawyers']}").json()["by"] == "lee"
    assert site("mia", "GET /threads").json()["threads"] == []
    site("ann", "POST /threads/t/cancel")
    assert "Open" not in site.answer("mia", {ids["managers"]: 1}, 422)["detail"]


def test_a_role_holder_filters_the_inbox_by_user_but_not_by_anothers_labels(serve, store):
    site = serve(store=store)
    for who in "ann", "bob", "mia":
        site.start("token", "pay", who, user=who, labels={"plan": "gold"})
    site.start("ann", "halting", "private")

    def listed(**query):
        return [each["thread_id"] for each in site("mia", "GET /inbox", **query).json()["questions"]]

    assert (listed(user="ann"), listed(user="an"), listed(label="plan=gold")) == (["ann"], [], ["mia"])
    assert site("mia", "GET /threads", user="ann").json()["threads"] == []


def test_an_inbox_pages_through_own_and_addressed_questions_while_they_are_answered(serve, store):
    site = serve(store=store)
    for name in "abcde":
        site.start(*(("lee", "halting") if name in "bd" else ("ann", "pay")), name)
    site.start("bob", "halting", "f")
    found, query = [], {}
    while query.get("before", "") is not None:
        page = site("lee", "GET /inbox", limit=1, **query).json()
        for each in page["questions"]:
            found.append(each["thread_id"])
            site.answer("lee", {each["question"]["id"]: True}, thread_id=each["thread_id"])
        query = {"before": page["next"]}
    assert "".join(found) == "edcba"
    site("lee", "GET /inbox", expect=404, before="f")


def test_an_owner_cannot_answer_for_a_role_by_any_name_or_protocol(site):
    [question] = site.start("ann", "pay", "t")["questions"]
    for key in (question["id"], "pay"):
        assert site.answer("ann", {key: True}, 403)["error"] == "NotAllowed"
        resume = [{"interruptId": key, "status": "resolved", "payload": True}]
        assert site.agui("ann", "pay", "r", resume=resume)[-1]["code"] == "NotAllowed"
    assert site("ann", "POST /threads/t/resume", wait=30).json()["questions"] == [question]
    [own] = site.start("mia", "pay", "hers")["questions"]
    assert site.answer("mia", {own["id"]: True}, thread_id="hers")["output"] is True


def test_users_write_only_what_the_app_has_opened(serve):
    site = serve(client_state=["tone"], client_topics=["rating"])
    for closed in ({"state": {"role": 1}}, {"state": {"app:x": 1}}, {"user": "bob"}, {"priority": 1}):
        site.start("ann", "halting", "t", 403, **closed)
    asked = site.start("ann", "halting", "t", state={"tone": "dry"})["questions"][0]["id"]
    site.start("ann", "halting", "t", 403, state={"role": 1}, if_busy="queue")
    site.answer("ann", {asked: True}, 403, state={"role": 1})
    site.answer("ann", {asked: {"state": {"role": 1}}}, 403)
    assert site.answer("ann", {asked: {"state": {"tone": "warm"}}})["output"] == ["warm", "ann"]
    site.start("ann", "listen", "ear")
    site("ann", "POST /threads/ear/send", {"topic": "paid"}, 403)
    assert site("ann", "POST /threads/ear/send", {"topic": "rating", "value": 5}, wait=30).json()["output"] == 5
    with pytest.raises(UsageError, match="for all"):
        serve(client_state=["app:tone"])


def test_a_file_can_be_named_only_by_somebody_who_is_shown_it(site):
    ids = site.claim()
    file = site("mia", "GET /inbox").json()["questions"][0]["question"]["payload"]
    assert "shows no file" in site.answer("ann", {ids[None]: file}, 422)["detail"]
    assert "shows no file" in site.start("bob", "echo", None, 422, input=file)["detail"]
    site.start("bob", "echo", None, 422, input={"kind": "uploaded-file", "file_id": "f", "provider_name": "openai"})
    site.answer("mia", {ids["managers"]: file})
    assert site("mia", f"GET /threads/t/questions/{ids['managers']}", files=True).json()["answer"]["data"]


def test_a_front_end_can_write_while_a_manager_has_yet_to_answer(site):
    last = site.agui("ann", "pay", "r1", "one")[-1]
    assert (last["outcome"]["type"], last["metadata"]) == ("success", {"status": "paused", "waits_for": ["managers"]})
    assert site.agui("ann", "pay", "r2", "two")[-1]["code"] == "ThreadBusy"
    for _ in range(2):
        last = site.agui("ann", "pay", "r2", "two", forwardedProps={"ratoon": {"if_busy": "queue"}})[-1]
        assert last["metadata"]["queued"] == 1
    assert site.agui("ann", "pay", "r3", "x", forwardedProps={"ratoon": {"priority": 1}})[-1]["code"] == "NotAllowed"


def test_each_queued_run_of_a_front_end_is_told_only_its_own_turn(site):
    def run(said):
        events = site.agui("ann", "echo", said, said, forwardedProps={"ratoon": {"if_busy": "queue"}})
        turns = {each["stepName"].partition("/")[0] for each in events if each["type"] == "STEP_STARTED"}
        return events[-1]["result"], len(turns)

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(run, "abcdef")) == [(said, 1) for said in "abcdef"]


def test_a_queued_calls_thread_is_its_callers_to_stop(serve, postgres_url):
    flow = Workflow("far", [("START", node(approval, queue="far"))])
    site = serve(flow, postgres_url, queues=["default", "far"])
    site("ann", "POST /threads", {"thread_id": "t"})
    for _ in range(300):
        if asked := site("mia", "GET /inbox").json()["questions"]:
            break
        time.sleep(0.1)
    thread, answers = asked[0]["thread_id"], {asked[0]["question"]["id"]: True}
    site("ann", f"GET /threads/{thread}")
    site("bob", f"GET /threads/{thread}", expect=404)
    site.answer("ann", answers, 403, thread)
    for route in ("POST /threads/{}/cancel", "POST /threads/{}/resume", "DELETE /threads/{}"):
        site("ann", route.format(thread), expect=403)
    site.answer("mia", answers, 200, thread)
    assert site("ann", "GET /threads/t", wait=30).json()["output"] is True


def test_an_admin_owns_what_they_start_and_only_the_token_names_who_answered(site):
    assert site("root", "GET /me").json() == {"id": "root", "roles": [], "is_admin": True}
    assert site("token", "GET /me").json() == {"id": None, "roles": [], "is_admin": True}
    site.start("root", "echo", "own")
    assert site("root", "GET /threads/own/summary").json()["user"] == "root"
    ids = site.claim()
    site.answer("root", {ids["lawyers"]: True}, 403, by="lee")
    site.answer("token", {ids["lawyers"]: True}, by="lee")


def test_signing_in_may_be_async_or_refuse_and_a_mistake_in_it_lets_nobody_in(serve):
    async def authenticate(request):
        if (name := request.headers["x-user"]) == "banned":
            raise HTTPException(403, "Banned.")
        return PEOPLE.get(name, True)

    site = serve(authenticate=authenticate)
    assert [site(who, "GET /me", expect=None).status_code for who in ("ann", "banned", "other")] == [200, 403, 500]
    for unfit in ((7,), ("ann", "managers"), ("ann", (), "no")):
        with pytest.raises(UsageError):
            User(*unfit)


@pytest.mark.parametrize("has_lifespan", [True, False])
def test_deps_are_entered_once_for_a_mounted_apps_lifetime(has_lifespan):
    happened = []

    class Pool(dict):
        async def __aenter__(self):
            happened.append("opened")
            return self

        async def __aexit__(self, *_):
            happened.append("closed")

    def count(ctx: Context):
        return len(ctx.deps)

    def authenticate(request):
        return request.state.deps.get(request.headers.get("x-key"))

    inner = create_app(count, store="memory", deps=Pool(key=User("ann")), authenticate=authenticate)
    app = FastAPI(lifespan=(lambda _: inner.router.lifespan_context(inner)) if has_lifespan else None)
    app.mount("/in", inner)
    with TestClient(app, headers={"x-key": "key"}) as client:
        assert [client.post("/in/api/threads?wait=30", json={}).json()["output"] for _ in range(2)] == [1, 1]
        assert happened == ["opened"]
    assert happened == ["opened", "closed"]


def test_a_user_is_not_shown_the_instruction_or_the_apps_memory_in_it(serve):
    desk = Agent("desk", "Never mention {app:rule}.", model=ScriptedModel(["Hello."]))
    site = serve(Workflow("chat", [("START", prepare, desk)]))
    assert site.start("ann", "chat", "t", input="Hi.")["output"] == "Hello."
    calls = [f"calls/{call['id']}" for call in site("ann", "GET /threads/t/calls").json()["calls"]]
    seen = "".join(site("ann", f"GET /threads/t/{each}").text for each in ("history", "events", "chat", *calls))
    assert "Never mention" not in seen and "the app's" not in seen
    assert "Never mention the app's." in site("root", "GET /threads/t/history").text


def test_users_start_only_the_workflows_that_are_open_to_them(serve):
    site = serve(client_workflows=["echo"])
    assert [each["name"] for each in site("ann", "GET /workflows").json()] == ["echo"]
    assert site.start("ann", None, input=1)["output"] == 1
    assert "pay" not in site.start("ann", "nothing", expect=404)["detail"]
    site.start("ann", "pay", expect=403)
    site("ann", "POST /agui/pay", run_input("r", "Hi"), 403)
    [question] = site.start("token", "halting", "t", user="ann")["questions"]
    assert site.answer("ann", {question["id"]: True})["status"] == "completed"
    site.start("ann", None, "t", 403)


def test_a_workflow_that_only_a_schedule_has_is_not_for_users_to_start(serve, postgres_url):
    nightly = Schedule(Workflow("nightly", [("START", same)]), "0 3 1 1 *")
    site = serve(WORKFLOWS[2], postgres_url, schedules=[nightly])
    site.start("ann", "nightly", expect=403)
    assert site.start("ann", None, input=1)["output"] == site.start("root", "nightly", input=1)["output"] == 1


def test_a_user_cannot_escape_an_undo_by_deleting_the_thread(serve, store):
    credits = []
    grant = node(lambda: credits.append(10), name="grant", undo=lambda: credits.clear())
    site = serve(Workflow("advance", [("START", grant, approval)]), store)
    site.start("ann", "advance", "t")
    assert (site.client.delete("/api/threads/t", headers={"x-user": "ann"}).status_code, credits) == (409, [10])
    site("ann", "POST /threads/t/cancel")
    site("ann", "DELETE /threads/t", expect=204)
    assert credits == []


@pytest.mark.parametrize("sends_its_messages", [True, False])
def test_a_front_end_that_catches_up_after_a_managers_answer_starts_no_turn(serve, sends_its_messages):
    def refund():
        return "Paid."

    model = ScriptedModel([ToolCall("refund"), lambda request: request.prompt, "Welcome."])
    site = serve(Agent("desk", model=model, tools=[FunctionTool(refund, require_confirmation=True, to="managers")]))
    site.agui("ann", "desk", "r1", "Refund me.")
    call = {"id": "c", "type": "function", "function": {"name": "refund", "arguments": "{}"}}
    held = [*run_input("r1", "Refund me.")["messages"], {"id": "a", "role": "assistant", "toolCalls": [call]}]
    held = held if sends_its_messages else []
    assert site.agui("ann", "desk", "r2", messages=held)[-1]["metadata"]["waits_for"] == ["managers"]
    site.answer("mia", {site("mia", "GET /inbox").json()["questions"][0]["question"]["id"]: False})
    told = site.agui("ann", "desk", "r3", messages=held)[-1]["result"]
    assert "refused" in told and "user" not in told and len(model.requests) == 2
    more = [{"id": "n", "role": "user", "content": "Thanks."}, {"id": "e", "role": "assistant", "content": ""}]
    assert site.agui("ann", "desk", "r4", messages=held + more)[-1]["result"] == "Welcome."


def test_a_front_end_runs_a_workflow_without_an_input_again(site):
    for number in "12":
        assert site.agui("ann", "echo", number)[2]["stepName"] == f"echo@{number}"
