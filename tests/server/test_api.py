"""Every route and every error, against a server process on each store."""

from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import pytest

PEN = {"item": "pen", "count": 2}


def test_workflows_come_with_their_graphs_and_schemas(api):
    shop = next(each for each in api.call("GET", "/workflows") if each["name"] == "shop")
    assert (shop["needs_input"], shop["input_schema"]["required"]) == (True, ["item"])
    assert {"source": "price", "target": "approve", "route": None} in shop["graph"]["edges"]


def test_a_thread_asks_in_the_inbox_and_goes_on_with_the_answer(api):
    def asked():
        return [each for each in api.call("GET", "/inbox", workflow="shop")["questions"] if each["thread_id"] == "buy"]

    paused = api.start("shop", PEN, thread_id="buy")
    assert (paused["status"], paused["questions"][0]["payload"]) == ("paused", 6)
    assert [each["question"] for each in asked()] == paused["questions"]
    assert api.approve(paused, wait=20)["output"] == [6, True]
    assert asked() == []


def test_calls_are_shown_as_a_tree_as_a_list_and_one_by_one_for_each_turn(api):
    api.start("echo", "first", thread_id="turns")
    assert api.call("POST", "/threads", {"thread_id": "turns", "input": "second"}, wait=20)["output"] == "second"
    for query, output in (({}, "second"), ({"turn": 1}, "first")):
        assert api.call("GET", "/threads/turns/history", **query)["children"][0]["output"] == output
        call = api.call("GET", "/threads/turns/calls", **query)["calls"][-1]
        assert api.call("GET", f"/threads/turns/calls/{call['id']}")["output"] == output
    for path in ("calls?turn=3", "history?turn=3", "calls/999", "calls/-1", "calls/1"):
        assert api.call("GET", f"/threads/turns/{path}", expect=404)["error"] == "NodeNotFound"


def test_requests_with_one_request_id_start_one_turn(api):
    (api.folder / "once").touch()
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: api.start("held", "once", thread_id="once", request_id="r"), range(4)))
    assert [each["status"] for each in results] == ["completed"] * 4
    assert (api.folder / "once.notes").read_text() == "x"


def test_a_message_wakes_its_thread(api):
    assert api.start("listen", thread_id="ear")["status"] == "paused"
    assert api.call("POST", "/threads/ear/send", {"topic": "news", "value": [1]}, wait=20)["output"] == [1]


def test_a_timer_wakes_its_thread(api):
    assert api.start("nap", 1.2)["output"] == "awake"


def test_a_running_thread_is_busy_until_it_is_cancelled(api):
    api.holding("busy")
    assert api.call("GET", "/threads/busy", wait=0.1)["status"] == "running"
    assert api.call("POST", "/threads", {"thread_id": "busy"}, expect=409)["error"] == "ThreadBusy"
    assert api.call("POST", "/threads/busy/resume", expect=409)["error"] == "ThreadBusy"
    assert api.call("DELETE", "/threads/busy", expect=409)["error"] == "ThreadBusy"
    assert api.call("POST", "/threads/busy/cancel")["status"] == "cancelled"
    api.call("DELETE", "/threads/busy", expect=204)
    api.call("GET", "/threads/busy", expect=404)


def test_a_failed_thread_is_a_result_and_can_be_resumed(api):
    failed = api.start("reader", "letter.txt", thread_id="mend")
    assert failed["status"] == "failed" and "letter.txt" in failed["error"]
    (api.folder / "letter.txt").write_text("hello")
    assert api.call("POST", "/threads/mend/resume", wait=20)["output"] == "hello"


def test_a_caught_failure_runs_again_only_with_retry_failed(api):
    assert api.start("booking", "seat", thread_id="seat")["status"] == "failed"
    assert api.call("POST", "/threads/seat/resume", wait=20)["status"] == "failed"
    api.call("POST", "/threads/seat/resume", {"retry": "all"}, expect=422)
    assert api.call("POST", "/threads/seat/resume", {"retry": "failed"}, wait=20)["output"] == "x"


def test_a_fork_asks_again_and_leaves_the_original(api):
    api.approve(api.start("shop", PEN, thread_id="trunk"), wait=20)
    made = api.call("POST", "/threads/trunk/fork", {"at": "shop@1/approve@1", "new_thread_id": "twig"})
    assert (made["thread_id"], made["status"], made["questions"]) == ("twig", "paused", [])
    assert api.call("POST", "/threads/twig/resume", wait=20)["questions"][0]["payload"] == 6
    assert api.call("POST", "/threads/trunk/fork", {"at": "shop@1/approve@1", "resume": True}, wait=20)["questions"]
    assert api.call("POST", "/threads/trunk/fork", {"at": "shop@1/no@1"}, expect=422)["error"] == "UsageError"
    assert api.rested("trunk")["output"] == [6, True]


