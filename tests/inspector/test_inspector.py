"""The main paths through the inspector."""

import re
import sqlite3
from contextlib import closing

import inspector_app
from browsing import TOKEN, call, press, section, status
from playwright.sync_api import expect

from ratoon import Context, Runner, node

CONTRACT = {"title": "Lease", "clauses": ["Rent", "Repairs"]}


def test_a_thread_is_started_from_a_form_watched_live_and_approved_in_the_inbox(page):
    expect(page.get_by_text("No threads yet")).to_be_visible()
    inspector_app.may_finish.clear()
    press(page, "New thread")
    page.get_by_label("Title").first.fill("Lease")
    press(page, "Add an item")
    page.get_by_label("Clauses 1").fill("Rent")
    press(page, "Add an item")
    page.get_by_label("Clauses 2").fill("Repairs")
    page.get_by_role("dialog").get_by_label("Thread id").fill("acme")
    press(page, "Start")

    expect(page.get_by_role("button", name="reviewer: 2 calls, running")).to_be_visible()
    expect(status(page)).to_have_text("running")
    expect(section(page, "2 calls at work")).to_contain_text("model_request@1")
    inspector_app.may_finish.set()
    expect(status(page)).to_have_text("paused")
    expect(page.get_by_role("img", name="collect to sign_off, taken")).to_be_attached()
    expect(page.get_by_role("img", name="sign_off to send, not taken")).to_be_attached()

    page.get_by_role("link", name="Inbox").click()
    expect(page.get_by_role("heading", name="Inbox")).to_be_visible()
    press(page, "Approve")
    expect(page.get_by_text("Nothing is waiting for you")).to_be_visible()
    page.go_back()
    expect(section(page, "Output")).to_contain_text("Sent the review of Lease.")


def test_tokens_show_as_they_stream_in_a_next_turn_and_the_earlier_turn_stays_readable(page, start):
    page.goto(start("review", "acme", CONTRACT))
    press(page, "Approve")
    inspector_app.may_finish.clear()
    section(page, "Next turn").get_by_role("button", name="Edit as JSON").click()
    page.get_by_label("Input", exact=True).fill('{"title": "Loan", "clauses": ["Interest"]}')
    press(page, "Start the next turn")
    expect(section(page, "Streaming")).to_contain_text("…")
    inspector_app.may_finish.set()
    expect(page.get_by_role("article")).to_contain_text("Loan")
    expect(section(page, "Streaming")).to_have_count(0)

    press(page, "Earlier turn")
    call(page, "send@1").click()
    expect(section(page, "Input")).to_contain_text("Lease")


def test_a_call_shows_its_prompts_writes_and_attempts_and_has_a_link(page, start):
    page.goto(start("review", "acme", CONTRACT))
    call(page, "reviewer@2").click()
    expect(section(page, "Prompt")).to_contain_text("Review this clause of Lease.")
    expect(section(page, "Reply from demo")).to_contain_text("The clause is fair")
    expect(call(page, "registry@1")).to_contain_text("2 tries")
    page.get_by_role("button", name="sanctions: 1 call").press("Enter")
    expect(section(page, "State changes")).to_contain_text("risks +=")
    page.reload()
    expect(section(page, "State changes")).to_contain_text("No cap on liability")


def test_a_fork_asks_again_and_can_take_a_goto_instead(page, start):
    original = start("review", "acme", CONTRACT)
    page.goto(original)
    press(page, "Approve")
    expect(status(page)).to_have_text("completed")
    call(page, "sign_off@1").click()
    press(page, "Fork from here")
    page.get_by_label("Thread id").fill("what-if")
    press(page, "Fork")
    expect(page.get_by_role("heading", name="what-if")).to_be_visible()
    press(page, "Reject")
    expect(section(page, "Output")).to_contain_text("Escalated.")
    expect(page.get_by_role("img", name="sign_off to escalate by goto, taken")).to_be_attached()
    page.goto(original)
    expect(section(page, "Output")).to_contain_text("Sent the review")


def test_markup_in_an_id_a_message_and_a_payload_is_text(page, start):
    markup = '<b id="made">50% a/b?c#d</b><img src="x">'
    start("refund", markup, markup)
    page.get_by_role("link", name="Inbox").click()
    expect(page.get_by_role("heading", name=markup)).to_be_visible()
    expect(page.locator(".value .key").first).to_have_text(markup)
    expect(page.locator(".value .text")).to_have_text(markup)
    expect(page.locator("#made, main img")).to_have_count(0)
    page.get_by_role("link", name=markup).click()
    expect(page.get_by_role("heading", level=1)).to_have_text(markup)
    expect(page.get_by_role("article")).to_contain_text(markup)
    expect(page.locator("#made, main img")).to_have_count(0)


def test_an_unfit_answer_says_why_and_a_large_integer_stays_exact(page, start, refusals):
    refusals.append(422)
    page.goto(start("refund", "r", "How much?"))
    page.get_by_label("Amount").fill("-1")
    press(page, "Send answer")
    expect(page.get_by_role("alert")).to_contain_text("amount")
    page.get_by_label("Amount").fill("9007199254740993")
    press(page, "Send answer")
    expect(section(page, "Output")).to_contain_text(re.compile("9007199254740993.*goodwill"))


