import json

import pytest

ASKS = """
def price(node_input: int, rate: int = 2):
    print("priced", file=open("log", "a"))
    return node_input * rate

@node(rerun_on_resume=True)
async def approve(ctx, node_input):
    return [node_input, await ctx.ask("OK?", response_schema=bool, timeout=3600), ctx.state.get("rate")]

flow = Workflow("flow", [("START", price, approve)])
"""
LISTENS = """
@node(rerun_on_resume=True)
async def listen(ctx):
    return [await ctx.receive("news"), await ctx.receive("news")]

flow = Workflow("listener", [("START", listen)])
"""


def paused(ratoon, thread="t"):
    ratoon.app(ASKS)
    return ratoon.json("run", "app.py", "5", "--thread", thread, code=3)["questions"][0]["id"]


def test_a_question_answered_in_the_mail_is_open_nowhere(ratoon):
    paused(ratoon, "older")
    question = paused(ratoon)
    assert "Deadline: " in ratoon("inbox").stdout
    ratoon("answer", "t", f"{question}=perhaps", code=2)
    ratoon("answer", "t", f"{question}=yes")
    assert [each["thread_id"] for each in ratoon.json("inbox", "--limit", "1")] == ["older"]
    assert [each["open_questions"] for each in ratoon.json("ls")] == [0, 1]
    shown = ratoon("show", "t").stdout
    assert "To answer" not in shown and "new answers" in shown
    assert ratoon.json("resume", "app.py", "t")["output"] == [10, True, None]


@pytest.mark.parametrize("name", ["answer", "resume"])
def test_state_goes_with_an_answer_in_the_type_that_the_app_wants(ratoon, name):
    ratoon(name, "app.py", "t", "--answer", f"{paused(ratoon)}=no", "--state", "rate=7")
    assert ratoon.json("resume", "app.py", "t")["output"] == [10, False, 7]


def test_a_run_that_waits_for_a_message_says_how_to_send_it_and_go_on(ratoon):
    ratoon.app(LISTENS)
    said = ratoon("run", "app.py", "--thread", "t", code=3).stdout
    assert "waits for a message on 'news'" in said
    ratoon.paste(next(row for row in said.splitlines() if "ratoon send" in row))
    ratoon("send", "app.py", "t", "news", '{"n": 1}', "--parse-json")
    assert json.loads(ratoon.paste(said).stdout) == ["VALUE", {"n": 1}]


def test_a_run_that_pauses_at_a_joins_timer_says_until_when(ratoon):
    ratoon.app(
        LISTENS + 'flow = Workflow("f", [("START", (listen, node(lambda: 1, name="a")), JoinNode("j", timeout=99))])'
    )
    assert "f@1 waits until 2" in ratoon("run", "app.py", code=3).stdout


def test_cancel_ends_a_run_in_another_process_and_whoever_follows_it(ratoon):
    ratoon.app("async def slow(): await asyncio.sleep(50)")
    run = ratoon.start("run", "app.py:slow", "--thread", "t")
    assert "Thread t" in run.stderr.readline()
    follower = ratoon.start("events", "t", "--json")
    assert json.loads(follower.stdout.readline())["kind"] == "started"
    assert "cancel" in ratoon("delete", "t", code=2).stderr
    ratoon("cancel", "app.py:slow", "t")
    assert (run.wait(20), follower.wait(20)) == (1, 0)
    assert "cancelled" in run.stderr.read()
    assert ratoon("resume", "app.py:slow", "t", code=1).stderr == "- Thread t cancelled.\n"


def test_events_go_on_after_a_seq(ratoon):
    paused(ratoon)
    events = [json.loads(row) for row in ratoon("events", "app.py", "t", "--json").stdout.splitlines()]
    [last] = ratoon("events", "t", "--after", str(events[-2]["seq"])).stdout.splitlines()
    assert last.split()[:3] == [str(events[-1]["seq"]), "question", "flow@1/approve@1"]


def test_a_fork_runs_anew_from_the_end_of_a_path(ratoon):
    paused(ratoon)
    assert "flow@1/price@1" in ratoon("fork", "app.py", "t", "--at", "price", code=2).stderr
    forked = ratoon("fork", "app.py", "t", "--at", "price@1", "--thread", "u", "--state", "rate=3")
    assert forked.stdout == "u\n"
    ratoon.paste(forked.stderr, code=3)
    assert [ratoon.json("show", each, "--call", "price@1")["root"]["output"] for each in "tu"] == [10, 15]


def test_prune_spares_unfinished_threads_and_delete_takes_only_one(ratoon):
    paused(ratoon, "a"), paused(ratoon, "b")
    ratoon("cancel", "a")
    ratoon("prune", "--older-than", "30", code=2)
    assert "0 threads" in ratoon("prune", "--older-than", "30d").stderr
    assert "1 thread" in ratoon("prune", "--older-than", "0s").stderr
    ratoon("delete", "a", "b", code=2)
    ratoon("delete", "app", "b")
    assert ratoon.json("ls") == []


def test_check_covers_every_top_workflow_and_counts_the_rest(ratoon):
    paused(ratoon)
    ratoon.app(LISTENS, "other.py")
    ratoon("run", "other.py", code=3)
    assert ratoon.json("check", "app.py") == {
        "checked": 1,
        "problems": [],
        "asked_anew": [],
        "other_workflows": {"listener": 1},
    }
    ratoon.app(ASKS.replace("price", "cost") + LISTENS.replace("flow =", "second ="))
    said = ratoon("check", "app.py", code=1).stdout
    assert "no node 'price'" in said and "2 unfinished threads" in said and "1 problem" in said


def test_a_repeated_request_runs_nothing_again(ratoon):
    ratoon.app(ASKS)
    first, second = (ratoon.json("run", "app.py", "5", "--request-id", "r", code=3) for _ in range(2))
    assert first == second
    assert (ratoon.folder / "log").read_text() == "priced\n"


def test_check_fails_when_the_root_workflow_was_renamed(ratoon):
    ratoon.app(LISTENS)
    ratoon("run", "app.py", code=3)
    renamed = LISTENS.replace('"listener"', '"hearer"')
    ratoon.app(renamed)
    assert "does not define 'listener'" in ratoon("check", "app.py", code=1).stderr
    ratoon.app(LISTENS.replace("flow =", "old =") + renamed)
    assert ratoon.json("check", "app.py:flow")["checked"] == 0
