"""A seeded slice of the fault runs. Each is a process of its own, which unlike pytest's is safe to fork."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from postgres import what_is_missing

SLICES = {
    "sqlite": "kill=8 race=2 ctrl_c=3 ctrl_c_cli=1 size_limit=2 read_only=2 truncated=4 truncated_log=2 locked=2 "
    "files_read=3 files_read_elsewhere=3",
    "postgres": "kill=6 race=2 ctrl_c=2 read_only=1 files_read=1 failover=1",
}


@pytest.mark.long
@pytest.mark.skipif(os.name != "posix", reason="needs fork and signals")
@pytest.mark.parametrize("store", SLICES)
def test_after_a_real_fault_a_thread_ends_right_or_with_a_clear_error(store, lacking):
    if store == "postgres" and (reason := what_is_missing()):
        lacking(reason)
    faults = SLICES[store].split()
    command = [sys.executable, Path(__file__).with_name("run.py"), "--store", store, *faults]
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    assert [line.split()[1] for line in run.stdout.splitlines()] == faults
