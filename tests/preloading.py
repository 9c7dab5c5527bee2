"""Python processes that start in a few milliseconds, because they are forked from one that has done their imports.

Inside `with preloaded(*modules)`, `subprocess` starts `python -m`, `python -c` and `python FILE` in this way. Each is
a real child, with its own streams, folder, environment, signals and exit. They share one seed of `hash`, and find
those modules imported, so a test about either of these starts its processes outside the block.
"""

import atexit
import ctypes
import gc
import importlib
import os
import pickle
import runpy
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from functools import cache
from inspect import signature
from types import ModuleType

COMMAND = ("ratoon.cli.commands", "pydantic.fields", "pydantic.type_adapter", "pydantic.plugin._loader")
POSTGRES = (*COMMAND, "ratoon.stores.postgres", "procrastinate")
SERVER = (*POSTGRES, "ratoon.server.hosting", "uvicorn")
AGENTS = (*COMMAND, "pydantic_ai")

_READ_AT_START = ("PYTHON", "LANG", "LC_", "LD_", "TZ", "HOME")
_PR_SET_CHILD_SUBREAPER = 36
_execute_child = subprocess.Popen._execute_child
_one_at_a_time = threading.Lock()


@contextmanager
def preloaded(*modules):
    """Only Linux lets a process adopt a grandchild. Elsewhere, processes start as usual."""

    def execute_child(process, *arguments):
        given = signature(_execute_child).bind(process, *arguments).arguments
        if _can_be_forked(given):
            _fork(process, modules, given)
        else:
            _execute_child(process, *arguments)

    before = subprocess.Popen._execute_child
    if sys.platform == "linux":
        subprocess.Popen._execute_child = execute_child
    try:
        yield
    finally:
        subprocess.Popen._execute_child = before


def _can_be_forked(given):
    if given["shell"] or given["preexec_fn"] or given["pass_fds"] or os.fspath(given["args"][0]) != sys.executable:
        return False
    first = next(word for word in map(os.fsdecode, given["args"][1:]) if word not in ("-P", "-B"))
    return first in ("-m", "-c") or not first.startswith("-")


def _fork(process, modules, given):
    environment = dict(os.environ if given["env"] is None else given["env"])
    settings = frozenset(item for item in environment.items() if item[0].startswith(_READ_AT_START))
    words, folder = [*map(os.fsdecode, given["args"][1:])], os.path.abspath(given["cwd"] or ".")
    ends = [given[name] for name in ("p2cread", "p2cwrite", "c2pread", "c2pwrite", "errread", "errwrite")]
    streams = [usual if end == -1 else end for usual, end in enumerate((ends[0], ends[3], ends[5]))]
    with _one_at_a_time:
        server = _server(modules, settings)
        with _adopting():
            socket.send_fds(server, [pickle.dumps((words, folder, environment, given["start_new_session"]))], streams)
            process.pid, process._child_created = int(server.recv(32)), True
    process._close_pipe_fds(*ends)


@contextmanager
def _adopting():
    """Only for a moment, or a database server that pg_ctl leaves behind would become this process's child too."""
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
    try:
        yield
    finally:
        prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(0))


@cache
def _server(modules, settings):
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with theirs:
        command = [sys.executable, "-P", __file__, str(theirs.fileno()), *modules]
        server = subprocess.Popen(command, env=dict(settings), stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()])
    atexit.register(lambda: (ours.close(), server.kill(), server.wait()))
    return ours


def _serve(requests):
    """Returns only in a new process, with the words of its command."""
    while True:
        request, streams, _, _ = socket.recv_fds(requests, 1 << 18, 3)
        if not request:
            sys.exit()
        ready, tell = os.pipe()
        if not (between := os.fork()):
            between = os.getpid()
            if os.fork():
                os._exit(0)
            while os.getppid() == between:  # The test's process adopts the orphan, and so can wait for it.
                time.sleep(0.0005)
            words = _settle_in(streams, *pickle.loads(request))
            os.write(tell, str(os.getpid()).encode())
            for each in (ready, tell, requests.detach(), *streams):
                os.close(each)
            return words
        for each in (tell, *streams):
            os.close(each)
        os.waitpid(between, 0)
        requests.send(os.read(ready, 32))
        os.close(ready)


def _settle_in(streams, words, folder, environment, has_own_session):
    if has_own_session:
        os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        os.dup2(streams[number], number)
        # A stream knows from its start whether it is a terminal or can seek, so each is made anew.
        old = getattr(sys, name)
        buffer = open(number, old.mode + "b", buffering=0 if number and old.write_through else -1, closefd=False)  # noqa: SIM115
        by_line = not old.write_through and (number == 2 or buffer.isatty())
        new = type(old)(buffer, old.encoding, old.errors, "\n", by_line, old.write_through)
        new.mode = old.mode
        setattr(sys, name, new)
        setattr(sys, f"__{name}__", new)
    return words


def _run(words):
    """Does what `python` does with these words."""
    sys.orig_argv, flags = [sys.executable, *words], set()
    while words[0] in ("-P", "-B"):
        flags.add(words.pop(0))
    sys.dont_write_bytecode |= "-B" in flags
    if "-P" not in flags:
        sys.path.insert(0, {"-m": os.getcwd(), "-c": ""}.get(words[0], os.path.dirname(os.path.realpath(words[0]))))
    main = sys.modules["__main__"] = ModuleType("__main__")
    if words[0] == "-m":
        sys.argv = words[1:]
        runpy.run_module(words[1], run_name="__main__", alter_sys=True)
    elif words[0] == "-c":
        sys.argv = ["-c", *words[2:]]
        exec(words[1], vars(main))
    else:
        sys.argv, main.__file__ = words, os.path.abspath(words[0])
        with open(main.__file__, "rb") as file:
            code = compile(file.read(), main.__file__, "exec")
        exec(code, vars(main))


if __name__ == "__main__":
    gc.disable()
    for module in sys.argv[2:]:
        importlib.import_module(module)
    gc.freeze()  # Or each child would copy all of this memory in its first collection.
    gc.enable()
    _run(_serve(socket.socket(fileno=int(sys.argv[1]))))
