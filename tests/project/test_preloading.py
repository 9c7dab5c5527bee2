"""Many tests rely on a preloaded process being like one that starts afresh."""

import subprocess
import sys

import pytest
from preloading import preloaded

PROGRAM = """
import atexit, os, signal, sys
atexit.register(print, "at exit")
print(__name__, sys.argv, sys.path, os.getcwd(), os.getppid(), os.environ["WORD"], input(), sys.stdout.encoding)
print("é", file=sys.stderr, flush=True)
sys.stdout.flush()
exec(sys.argv[1])
"""


@pytest.mark.parametrize("ending", ["sys.exit(3)", "signal.raise_signal(signal.SIGTERM)"])
@pytest.mark.parametrize(
    "start", [["-c", PROGRAM], ["-m", "app"], ["app.py"], ["-P", "app.py"]], ids=["c", "m", "file", "P"]
)
def test_a_preloaded_process_sees_and_does_what_a_new_one_would(tmp_path, monkeypatch, start, ending):
    def run():
        command = [sys.executable, *start, ending]
        done = subprocess.run(command, cwd=tmp_path, input=b"line\n", capture_output=True)
        return done.returncode, done.stdout, done.stderr

    (tmp_path / "app.py").write_text(PROGRAM, encoding="utf-8")
    monkeypatch.setenv("WORD", ending)
    with preloaded("colorsys"):
        forked = run()
    assert forked == run()
    assert b"line" in forked[1]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux preloads")
def test_only_a_process_that_starts_inside_the_block_finds_the_modules_imported():
    command = [sys.executable, "-c", "import sys; sys.exit('colorsys' in sys.modules)"]
    with preloaded("colorsys"):
        assert subprocess.call(command) == 1
    assert subprocess.call(command) == 0
