"""Nodes with `queue=` run on the workers of that queue."""

import fleet_app as app
import pytest

from ratoon import Runner

BOTH = ("--queue", "default", "--queue", "gpu")
CASES = [(app.spread, 3, {}), (app.routed, 5, {"limit": 1}), (app.routed, 0, {"limit": 1}), (app.mapped, [2, 3], {})]


@pytest.mark.parametrize(
    ("workflow", "given", "kind"), [(app.spread, 2, "heavy"), (app.mapped, [2, 3], "square")], ids=["children", "map"]
)
def test_a_fan_out_spreads_over_the_workers_of_its_queue(fleet, workflow, given, kind):
    _, *gpus = fleet.ready(fleet.launch(), *[fleet.launch("--queue", "gpu", "--concurrency", "1") for _ in range(2)])
    thread = fleet.submit(workflow, given)
    fleet.until(lambda: len(fleet.notes(kind)) == 2)
    fleet.open("gate")
    assert fleet.wait(workflow, thread).status == "completed"
    assert sorted(int(pid) for _, pid in fleet.notes(kind)) == sorted(gpu.pid for gpu in gpus)


def test_results_routes_and_reducers_are_as_in_place_even_with_one_slot(fleet):
    fleet.open("gate")
    fleet.worker(*BOTH, "--concurrency", "1")
    for number, (workflow, given, state) in enumerate(CASES):
        here = Runner(workflow, store="memory").run_sync(given, thread_id=str(number), state=state)
        there = fleet.wait(workflow, fleet.submit(workflow, given, thread_id=str(number), state=state))
        assert (there.status, there.output, there.state) == ("completed", here.output, here.state)
    assert fleet.wait(app.spread, "0").state == {"log": [1, -1, 2, -2, 3, -3]}
    assert fleet.statuses("judge@gpu") == ["completed"] * 2


def test_without_a_worker_a_queued_node_runs_in_place_on_postgres_too(fleet):
    assert fleet.do(app.routed, lambda runner: runner.run(5, state={"limit": 1})).output == ["big", 5, True]
    assert fleet.statuses("judge@gpu") == []


def test_one_resume_tries_all_failed_calls_again_and_no_finished_one(fleet):
    fleet.worker(*BOTH)
    failed = fleet.wait(app.fragile, fleet.submit(app.fragile, 6))
    assert failed.status == "failed"
    assert "broken" in failed.error and "/brittle@" in failed.error
    fleet.until(lambda: "running" not in fleet.statuses("brittle@gpu"))
    fleet.open("mended")
    fleet.command("resume", f"{app.__file__}:fragile", failed.thread_id, "--later", "--store", fleet.url)
    assert fleet.wait(app.fragile, failed.thread_id).output == list(range(7))
    assert [given for given, _ in fleet.notes("brittle")].count("0") == 1


def test_a_cancel_reaches_queued_calls_at_any_depth(fleet):
    fleet.worker(*BOTH)
    thread = fleet.submit(app.nested)
    fleet.until(lambda: fleet.notes("heavy"))
    fleet.do(app.nested, lambda runner: runner.cancel(thread))
    fleet.until(lambda: fleet.statuses("heavy@gpu") == fleet.statuses("middle@gpu") == ["cancelled"])


def test_cancelling_the_thread_of_a_queued_call_fails_its_caller_until_that_is_resumed(fleet):
    fleet.worker(*BOTH)
    thread = fleet.submit(app.spread, 1)
    fleet.until(lambda: fleet.notes("heavy"))
    (errand,) = fleet.do(app.spread, lambda runner: runner.threads(workflow="heavy@gpu"))
    fleet.command("cancel", errand.thread_id, "--store", fleet.url)
    assert "was cancelled" in fleet.wait(app.spread, thread).error
    fleet.open("gate")
    fleet.do(app.spread, lambda runner: runner.resubmit(thread))
    assert fleet.wait(app.spread, thread).state == {"log": [1, -1]}


def test_a_call_that_its_failed_caller_withdrew_goes_on_after_a_resume_however_late_the_withdrawal_lands(fleet):
    _, gpu = fleet.ready(fleet.launch(), fleet.launch("--queue", "gpu", "--grace", "0"))
    thread = fleet.submit(app.impatient)
    fleet.until(lambda: fleet.notes("heavy"))
    gpu.terminate()
    gpu.wait(30)
    fleet.open("fail")
    assert fleet.wait(app.impatient, thread).status == "failed"
    fleet.open("mended")
    fleet.open("gate")
    fleet.do(app.impatient, lambda runner: runner.resubmit(thread))
    fleet.until(lambda: fleet.statuses("impatient") == ["paused"])
    fleet.worker("--queue", "gpu")
    assert fleet.wait(app.impatient, thread).status == "completed"
    assert len(fleet.notes("first")) == 1


def test_a_call_waits_for_a_worker_of_its_queue_that_has_its_callers_reducers(fleet):
    fleet.open("gate")
    _, unfit = fleet.ready(fleet.launch(), fleet.launch("--queue", "gpu", app=f"{app.__file__}:double"))
    thread = fleet.submit(app.spread, 1)
    fleet.until(lambda: "Run the same app on every queue" in unfit.log())
    assert "waits for a worker with other code" in fleet.command("ls", "--store", fleet.url).stdout
    fleet.worker("--queue", "gpu")
    assert fleet.wait(app.spread, thread).state == {"log": [1, -1]}


def test_a_caller_that_is_moved_to_one_machine_runs_its_queued_call_in_place(fleet):
    worker, thread = fleet.worker(), fleet.submit(app.routed, 5, state={"limit": 1})
    fleet.until(lambda: fleet.statuses("routed") == ["paused"])
    worker.terminate()
    worker.wait(30)
    assert fleet.command("copy", fleet.url, "laptop.db", "--move").stdout.split() == [thread]
    assert Runner(app.routed, store=fleet.folder / "laptop.db").resume_sync(thread).output == ["big", 5, True]
