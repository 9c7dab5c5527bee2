"""What a developer comes to the inspector for."""

import re

import debugging_app
import pytest
from browsing import call, press, section, status
from playwright.sync_api import expect


@pytest.fixture
def workflows():
    return debugging_app.workflows()


@pytest.fixture
def visit(page, start):
    def visit(workflow, given=None):
        page.goto(f"{start(workflow, 't', given)}?view=calls")

    return visit


def details(page):
    return page.get_by_role("complementary", name="Details")


def test_each_attempt_has_its_traceback_and_on_error_is_named(page, visit):
    visit("fetch")
    expect(call(page, "fetch@1")).to_contain_text(re.compile("2 tries.*on_error"))
    call(page, "fetch@1").click()
    attempts = section(page, "Attempts").get_by_role("listitem")
    expect(attempts).to_contain_text(["Down at attempt 1.", "Down at attempt 2.", "on_error"])
    attempts.first.locator("summary").click()
    expect(attempts.first.get_by_text("Traceback (most recent call last)")).to_be_visible()
    expect(section(page, "Output of on_error")).to_contain_text("from the cache")


def test_a_call_shows_its_arguments_writes_and_route_but_no_secret(page, visit):
    visit("order")
    call(page, "quote@1").click()
    expect(section(page, "Arguments from state")).to_contain_text(re.compile("Galway.*kettle"))
    expect(section(page, "State changes")).to_contain_text("box")
    expect(details(page)).to_contain_text("Routefar")
    expect(page.get_by_role("img", name="quote to ship, taken")).to_have_text("far")
    expect(page.get_by_role("img", name="quote to ship, not taken")).to_have_text("near")
    expect(details(page)).not_to_contain_text(re.compile("key-1234|open-sesame"))


def test_the_fork_dialog_has_the_state_at_the_call_and_adds_only_what_is_new(page, visit):
    visit("order")
    call(page, "quote@1").click()
    press(page, "Fork from here")
    expect(section(page, "items")).to_contain_text("kettle")
    expect(section(page, "items")).not_to_contain_text("box")
    section(page, "city").get_by_role("button", name="Change").click()
    expect(page.get_by_label("New city")).to_have_value("Galway")
    page.get_by_label("New city").fill("Sligo")
    press(page, "Add to it")
    press(page, "Add an item")
    section(page, "items").get_by_role("textbox").fill("mug")
    press(page, "Fork")
    expect(section(page, "Output")).to_contain_text("kettle+mug+box to SLIGO")
    expect(page.get_by_text("Forked from")).to_have_text("Forked from t at quote@1")
    page.get_by_role("link", name="t", exact=True).click()
    expect(section(page, "Output")).to_contain_text("kettle+box to GALWAY")


def test_a_duration_leaves_out_the_wait_for_a_retry(page, start, http, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("ratoon.stores.journal.time", lambda: 1_000_000_000.0)
        link = start("pay", "t")
    debugging_app.world["is_down"] = False
    http.post("threads/t/resume?wait=60", json={"retry": "failed"}).raise_for_status()
    page.goto(link)
    expect(call(page, "charge@1")).to_contain_text(re.compile(r"2 tries.*\d m?s$"))
    call(page, "pay@1").click()
    expect(details(page)).to_contain_text(re.compile(r"Took<?[\d.]+ m?s"))


def test_the_call_that_failed_is_not_a_later_caught_one_and_can_be_run_again(page, visit):
    visit("pay")
    press(page, "Show the call that failed")
    expect(details(page).get_by_role("heading", level=2)).to_have_text("charge")
    press(page, "Back to the overview")
    debugging_app.world["is_down"] = False
    press(page, "Retry the caught failures")
    expect(section(page, "Output")).to_contain_text("paid")


@pytest.mark.parametrize(("choice", "output"), [("Use what was recorded", "Paid 1."), ("Run it anew", "Paid 2.")])
def test_a_divergence_offers_the_ways_out(page, visit, choice, output):
    visit("drift")
    debugging_app.world["price"] = 2
    press(page, "Approve")
    expect(section(page, "Ways to go on")).to_be_visible()
    expect(page.get_by_role("button", name="Show the call that failed")).to_have_count(0)
    press(page, choice)
    expect(section(page, "Output")).to_contain_text(output)


def test_an_edge_that_a_goto_passed_over_is_not_taken(page, visit):
    visit("jumps")
    for edge in ("inner_step to END, not taken", "leave to END, not taken", "leave to aside by goto, taken"):
        expect(page.get_by_role("img", name=edge)).to_be_attached()
    expect(page.get_by_role("img", name="aside to END, taken")).to_be_attached()


def test_one_failure_among_many_is_counted_as_one(page, visit):
    visit("scans")
    expect(page.get_by_role("button", name="scan: 50 calls, 1 failed")).to_contain_text("1 of 50")


def test_a_waiting_thread_says_what_for_and_cancel_does_not_promise_to_stop_sync_calls(page, visit):
    visit("patient")
    expect(section(page, "Waiting")).to_contain_text("patient@1 waits for a message on paid.")
    expect(section(page, "Waiting")).to_contain_text("patient@1 sleeps until")
    press(page, "Cancel")
    expect(page.get_by_role("dialog")).to_contain_text("A sync call that has begun cannot be stopped")


def test_a_turn_that_another_tab_starts_is_never_mixed_with_the_one_before(page, visit, start, refusals):
    refusals.append("ERR_FAILED")
    visit("echo", "one")
    expect(section(page, "Output")).to_contain_text("Said one.")
    page.route(re.compile(r"/threads/t\?turn=2$"), lambda route: route.abort())
    with page.expect_request(re.compile(r"/threads/t\?turn=2$")):
        start("echo", "t", "ask")
    expect(call(page, "echo@1")).to_be_visible()
    expect(status(page)).to_have_text("completed")
    page.unroute_all()
    expect(call(page, "echo@2")).to_be_visible()
    expect(section(page, "Output")).to_have_count(0)
    press(page, "Earlier turn")
    expect(section(page, "Output")).to_contain_text("Said one.")


def test_a_question_says_who_answered_it(page, visit, answer):
    visit("echo", "ask")
    answer("t", "this", by="mia")
    call(page, "$ask@1").click()
    expect(details(page)).to_contain_text(re.compile("Answered.* by mia"))


def test_an_undone_call_leads_to_its_undo(page, visit):
    visit("booking")
    page.get_by_role("button", name="reserve: 1 call, undone").click()
    expect(section(page, "Output")).to_contain_text("seat 7")
    details(page).get_by_role("button", name="release").click()
    expect(details(page)).to_contain_text("Undoesbooking@1/reserve@1")
    expect(section(page, "Output")).to_contain_text("released seat 7")


def test_an_exchange_has_the_results_of_tools_and_the_calls_that_were_refused(page, visit):
    visit("desk", "Weather?")
    call(page, "desk@1").click()
    expect(section(page, "Result of weather")).to_contain_text("Rain in Cork.")
    expect(section(page, "Refused: wipe")).to_contain_text("Nobody may wipe.")
    expect(section(page, "Refused: teleport")).to_contain_text("1 call did not run")


def test_a_failed_request_shows_its_prompt(page, visit):
    visit("mute", "Anybody there?")
    press(page, "Show the call that failed")
    expect(section(page, "Error")).to_contain_text("No such model.")
    expect(section(page, "Prompt")).to_contain_text("Anybody there?")
