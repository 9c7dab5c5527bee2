"""What an approver sees: cards that keep their places, payloads that read well, and lists that hold still."""

import asyncio
import re
from base64 import b64decode
from concurrent.futures import ThreadPoolExecutor

import pytest
from browsing import press, section
from playwright.sync_api import expect
from pydantic_ai import BinaryContent

from ratoon import Context, FunctionTool, Runner, node

PIXEL = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGAhKmMIQAAAABJRU5ErkJggg=="
REPORT = {
    "summary": "## Findings\n\n- **Two** risks\n- <b id='made'>raw</b> ![chart](/chart.png) [run](javascript:void(0))",
    "sum": "2*3*4",
    "lines": [{"item": "Kettle", "price": 30, "code": "k" * 80}, {"item": "Mug", "price": 4, "code": "m"}],
    "photo": BinaryContent(b64decode(PIXEL), media_type="image/png", identifier="kettle.png"),
}
prices = {}


@node(rerun_on_resume=True)
async def approve(ctx: Context):
    return await ctx.ask("Pay?", payload={"to": "Ada", "amount": prices.get(ctx.thread_id, 90)}, response_schema=bool)


@node(rerun_on_resume=True)
async def name(ctx: Context):
    return await ctx.ask("Which name?")


@node(rerun_on_resume=True)
async def hurry(ctx: Context):
    return await ctx.ask("Quick?", response_schema=bool, timeout=0.01, default=False)


@node(rerun_on_resume=True)
async def report(ctx: Context):
    return await ctx.ask("Publish?", payload=REPORT, response_schema=bool)


@node
def large(node_input: int):
    return "x" * node_input


def pay(amount: int, memo: str = "**as** agreed"):
    return f"Paid {amount}."


@pytest.fixture
def workflows():
    return [approve, name, hurry, report, large, FunctionTool(pay, True)]


def open_inbox(page):
    page.get_by_role("link", name="Inbox").click()
    expect(page.get_by_role("heading", name="Inbox")).to_be_visible()


def card(page, thread_id):
    return page.get_by_role("article").filter(has=page.get_by_role("link", name=thread_id, exact=True))


def places(page):
    return [each.bounding_box() for each in page.get_by_role("article").all()]


def test_cards_closed_elsewhere_keep_their_places_and_say_what_happened(page, http, start, answer, refusals):
    refusals.append(404)
    for thread_id in "open", "deleted", "cancelled", "approved":
        start("approve", thread_id)
    start("name", "named")
    open_inbox(page)
    expect(page.get_by_role("article")).to_have_count(5)
    before = places(page)
    answer("approved", True, by="Ada")
    answer("named", "Grace", by="Bob")
    http.post("threads/cancelled/cancel").raise_for_status()
    http.delete("threads/deleted").raise_for_status()
    expect(card(page, "approved").get_by_role("status")).to_contain_text(re.compile(r"Approved by Ada on .*\d:\d\d"))
    expect(card(page, "named").get_by_role("status")).to_contain_text(re.compile("Answered by Bob on .*Grace"))
    expect(card(page, "cancelled").get_by_role("status")).to_contain_text("Cancelled on")
    expect(card(page, "deleted").get_by_role("status")).to_contain_text("deleted")
    assert places(page) == before
    expect(page.get_by_role("button", name="Reject")).to_have_count(1)
    press(page, "Clear the closed questions")
    expect(page.get_by_role("article")).to_have_count(1)


def test_a_card_stays_when_its_turn_becomes_an_earlier_one(page, start, answer):
    page.goto(start("approve", "t") + "?turn=1")
    expect(page.get_by_role("article")).to_have_count(1)
    before = places(page)
    answer("t", True, by="Ada")
    start("approve", "t")
    expect(page.get_by_text("This is an earlier turn")).to_be_visible()
    expect(page.get_by_role("article").get_by_role("status")).to_contain_text("Approved by Ada")
    assert places(page) == before


