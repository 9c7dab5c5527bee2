"""The chat, with a real SDK that streams from a provider on loopback."""

import base64
import threading

import chat_app
import pytest
from agents.provider import Call, Cut, Refusal, Reply
from browsing import call, press, say, section, status, turn
from playwright.sync_api import expect
from pydantic import BaseModel

from ratoon import Agent

PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
)
TO_BILLING = Call("transfer_to_agent", {"agent_name": "billing"})


class Count(BaseModel):
    sheep: int


@pytest.fixture
def workflows():
    return [chat_app.support, Agent("counter", "Count.", output_schema=Count)]


@pytest.fixture
def options(provider):
    return {"model": provider.will()}


@pytest.fixture
def chat(page, start, provider):
    provider.will("Hello, Ann.")
    page.goto(start("support", "t", "Hi"))
    expect(turn(page, 1)).to_contain_text("Hello, Ann.")
    return page


def test_a_call_of_a_tool_that_the_agent_lacks_shows_as_refused(chat, provider):
    provider.will(Call("teleport", {}), "I cannot.")
    say(chat, "Beam me up")
    expect(turn(chat, 2).locator("> *")).to_contain_text(["Refused: 1 call of teleport did not run.", "I cannot."])


def test_a_reply_grows_as_it_streams_and_is_whole_after_a_reload_halfway(chat, provider):
    provider.will(Reply("Well... **slowly** does it.", thinking="She is back."))
    say(chat, "Again")
    expect(turn(chat, 2).locator(".markdown")).to_have_text("Well...")
    chat.reload()
    expect(turn(chat, 2).locator(".markdown")).to_have_text("Well...")
    provider.may_go_on.set()
    expect(turn(chat, 2)).to_contain_text("10 tokens · price unknown")
    expect(turn(chat, 2).locator(".markdown")).to_have_text("Well... slowly does it.")
    turn(chat, 2).get_by_text("Thinking").click()
    expect(chat.get_by_text("She is back.")).to_be_visible()
    chat.get_by_role("link", name="Calls of turn 1").click()
    expect(call(chat, "model_request@1")).to_be_visible()


def test_tools_a_handoff_and_an_approval_stand_where_they_happened(chat, provider):
    provider.will(Call("find_order", {"number": 7}), TO_BILLING, Call("refund", {"number": 7}), "It is done.")
    say(chat, "Refund order 7")
    expect(turn(chat, 2).get_by_role("article")).to_be_visible()
    expect(chat.locator(".tally")).to_have_text("1")
    press(chat, "Approve")
    steps = [
        "Refund order 7",
        "kettle",
        "support handed over to billing",
        "Refunded order 7.",
        "Approved",
        "It is done.",
    ]
    for _ in range(2):
        expect(turn(chat, 2).locator("> *")).to_contain_text([*steps, "40 tokens"])
        chat.reload()
    chat.get_by_text("find_order").click()
    expect(section(chat, "Result")).to_contain_text("kettle")
    chat.set_viewport_size({"width": 320, "height": 600})
    assert chat.evaluate("[...document.querySelectorAll('html, .transcript')].every(e => e.scrollWidth <= 320)")


def test_files_are_sent_from_the_box_and_shown(chat, provider):
    provider.will("A dot.")
    files = [("dot.png", "image/png", PNG), ("note.txt", "text/plain", b"A note.")]
    chat.locator("[type=file]").set_input_files([{"name": a, "mimeType": b, "buffer": c} for a, b, c in files])
    say(chat, "What is this?")
    expect(turn(chat, 2)).to_contain_text("A dot.")
    assert base64.b64encode(PNG).decode() in str(provider.requests[-1].body)
    expect(turn(chat, 2).get_by_role("img")).to_have_js_property("naturalWidth", 1)
    with chat.expect_download() as download:
        turn(chat, 2).get_by_role("button", name="note.txt").click()
    assert download.value.path().read_bytes() == b"A note."


def test_a_message_is_queued_behind_a_reply_or_interrupts_it(chat, provider):
    provider.will("First... slowly.", "Second.", "Third.")
    say(chat, "One")
    expect(turn(chat, 2)).to_contain_text("First...")
    say(chat, "Two", "Queue")
    expect(section(chat, "Queued")).to_contain_text("Two")
    expect(chat.get_by_role("textbox", name="Message")).to_be_empty()
    say(chat, "Three", "Interrupt")
    expect(turn(chat, 4).locator("> *")).to_contain_text(["Three", "Third."])
    expect(turn(chat, 2).locator("> *")).to_contain_text(["One", "This reply was cut off.", "Stopped"])
    expect(section(chat, "Queued")).to_have_count(0)


def test_the_text_of_a_broken_stream_leaves_the_screen(chat, provider):
    may_answer = threading.Event()
    provider.will(Cut("Wrong... words", cleanly=False), lambda _: may_answer.wait(60) and "Right.")
    say(chat, "Again")
    expect(turn(chat, 2)).to_contain_text("Wrong")
    provider.may_go_on.set()
    expect(turn(chat, 2)).not_to_contain_text("Wrong")
    expect(status(chat)).to_have_text("running")
    may_answer.set()
    expect(turn(chat, 2).locator(".markdown")).to_have_text("Right.")


def test_a_reply_that_was_sent_back_is_not_shown(page, start, provider):
    provider.will("Unfit words.", '{"sheep": 41}')
    page.goto(start("counter", "t", "Go"))
    expect(turn(page, 1)).to_contain_text("41")
    expect(turn(page, 1)).not_to_contain_text("Unfit")


def test_a_failed_turn_is_retried_and_only_that_turn(chat, provider, http):
    provider.will(Refusal(401), "Back again.")
    say(chat, "Again")
    expect(turn(chat, 2).get_by_role("alert")).to_contain_text("401")
    assert http.post("threads/t/resume", json={"turn": 1}).status_code == 409
    press(chat, "Retry")
    expect(turn(chat, 2)).to_contain_text("Back again.")
    expect(turn(chat, 2).get_by_role("alert")).to_have_count(0)
