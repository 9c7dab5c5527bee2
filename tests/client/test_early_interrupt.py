"""Ctrl-C before a sync method's event loop has begun."""

import subprocess
import sys

PROGRAM = """
import signal
from ratoon import Runner, node

def set_and_interrupt(number, handler):
    signal.signal = set_handler
    before = set_handler(number, handler)
    signal.raise_signal(signal.SIGINT)
    return before

signal.signal(signal.SIGINT, signal.default_int_handler)
runner = Runner(node(lambda: 1, name="one"), store="memory")
set_handler, signal.signal = signal.signal, set_and_interrupt
try:
    runner.run_sync()
except KeyboardInterrupt:
    print(runner.run_sync().output)
"""


def test_ctrl_c_just_as_asyncio_sets_its_handler_is_a_keyboard_interrupt():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, timeout=60)
    assert (done.stdout, done.stderr) == ("1\n", "")
