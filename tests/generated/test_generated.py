"""A seeded slice of the soak, and proof that the soak can fail."""

import os
from functools import partialmethod

import pytest
from scripts import Script
from soak import script_trials
from steps import Each, Lanes, Sequence, Shipping, SlowWork
from trials import run_batch
from undoing import undo_trials
from verdicts import try_script

from ratoon import ReplayDivergence, Runner
from ratoon.engine import doubts
from ratoon.graph import walk
from ratoon.ledger.binding import Binding
from ratoon.ledger.matching import Matcher
from ratoon.stores.journal import Journal


@pytest.fixture(autouse=True)
def small_environment(monkeypatch):
    """These programs fail thousands of times, and each failure searches the environment for secrets to mask."""
    for name in list(os.environ):
        if not name.startswith("PYTEST_"):
            monkeypatch.delenv(name)


@pytest.mark.parametrize("first_seed", [0, 100, 200])
def test_a_script_has_its_models_effects_or_a_due_error_whatever_changes_at_a_cut(first_seed):
    found = {seed: findings[0] for seed, _, _, findings in script_trials(first_seed, 500) if findings}
    assert found == {}


def test_a_cut_off_call_behind_a_semaphore_keeps_its_key_while_other_lanes_write_state():
    lanes = [
        Sequence("a", (Each("by state", ("ann", "bob", "cy"), "state", "pool"),)),
        Sequence("b", (Each("by mapping", ("ann", "bob", "cy", "di", "ed"), "mapping", "pool"),)),
    ]
    script = Script(Sequence("root", (Lanes("both", tuple(lanes)),)), uses_keys=True, outage_rate=0)
    assert [finding.kind for seed in range(12) for finding in try_script(script, seed)[1]] == []


def test_the_loser_of_a_race_waits_while_the_winners_result_is_held_back_behind_a_slow_lane():
    pool = Sequence("pool", (Each("each", ("ann", "bob", "cy"), "picked", "pool"),))
    beside = Lanes("beside", (Sequence("slow", (SlowWork("work", "sleep"),)), pool))
    lanes = Lanes("all", (Sequence("race", (Shipping("ship", "race", False),)), Sequence("rest", (beside,))))
    script = Script(Sequence("root", (lanes,)), uses_keys=True, outage_rate=0)
    assert [finding.kind for seed in range(12) for finding in try_script(script, seed)[1]] == []


@pytest.mark.parametrize(
    "seed", [73607, 75364, 75104], ids=["its own call is held too", "it was claimed before", "another fits no call"]
)
def test_the_record_of_a_cut_off_call_is_not_guessed_to_be_anothers(seed):
    [(_, _, _, findings)] = script_trials(seed, 1)
    assert findings == []


def test_the_loser_of_a_race_does_not_start_again_after_another_lane_has_failed():
    [(_, _, _, findings)] = script_trials(111297, 1)
    assert findings == []


def test_a_resume_that_passes_over_its_records_is_caught(monkeypatch):
    monkeypatch.setattr(Runner, "resume", partialmethod(Runner.resume, on_divergence="rerun"))
    wanted = {"a recorded call ran again", "both the old and the new were done", "done in spite of a No"}
    for _, _, _, findings in script_trials(0, 3000):
        if not (wanted := wanted - {finding.symptom for finding in findings}):
            break
    assert wanted == set()


@pytest.mark.long
@pytest.mark.parametrize("number", [9, 19])
def test_neither_timing_nor_a_cut_at_any_commit_changes_a_result_or_repeats_a_call(number):
    assert sum(run_batch(number, 20)) > 200


def test_what_is_undone_is_undone_once_in_order_and_never_used_again_whatever_the_cut():
    assert sum(undo_trials(0, 400)) >= 400


def test_a_call_that_keeps_a_result_made_from_an_undone_one_is_caught(monkeypatch):
    monkeypatch.setattr(doubts, "_is_given_the_same", lambda *_: True)
    with pytest.raises(AssertionError, match="released ticket"):
        sum(undo_trials(0, 3000))


def match_by_position(monkeypatch):
    def claim(self, call, *_, **__):
        first = next((record for record in self.unclaimed.values() if record.name == call.name), None)
        return first and self.take(first)

    monkeypatch.setattr(Matcher, "claim", claim)


def match_nothing(monkeypatch):
    monkeypatch.setattr(Matcher, "claim", lambda *_, **__: None)
    monkeypatch.setattr(Binding, "first", lambda *_: None)


def merge_in_the_order_of_arrival(monkeypatch):
    join = walk.Walk._join
    monkeypatch.setattr(
        walk.Walk, "_join", lambda self, name, arrivals: join(self, name, sorted(arrivals, key=lambda each: each.call))
    )


def go_on_before_the_commit(monkeypatch):
    async def commit(self):
        pass

    monkeypatch.setattr(Journal, "commit", commit)


@pytest.mark.parametrize(
    ("sabotage", "caught"),
    [
        (match_by_position, "with other timings|after cut"),
        (match_nothing, "never ends|ran again|with other timings|after cut"),
        (merge_in_the_order_of_arrival, "with other timings|after cut"),
        (go_on_before_the_commit, "before its input was committed"),
    ],
)
def test_a_fault_that_is_put_in_on_purpose_is_caught(monkeypatch, sabotage, caught):
    sabotage(monkeypatch)
    with pytest.raises((AssertionError, ReplayDivergence), match=caught):
        run_batch(9, 60, shrink=False)
