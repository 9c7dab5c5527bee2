"""Who gets in, from where, and with how much."""

import http.client
import json
import re

import httpx2
import pytest

JSON = {"content-type": "application/json"}


def test_every_route_needs_the_token(api):
    paths = api.call("GET", "/openapi.json")["paths"]
    routes = [(method, re.sub(r"{\w+}", "1", path)) for path, methods in paths.items() for method in methods]
    assert len(routes) >= 15
    with httpx2.Client(base_url=api.url, trust_env=False) as stranger:
        for method, path in [*routes, ("GET", "/api/openapi.json"), ("GET", "/api/no"), ("OPTIONS", "/api/threads")]:
            for wrong in (b"", b"Bearer", b"Bearer \xe9", f"Basic {api.token}", f"Bearer {api.token[:-1]}"):
                response = stranger.request(method, path, headers={"authorization": wrong}, params={"token": api.token})
                assert (response.status_code, response.json()["error"]) == (401, "Unauthorized"), path
        page = stranger.get("/")
        assert page.status_code == 200 and api.token not in page.text
        assert "frame-ancestors 'none'" in page.headers["content-security-policy"]
        for path in ("/assets/%2e%2e/api/threads", "/assets/%2e%2e/%2e%2e/app.py"):
            assert stranger.get(path).status_code == 404


@pytest.mark.parametrize("origin", ["https://other.example", "null", "http://127.0.0.1:1"])
def test_another_sites_page_is_refused_even_with_the_token(api, origin):
    for method in ("GET", "POST", "OPTIONS"):
        response = api.request(method, "/threads", headers={"origin": origin, "access-control-request-method": "POST"})
        assert (response.status_code, response.json()["error"]) == (403, "Forbidden")
        assert not [name for name in response.headers if name.startswith("access-control")]


def test_its_own_page_is_let_in_and_nothing_is_cached(api):
    response = api.get("/threads", headers={"origin": api.url.rstrip("/")})
    assert (response.status_code, response.headers["cache-control"]) == (200, "no-store")


def test_a_body_that_is_declared_too_large_is_refused_unread(api):
    connection = http.client.HTTPConnection(api.base_url.host, api.base_url.port, timeout=20)
    headers = {"authorization": f"Bearer {api.token}", "content-length": str(2**30)}
    connection.request("POST", "/api/threads", headers=headers)
    response = connection.getresponse()
    assert (response.status, json.load(response)["error"]) == (413, "LimitExceeded")
    connection.close()


def test_a_body_without_a_length_is_refused_once_it_is_too_large(api):
    response = api.post("/threads", content=(b" " * 2**20 for _ in range(65)), headers=JSON)
    assert (response.status_code, response.json()["error"]) == (413, "LimitExceeded")


@pytest.mark.parametrize("depth", [700, 100_000])
def test_deep_json_is_refused_wherever_a_value_goes(api, depth):
    paused, deep = api.start("shop", {"item": "pen"}), "[" * depth + "]" * depth
    thread, question = api.at(paused["thread_id"]), paused["questions"][0]["id"]
    for path, body in (
        ("/threads", {"workflow": "echo", "input": "DEEP"}),
        ("/threads", {"workflow": "echo", "state": {"a": "DEEP"}}),
        (f"{thread}/answers", {"answers": {question: "DEEP"}}),
        (f"{thread}/send", {"topic": "a", "value": "DEEP"}),
        (f"{thread}/fork", {"at": "shop@1/approve@1", "state": {"a": "DEEP"}}),
    ):
        response = api.post(path, content=json.dumps(body).replace('"DEEP"', deep), headers=JSON)
        assert response.status_code in (400, 413, 422) and response.json()["detail"], body


@pytest.mark.parametrize(("body", "status"), [(b"{", 422), (b'"\xff"', 400), (b"9" * 5000, 400)], ids=range(3))
def test_a_body_that_is_not_json_is_refused(api, body, status):
    response = api.post("/threads", content=body, headers=JSON)
    assert (response.status_code, list(response.json())) == (status, ["error", "detail"])
