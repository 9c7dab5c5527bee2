"""Faults of the store. Each function plays one thread, and counts what happened to it."""

import fcntl
import os
import resource
import shutil
import signal
import sqlite3
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import victim
from case import Case
from postgres import sql
from process_faults import RIGHT

from ratoon import ThreadBusy
from ratoon.stores import committer

_NOBODY = 65534


def _stopped(process, *causes):
    """It ended right, or with a StoreError that names the cause. Returns which."""
    outcome = process.end()
    assert outcome == RIGHT or (outcome[0] == "StoreError" and any(c in outcome[1] for c in causes)), outcome
    assert not process.output, process.output
    return "right" if outcome == RIGHT else "StoreError"


def _own_file(case, folder):
    (folder := Path(folder, f"{case.id}.store")).mkdir()
    case.store = str(folder / "ratoon.db")
    return Path(case.store)


@contextmanager
def small_disk(folder, size):
    """A real file system. Mounting one takes root, on Linux."""
    folder.mkdir(exist_ok=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "ratoon-faults", folder], check=True)
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def full_disk(case, scene):
    """The disk fills at a random point, from before the store is made. Then room is made."""
    with small_disk(scene.folder / "disk", "4m") as disk:
        _own_file(case, disk)
        room = shutil.disk_usage(disk).free - scene.random.randrange(600_000)
        (ballast := disk / "ballast").write_bytes(bytes(room))
        ending = _stopped(case.start(), "full", "No space")
        ballast.unlink()
        case.finish()
    if ending != "right":
        scene.struck(ending)


def size_limit(case, scene):
    """Writes fail beyond a random size of file, as under a quota. It needs no privileges."""
    _own_file(case, scene.folder)
    limit = scene.random.randrange(8_000, 500_000)

    def set_limit():
        sys.dont_write_bytecode = True  # Python would keep a file of it that the limit had cut short.
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))

    ending = _stopped(case.start(first=set_limit), "disk")
    case.finish()
    if ending != "right":
        scene.struck(ending)


def _left_by_a_crash(case):
    """Paused at the question, with the last commits still in the write-ahead log."""

    async def crash(runner, thread_id):
        await victim.to_the_question(runner, thread_id)
        os.kill(os.getpid(), signal.SIGKILL)

    assert case.start(crash).end() == ("died", -signal.SIGKILL)


def read_only(case, scene):
    """A user who may not write to the file, its folder, or either. On PostgreSQL, read-only transactions."""
    if scene.is_postgres:
        case.start(victim.to_the_question).end()
        case.store += "?options=-cdefault_transaction_read_only%3Don"
        ending, case.store = _stopped(case.start(), "read-only"), scene.store
    else:
        path = _own_file(case, scene.folder)
        _left_by_a_crash(case) if scene.random.random() < 0.5 else case.start(victim.to_the_question).end()
        everything = [path.parent, *path.parent.rglob("*")]
        for each in everything if os.geteuid() == 0 else ():
            os.chown(each, _NOBODY, _NOBODY)
        for each in scene.random.choice([[path], [path.parent], everything]):
            each.chmod(0o500)
        ending = _stopped(case.start(first=_drop_root), "readonly", "read-only", "Permission denied")
        for each in [path.parent, *path.parent.rglob("*")]:
            each.chmod(0o700)
    case.finish()
    scene.struck(ending)


def _drop_root():
    if os.geteuid() == 0:
        os.setgid(_NOBODY)
        os.setuid(_NOBODY)


def _truncate(path, scene):
    size = path.stat().st_size
    anywhere, last_page = scene.random.randrange(1, size), size - scene.random.randrange(1, 4096)
    os.truncate(path, scene.random.choice([anywhere, anywhere // 4096 * 4096 or 1, last_page]))


def truncated(case, scene):
    """The file is cut anywhere, between pages, or within its last page."""
    path = _own_file(case, scene.folder)
    case.start(victim.to_the_question).end()
    case.check()
    _truncate(path, scene)
    if (ending := _stopped(case.start(), "damaged", "not a ratoon store")) == "right":
        assert case.repeats() == 0
    scene.struck(ending)


def truncated_log(case, scene):
    """What is cut from the log is lost, which no reader can tell from a power cut. The rest must be whole."""
    path = _own_file(case, scene.folder)
    _left_by_a_crash(case)
    _truncate(path.with_name(path.name + "-wal"), scene)
    scene.struck(_stopped(case.start(), "damaged"))


def locked(case, scene):
    """Another program takes the write lock at a random instant. A run waits, but on SQLite not for ever."""
    is_brief = scene.is_postgres or scene.random.random() < 0.5
    process = case.start(first=lambda: is_brief or setattr(committer, "LOCK_TIMEOUT", 0.2))
    time.sleep(scene.instant() / 2)
    if scene.is_postgres:
        sql(case.store, "LOCK ratoon.ledger; SELECT pg_sleep(0.2)")
    else:
        with closing(sqlite3.connect(case.store, timeout=30, isolation_level=None)) as other:
            other.execute("BEGIN EXCLUSIVE")
            ending = time.sleep(0.2) if is_brief else _stopped(process, "locked by another process")
    if is_brief:
        ending = _stopped(process)
    repeats = case.finish()
    assert ending != "right" or not repeats
    scene.struck(ending)


def files_read(case, scene, has_range_locks=True):
    """Processes open and close the store's files and the owners' without pause, and so in commits and checkpoints too.

    Three run a thread each. A fourth keeps trying to take the first one's thread, on a new connection each time.
    """
    folder = _own_file(case, scene.folder).parent
    if scene.is_postgres:
        case.store = scene.store

    def read_files():
        while True:
            for parent, _, names in os.walk(folder):
                for name in names:
                    with suppress(OSError):
                        os.close(os.open(Path(parent, name), os.O_RDONLY))
            time.sleep(0.0001)

    def first():
        tempfile.tempdir = str(folder)  # A PostgreSQL store keeps its owners' files there.
        if not has_range_locks:
            vars(fcntl).pop("F_OFD_SETLK", None)
        threading.Thread(target=read_files, daemon=True).start()

    async def insist(runner, thread_id):
        while True:
            with suppress(ThreadBusy):
                return await victim.to_the_end(runner, thread_id)
            runner.store.close()
            time.sleep(0.002)

    cases = [case, Case(case.store, scene.folder), Case(case.store, scene.folder)]
    processes = []
    for each in [case, *cases]:
        processes.append(each.start(insist, first=first))
        time.sleep(scene.instant() / 2)
    causes = [] if has_range_locks else ["lost its locks"]
    endings = {_stopped(process, *causes) for process in processes}
    for each in cases:
        assert each.finish() == 0 or "StoreError" in endings, "a live thread was taken over"
    if not scene.is_postgres:
        with closing(sqlite3.connect(case.store)) as db:
            assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    scene.struck("StoreError" if "StoreError" in endings else "right")


def files_read_elsewhere(case, scene):
    """The same as on a system without Linux's open-file-description locks, where a run may stop."""
    files_read(case, scene, has_range_locks=False)
