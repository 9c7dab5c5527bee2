"""Deps, users, labels, roles and second messages on the command line."""

import signal

import pytest

DESK = """
@node(rerun_on_resume=True)
async def desk(ctx, node_input):
    if node_input == "refund":
        await asyncio.gather(ctx.ask("Refund?", to="managers"), ctx.ask("Why?"))
    return [node_input, ctx.user, dict(ctx.labels)]

root_agent = desk
"""
USES_DEPS = """
@node(rerun_on_resume=True)
async def use(ctx, node_input):
    print("using", ctx.deps, file=sys.stderr, flush=True)
    if node_input == "ask":
        await ctx.ask("Go?")
    if node_input == "hang":
        await asyncio.Event().wait()
    return ctx.deps.upper()

root_agent = use
"""
POOL = """
from contextlib import asynccontextmanager

@asynccontextmanager
async def pool():
    task = asyncio.current_task()
    yield "pool"
    print("closed", task is asyncio.current_task(), file=sys.stderr)
"""


@pytest.mark.parametrize(
    "deps",
    ['deps = "pool"', "deps = pool()", "deps = pool", "def deps(): return pool()", "async def deps(): return 'pool'"],
)
def test_a_run_gets_the_apps_deps_in_any_form(ratoon, deps):
    ratoon.app(f"{POOL}\n{deps}\n{USES_DEPS}")
    done = ratoon("run", "app.py", "now")
    assert done.stdout == "POOL\n"
    assert ("closed True" in done.stderr) == ("pool" in deps.replace('"pool"', "").replace("'pool'", ""))


def test_deps_serve_a_resume_and_are_closed_after_an_interrupt(ratoon):
    ratoon.app(f"{POOL}\ndeps = pool\n{USES_DEPS}")
    (question,) = ratoon.json("run", "app.py", "ask", "--thread", "t", code=3)["questions"]
    checked = ratoon("check", "app.py").stderr
    assert "using pool" in checked and "closed True" in checked
    assert ratoon("resume", "app.py", "t", "--answer", f"{question['id']}=yes").stdout == "POOL\n"
    running = ratoon.start("run", "app.py", "hang")
    assert any("using pool" in each for each in running.stderr)
    running.send_signal(signal.SIGTERM)
    assert "closed True" in running.stderr.read()


@pytest.mark.parametrize("command", ["run", "worker"])
def test_deps_that_cannot_be_opened_start_nothing(ratoon, command):
    ratoon.app(f"def deps(): raise OSError('no database')\n{USES_DEPS}")
    said = ratoon(command, "app.py", code=2).stderr
    assert "`deps` of app.py could not be opened" in said and "OSError: no database" in said
    assert ratoon.json("ls") == []


def test_a_step_that_is_named_deps_is_only_a_step(ratoon):
    ratoon.app('def deps(): print("ran")\nflow = Workflow("flow", [("START", deps)])')
    assert ratoon("run", "app.py").stdout == "ran\n"


def test_threads_are_found_by_user_label_and_role(ratoon):
    ratoon.app(DESK)
    ratoon("run", "app.py", "refund", "--thread", "a", "--user", "ann", "--label", "plan=gold", code=3)
    done = ratoon.json("run", "app.py", "hi", "--thread", "j", "--user", "joann", "--label", "plan=gold")
    assert done["output"] == ["hi", "joann", {"plan": "gold"}]
    for only in (["--user", "ann"], ["--to", "managers"]):
        assert [each["thread_id"] for each in ratoon.json("ls", *only)] == ["a"]
    first = ratoon("ls", "--label", "plan=gold", "--limit", "1")
    assert first.stdout.split()[-2:] == ["joann", "plan=gold"] and "--label plan=gold" in first.stderr
    (asked,) = ratoon.json("inbox", "--to", "managers")
    assert (asked["message"], asked["to"], asked["user"], asked["labels"]) == (
        "Refund?",
        "managers",
        "ann",
        {"plan": "gold"},
    )
    listed = ratoon("inbox", "--label", "plan=gold").stdout
    assert "user ann  plan=gold" in listed and "To: managers" in listed and "Why?" in listed
    ratoon("run", "app.py", "mine", "--thread", "j", "--user", "ann", code=2)

    assert "with 1 thread." in ratoon("erase", "--user", "ann").stderr
    assert [each["thread_id"] for each in ratoon.json("ls")] == ["j"]


def test_second_messages_wait_and_the_history_says_who_answered(ratoon):
    ratoon.app(DESK)
    refund, why = ratoon.json("run", "app.py", "refund", "--thread", "t", code=3)["questions"]
    assert "--if-busy queue" in ratoon("run", "app.py", "one", "--thread", "t", code=2).stderr
    assert "1 input" in ratoon("run", "app.py", "one", "--thread", "t", "--if-busy", "queue", code=3).stderr
    assert (
        "2 inputs"
        in ratoon("submit", "app.py", "two", "--thread", "t", "--if-busy", "queue", "--priority", "-5").stderr
    )
    assert ratoon.json("show", "t")["queued_inputs"] == ["one", "two"]
    assert 'Queued behind this turn: 2 inputs.\n  "one"\n  "two"' in ratoon("show", "t").stdout
    assert "QUEUED" in ratoon("ls").stdout

    ratoon("answer", "t", f"{refund['id']}=yes", "--by", "max")
    ratoon("resume", "app.py", "t", "--answer", f"{why['id']}=broken", "--by", "ann")
    history = ratoon("show", "t", "--turn", "1").stdout
    assert "answered by max at 2" in history and "answered by ann at 2" in history and '"managers"' in history
    assert ratoon.json("show", "t")["root"]["output"][0] == "two"


def test_an_interrupting_input_takes_the_place_of_a_paused_turn(ratoon):
    ratoon.app(DESK)
    ratoon("run", "app.py", "refund", "--thread", "t", code=3)
    ratoon.start("worker", "app.py")
    done = ratoon.json("submit", "app.py", "never mind", "--thread", "t", "--if-busy", "interrupt", "--wait")
    assert done["output"][0] == "never mind"


def test_clear_cache_removes_one_nodes_results_or_all(ratoon):
    ratoon.app("@node(cache=CachePolicy())\ndef root_agent(node_input): return node_input")
    assert "no store" in ratoon("clear-cache", code=2).stderr
    ratoon("run", "app.py", "a")
    assert "0 cached results" in ratoon("clear-cache", "other").stderr
    assert "1 cached result." in ratoon("clear-cache").stderr
