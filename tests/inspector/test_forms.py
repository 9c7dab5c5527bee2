"""A form sends what it shows, once, and to the thread and the turn on screen."""

import orders_app
import pytest
from browsing import call, press, section, status
from playwright.sync_api import expect


@pytest.fixture
def workflows():
    return orders_app.WORKFLOWS


def new_thread(page, workflow, thread_id="t"):
    press(page, "New thread")
    page.get_by_label("Workflow", exact=True).select_option(workflow)
    page.get_by_role("dialog").get_by_label("Thread id").fill(thread_id)


def output(page, http, button="Start"):
    press(page, button)
    expect(status(page)).to_have_text("completed")
    return http.get("threads/t").json()["output"]


def lose_the_next_response(page, pattern):
    def lose(route):
        route.fetch()
        route.abort()

    page.route(pattern, lose, times=1)


@pytest.mark.parametrize("price", ["99999999999999.99", "19.90", "0.1"])
def test_numbers_arrive_digit_for_digit(page, http, price):
    new_thread(page, "numbers")
    page.get_by_label("Price").fill(price)
    page.get_by_label("Weight").fill("-.5")
    page.get_by_label("Serial").fill("09007199254740993")
    page.get_by_label("Due").fill("2027-02-28")
    assert output(page, http) == f"{price} -0.5 9007199254740993 2027-02-28"


def test_a_number_in_a_field_for_a_number_or_a_text_arrives_as_a_number(page, http):
    new_thread(page, "size")
    page.get_by_label("Width").fill("2.5")
    assert output(page, http) == "2.5"


def test_what_would_arrive_as_another_value_is_refused_with_a_message(page, http):
    new_thread(page, "numbers")
    for label, text, message in [
        ("Weight", "1,5", "Weight must be a number"),
        ("Weight", "9007199254740993", "Weight would be rounded"),
        ("Due", "20270228", "Due must be written like"),
        ("Serial", "", "Serial needs a value"),
    ]:
        field = page.get_by_label(label)
        usual = field.input_value()
        field.clear()
        field.press_sequentially(text)
        press(page, "Start")
        expect(page.get_by_role("alert")).to_contain_text(message)
        field.fill(usual)
    assert http.get("threads").json()["threads"] == []


def test_numbers_typed_as_json_are_as_exact_and_as_well_checked(page, http):
    new_thread(page, "numbers")
    press(page, "Edit as JSON")
    page.get_by_label("Input", exact=True).fill('{"due": 20270228}')
    press(page, "Start")
    expect(page.get_by_role("alert")).to_contain_text("Due must be written like")
    page.get_by_label("Input", exact=True).fill('{"price": 19.90, "serial": 9007199254740993}')
    assert output(page, http) == "19.90 1.0 9007199254740993 2027-01-01"


def test_defaults_are_shown_and_what_is_emptied_is_sent_empty(page, http):
    new_thread(page, "order")
    expect(page.get_by_label("City")).to_have_value("Bonn")
    expect(page.get_by_label("Tags 1")).to_have_value("new")
    for label in "Note", "City", "Floor":
        page.get_by_label(label).clear()
    press(page, "Remove item 1")
    extras = page.get_by_role("group", name="Extras")
    expect(extras).to_contain_text("Left out")
    extras.get_by_role("button", name="Fill in").click()
    for _ in range(2):
        extras.get_by_role("button", name="Add an item").click()
    page.get_by_label("Extras 2").fill("box")
    stops = page.get_by_role("group", name="Stops").first
    stops.get_by_role("button", name="Add an item").click()
    stops.get_by_label("Floor").fill("7")
    assert output(page, http) == {
        "note": "",
        "tags": [],
        "address": {"city": "", "floor": None},
        "gift": None,
        "extras": ["", "box"],
        "stops": [{"city": "Cork", "floor": 7}],
    }


def test_a_plain_schemas_default_is_sent_as_it_is_shown(page, http, start):
    page.goto(start("plain", "t"))
    expect(page.get_by_label("Size")).to_have_value("3")
    page.get_by_label("Note").clear()
    assert output(page, http, "Send answer") == {"size": 3, "note": ""}


