"""The inspector for those whom the app signs in with a cookie."""

import chat_app
import pytest
from agents.provider import Call
from browsing import call, press, say, turn
from playwright.sync_api import expect

from ratoon.server import User

USERS = {"ann": User("ann"), "mia": User("mia", roles=["managers"])}


@pytest.fixture
def workflows():
    return [chat_app.support]


@pytest.fixture
def options(provider):
    return {"model": provider.will(), "authenticate": lambda request: USERS.get(request.cookies.get("who"))}


@pytest.fixture
def sign_in(page, window, url):
    def sign_in(who, place=""):
        page.goto(f"{url}assets/NOTICES.txt")
        page.evaluate("sessionStorage.clear()")
        window.add_cookies([{"name": "who", "value": who, "url": url}])
        page.goto(f"{url}#/{place}")

    yield sign_in
    page.goto(f"{url}assets/NOTICES.txt")
    window.clear_cookies()


def test_a_user_and_a_manager_each_see_what_is_theirs(page, sign_in, start, provider, refusals):
    refusals.append(404)  # The icon that a browser asks for beside a text file.
    provider.will("Hello.", Call("transfer_to_agent", {"agent_name": "billing"}), Call("write_off", {"number": 7}))
    start("support", "bobs", "Hi", user="bob")
    start("support", "anns", "Write off order 7", user="ann")

    sign_in("ann")
    expect(page.locator("tbody a")).to_have_text(["anns"])
    expect(page.get_by_label("Filter by user")).to_have_count(0)
    expect(page.get_by_role("button", name="Sign out")).to_have_count(0)
    page.get_by_role("link", name="anns").click()
    expect(turn(page, 1)).to_contain_text("Waiting for an answer from managers.")
    page.get_by_role("link", name="Calls of turn 1").click()
    call(page, "write_off@1").click()
    expect(page.get_by_text("Waiting for an answer from managers.")).to_be_visible()
    expect(page.get_by_role("button", name="Fork from here").or_(page.get_by_text("Approve"))).to_have_count(0)

    provider.will("It is written off.", "Goodbye.")
    sign_in("mia", "inbox")
    expect(page.locator(".tally")).to_have_text("1")
    expect(page.get_by_role("article")).to_contain_text("anns")
    expect(page.get_by_role("article")).to_contain_text("For ann")
    expect(page.get_by_role("link", name="anns").or_(page.get_by_label("Your name"))).to_have_count(0)
    press(page, "Approve")
    expect(page.get_by_role("article")).to_contain_text("Approved by mia")

    sign_in("ann", "threads/anns")
    expect(turn(page, 1).locator("> *")).to_contain_text(["Answered by mia", "It is written off.", "tokens"])
    say(page, "Thanks")
    expect(turn(page, 2)).to_contain_text("Goodbye.")


def test_a_user_filters_by_label_and_a_manager_by_user(page, sign_in, start, provider, refusals):
    refusals.append(404)
    for thread_id, user, plan in ("gold", "ann", "gold"), ("free", "ann", "free"), ("bobs", "bob", "gold"):
        provider.will(Call("transfer_to_agent", {"agent_name": "billing"}), Call("write_off", {"number": 7}))
        start("support", thread_id, "Write off order 7", user=user, labels={"plan": plan})

    sign_in("ann")
    page.get_by_label("Filter by label").fill("plan=gold")
    expect(page.locator("tbody a")).to_have_text(["gold"])

    sign_in("mia", "inbox")
    page.get_by_label("Filter by user").fill("bob")
    expect(page.get_by_role("article")).to_have_count(1)
    expect(page.get_by_role("article")).to_contain_text("For bob")
    expect(page.get_by_label("Filter by label")).to_have_count(0)


def test_somebody_who_is_not_signed_in_is_sent_to_the_app(page, sign_in, refusals):
    refusals += [401, 404]
    sign_in("nobody")
    expect(page.get_by_text("Sign in to the app")).to_be_visible()
    expect(page.get_by_label("Token")).to_have_count(0)
