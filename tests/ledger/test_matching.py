"""The matcher and what binds, on hand-made ledgers, with no engine."""

import pytest

from ratoon.ledger import records as r
from ratoon.ledger.binding import Binding
from ratoon.ledger.history import History
from ratoon.ledger.matching import Matcher, what_changed
from ratoon.values.codec import NONE, encode

PARENT = 2


def start(name, given=None, run_id=0, **fields):
    return r.CallStarted(PARENT, name, run_id, None, encode(given), None, None, 0, 0, 0, ())._replace(**fields)


class Ledger:
    def __init__(self):
        self.history = History()
        self.add(r.TurnStarted(0, 1, "salt", "flow", NONE, (), None, None))
        self.add(start("flow", parent=1))

    def add(self, record):
        self.history.apply(record, 0.0)
        return self.history.seq

    def finished(self, record):
        self.add(r.Finished(call := self.add(record), NONE, None))
        return call

    def asked(self):
        self.add(r.Asked(call := self.add(start("$ask", ["Go?", None])), "q", None, NONE, NONE, None))
        return call

    def failed(self, record):
        self.add(r.Failed(call := self.add(record), "path", "ValueError", "", (), ""))
        return call

    def matcher(self):
        return Matcher(self.history.calls[PARENT].children)

    def first_that_binds(self, among=None, mail=(), varies=False):
        matcher = self.matcher()
        binding = Binding(matcher.ahead(), matcher.is_ahead, self.history.calls[PARENT].started_over, mail)
        return (record := binding.first(among, varies)) and record.id


@pytest.fixture
def ledger():
    return Ledger()


def test_a_record_is_found_by_name_and_input_and_claimed_once(ledger):
    ann, bob = (ledger.finished(start("pay", who)) for who in ("ann", "bob"))
    matcher = ledger.matcher()
    assert matcher.claim(start("refund", "ann")) is None
    assert [matcher.claim(start("pay", who)).id for who in ("bob", "ann")] == [bob, ann]
    assert matcher.claim(start("pay", "ann")) is None


@pytest.mark.parametrize(
    ("before", "after", "matches"),
    [({"a": 1, "b": 2}, {"b": 2, "a": 1}, True), ({1, 9}, {9, 1}, True), (1, 1.0, False), ([1, 2], [2, 1], False)],
)
def test_inputs_are_compared_by_value_and_type(ledger, before, after, matches):
    ledger.finished(start("pay", before))
    assert (ledger.matcher().claim(start("pay", after)) is not None) == matches


def test_identical_calls_take_the_record_made_after_the_same_call_or_else_the_earliest(ledger):
    first, second, third = (ledger.finished(start("roll", after=after)) for after in (10, 20, 30))
    matcher = ledger.matcher()
    assert [matcher.claim(start("roll", after=after)).id for after in (20, 99, 99)] == [second, first, third]


def test_an_abandoned_record_comes_last(ledger):
    old, new = ledger.finished(start("roll")), ledger.finished(start("roll"))
    ledger.add(r.Abandoned(PARENT, (old,)))
    matcher = ledger.matcher()
    assert [matcher.claim(start("roll")).id for _ in range(2)] == [new, old]


def test_a_held_value_counts_once_it_has_told_any_two_calls_apart(ledger):
    ann = ledger.finished(start("pay", held=(("who", 1, False), ("count", 5, False))))
    ledger.finished(start("pay", held=(("who", 2, True), ("count", 5, False))))
    matcher, stranger = ledger.matcher(), start("pay", held=(("who", 3, False), ("count", 5, False)))
    assert matcher.claim(stranger) is None
    assert what_changed(ledger.history.calls[ann], stranger) == "it holds another who"
    assert matcher.claim(start("pay", held=(("who", 1, False), ("count", 6, False)))).id == ann


def test_a_record_that_read_its_callers_state_fits_only_the_same_value(ledger):
    ledger.add(r.StateRead(call := ledger.finished(start("pay")), (("who", encode("ann")),)))
    assert ledger.matcher().claim(start("pay"), {"who": encode("bob")}) is None
    assert ledger.matcher().claim(start("pay"), {"who": encode("ann"), "other": NONE}).id == call


def test_what_a_record_read_counts_for_more_than_a_checksum_of_state(ledger):
    ledger.add(r.StateRead(ann := ledger.finished(start("pay", seen=1)), (("who", encode("ann")),)))
    ledger.add(start("pay", seen=2))
    assert ledger.matcher().claim(start("pay", seen=2), {"who": encode("ann")}).id == ann


def test_a_call_in_flight_binds_and_a_failure_does_once_it_is_handled(ledger):
    failed = ledger.failed(start("quote"))
    assert ledger.first_that_binds() is None
    in_flight = ledger.add(start("pay"))
    assert ledger.first_that_binds() == in_flight
    ledger.add(r.Handled(failed))
    assert ledger.first_that_binds() == failed


def test_a_question_binds_other_calls_once_its_answer_is_in_the_mail(ledger):
    question = ledger.asked()
    assert (ledger.first_that_binds(), ledger.first_that_binds(("$ask", None))) == (None, question)
    assert ledger.first_that_binds(mail={question}) == question


def test_the_work_of_an_earlier_attempt_binds_only_calls_of_its_name(ledger):
    paid = ledger.finished(start("pay"))
    ledger.add(r.Retried(PARENT, 0.0, "path", "ValueError", "", (), ""))
    assert (ledger.first_that_binds(), ledger.first_that_binds(("pay", None))) == (None, paid)
    assert ledger.first_that_binds(("pay", None), varies=True) is None
