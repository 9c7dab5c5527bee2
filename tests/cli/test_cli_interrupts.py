"""A second Ctrl-C ends the process, whatever its nodes do."""

import signal
import subprocess
import sys
import time

import pytest

NODES = {
    "on a thread": "def stuck():\n    open('began', 'w').close()\n    time.sleep(600)",
    "deaf": """
async def stuck():
    open('began', 'w').close()
    while True:
        try:
            await asyncio.sleep(600)
        except BaseException:
            pass
""",
}
APP = """
flow = Workflow("flow", [("START", stuck)])
async def in_a_loop():
    Runner(flow).run_sync()
if __name__ == "__main__":
    asyncio.run(in_a_loop()) if sys.argv[1:] else Runner(flow).run_sync()
"""
COMMANDS = {
    "run_sync": "app.py",
    "run_sync in a loop": "app.py loop",
    "run": "-m ratoon run app.py",
    "resume": "-m ratoon resume app.py t",
    "worker": "-m ratoon worker app.py",
    "serve": "-m ratoon serve app.py --port 0",
}


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("kind", NODES)
def test_a_second_ctrl_c_ends_the_process(ratoon, kind, command):
    ratoon.app(NODES[kind] + APP)
    if command in ("resume", "worker", "serve"):
        ratoon("submit", "app.py", "--thread", "t")
    process = subprocess.Popen(
        [sys.executable, *COMMANDS[command].split()],
        cwd=ratoon.folder,
        env=ratoon.env,
        stdin=subprocess.DEVNULL,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background job inherits it as ignored.
    )
    ratoon.started.append(process)
    deadline = time.monotonic() + 60
    while not (ratoon.folder / "began").exists():
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.01)
    process.send_signal(signal.SIGINT)
    time.sleep(0.5)
    process.send_signal(signal.SIGINT)
    assert process.wait(20) in (130, -signal.SIGINT)


def test_a_ctrl_c_that_lands_in_a_finalizer_is_not_lost(ratoon):
    ratoon.app("""
        import signal

        class Garbage:
            def __del__(self):
                signal.signal(signal.SIGINT, signal.default_int_handler)
                signal.raise_signal(signal.SIGINT)
                time.sleep(1)

        Garbage()
        flow = Workflow("flow", [("START", lambda: open("ran", "w").close())])
    """)
    ratoon("run", "app.py", code=130)
    assert not (ratoon.folder / "ran").exists()
