"""The benchmarks run and check their results. The sizes are tiny, and nothing here looks at a speed."""

import runpy
import subprocess
import sys
from pathlib import Path

import psycopg
import pytest
from preloading import POSTGRES

pytestmark = pytest.mark.preloaded(*POSTGRES)

ROOT = Path(__file__).parents[2]
WORKLOADS = ["loop", "children", "fanout", "resume", "runs", "chat"]


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True, timeout=100)


@pytest.fixture
def rows_of(monkeypatch, capsys):
    """The command runs in this process, so that the many which it starts are preloaded."""

    def rows_of(*arguments):
        monkeypatch.syspath_prepend(ROOT)
        monkeypatch.setattr(sys, "argv", ["benchmarks", *arguments, "--calls", "10", "--repeats", "1"])
        runpy.run_module("benchmarks", run_name="__main__")
        lines = [line for line in capsys.readouterr().out.splitlines() if line.startswith("|")]
        return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]

    return rows_of


def is_figure(cell):
    return float(cell.replace(",", "")) > 0


def test_every_workload_is_right_on_both_stores_and_a_missing_peer_is_named(rows_of):
    rows = rows_of("--engines", "ratoon", "burr", "--peers-python", sys.executable)[2:14]
    assert [row[:2] for row in rows] == [[name, store] for store in ("memory", "sqlite") for name in WORKLOADS]
    assert all(is_figure(row[2]) and row[3] == "not installed" for row in rows)


def test_every_application_is_right_on_both_stores_and_has_a_stored_size(rows_of):
    rows = [row for row in rows_of("apps", "--engines", "ratoon", "--scale", "0.03") if " " in row[0]]
    assert len(rows) == 3 * 15
    assert all(is_figure(row[1]) for row in rows)


def test_the_growth_section_measures_sizes_shapes_and_commands(rows_of):
    rows = rows_of("growth", "--engines", "ratoon", "--stores", "sqlite", "--workloads", "fanout", "form")
    measured = {row[0]: row[-2] for row in rows}
    names = ["fanout", "a join of 10 branches, against 1", "the start of turn 20, against turn 10", "inbox"]
    names.append("100 steps, each fills its own key of the state")
    assert all(is_figure(measured[name]) for name in names)


def test_every_path_of_the_width_section_is_right(rows_of):
    rows = rows_of("width", "--stores", "memory")[2:]
    assert len(rows) == 12
    assert all(is_figure(row[2]) for row in rows)


def test_postgres_and_a_fleet_are_measured_in_a_database_that_is_dropped(postgres_url, rows_of):
    def databases():
        with psycopg.connect(postgres_url) as db:
            return set(db.execute("SELECT datname FROM pg_database"))

    before = databases()
    options = "--postgres", postgres_url, "--stores", "postgres", "--engines", "ratoon", "--workloads", "children"
    measured = {row[0]: row[2:] for row in rows_of("compare", "fleet", *options)}
    names = ["children", "submit to first node, ms", "10 nodes that wait 50 ms"]
    assert all(is_figure(measured[name][0]) for name in names)
    assert "bare PostgreSQL commit" in measured
    assert databases() == before


@pytest.mark.parametrize(("result", "complaint"), [(9, "The result of loop is 9"), (10, "calls in loop is 0")])
def test_a_workload_that_is_wrong_or_skips_its_work_gets_no_time(result, complaint):
    script = f"from benchmarks.trial import *\nasync def loop(trial): return {result}\nchecked(loop, 'memory', 10)"
    done = python("-c", script)
    assert done.returncode == 1
    assert complaint in done.stderr


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["depth"], "not depth"),
        (["--calls", "7"], "multiple of 10"),
        (["--peers-python", "no/such"], "not a program"),
        (["fleet"], "need --postgres"),
        (["--postgres", "postgresql:///a?dbname=b"], "without a dbname"),
    ],
)
def test_a_bad_option_is_refused_with_its_reason(arguments, complaint):
    done = python("-m", "benchmarks", *arguments)
    assert done.returncode == 2
    assert complaint in done.stderr
