"""Real `ratoon serve` processes, and the app that they serve."""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, nullcontext
from urllib.parse import quote

import httpx2
import pytest
from preloading import SERVER, preloaded

APP = '''
import asyncio
import os
from pathlib import Path

from pydantic import BaseModel

from ratoon import NodeFailed, Workflow, node


class Order(BaseModel):
    item: str
    count: int = 1


def price(node_input: Order):
    return node_input.count * 3


@node(rerun_on_resume=True)
async def approve(ctx, node_input):
    return [node_input, await ctx.ask("Buy?", payload=node_input, response_schema=bool)]


def same(node_input):
    return node_input


def note(node_input):
    with open(f"{node_input}.notes", "a") as file:
        file.write("x")
    return node_input


async def hold(node_input):
    """Runs until the file of that name is there."""
    Path(f"{node_input}.began").touch()
    while not os.path.exists(node_input):
        await asyncio.sleep(0.01)
    return os.getpid()


def last(node_input):
    return node_input


def read(node_input):
    return Path(node_input).read_text()


@node(rerun_on_resume=True)
async def doze(ctx, node_input: float):
    await ctx.sleep(node_input)
    return "awake"


@node(rerun_on_resume=True)
async def hear(ctx):
    return await ctx.receive("news")


@node(rerun_on_resume=True)
async def book(ctx, node_input):
    try:
        return await ctx.run_node(read, f"{node_input}.notes")
    except NodeFailed:
        await ctx.run_node(note, node_input)
        raise


booking = Workflow("booking", [("START", book)])
shop = Workflow("shop", [("START", price, approve)])
echo = Workflow("echo", [("START", same)])
held = Workflow("held", [("START", note, hold, last)])
reader = Workflow("reader", [("START", read)])
nap = Workflow("nap", [("START", doze)])
listen = Workflow("listen", [("START", hear)])
'''
# Only the shared server has it, because importing pydantic-ai doubles the time that a server takes to start.
AGENT = """
from pydantic_ai.models.function import FunctionModel

from ratoon import Agent


async def speak(messages, info):
    for word in ("one", "two"):
        await hold(f"say-{word}")
        yield word


talk = Workflow("talk", [("START", Agent("speaker", "Talk.", model=FunctionModel(stream_function=speak)))])
"""


class Served(httpx2.Client):
    """A client of one server process."""

    def __init__(self, process, folder, store, log, token):
        self.process, self.folder, self.store, self._log = process, folder, store, log
        self.link = process.stdout.readline().strip()
        assert self.link, self.log()
        self.url, _, made = self.link.partition("#token=")
        self.token = token or made
        headers = {"authorization": f"Bearer {self.token}"}
        super().__init__(base_url=f"{self.url}api", headers=headers, timeout=30, trust_env=False)

    def log(self):
        return self._log.read_text()

    def at(self, thread_id):
        return f"/threads/{quote(thread_id, safe='', errors='surrogatepass')}"

    def call(self, method, path, body=None, expect=200, **query):
        content = None if body is None else json.dumps(body)
        headers = {"content-type": "application/json"}
        response = self.request(method, path, content=content, params=query or None, headers=headers)
        assert response.status_code == expect, response.text + self.log()[-3000:]
        return response.json() if response.content else None

    def start(self, workflow, given=None, wait=20, **more):
        return self.call("POST", "/threads", {"workflow": workflow, "input": given, **more}, wait=wait)

    def rested(self, thread_id):
        return self.call("GET", self.at(thread_id), wait=20)

    def approve(self, paused, **query):
        answers = {"answers": {paused["questions"][0]["id"]: True}}
        return self.call("POST", f"{self.at(paused['thread_id'])}/answers", answers, **query)

    @contextmanager
    def events(self, thread_id, headers=None, **query):
        """Each event as a dict of its fields."""

        def parsed(lines):
            fields = {}
            for line in lines:
                if line and not line.startswith(":"):
                    fields.update([line.split(": ", 1)])
                elif fields:
                    yield {**fields, "data": json.loads(fields["data"])}
                    fields = {}

        with self.stream("GET", f"{self.at(thread_id)}/events", headers=headers, params=query) as response:
            assert response.headers["content-type"].startswith("text/event-stream")
            yield parsed(response.iter_lines())

    def until(self, is_so):
        deadline = time.monotonic() + 30
        while not is_so():
            assert time.monotonic() < deadline, self.log()
            time.sleep(0.01)

    def holding(self, name):
        """Starts a thread of that name, and returns once it is in its call to `hold`."""
        self.start("held", name, wait=0, thread_id=name)
        self.until((self.folder / f"{name}.began").exists)


class Site:
    """A folder with the app in it, and the processes that were started there."""

    def __init__(self, folder, stack, app=APP):
        self.folder, self._stack, self._count = folder, stack, 0
        (folder / "shop.py").write_text(app)

    def python(self, *arguments, **variables):
        self._count += 1
        log = self.folder / f"{self._count}.log"
        environment = {key: value for key, value in os.environ.items() if not key.startswith("RATOON_")} | variables
        with log.open("w") as errors, preloaded(*SERVER) if arguments[:2] == ("-m", "ratoon") else nullcontext():
            options = {"cwd": self.folder, "env": environment, "text": True, "stdin": subprocess.DEVNULL}
            process = subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, stderr=errors, **options)
        self._stack.enter_context(process)
        self._stack.callback(process.kill)
        return process, log

    def client(self, started, store=None, token=None):
        served = Served(started[0], self.folder, store, started[1], token)
        self._stack.callback(served.close)
        return served

    def serve(self, store, *options, **variables):
        command = "-m", "ratoon", "serve", "shop.py", "--port", "0", "--store", store, *options
        return self.client(self.python(*command, **variables), store, variables.get("RATOON_TOKEN"))


def _new_store(request):
    if request.param == "sqlite":
        return "store.db"
    server = request.getfixturevalue("postgres")
    return server.url(server.new_database())


@pytest.fixture
def site(tmp_path):
    with ExitStack() as stack:
        yield Site(tmp_path, stack)


@pytest.fixture(params=["sqlite", "postgres"])
def lasting_store(request):
    return _new_store(request)


@pytest.fixture(scope="session", params=["sqlite", "postgres"])
def api(request, tmp_path_factory):
    """A server that tests share. Whatever they send it, it logs no traceback and no token."""
    with ExitStack() as stack:
        served = Site(tmp_path_factory.mktemp("served"), stack, APP + AGENT).serve(_new_store(request))
        yield served
        assert "Traceback" not in served.log()
        assert served.token not in served.log()
