"""A process drops its POSIX locks on a file whenever it closes that file, as a copy or a search of the folder does."""

import gc
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from ratoon import Runner, StoreError, Workflow
from ratoon.stores import guards, store_at
from ratoon.stores.presence import Presence, has_died
from ratoon.stores.protocol import Locked

fcntl = pytest.importorskip("fcntl")
RUN = "import ratoon\nratoon.Runner(lambda: 1, store=path).run_sync()"
CONNECT = "import sqlite3\ndb = sqlite3.connect(path, timeout=0, isolation_level=None)\n"
ADD = "INSERT INTO cache (key, entry) VALUES (randomblob(8), zeroblob(5000))"


class Site:
    def __init__(self, folder, has_range_locks):
        self.folder, self.path = folder, folder / "store.db"
        self._start = "import fcntl, sys\npath = sys.argv[1]\n"
        self._start += "" if has_range_locks else "vars(fcntl).pop('F_OFD_SETLK', None)\n"

    def read_every_file(self):
        for file in self.folder.rglob("*"):
            if file.is_file():
                file.read_bytes()

    def command(self, program):
        return [sys.executable, "-c", self._start + program, self.path]

    def elsewhere(self, program):
        """The last line that another process prints."""
        done = subprocess.run(self.command(program), capture_output=True, text=True, timeout=60)
        return (done.stdout + done.stderr).strip().rpartition("\n")[2]

    def count(self, rows):
        assert self.elsewhere(CONNECT + "print(*db.execute('PRAGMA integrity_check').fetchone())") == "ok"
        return int(self.elsewhere(CONNECT + f'print(*db.execute("SELECT count(*) FROM {rows}").fetchone())'))

    def opened(self):
        store = store_at(self.path)
        store.writing(lambda: store.execute(ADD), 1)
        return closing(store)


@pytest.fixture
def linux(tmp_path):
    if sys.platform != "linux":
        pytest.skip("needs open-file-description locks")
    return Site(tmp_path, True)


@pytest.fixture
def other_system(tmp_path, monkeypatch):
    gc.collect()  # Stores of earlier tests need the constant to close.
    monkeypatch.delattr(fcntl, "F_OFD_SETLK", raising=False)
    return Site(tmp_path, False)


@pytest.fixture(params=["linux", "other_system"])
def site(request):
    return request.getfixturevalue(request.param)


def searching_workflow(site, paid):
    async def search():  # It blocks the loop, so no commit comes in between.
        site.read_every_file()
        assert not site.elsewhere(RUN)

    def pay():
        paid.append(1)

    return Workflow("w", [("START", search, pay)])


def test_a_node_that_reads_the_stores_files_loses_no_commit(linux):
    paid = []
    runner = Runner(searching_workflow(linux, paid), store=linux.path)
    assert [runner.run_sync().status for _ in range(2)] == ["completed"] * 2
    assert (linux.count("threads WHERE status = 'completed'"), paid) == (4, [1, 1])


def test_without_lasting_locks_the_run_stops_and_leaves_other_processes_commits_alone(other_system):
    site, paid = other_system, []
    runner = Runner(searching_workflow(site, paid), store=site.path)
    with pytest.raises(StoreError, match="lost its locks"):
        runner.run_sync(thread_id="t")
    with pytest.raises(StoreError, match="lost its locks"):
        Runner(lambda: 1, store=site.path).run_sync()
    assert not site.elsewhere(RUN + "\nimport os; os._exit(0)")  # Its commits are in a new log.
    runner.store.close()
    assert (site.count("threads WHERE status = 'completed'"), paid) == (2, [])
    site.read_every_file = lambda: None
    assert (runner.resume_sync("t").status, paid) == ("completed", [1])


def test_reading_the_files_is_no_error_while_no_other_process_uses_the_store(site):
    assert Runner(lambda: site.read_every_file(), store=site.path).run_sync().status == "completed"


def test_a_live_thread_is_not_taken_over_once_its_owners_file_has_been_read(site):
    def work():
        site.read_every_file()
        return site.elsewhere(
            "import os, ratoon\ndef work(): pass\ntry: ratoon.Runner(work, store=path).resume_sync('t')\n"
            "except ratoon.ThreadBusy: print('busy', flush=True)\nos._exit(0)"
        )

    assert Runner(work, store=site.path).run_sync(thread_id="t").output == "busy"


