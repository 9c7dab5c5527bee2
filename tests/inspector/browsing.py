"""How the tests find their way around a page."""

TOKEN = "a-token"


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def status(page):
    return page.locator(".thread > header > .badge")


def call(page, label):
    return page.get_by_role("treeitem", name=f"{label},")


def section(page, title):
    return page.get_by_role("region", name=title, exact=True)


def say(page, text, button="Send"):
    page.get_by_role("textbox", name="Message").fill(text)
    press(page, button)


def turn(page, number):
    return section(page, f"Turn {number}")
