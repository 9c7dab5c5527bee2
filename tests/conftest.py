import asyncio
import gc
import importlib
import os
import sys
import tempfile
import uuid
from contextlib import ExitStack, nullcontext
from pathlib import Path

import pytest
from postgres import Postgres, pgbouncer, program, what_is_missing
from preloading import preloaded
from steady_time import SteadyTime

from ratoon import Runner, Workflow
from ratoon.stores.in_memory import MemoryStore


def pytest_addoption(parser):
    parser.addoption("--loop", choices=["asyncio", "uvloop", "eager"], default="asyncio", help="the event loop to use")


def pytest_xdist_auto_num_workers(config):
    """Tests wait about as long as they compute, so each core gets two workers. Named files are quicker with none."""
    if all(".py" in argument for argument in config.args):
        return 0
    return min(2 * (os.cpu_count() or 1), 8)


def pytest_configure(config):
    """Where Python may not write bytecode beside the source, as in many containers, it gets a folder for that.

    The tests start many hundreds of processes, and each would otherwise spend most of its time compiling its imports.
    """
    if not sys.dont_write_bytecode:
        return
    if sys.pycache_prefix:
        folder = sys.pycache_prefix
    elif hasattr(config, "cache"):
        folder = str(config.cache.mkdir("bytecode"))
    else:
        temporary = tempfile.TemporaryDirectory(prefix="ratoon-bytecode-")
        config.add_cleanup(temporary.cleanup)
        folder = temporary.name
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    os.environ["PYTHONPYCACHEPREFIX"] = sys.pycache_prefix = folder
    sys.dont_write_bytecode = False


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """What the test files import lives to the end, so the garbage collector need not search it again and again."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Each worker is dealt an equal run of the list. Long tests go near those runs' starts, so that none ends alone."""
    if workers := int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 0)):
        long = [item for item in items if item.get_closest_marker("long")]
        share = len(items) // workers
        items[:] = [item for item in items if item not in long]
        for worker in range(workers):
            start = worker * (share + 1)
            items[start:start] = long[worker::workers]


@pytest.fixture(scope="session", autouse=True)
def no_bytecode_of_temporary_files(tmp_path_factory):
    """It would pile up, and hide an app's rewrite within one second. A file takes the place of its folder."""
    if sys.pycache_prefix:
        blocked = Path(sys.pycache_prefix, *tmp_path_factory.getbasetemp().parts[1:])
        blocked.parent.mkdir(parents=True, exist_ok=True)
        blocked.touch()


@pytest.fixture(autouse=True)
def event_loop_kind(request, monkeypatch):
    """Every `asyncio.run` in the test's process gets the loop that `--loop` names."""
    kind, usual = request.config.getoption("--loop"), asyncio.new_event_loop
    if request.node.get_closest_marker("steady"):
        # uvloop's clock cannot be replaced, so it gets the test only where no commit takes time.
        store = request.node.callspec.params.get("store") if hasattr(request.node, "callspec") else None
        if kind != "uvloop" or store in ("sqlite", "postgres"):
            usual = SteadyTime(monkeypatch).new_event_loop
            kind = "asyncio" if kind == "uvloop" else kind

    def eager():
        loop = usual()
        loop.set_task_factory(asyncio.eager_task_factory)
        return loop

    if kind == "uvloop":
        usual = importlib.import_module("uvloop").new_event_loop
    monkeypatch.setattr(asyncio.events, "new_event_loop", eager if kind == "eager" else usual)


@pytest.fixture(autouse=True)
def preloaded_modules(request):
    marker = request.node.get_closest_marker("preloaded")
    with preloaded(*marker.args) if marker else nullcontext():
        yield


class Thread:
    """One thread. Every step gets a new runner and a new event loop, so only the store carries anything over."""

    def __init__(self, workflow, store, **options):
        self.workflow, self.store, self.options, self.id = workflow, store, options, uuid.uuid4().hex

    def with_runner(self, step):
        async def main():
            async with Runner(self.workflow, store=self.store, **self.options) as runner, asyncio.timeout(60):
                return await step(runner)

        return asyncio.run(main())

    def run(self, node_input=None, **options):
        return self.with_runner(lambda runner: runner.run(node_input, thread_id=self.id, **options))

    def resume(self, answers=None, **options):
        return self.with_runner(lambda runner: runner.resume(self.id, answers, **options))

    def get(self):
        return self.with_runner(lambda runner: runner.get(self.id))

    def answer(self, value, **options):
        """Answers the one open question."""
        (question,) = self.get().questions
        return self.resume({question.id: value}, **options)

    def events(self, node_input=None, *, answers=None):
        """The events of a run or, given answers, of a resume."""

        async def collect(runner):
            if answers is None:
                return [event async for event in runner.stream(node_input, thread_id=self.id)]
            return [event async for event in runner.stream_resume(self.id, answers)]

        return self.with_runner(collect)


@pytest.fixture(scope="session")
def lacking():
    """lacking(reason): skips the test, except in CI, where nothing may be missing."""
    return pytest.fail if os.environ.get("CI") == "true" else pytest.skip


@pytest.fixture(scope="session")
def postgres(lacking):
    """A private server."""
    if reason := what_is_missing():
        lacking(reason)
    with Postgres() as server:
        yield server


@pytest.fixture
def postgres_url(postgres):
    """The address of an empty store."""
    postgres.empty_store()
    return postgres.url()


@pytest.fixture
def behind_pgbouncer(postgres, lacking):
    """behind_pgbouncer(**settings): the address of a new database, behind a pooler that shares out transactions."""
    if not program("pgbouncer"):
        lacking("PgBouncer is not installed.")
    with ExitStack() as stack:
        yield lambda **settings: stack.enter_context(
            pgbouncer(postgres, postgres.new_database(), pool_mode="transaction", **settings)
        )


@pytest.fixture(params=["memory", "sqlite", "postgres"])
def store(request, tmp_path):
    """A `store=` argument for each kind of store."""
    if request.param == "postgres":
        request.getfixturevalue("postgres_url")
        return request.getfixturevalue("postgres").quick_url()
    return MemoryStore() if request.param == "memory" else str(tmp_path / "ledger.db")


@pytest.fixture
def thread_of(store):
    """thread_of(node, **runner_options): a new thread."""
    return lambda workflow, **options: Thread(workflow, store, **options)


@pytest.fixture
def graph(thread_of):
    """graph(*edges, **workflow_options): a new thread of a workflow named w."""
    return lambda *edges, **options: thread_of(Workflow("w", list(edges), **options))


@pytest.fixture
def chain(graph):
    """chain(*nodes, **workflow_options): the same, for START and then these nodes."""
    return lambda *nodes, **options: graph(("START", *nodes), **options)
