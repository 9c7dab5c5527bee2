"""What every store must do."""

from functools import partial

import pytest

from ratoon import ThreadBusy, ThreadNotFound
from ratoon.stores import store_at
from ratoon.stores.protocol import Batch, Head, Snapshot, Store


@pytest.fixture
def opened(store):
    opened = store if isinstance(store, Store) else store_at(store)
    yield opened
    opened.close()


def claim(store, thread_id, workflow="w"):
    return store.commit([], [partial(store.claim, thread_id, workflow)])[1][0]


def finished(store, thread_id, head, workflow="w"):
    lease = claim(store, thread_id, workflow)
    store.commit([Batch(lease, 1, [(0, 1.5, 0)], head, release=True)])
    return lease.thread.key


def test_records_come_back_in_order_from_any_seq(opened):
    lease, other = claim(opened, "t"), claim(opened, "other")
    records = [(n, 1.5, "nul\x00 \ud800", b"\xff", None, (2**40, True)) for n in range(9000)]
    opened.commit([Batch(lease, 3, records[:3]), Batch(other, 1, records[:1])])
    opened.commit([Batch(lease, 9000, records[3:])])
    for after in (0, 2, 3, 5000, 9000):
        assert opened.read(lease.thread.key, after) == records[after:]


def test_a_thread_exists_from_its_first_turn_on(opened):
    assert isinstance(claim(opened, "t", None), ThreadNotFound)
    opened.abandon(claim(opened, "t", "first try"))
    assert (opened.find("t"), opened.threads()) == (None, [])
    assert isinstance(claim(opened, "t", None), ThreadNotFound)
    finished(opened, "t", Head("paused", 1, 2, 3))
    assert (opened.find("t").workflow, opened.find("t").head) == ("w", Head("paused", 1, 2, 3))


def test_one_owner_at_a_time_and_an_earlier_one_writes_nothing(opened):
    first = claim(opened, "t")
    opened.commit([Batch(first, 1, [(0,)], Head("running", 1))])
    assert isinstance(claim(opened, "t"), ThreadBusy)
    opened.abandon(first)
    second = claim(opened, "t")
    for stale in (Batch(first, 2, [(1,)]), Batch(first, 1, [], Head("completed", 1), release=True)):
        assert opened.commit([stale])[0] == [first]
    assert opened.commit([Batch(second, 2, [(2,)])])[0] == []
    assert (opened.read(first.thread.key, 0), opened.find("t").status) == ([(0,), (2,)], "running")
    assert isinstance(claim(opened, "t"), ThreadBusy)


def test_only_the_latest_snapshot_is_kept(opened):
    lease = claim(opened, "t")
    assert opened.snapshot(lease.thread.key) is None
    for seq in (5, 9):
        opened.commit([Batch(lease, 0, [], snapshot=Snapshot(seq, b"state %d" % seq))])
    assert opened.snapshot(lease.thread.key) == (9, b"state 9")


def test_threads_are_listed_newest_first_filtered_and_paged(opened):
    finished(opened, "a", Head("paused", 1, 1))
    key = finished(opened, "b", Head("completed", 1), "other")
    finished(opened, "c", Head("paused", 1))

    def listed(**filters):
        return "".join(thread.thread_id for thread in opened.threads(**filters))

    assert (listed(), listed(limit=2), listed(before=key)) == ("cba", "cb", "a")
    assert (listed(status="paused"), listed(workflow="other"), listed(asking=True)) == ("ca", "b", "a")
