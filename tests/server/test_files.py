"""Files over HTTP: on their way in, and in what is shown of a thread."""

import base64
import json
import threading
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from fastapi.testclient import TestClient
from pydantic import BaseModel
from pydantic_ai import BinaryContent, ImageUrl
from pydantic_ai.models import download_item

from ratoon import Agent, node
from ratoon.server import create_app
from ratoon.testing import ScriptedModel

PNG = b"\x89PNG\r\n\x1a\n" + bytes(range(256)) * 400
PHOTO = {"name": "my kettle.PNG", "data": base64.b64encode(PNG).decode()}


@pytest.fixture
def serve():
    with ExitStack() as stack:
        yield lambda workflow: stack.enter_context(
            TestClient(create_app(workflow, store="memory", token="t"), headers={"Authorization": "Bearer t"})
        )


def start(client, **body):
    return client.post("/api/threads?wait=30", json={"thread_id": "t", **body})


class Claim(BaseModel):
    photo: BinaryContent
    note: str = ""


@node(rerun_on_resume=True)
async def review(ctx, node_input: BinaryContent):
    ctx.state["photo"] = node_input
    claim = await ctx.ask("Right?", payload=Claim(photo=node_input), response_schema=Claim)
    return [claim.note, claim.photo.data == ctx.state["photo"].data == PNG]


def test_attachments_reach_the_model_in_a_first_and_a_later_turn(serve):
    model = ScriptedModel(["A kettle.", "A receipt."])
    client = serve(Agent("desk", "Look.", model=model, mode="chat"))
    assert start(client, input="What?", attachments=[PHOTO]).json()["output"] == "A kettle."
    assert start(client, attachments=[{"url": "https://shop.example/r.pdf?v=1"}]).json()["output"] == "A receipt."
    (text, photo), [receipt] = (request.messages[-1].parts[-1].content for request in model.requests)
    assert (text, photo.data, photo.media_type, photo.identifier) == ("What?", PNG, "image/png", "my kettle.PNG")
    assert (receipt.kind, receipt.url, receipt.force_download) == (
        "document-url",
        "https://shop.example/r.pdf?v=1",
        False,
    )


@pytest.mark.parametrize(
    ("attachment", "cause"),
    [
        (PHOTO | {"data": "é!"}, "not valid base64"),
        (PHOTO | {"data": "abcde"}, "not valid base64"),
        (PHOTO | {"data": ""}, "is empty"),
        (PHOTO | {"name": "a.zip"}, "'application/zip'"),
        (PHOTO | {"name": None}, "no known type"),
        (PHOTO | {"media_type": "text/plain; charset=latin-1"}, "not UTF-8"),
        ({"url": "file:///kettle.png"}, "not an http"),
        ({"url": "s3://bucket/kettle.png"}, "not an http"),
        ({"url": "http://[/kettle.png"}, "not a URL"),
        ({"url": "http://127.0.0.1/kettle.png"}, "private address"),
        ({"url": "http://LocalHost./kettle.png"}, "private address"),
        ({"url": "https://shop.example/a.png", "force_download": True}, "force_download"),
    ],
)
def test_an_unfit_attachment_is_refused_and_starts_nothing(serve, attachment, cause):
    client = serve(review)
    refusal = start(client, attachments=[attachment])
    assert refusal.status_code == 422 and cause in refusal.json()["detail"]
    assert client.get("/api/threads").json()["threads"] == []


def test_no_response_carries_a_files_bytes_unless_it_is_asked_for(serve):
    client = serve(review)
    shown = start(client, attachments=[PHOTO]).json()["state"]["photo"]
    assert (shown["identifier"], shown["media_type"], shown["size"]) == ("my kettle.PNG", "image/png", len(PNG))
    call = client.get("/api/threads/t/calls").json()["calls"][0]["id"]
    with_files = ["threads/t", "threads/t/history", f"threads/t/calls/{call}"]
    for path in ["threads", "inbox", "threads/t/events", *with_files]:
        response = client.get(f"/api/{path}")
        assert response.status_code == 200 and len(response.content) < 10_000
    for path in with_files:
        assert base64.urlsafe_b64encode(PNG).decode() in client.get(f"/api/{path}?files=true").text


def test_a_description_that_is_sent_back_stands_for_its_file(serve):
    client = serve(review)
    paused = start(client, attachments=[PHOTO]).json()
    [question] = paused["questions"]

    def answer(payload):
        body = {"answers": {question["id"]: payload}, "state": paused["state"]}
        return client.post("/api/threads/t/answers?wait=30", json=body).json()

    assert "no file with the digest" in answer({"photo": question["payload"]["photo"] | {"digest": "0"}})["detail"]
    assert answer(question["payload"] | {"note": "Yes."})["output"] == ["Yes.", True]


def test_a_client_cannot_have_a_private_address_downloaded(serve):
    asked = []

    class Private(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

    async def fetch(node_input: ImageUrl):
        return await download_item(node_input)

    client = serve(node(fetch))
    with HTTPServer(("127.0.0.1", 0), Private) as private:
        threading.Thread(target=private.serve_forever, args=(0.01,), daemon=True).start()
        link = {"url": f"http://127.0.0.1:{private.server_port}/a.png", "force_download": "allow-local"}
        for body in ({"input": link}, {"input": json.dumps(link)}, {"state": {"links": [link]}}):
            assert "allow-local" in start(client, **body).json()["detail"]
        # A spelling of the same address that only the resolver understands.
        result = start(client, attachments=[{"url": f"http://127.1:{private.server_port}/a.png"}]).json()
        private.shutdown()
    assert "private" in result["error"] and asked == []


def test_the_conversation_shows_a_files_data_only_when_asked(serve):
    client = serve(Agent("desk", "Look.", model=ScriptedModel(["A kettle."])))
    start(client, input="What is it?", attachments=[PHOTO])
    asked, answered = client.get("/api/threads/t/messages").json()
    assert (asked["role"], asked["content"], asked["files"][0]["size"]) == ("user", "What is it?", len(PNG))
    assert (answered["role"], answered["agent"], answered["content"]) == ("assistant", "desk", "A kettle.")
    whole = client.get("/api/threads/t/messages?files=true").json()[0]["files"][0]
    assert base64.urlsafe_b64decode(whole["data"]) == PNG
