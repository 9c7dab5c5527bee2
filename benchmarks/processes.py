"""Where the engines run: ratoon in this environment, the peers in one of their own."""

import json
import os
import select
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent

# These variables turn tracing on, or point an engine at a hosted service. Without them none sends anything.
_HOSTED = ("LANGSMITH_", "LANGCHAIN_", "LANGGRAPH_", "OTEL_", "DBOS", "GOOGLE_", "ADK_", "BURR_", "LOGFIRE_", "RATOON_")
ENVIRONMENT = {key: value for key, value in os.environ.items() if not key.startswith(_HOSTED)} | {
    "LANGSMITH_TRACING": "false",
    "PYTHONDONTWRITEBYTECODE": "",  # Or else an import's time is the compiler's.
}


def peers_python(given: str | None) -> str:
    """The given interpreter, or else that of an environment made from peers.txt."""
    if given:
        return given
    if not shutil.which("uv"):
        sys.exit("The peers are installed with uv, which is not on PATH. Install it, or pass --peers-python.")
    folder = ROOT / "benchmarks/.peers"
    python = str(folder / "bin/python")
    subprocess.run(["uv", "venv", "-q", "--allow-existing", "--python", sys.executable, folder], check=True)
    subprocess.run(["uv", "pip", "install", "-q", "--python", python, "-r", ROOT / "benchmarks/peers.txt"], check=True)
    return python


def output_of(python: str, *arguments: str) -> str:
    done = subprocess.run([python, *arguments], cwd=ROOT, env=ENVIRONMENT, capture_output=True, text=True)
    if done.returncode:
        print(done.stderr, file=sys.stderr)
    done.check_returncode()
    return done.stdout


class Worker:
    """Talks to `benchmarks.worker`. After a crash or a timeout, the next request gets a new process."""

    def __init__(self, python: str, engine: str, timeout: float) -> None:
        self._command, self._timeout = [python, "-m", "benchmarks.worker", engine], timeout
        self._process: subprocess.Popen[str] | None = None

    def measure(self, **request: Any) -> dict[str, Any]:
        process = self._process = self._process or subprocess.Popen(
            self._command, cwd=ROOT, env=ENVIRONMENT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        print(json.dumps(request), file=process.stdin, flush=True)
        in_time = select.select([process.stdout], [], [], self._timeout)[0]
        if in_time and (line := process.stdout.readline()):
            return json.loads(line)
        self.close()
        return {"absent": "failed" if in_time else f"over {self._timeout:g} s"}

    def close(self) -> None:
        if self._process:
            with self._process as process:
                process.kill()
            self._process = None