def test_a_card_says_that_its_question_expired(page, http, start):
    page.goto(start("hurry", "t"))
    expect(section(page, "Output")).to_contain_text("false")
    asked = http.get("threads/t/calls").json()["calls"][-1]
    question = http.get(f"threads/t/calls/{asked['id']}").json()["question"]
    # The inbox as it was just before the deadline, which a test cannot be sure to catch.
    earlier = {
        "questions": [{"thread_id": "t", "asked_at": 0, "has_thread": True, "question": question}],
        "unreadable": [],
        "next": None,
    }
    page.route("**/api/inbox", lambda route: route.fulfill(json=earlier))
    open_inbox(page)
    expect(card(page, "t")).to_be_visible()
    page.unroute("**/api/inbox")
    expect(card(page, "t").get_by_role("status")).to_contain_text("Expired on")


def test_the_slower_of_two_approvers_is_told_who_was_first(page, http, start, answer, refusals):
    refusals.extend([409, 422])
    start("approve", "t")
    open_inbox(page)
    page.route("**/answers", lambda route: (answer("t", True, by="Ada"), route.continue_()))
    press(page, "Reject")
    expect(card(page, "t").get_by_role("status")).to_contain_text("Your answer came too late. Approved by Ada")
    assert http.get("threads/t").json()["output"] is True


def test_an_answer_carries_the_approvers_name(page, start):
    start("approve", "t")
    open_inbox(page)
    page.get_by_label("Your name").fill("Grace")
    press(page, "Reject")
    expect(card(page, "t").get_by_role("status")).to_contain_text("Rejected by Grace")


def test_a_question_asked_anew_shows_what_changed(page, start, monkeypatch):
    page.goto(start("approve", "t"))
    monkeypatch.setitem(prices, "t", 900)
    press(page, "Approve")
    expect(section(page, "What changed").locator("del")).to_have_text("payload.amount: 90")
    expect(section(page, "What changed").locator("ins")).to_have_text("payload.amount: 900")
    expect(page.get_by_role("article").first.get_by_role("status")).to_contain_text("It was asked anew on")


def test_a_payload_shows_markdown_a_table_and_an_image_and_loads_nothing_else(page, start):
    start("report", "t")
    open_inbox(page)
    expect(page.get_by_role("heading", name="Findings")).to_be_visible()
    expect(page.locator(".markdown strong")).to_have_text("Two")
    expect(page.get_by_role("listitem").last).to_contain_text("raw</b> Image: chart run")
    expect(page.locator("#made, .markdown img, .markdown a")).to_have_count(0)
    expect(page.get_by_text("2*3*4")).to_be_visible()
    expect(page.get_by_role("columnheader")).to_have_text(["item", "price", "code"])
    expect(page.get_by_role("img", name="kettle.png")).to_have_js_property("naturalWidth", 1)
    press(page, "Show the source")
    expect(page.get_by_text("- **Two** risks")).to_be_visible()


def test_a_confirmation_is_approved_as_it_is_with_other_arguments_or_rejected_with_a_reason(page, start):
    page.goto(start("pay", "same", {"amount": 90, "memo": "**as** agreed"}))
    expect(page.get_by_role("article")).to_contain_text("**as** agreed")
    press(page, "Approve")
    expect(section(page, "Output")).to_contain_text("Paid 90.")

    page.goto(start("pay", "edited", {"amount": 90}))
    press(page, "Edit or give a reason")
    page.get_by_label("Amount").fill("45")
    press(page, "Approve")
    expect(section(page, "Output")).to_contain_text("Paid 45.")

    page.goto(start("pay", "rejected", {"amount": 90}))
    press(page, "Edit or give a reason")
    page.get_by_label("Reason").fill("Too much")
    press(page, "Reject")
    expect(page.get_by_role("article").get_by_role("status")).to_contain_text(re.compile("Rejected.*Too much"))


def test_older_questions_join_the_inbox_and_are_there_after_back(page, start, answer):
    for number in range(21):
        start("approve", f"t{number}")
    open_inbox(page)
    press(page, "Show older questions")
    card(page, "t0").get_by_role("link").click()
    expect(page.get_by_role("heading", name="t0")).to_be_visible()
    page.go_back()
    expect(page.get_by_role("article")).to_have_count(21)
    answer("t0", True)
    expect(card(page, "t0")).to_contain_text("Approved")
    expect(page.get_by_text("Nothing is waiting")).to_have_count(0)