def test_inbox_cards_keep_their_places_as_questions_come_and_are_answered(page, start):
    start("review", "first", CONTRACT)
    page.get_by_role("link", name="Inbox").click()
    links = page.get_by_role("article").get_by_role("link")
    expect(links).to_have_text(["first"])
    start("refund", "second", "How much?")
    expect(links).to_have_text(["first", "second"])
    press(page, "Approve")
    expect(page.get_by_role("link", name="Inbox")).to_have_text("Inbox1")
    expect(page.get_by_role("article").first).to_contain_text("Approved on")
    expect(links).to_have_text(["first", "second"])


def test_a_stream_that_breaks_is_taken_up_after_its_last_event(page, start):
    cut = 'id: 3\ndata: {"kind": "custom", "path": ""}\n\nid: 4\ndata: {"ki'
    page.route("**/events?*", lambda route: route.fulfill(body=cut, content_type="text/event-stream"), times=1)
    with page.expect_response(lambda response: response.request.headers.get("last-event-id") == "3") as again:
        page.goto(start("review", "acme", CONTRACT))
    assert again.value.ok


def test_a_failure_shows_its_traceback_and_can_be_retried(page, start):
    page.goto(start("delivery", "printer"))
    press(page, "Show the call that failed")
    expect(section(page, "Error")).to_contain_text('raise TimeoutError("The printer did not answer.")')
    press(page, "Retry")
    expect(section(page, "Output")).to_contain_text("Delivered.")


def test_a_thread_can_be_cancelled_and_deleted(page, start, refusals):
    refusals.append(404)
    page.goto(link := start("refund", "r", "How much?"))
    press(page, "Cancel")
    press(page, "Cancel the turn")
    expect(status(page)).to_have_text("cancelled")
    press(page, "Delete")
    press(page, "Delete the thread")
    expect(page.get_by_text("No threads yet")).to_be_visible()
    page.goto(link)
    expect(page.get_by_text("This thread cannot be shown")).to_be_visible()


def test_the_list_is_live_and_can_be_paged_filtered_and_searched(page, start):
    start("refund", "oldest", "How much?")
    for number in range(50):
        start("wide", f"sum-{number}", 0)
    rows = page.locator("tbody tr")
    expect(rows.first).to_contain_text("sum-49")
    press(page, "Older")
    expect(rows).to_have_text([re.compile("oldest")])
    page.get_by_role("link", name="completed").click()
    expect(rows).to_have_count(50)
    page.keyboard.press("/")
    page.keyboard.type("sum-17")
    expect(rows).to_have_text([re.compile("sum-17")])
    page.get_by_role("link", name="paused").click()
    expect(page.get_by_text("No thread matches")).to_be_visible()


def test_ten_thousand_calls_put_few_rows_in_the_page_and_the_keyboard_reaches_the_last(page, start):
    page.goto(start("wide", "huge", 10_000))
    expect(page.get_by_role("button", name="square: 10,000 calls, completed")).to_be_visible()
    page.get_by_role("tree").press("End")
    expect(call(page, "square@10000")).to_be_in_viewport()
    expect(section(page, "Output")).to_contain_text(str(9999**2))
    assert page.get_by_role("treeitem").count() < 100


def test_the_token_leaves_the_address_and_a_wrong_one_brings_up_a_form(page, url, refusals):
    refusals.append(401)
    assert TOKEN not in page.url
    page.goto(f"{url}#token=stale")
    expect(page.get_by_text("does not accept this browser's token")).to_be_visible()
    page.get_by_label("Token").fill("wrong")
    press(page, "Open the inspector")
    expect(page.get_by_role("alert")).to_have_text("That is not this server's token.")
    page.get_by_label("Token").fill(TOKEN)
    press(page, "Open the inspector")
    expect(page.get_by_text("No threads yet")).to_be_visible()


def test_open_tabs_share_the_token_and_a_later_page_of_the_site_cannot_read_it(page, window, url, refusals):
    refusals += [401]
    with window.new_page() as other:
        other.goto(f"{url}assets/NOTICES.txt")
        assert TOKEN not in other.evaluate("JSON.stringify([localStorage, sessionStorage, document.cookie])")
        other.goto(url)
        press(other, "Sign out")
        expect(page.get_by_label("Token")).to_be_visible()


@node(name=inspector_app.WORKFLOWS[0].name, rerun_on_resume=True)
async def approve(ctx: Context):
    return await ctx.ask("Go on?")


def test_the_list_says_what_a_thread_waits_for_and_the_inbox_names_a_damaged_one(page, tmp_path):
    Runner(approve, store=tmp_path / "ledger.db").run_sync(thread_id="broken")
    with closing(sqlite3.connect(tmp_path / "ledger.db")) as database, database:
        database.execute("DELETE FROM ledger")
        database.execute("UPDATE threads SET wake_at = 0")
    expect(page.get_by_text("Waits for")).to_be_visible()
    page.get_by_role("link", name="Inbox").click()
    expect(page.get_by_role("alert")).to_contain_text("thread broken cannot be read")