@pytest.mark.parametrize("odd", ["a/b", "a/events", "/", "100%", "%2F", "é ?#+&", "\ud800", "a\0b", "a\nb"], ids=ascii)
def test_any_text_can_be_a_threads_id(api, odd):
    api.start("echo", thread_id=(older := f"older than {odd!a}"))
    assert api.start("echo", odd, thread_id=odd)["thread_id"] == odd
    assert api.rested(odd)["output"] == odd
    with api.events(odd) as events:
        assert list(events)[-1]["data"]["data"]["thread_id"] == odd
    assert api.call("GET", "/threads", limit=1)["next"] == odd
    page = api.call("GET", f"/threads?limit=1&before={quote(odd, errors='surrogatepass')}")
    assert page["threads"][0]["thread_id"] == older
    api.call("DELETE", api.at(odd), expect=204)


def test_lists_are_filtered_and_paged(api):
    for number in range(5):
        api.start("shop" if number % 2 else "echo", PEN, thread_id=f"page-{number}")

    def listed(**query):
        page = api.call("GET", "/threads", search="page-", limit=2, **query)
        rest = listed(**query | {"before": page["next"]}) if page["next"] else ""
        return "".join(each["thread_id"][-1] for each in page["threads"]) + rest

    assert (listed(), listed(status="paused"), listed(workflow="echo")) == ("43210", "31", "420")
    assert listed(workflow="a\0") == ""


def test_the_status_filter_agrees_with_the_status_shown(site, lasting_store):
    working = site.serve(lasting_store)
    paused = [working.start("shop", PEN, thread_id=name) for name in "abcde"]
    working.process.terminate()
    idle = site.serve(lasting_store, "--no-worker")
    working.process.wait()
    assert [idle.approve(each)["status"] for each in paused[2:]] == ["running"] * 3
    idle.start("echo", thread_id="f", wait=0)
    for status, expected in (("running", "fedc"), ("paused", "ba")):
        found, query = [], {}
        while query.get("before", "") is not None:
            page = idle.call("GET", "/threads", status=status, limit=1, **query)
            found, query = found + page["threads"], {"before": page["next"]}
        assert [(each["thread_id"], each["status"]) for each in found] == [(name, status) for name in expected]


@pytest.mark.parametrize(
    ("body", "status", "error", "cause"),
    [
        ({"workflow": "shopp"}, 404, "NodeNotFound", "shop"),
        ({}, 422, "UsageError", "Say which workflow"),
        ({"workflow": "shop"}, 422, "UsageError", "needs an input"),
        ({"workflow": "shop", "input": {"item": "pen", "count": "many"}}, 422, "UsageError", "count"),
        ({"workflow": "echo", "inptu": 1}, 422, "UsageError", "inptu"),
        ({"workflow": "echo", "thread_id": ""}, 422, "UsageError", "1 to 500"),
        ([], 422, "UsageError", "body"),
    ],
)
def test_an_unfit_start_names_its_cause_and_makes_no_thread(api, body, status, error, cause):
    newest = api.call("GET", "/threads", limit=1)["next"]
    problem = api.call("POST", "/threads", body, expect=status)
    assert problem["error"] == error and cause in problem["detail"]
    assert api.call("GET", "/threads", limit=1)["next"] == newest


def test_an_unfit_answer_leaves_the_question_open(api):
    paused = api.start("shop", PEN)
    for answers in ({paused["questions"][0]["id"]: [1]}, {"no such": True}):
        problem = api.call("POST", f"{api.at(paused['thread_id'])}/answers", {"answers": answers}, expect=422)
        assert problem["error"] == "InvalidAnswer"
    assert api.rested(paused["thread_id"])["questions"] == paused["questions"]


def test_what_is_unknown_is_json_too(api):
    for thread in ("nobody", "%FF", "x" * 501):
        for route in ("", "/events", "/calls", "/history"):
            assert api.call("GET", f"/threads/{thread}{route}", expect=404)["error"] == "ThreadNotFound"
    assert api.call("GET", "/nothing", expect=404)["error"] == "NotFound"
    assert api.call("PUT", "/threads", expect=405)["error"] == "MethodNotAllowed"
    assert "wait" in api.call("POST", "/threads", {"workflow": "echo"}, expect=422, wait="nan")["detail"]
    assert "Content-Type" in api.post("/threads", content="{}").json()["detail"]