def test_an_edit_as_json_is_carried_back_into_the_form(page, http):
    new_thread(page, "order")
    press(page, "Edit as JSON")
    page.get_by_label("Input", exact=True).fill('{"note": "later"')
    press(page, "Use the form")
    expect(page.get_by_role("alert")).to_contain_text("not valid JSON")
    page.get_by_label("Input", exact=True).fill('{"note": "later", "tags": ["a", "b"], "gift": {"wrap": true}}')
    press(page, "Use the form")
    expect(page.get_by_label("Tags 2")).to_have_value("b")
    expect(page.get_by_label("Gift")).to_have_value('{\n  "wrap": true\n}')
    sent = output(page, http)
    assert (sent["note"], sent["tags"]) == ("later", ["a", "b"])


def test_a_draft_survives_back_and_a_new_tab(page, window, start):
    page.goto(link := start("plain", "t"))
    page.get_by_label("Note").fill("half a thought")
    page.get_by_role("link", name="Threads").click()
    page.go_back()
    expect(page.get_by_label("Note")).to_have_value("half a thought")
    with window.new_page() as other:
        other.goto(link)
        expect(other.get_by_label("Note")).to_have_value("half a thought")


def test_a_secret_is_not_kept_in_the_browser_and_its_mask_is_not_sent(page, http):
    new_thread(page, "login")
    page.get_by_label("Key", exact=False).last.fill("pear")
    assert "pear" not in page.evaluate("JSON.stringify(localStorage)")
    press(page, "Leave out")
    assert output(page, http) == "usual"


@pytest.mark.parametrize("thread_id", ["", "t"])
def test_start_pressed_again_after_a_lost_response_makes_one_run(page, http, refusals, thread_id):
    refusals.append("ERR_FAILED")
    new_thread(page, "echo", thread_id)
    lose_the_next_response(page, "**/api/threads")
    press(page, "Start")
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    press(page, "Start")
    expect(status(page)).to_have_text("completed")
    (thread,) = http.get("threads").json()["threads"]
    assert http.get(f"threads/{thread['thread_id']}/calls").json()["turns"] == 1


def test_fork_pressed_again_after_a_lost_response_makes_one_fork(page, http, start, refusals):
    refusals.extend(["ERR_FAILED", 409, 422])
    page.goto(start("echo", "t", "one"))
    call(page, "echo@1").last.click()
    press(page, "Fork from here")
    lose_the_next_response(page, "**/fork")
    press(page, "Fork")
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    with page.expect_response("**/fork"):
        press(page, "Fork")
    assert len(http.get("threads").json()["threads"]) == 2


def test_the_same_input_twice_on_purpose_makes_two_turns(page, http, start):
    page.goto(start("echo", "t", "one"))
    for turn in 2, 3:
        page.get_by_label("Input", exact=True).fill("again")
        press(page, "Start the next turn")
        expect(page.get_by_text(f"Turn {turn} of {turn}")).to_be_visible()
        assert http.get("threads/t?wait=60").json()["status"] == "completed"
        expect(page.get_by_label("Input", exact=True)).to_have_value("")


def test_a_new_thread_under_an_old_id_is_refused(page, http, start, refusals):
    refusals.append(409)
    start("echo", "t", "one")
    new_thread(page, "echo")
    press(page, "Start")
    expect(page.get_by_role("alert")).to_contain_text("There already is a thread t.")
    assert http.get("threads/t/calls").json()["turns"] == 1


def test_a_turn_for_a_deleted_thread_is_refused(page, http, start, refusals):
    refusals.append(404)
    page.goto(start("echo", "t", "one"))
    page.get_by_label("Input", exact=True).fill("two")
    http.delete("threads/t").raise_for_status()
    press(page, "Start the next turn")
    expect(section(page, "Next turn")).to_contain_text("has been deleted")
    assert http.get("threads").json()["threads"] == []


def test_only_the_turn_on_screen_can_be_cancelled(page, http, start, answer, refusals):
    refusals.append(409)
    page.goto(start("plain", "t"))
    press(page, "Cancel")
    answer("t", {})
    start("plain", "t")
    expect(page.get_by_text("Turn 2 of 2")).to_be_visible()
    press(page, "Cancel the turn")
    expect(page.get_by_role("dialog").get_by_role("alert")).to_be_visible()
    assert http.get("threads/t").json()["status"] == "paused"
    press(page, "Close")
    press(page, "Earlier turn")
    expect(page.get_by_text("Turn 1 of 2")).to_be_visible()
    expect(page.get_by_role("button", name="Cancel")).to_have_count(0)
