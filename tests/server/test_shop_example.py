"""The example of "Serve many users", over HTTP, with two customers and a manager."""

import runpy
from pathlib import Path

from fastapi.testclient import TestClient

EXAMPLE = Path(__file__).parents[2] / "examples" / "shop.py"


def test_two_customers_and_a_manager_share_the_shop(store):
    shop = runpy.run_path(str(EXAMPLE))
    keys = {person.id: key for key, person in shop["KEYS"].items()} | {"admin": "token"}

    def call(who, method, path, body=None):
        headers = {"authorization": f"Bearer {keys[who]}"}
        return client.request(method, f"/api{path}", json=body, headers=headers, params={"wait": 30})

    def say(who, text, **more):
        return call(who, "POST", "/threads", {"input": text, **more}).json()

    with TestClient(shop["shop"](store=store, token="token")) as client:
        assert say("ann", "call me Annie")["output"] == "Hello, Annie."
        assert [say(who, "hi")["output"] for who in ("ann", "bob")] == [
            "How can I help, Annie?",
            "How can I help, bob?",
        ]
        assert say("bob", "refund kettle")["output"] == "You have no kettle to return."

        [question] = say("ann", "refund kettle", thread_id="chat")["questions"]
        assert (question["to"], question["payload"]) == ("managers", None)
        assert say("ann", "refund mug", thread_id="chat", if_busy="queue")["queued"] == 1
        yes = {"answers": {question["id"]: True}}
        assert [call(who, "POST", "/threads/chat/answers", yes).status_code for who in ("ann", "bob")] == [403, 404]
        [asked] = call("mia", "GET", "/inbox").json()["questions"]
        assert asked["question"]["payload"] == {"customer": "ann", "item": "kettle", "dollars": 39}
        assert call("mia", "POST", "/threads/chat/answers", yes).json() == {"thread_id": "chat", "questions": []}
        assert call("ann", "GET", "/threads/chat").json()["output"] == "We have refunded $8."
        assert call("ann", "GET", f"/threads/chat/questions/{question['id']}").json()["by"] == "mia"
        assert say("ann", "refund kettle")["output"] == "You have no kettle to return."

        assert say("bob", "refund grinder", labels={"plan": "gold"})["error"] == "NotAllowed"
        say("admin", "hi", thread_id="gold", user="bob", labels={"plan": "gold"})
        assert say("bob", "refund grinder", thread_id="gold")["output"] == "We have refunded $89."

        assert call("admin", "DELETE", "/users/ann").json() == {"removed": 4}
        assert say("ann", "hi")["output"] == "How can I help, ann?"
        assert len(call("bob", "GET", "/threads").json()["threads"]) == 3
