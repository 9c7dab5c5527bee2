"""The forms in Firefox. Playwright drives only its own build of that, so this goes through geckodriver."""

import re
import shutil
import subprocess
import time

import httpx2
import orders_app
import pytest
from browsing import TOKEN

CONTROL, BACKSPACE = "\ue009", "\ue003"


class Tab:
    """A WebDriver session. It waits for an element to appear."""

    def __init__(self, client):
        self._client = client

    def send(self, command, **body):
        response = self._client.post(command, json=body)
        assert response.is_success, response.text
        return response.json()["value"]

    def find(self, xpath):
        (found,) = self.send("element", using="xpath", value=xpath).values()
        return f"element/{found}"

    def press(self, name, tag="button"):
        self.send(self.find(f"//{tag}[.='{name}' or @aria-label='{name}']") + "/click")

    def type(self, label, text):
        control = self.find(f"//*[@id=//label[text()[1]='{label}']/@for]")
        for keys in CONTROL + "a", BACKSPACE + text:
            self.send(f"{control}/value", text=keys)


@pytest.fixture(scope="module")
def firefox(lacking, tmp_path_factory):
    if not (shutil.which("firefox") and shutil.which("geckodriver")):
        lacking("These tests need firefox and geckodriver on PATH.")
    command = ["geckodriver", "--port", "0", "--websocket-port", "0"]
    log = tmp_path_factory.mktemp("firefox") / "log"
    with log.open("w") as written, subprocess.Popen(command, stdout=written) as driver:
        try:
            while not (listening := re.search(r"Listening on (\S+)\n", log.read_text())):
                assert driver.poll() is None, log.read_text()
                time.sleep(0.02)
            address = listening[1]
            with httpx2.Client(base_url=f"http://{address}", timeout=120, trust_env=False) as client:
                wanted = {"moz:firefoxOptions": {"args": ["-headless"]}, "timeouts": {"implicit": 30_000}}
                session = Tab(client).send("session", capabilities={"alwaysMatch": wanted})["sessionId"]
                client.base_url = root = f"http://{address}/session/{session}"
                yield Tab(client)
                client.delete(root)
        finally:
            driver.terminate()


@pytest.fixture
def workflows():
    return orders_app.WORKFLOWS


@pytest.fixture
def tab(firefox, url):
    firefox.send("url", url=f"{url}#token={TOKEN}")
    firefox.press("New thread")
    yield firefox
    firefox.send("execute/sync", script="localStorage.clear()", args=[])
    firefox.send("url", url="about:blank")


def output(tab, http):
    tab.type("Thread id", "t")
    tab.press("Start")
    tab.find("//section[@aria-label='Output']")
    return http.get("threads/t").json()["output"]


def test_numbers_arrive_digit_for_digit_or_are_refused(tab, http):
    tab.type("Weight", "1,5")
    tab.press("Start")
    tab.find("//*[@role='alert'][contains(., 'Weight must be a number')]")
    tab.type("Weight", "1.5")
    tab.type("Price", "99999999999999.90")
    tab.type("Serial", "09007199254740993")
    assert output(tab, http) == "99999999999999.90 1.5 9007199254740993 2027-01-01"


def test_emptied_fields_stay_empty_through_json_and_a_reload(tab, http):
    tab.press("order", "dialog//option")
    tab.type("Note", "")
    tab.press("Remove item 1")
    tab.press("Edit as JSON")
    tab.press("Use the form")
    tab.send("refresh")
    tab.press("New thread")
    sent = output(tab, http)
    assert (sent["note"], sent["tags"], sent["address"]) == ("", [], {"city": "Bonn", "floor": 2})