def test_an_owner_that_reads_and_asks_about_its_own_file_stays_alive(site):
    owner = Presence(site.folder)
    shutil.copy(site.folder / owner.name, site.folder / "copied")
    assert not has_died(site.folder, owner.name) and has_died(site.folder, "copied")
    ask = f"from ratoon.stores.presence import *\nprint(has_died(Path(path).parent, {owner.name!r}))"
    assert site.elsewhere(ask) == "False"


def test_a_forked_child_does_not_keep_its_dead_parents_thread_busy(site):
    program = """
import os, ratoon
async def work():
    if os.fork():
        os.kill(os.getpid(), 9)
    print("forked", flush=True)
    sys.stdin.read()
    os._exit(0)
ratoon.Runner(work, store=path).run_sync(thread_id="t")
"""

    async def work():
        return "done"

    with subprocess.Popen(site.command(program), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        assert (parent.stdout.readline(), parent.wait(60)) == (b"forked\n", -signal.SIGKILL)
        assert Runner(work, store=site.path).resume_sync("t").output == "done"


def test_no_other_process_writes_in_the_middle_of_a_commit(site):
    write = (
        f"from ratoon.stores import store_at\nstore = store_at(path)\nstore.writing(lambda: store.execute({ADD!r}), 1)"
    )
    with site.opened() as store:

        def work():
            store.execute(ADD)
            site.read_every_file()
            return site.elsewhere(write)

        assert store.writing(work, 2).endswith("Locked")
    assert site.count("cache") == 2


@pytest.mark.parametrize("hold", ["commit", "checkpoint"])
def test_no_other_program_writes_during_a_commit_or_a_checkpoint(linux, hold):
    def work():
        linux.read_every_file()
        return linux.elsewhere(CONNECT + f"db.execute({ADD!r})")

    with linux.opened() as store:
        said = store.writing(work, 2) if hold == "commit" else store._guard.without_writers(work)
    assert said.endswith("database is locked")


def test_a_commit_that_slips_in_as_the_write_lock_changes_hands_is_kept(linux, monkeypatch):
    def free_and_let_another_write(*arguments):
        monkeypatch.undo()
        guards.lock_for_process(*arguments)
        assert not linux.elsewhere(CONNECT + f"db.execute({ADD!r})")

    with linux.opened() as store:
        monkeypatch.setattr(guards, "lock_for_process", free_and_let_another_write)
        with pytest.raises(Locked):
            store.writing(lambda: store.execute(ADD), 1)
        store.writing(lambda: store.execute(ADD), 1)
    assert linux.count("cache") == 3


def test_a_read_sees_one_instant_while_another_program_writes_and_checkpoints(linux):
    with linux.opened() as store:
        store.writing(lambda: [store.execute(ADD) for _ in range(20)], 2)
        store.execute("PRAGMA shrink_memory")

        def work():
            rows = store.execute("SELECT entry FROM cache")
            first = rows.fetchone()
            linux.read_every_file()
            change = "UPDATE cache SET entry = randomblob(9000); PRAGMA wal_checkpoint(RESTART);" * 3
            assert not linux.elsewhere(CONNECT + f"db.executescript({change!r})")
            return [first, *rows]

        assert store.reading(work, []) == [(bytes(5000),)] * 21


def test_closing_one_store_object_leaves_the_locks_of_the_processs_other_connections(site):
    with site.opened() as store:
        with site.opened():
            pass
        assert not site.elsewhere(RUN)
        store.writing(lambda: store.execute(ADD), 1)
        own = sqlite3.connect(site.path, isolation_level=None)
        own.execute("BEGIN IMMEDIATE")
    with closing(own):
        assert site.elsewhere(CONNECT + f"db.execute({ADD!r})").endswith("database is locked")
    assert site.count("cache") == 3


def test_the_last_to_close_leaves_one_file_and_no_descriptor(site):
    with site.opened():
        pass
    before = len(os.listdir("/dev/fd"))
    with site.opened():
        for _ in range(5):
            with site.opened():
                site.read_every_file()
        assert site.path.with_name("store.db-wal").exists()
    assert [file.name for file in site.folder.iterdir() if file.is_file()] == ["store.db"]
    assert len(os.listdir("/dev/fd")) <= before
    assert site.count("cache") == 7


def test_shrinking_gives_back_the_space_of_the_file_and_of_its_log(site):
    with site.opened() as store:
        store.writing(lambda: [store.execute(ADD) for _ in range(400)], 2)
        store.writing(lambda: store.execute("DELETE FROM cache"), 1)
        store.shrink()
        assert sum(file.stat().st_size for file in site.folder.glob("store.db*")) < 200_000
