"""`resume --retry failed`, and what `check` says of questions."""

import pytest

BOOKING = """
def release():
    open("released", "x").close()

def charge():
    return open("released").name

@node(rerun_on_resume=True)
async def book(ctx):
    try:
        return await ctx.run_node(charge)
    except NodeFailed:
        await ctx.run_node(release)
        raise

flow = Workflow("flow", [("START", book)])
"""
REFUND = """
@node(rerun_on_resume=True)
async def refund(ctx):
    await ctx.ask("Refund?", payload={amount})

flow = Workflow("flow", [("START", refund)])
"""


@pytest.mark.parametrize("later", [False, True])
def test_retry_failed_runs_a_caught_failure_again(ratoon, later):
    ratoon.app(BOOKING)
    ratoon("run", "app.py", "--thread", "t", code=1)
    assert "--retry failed" in ratoon("resume", "app.py", "t", code=1).stderr
    if later:
        ratoon("resume", "app.py", "t", "--later", "--retry", "failed")
    assert ratoon.json("resume", "app.py", "t", *([] if later else ["--retry", "failed"]))["output"] == "released"


def test_retry_takes_no_other_word(ratoon):
    assert "failed" in ratoon("resume", "app.py", "t", "--retry", "all", code=2).stderr


def test_check_lists_a_question_that_would_be_asked_anew_and_passes(ratoon):
    ratoon.app(REFUND.format(amount=90))
    ratoon("run", "app.py", "--thread", "t", code=3)
    ratoon.app(REFUND.format(amount=1000))
    (anew,) = ratoon.json("check", "app.py")["asked_anew"]
    assert (anew["thread_id"], anew["message"]) == ("t", "Refund?")
    assert "90" in anew["changed"] and anew["changed"] in ratoon("check", "app.py").stdout
