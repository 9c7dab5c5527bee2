"""Server-sent events: complete across reconnections, live, and of no effect on the run."""

PEN = {"item": "pen"}


def all_of(api, thread_id, headers=None, **query):
    with api.events(thread_id, headers, **query) as events:
        return list(events)


def test_a_client_that_is_cut_off_at_any_event_gets_exactly_the_rest(api):
    for _ in range(2):
        api.approve(api.start("shop", PEN, thread_id="cut"), wait=20)
    whole = all_of(api, "cut")
    assert {"started", "output", "question", "resumed", "result"} <= {event["event"] for event in whole}
    for count, event in enumerate(whole, 1):
        assert all_of(api, "cut", {"last-event-id": event["id"]}, after=1) == whole[count:]
        assert all_of(api, "cut", after=event["id"]) == whole[count:]


def test_a_client_that_reconnects_after_every_live_event_misses_and_repeats_none(api):
    api.start("shop", PEN, thread_id="hop", wait=0)
    seen = []
    while not seen or seen[-1]["event"] != "result":
        with api.events("hop", {"last-event-id": seen[-1]["id"]} if seen else None, follow=True) as events:
            seen.append(next(events))
        if seen[-1]["event"] == "question":
            api.approve({"thread_id": "hop", "questions": [seen[-1]["data"]["data"]]})
    assert seen == all_of(api, "hop")


def test_a_stream_ends_at_a_pause_with_the_result(api):
    api.start("shop", PEN, thread_id="halt", wait=0)
    assert all_of(api, "halt")[-1]["data"]["data"]["status"] == "paused"


def test_tokens_come_while_the_model_speaks_and_have_no_id(api):
    api.start("talk", "Hello", thread_id="words", wait=0)
    with api.events("words") as events:
        next(events)
        for word in ("one", "two"):
            (api.folder / f"say-{word}").touch()
            token = next(event for event in events if event["event"] == "token")
            assert (token["data"]["data"], "id" in token) == (word, False)
        assert list(events)[-1]["data"]["data"]["output"] == "onetwo"


def test_a_client_that_leaves_does_not_stop_the_run(api):
    api.holding("left")
    with api.events("left") as events:
        assert next(events)["event"] == "started"
    (api.folder / "left").touch()
    assert api.rested("left")["status"] == "completed"


def test_a_follower_is_told_when_its_thread_is_deleted(api):
    api.start("shop", PEN, thread_id="gone")
    with api.events("gone", follow=True) as events:
        next(events)
        api.call("DELETE", "/threads/gone", expect=204)
        last = list(events)[-1]
    assert (last["event"], last["data"]["error"]) == ("error", "ThreadNotFound")


def test_a_follower_sees_what_another_process_runs(site, lasting_store):
    idle = site.serve(lasting_store, "--no-worker")
    assert idle.start("echo", 7, thread_id="far", wait=0.3)["status"] == "running"
    with idle.events("far") as events:
        site.serve(lasting_store)
        assert list(events)[-1]["data"]["data"]["output"] == 7
