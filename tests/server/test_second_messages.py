"""Requests that must fit the thread as it stands: second messages, late cancels and questions that were answered."""

from concurrent.futures import ThreadPoolExecutor

PEN = {"item": "pen", "count": 2}


def test_a_start_can_expect_a_new_thread_or_an_existing_one(api):
    body = {"workflow": "echo", "thread_id": "expected", "input": 1}
    assert api.call("POST", "/threads", body | {"expect": "existing"}, expect=404)["error"] == "ThreadNotFound"
    for _ in range(2):
        assert api.call("POST", "/threads", body | {"expect": "new", "request_id": "r"}, wait=20)["output"] == 1
    assert api.call("POST", "/threads", body | {"expect": "new"}, expect=409)["error"] == "ThreadExists"
    assert api.call("POST", "/threads", body | {"expect": "existing", "input": 2}, wait=20)["output"] == 2
    assert api.call("POST", "/threads", body | {"request_id": "r"}, wait=20)["output"] == 1


def test_each_queued_input_gets_the_output_of_its_own_turn(api):
    with ThreadPoolExecutor(4) as pool:
        sent = [pool.submit(api.start, "echo", n, thread_id="line", if_busy="queue") for n in range(8)]
    assert [each.result()["output"] for each in sent] == list(range(8))


def test_an_input_behind_a_pause_gets_that_pause_and_the_answer_gets_its_own_turn(api):
    paused = api.start("shop", PEN, thread_id="behind")
    held_up = api.start("shop", {"item": "ink"}, thread_id="behind", if_busy="queue")
    assert (held_up["questions"], held_up["queued"]) == (paused["questions"], 1)
    assert api.approve(paused, wait=20)["output"] == [6, True]
    assert api.rested("behind")["questions"][0]["payload"] == 3


def test_a_late_cancel_spares_the_next_turn(api):
    api.start("shop", PEN, thread_id="late")
    api.start("shop", {"item": "ink"}, thread_id="late", if_busy="queue")
    assert api.call("POST", "/threads/late/cancel", {"turn": 1})["status"] == "cancelled"
    assert api.rested("late")["status"] == "paused"
    api.call("POST", "/threads/late/cancel", {"turn": 1}, expect=409)
    assert api.rested("late")["status"] == "paused"


def test_a_question_tells_what_became_of_it(api):
    def status(paused):
        return api.call("GET", f"/threads/fate/questions/{paused['questions'][0]['id']}")

    first = api.start("shop", PEN, thread_id="fate")
    assert (status(first)["status"], status(first)["question"]) == ("open", first["questions"][0])
    api.call("POST", "/threads/fate/answers", {"answers": {first["questions"][0]["id"]: True}, "by": "eve"}, wait=20)
    second = api.start("shop", PEN, thread_id="fate")
    api.call("POST", "/threads/fate/cancel")
    assert [status(first)[key] for key in ("status", "answer", "by", "previous")] == ["answered", True, "eve", None]
    assert status(second)["status"] == "cancelled"
    api.call("GET", "/threads/fate/questions/q1", expect=404)


def test_lists_match_a_user_and_labels(api):
    api.start("shop", PEN, thread_id="anns", user="ann", labels={"plan": "a=b", "shop": "7"})
    api.start("shop", PEN, thread_id="joanns", user="joann", labels={"shop": "7"})
    (listed,) = api.call("GET", "/threads", label=["shop=7", "plan=a=b"])["threads"]
    assert (listed["user"], listed["labels"], listed["queued"]) == ("ann", {"plan": "a=b", "shop": "7"}, 0)
    assert [each["thread_id"] for each in api.call("GET", "/inbox", user="ann")["questions"]] == ["anns"]
    api.call("GET", "/threads", label="shop", expect=422)
    api.call("POST", "/threads", {"thread_id": "anns", "input": PEN, "user": "joann"}, expect=403)


def test_a_summary_changes_with_its_thread(api):
    paused = api.start("shop", PEN, thread_id="polled")
    before = api.call("GET", "/threads/polled/summary")
    assert before["seq"] == api.call("GET", "/threads/polled/calls")["seq"]
    assert api.call("GET", "/threads/polled/summary", after=before["seq"]) == before
    api.approve(paused, wait=20)
    after = api.call("GET", "/threads/polled/summary", after=before["seq"])
    assert (after["posted"], after["seq"]) == (1, api.call("GET", "/threads/polled/calls")["seq"])