def test_pages_neither_repeat_nor_skip_rows_as_threads_arrive_and_back_returns_to_the_page(page, start):
    for number in range(52):
        start("large", f"t{number}", 0)
    page.reload()
    rows = page.locator("tbody a")
    expect(rows).to_have_count(50)
    start("large", "t52", 0)
    expect(rows.first).to_have_text("t52")
    press(page, "Older")
    expect(rows).to_have_text(["t1", "t0"])
    start("large", "t53", 0)
    rows.last.click()
    expect(page.get_by_role("heading", name="t0")).to_be_visible()
    page.go_back()
    expect(rows).to_have_text(["t1", "t0"])
    press(page, "Newer")
    expect(rows).to_have_text([f"t{number}" for number in range(53, 1, -1)])


def test_newer_skips_no_row_of_a_first_page_that_has_outgrown_what_one_request_gives(page, start, tmp_path):
    runner = Runner(node(lambda: None, name="idle"), store=tmp_path / "ledger.db", durability="process")

    def add(numbers):
        async def run_all():
            await asyncio.gather(*(runner.run(thread_id=f"t{number}") for number in numbers))

        with ThreadPoolExecutor() as pool:  # Playwright has this thread's event loop.
            pool.submit(asyncio.run, run_all()).result()

    add(range(51))
    page.reload()
    rows = page.locator("tbody a")
    expect(rows).to_have_count(50)
    seen = rows.all_inner_texts()
    press(page, "Older")
    expect(rows).to_have_count(1)
    add(range(51, 551))
    press(page, "Newer")
    expect(rows).to_have_count(100)
    assert (middle := rows.all_inner_texts())[50:] == seen
    press(page, "Newer")
    expect(rows).to_have_count(450)
    assert len({*middle, *rows.all_inner_texts()}) == 550


def test_the_search_box_keeps_every_key_and_minds_neither_case_nor_spaces(page, start):
    start("large", "order-17", 0)
    start("large", "other", 0)
    page.get_by_role("searchbox").press_sequentially(" ORDER-17 ", delay=40)
    expect(page.locator("tbody a")).to_have_text(["order-17"])
    expect(page.get_by_role("searchbox")).to_have_value(" ORDER-17 ")


@pytest.mark.parametrize("view", ["Threads", "Inbox"])
def test_a_list_is_filtered_by_workflow_user_and_labels(page, start, view):
    start("approve", "a", user="ada", labels={"team": "red", "tier": "1"})
    start("approve", "b", user="ada", labels={"team": "red"})
    start("approve", "c", user="bob")
    start("name", "d")
    page.get_by_role("link", name=view).click()
    expect(page.get_by_role("heading", name=view, exact=True)).to_be_visible()
    links = page.locator("tbody a, article a")
    page.get_by_label("Filter by workflow").select_option("approve")
    expect(links).to_have_text(["c", "b", "a"])
    page.get_by_label("Filter by user").fill("ada")
    expect(links).to_have_text(["b", "a"])
    page.get_by_label("Filter by label").fill("team=red, tier=1")
    expect(links).to_have_text(["a"])
    page.reload()
    expect(links).to_have_text(["a"])


def test_an_idle_threads_values_are_downloaded_once(page, start):
    link, asked = start("large", "t", 2_000_000), []
    page.on("requestfinished", lambda request: asked.append(request))
    page.goto(link)
    expect(section(page, "Output")).to_be_visible()
    for _ in range(3):
        page.wait_for_event("requestfinished", lambda request: "/summary" in request.url)
    downloads = [each for each in asked if each.url.endswith("/threads/t")]
    # The worker may still be letting go of the thread, which is a change.
    versions = {each.response().text() for each in list(asked) if "/summary" in each.url}
    assert len(downloads) <= len(versions)


def test_no_view_scrolls_sideways_at_320_pixels(page, url, start):
    page.set_viewport_size({"width": 320, "height": 640})
    link = start("report", "a-long-id-" * 8, user="ada", labels={"team": "red"})
    start("report", "second")
    for address, last in (url + "#/", "tbody a"), (url + "#/inbox", ".picture img"), (link, ".canvas svg"):
        page.goto(address)
        expect(page.locator(last).first).to_be_visible()
        assert page.evaluate("document.documentElement.scrollWidth") <= 320, address
