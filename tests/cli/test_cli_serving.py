"""What `serve` and `mcp` take from the top level of an app."""

import asyncio
import sys

import httpx2
from mcp import Client, StdioServerParameters

APP = """
import httpx2
from contextlib import asynccontextmanager
from ratoon.server import User

@asynccontextmanager
async def deps():
    async with httpx2.AsyncClient() as client:  # It cannot be entered twice.
        yield client
    print("deps are closed", file=sys.stderr)

def authenticate(request):
    return User("ann") if request.headers.get("authorization") == "Bearer of-ann" else None

def look(ctx):
    return f"{ctx.user} has an {type(ctx.deps).__name__}"

flow = Workflow("flow", [("START", look)])
"""


def test_serve_signs_users_in_and_holds_the_deps_open(ratoon):
    ratoon.app(APP)
    server = ratoon.start("serve", "app.py", "--port", "0")
    url = server.stdout.readline().partition("#")[0]
    with httpx2.Client(base_url=url, timeout=40, trust_env=False) as http:
        assert http.post("api/threads", json={}).status_code == 401
        done = http.post("api/threads?wait=30", json={}, headers={"authorization": "Bearer of-ann"})
    assert done.json()["output"] == "ann has an AsyncClient"
    server.terminate()
    assert "deps are closed" in server.stderr.read()


def test_serve_does_not_guess_which_of_several_workflows_users_may_start(ratoon):
    ratoon.app(APP + 'pay_out = Workflow("pay_out", [("START", look)])\n')
    assert "--client-workflow" in ratoon("serve", "app.py", "--port", "0", code=2).stderr
    server = ratoon.start("serve", "app.py", "--port", "0", "--client-workflow", "flow")
    url, ann = server.stdout.readline().partition("#")[0], {"authorization": "Bearer of-ann"}
    with httpx2.Client(base_url=url, headers=ann, timeout=40, trust_env=False) as http:
        started = [http.post("api/threads", json={"workflow": each}) for each in ("flow", "pay_out")]
    assert [each.status_code for each in started] == [200, 403]


def test_mcp_tools_get_the_deps(ratoon):
    ratoon.app(APP)
    arguments = ["-m", "ratoon", "mcp", "app.py"]
    command = StdioServerParameters(command=sys.executable, args=arguments, cwd=ratoon.folder, env=ratoon.env)

    async def main():
        async with Client(command, read_timeout_seconds=60) as client:
            return await client.call_tool("flow", {})

    assert "has an AsyncClient" in asyncio.run(main()).content[0].text
