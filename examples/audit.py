"""Audits a source tree for leaked secrets and loose ends, and writes a report once you approve.

    ratoon run examples/audit.py .

Kill it at any point, then `ratoon resume examples/audit.py THREAD`: no finished file is read again.
"""

import asyncio
import os
import re
from collections import Counter
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from pydantic import DirectoryPath

from ratoon import END, Context, Event, NodeOutput, Workflow, node

SECRETS = {
    "private key": r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----",
    "access token": r"\b(AKIA[0-9A-Z]{16}|gh[pousr]_\w{36}|xox[abp]-[\w-]{20})",
    "hard-coded password": r"""(?i)(password|secret|api_?key)["']?\s*[:=]\s*["'][^"'\s]{8,200}["']""",
}
CHECKS = SECRETS | {
    "merge conflict": r"^<{7} ",
    "swallowed exception": r"^\s*except\s*:",
    "unfinished work": r"(#|//)\s*(TODO|FIXME)\b",
}
LARGEST = 2**20


@dataclass(frozen=True, order=True)
class Finding:
    """It holds where, never what, so a secret reaches neither the store nor the report."""

    kind: str
    file: str
    line: int


def list_files(node_input: DirectoryPath = Path()) -> Event:
    root, files = node_input.resolve(), []
    for folder, folders, names in os.walk(root):
        folders[:] = [name for name in folders if is_source(Path(folder, name))]
        files += [os.path.relpath(Path(folder, name), root) for name in names if is_source(Path(folder, name))]
    return Event(output=sorted(files), state={"root": root, "files": len(files)})


def is_source(path: Path) -> bool:
    if os.path.isdir(path):
        is_venv = os.path.exists(path / "pyvenv.cfg")
        return not (is_venv or path.name.startswith(".") or path.name in ("node_modules", "__pycache__"))
    return os.path.isfile(path) and not path.is_symlink() and not path.match("audit-report*.md")


def scan(node_input: str, root: Path) -> list[Finding]:
    try:
        with open(root / node_input, "rb") as file:
            data = file.read(LARGEST + 1)
    except OSError:
        return [Finding("not read: cannot be opened", node_input, 1)]
    if b"\0" in data:
        return []  # Not text.
    if len(data) > LARGEST:
        return [Finding("not read: over 1 MiB", node_input, 1)]
    lines = enumerate(data.decode("utf-8-sig", "replace").split("\n"), 1)
    return [Finding(kind, node_input, n) for n, line in lines for kind in CHECKS if re.search(CHECKS[kind], line)]


@node(rerun_on_resume=True)
async def supervise(ctx: Context, node_input: list[str]) -> list[Finding]:
    """Each file is a child. After a crash this runs again, and finished children answer from the ledger."""
    per_file = await asyncio.gather(*(ctx.run_node(scan, file) for file in node_input))
    return sorted(finding for findings in per_file for finding in findings)


def spot_secrets(node_input: list[Finding]) -> NodeOutput:
    """Secrets are beyond routine triage, so they go to the parent graph."""
    result = NodeOutput(output=node_input)
    return result.with_goto_parent("escalate") if any(each.kind in SECRETS for each in node_input) else result


def routine(node_input: list[Finding]) -> Event:
    return Event(output=node_input, state={"verdict": "No secrets found."})


def escalate(node_input: list[Finding]) -> Event:
    leaky = {each.file for each in node_input if each.kind in SECRETS}
    urgent_first = sorted(node_input, key=lambda each: each.kind not in SECRETS)
    return Event(output=urgent_first, state={"verdict": f"Possible secrets in {len(leaky)} file(s): rotate them."})


@node(rerun_on_resume=True)
async def approve(ctx: Context, node_input: list[Finding], files: int, verdict: str) -> Event:
    message = f"Audited {files} file(s). {verdict} Write the report?"
    if await ctx.ask(message, payload=dict(Counter(each.kind for each in node_input)) or None, response_schema=bool):
        return Event(output=node_input, route="approved")
    return Event(output="No report was written.", route="declined")


def write_report(node_input: list[Finding], root: Path, files: int, verdict: str) -> str:
    lines = [f"# Audit of {code(root.name)}", "", f"{files} file(s), {len(node_input)} finding(s). {verdict}", ""]
    lines += [f"- {each.kind}: {code(f'{each.file}:{each.line}')}" for each in node_input]
    report = "\n".join([*lines, ""]).encode()
    names = (Path("audit-report.md" if n == 1 else f"audit-report-{n}.md") for n in count(1))
    # Another file is never replaced. An identical one is this report, written just before a crash.
    path = next(p for p in names if not os.path.lexists(p) or (p.is_file() and p.read_bytes() == report))
    path.write_bytes(report)
    return f"Wrote {path}"


def code(name: str) -> str:
    """A file's name as Markdown that shows it and does nothing else."""
    return "`" + "".join(char if char.isprintable() and char != "`" else "?" for char in name) + "`"


triage = Workflow("triage", [("START", spot_secrets, routine)])

audit = Workflow(
    "audit",
    [
        ("START", list_files, supervise, triage, approve, {"approved": write_report, "declined": END}),
        (escalate, approve),
    ],
    nodes=[escalate],
)
