"""What every store must do."""

import asyncio
import subprocess
import sys
from functools import partial

import pytest
from preloading import POSTGRES

from ratoon import ThreadBusy, ThreadNotFound
from ratoon.stores import store_at
from ratoon.stores.committer import Committer
from ratoon.stores.journal import owning
from ratoon.stores.protocol import Batch, Head, Lease, Snapshot, Store

pytestmark = pytest.mark.preloaded(*POSTGRES)

CLAIMS = """
import sys
from ratoon.stores import store_at
store = store_at(sys.argv[1])
print(store.commit([], [lambda: store.claim("t", None)]), flush=True)
input()
"""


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
        assert list(opened.commit([stale])[0]) == [first]
    assert opened.commit([Batch(second, 2, [(2,)])])[0] == {}
    assert (opened.read(first.thread.key, 0), opened.find("t").status) == ([(0,), (2,)], "running")
    assert isinstance(claim(opened, "t"), ThreadBusy)


def test_only_the_latest_snapshot_is_kept(opened):
    lease = claim(opened, "t")
    assert opened.snapshot(lease.thread.key) is None
    for seq in (5, 9):
        opened.commit([Batch(lease, 0, [], snapshot=Snapshot(seq, b"state %d" % seq))])
    assert opened.snapshot(lease.thread.key) == Snapshot(9, b"state 9")


def test_threads_are_listed_newest_first_filtered_and_paged(opened):
    finished(opened, "a", Head("paused", 1, 1))
    key = finished(opened, "b", Head("completed", 1), "other")
    finished(opened, "c", Head("paused", 1))

    def listed(**filters):
        return "".join(thread.thread_id for thread in opened.threads(**filters))

    assert (listed(), listed(limit=2), listed(before=key)) == ("cba", "cb", "a")
    assert (listed(status="paused"), listed(workflow="other"), listed(asking=True)) == ("ca", "b", "a")


def job(store, method, *arguments):
    return store.commit([], [partial(method, *arguments)])[1][0]


def test_mail_is_numbered_and_stays_until_a_commit_uses_it(opened):
    key, other = finished(opened, "t", Head("paused", 1)), finished(opened, "other", Head("paused", 1))
    items = [(1, "topic", b"a"), (0, 5, None, (("key", b"b"),)), (2, 1)]
    assert (job(opened, opened.post, key, items[:2], None), job(opened, opened.post, key, items[2:], 2)) == (1, 3)
    assert (job(opened, opened.post, key, items, 2), job(opened, opened.post, 99, items, None)) == (0, 0)
    assert (opened.mail(key, 0), opened.mail(key, 2)) == (list(enumerate(items, 1)), [(3, items[2])])
    opened.abandon(stale := claim(opened, "t"))
    opened.commit([Batch(claim(opened, "t"), 1, [], consumed=(1, 3)), Batch(stale, 1, [], consumed=(2,))])
    assert (opened.mail(key, 0), opened.mail(other, 0)) == ([(2, items[1])], [])
    assert (opened.posted([key, other]), opened.find("t").posted) == ({key: 3}, 3)


def test_a_thread_is_due_at_its_deadline_or_when_paused_with_new_mail(opened):
    heads = {"news": Head("paused", 1), "seen": Head("paused", 1, seen=1), "ended": Head("completed", 1)}
    for name, head in heads.items():
        job(opened, opened.post, finished(opened, name, head), [(2, 1)], None)
    finished(opened, "sleeps", Head("paused", 1, wake_at=10.0))
    for name in ("submitted", "owned"):
        finished(opened, name, Head("running", 1, wake_at=0.0))
    finished(opened, "cut off", Head("running", 1))
    claim(opened, "owned")
    due = [sorted(thread.thread_id for thread in opened.due(now)) for now in (9.0, 10.0)]
    assert due == [["cut off", "news", "submitted"], ["cut off", "news", "sleeps", "submitted"]]


def test_a_paused_thread_is_due_again_once_the_process_that_claimed_it_has_died(opened, store):
    if isinstance(store, Store):
        pytest.skip("A memory store dies with its process.")
    finished(opened, "t", Head("paused", 1, wake_at=1.0))
    with subprocess.Popen(
        [sys.executable, "-c", CLAIMS, store], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as owner:
        assert owner.stdout.readline() and opened.due(2.0) == []
        owner.kill()
    assert [thread.thread_id for thread in opened.due(2.0)] == ["t"]


@pytest.mark.parametrize("is_quick", [True, False])
@pytest.mark.parametrize("turns", range(1, 8))
def test_a_task_that_is_cancelled_as_its_loop_ends_keeps_no_thread(opened, is_quick, turns, caplog):
    finished(opened, "t", Head("paused", 1))
    opened.quick = is_quick

    async def own():
        async with owning(Committer(opened), "t"):
            pass

    async def main():
        task = asyncio.create_task(own())
        for _ in range(turns):
            await asyncio.sleep(0)
        task.cancel()

    asyncio.run(main())
    if opened.executor:
        opened.executor.shutdown()
    lease = claim(opened, "t")
    assert isinstance(lease, Lease) and not caplog.records
    opened.abandon(lease)


def test_a_request_is_known_to_its_own_thread(opened):
    lease, other, name = claim(opened, "t"), claim(opened, "other"), "nul\x00 \ud800"
    opened.commit([Batch(lease, 1, [(0,)], requests=[(name, 7)])])
    asked = [(lease, name), (lease, "nul"), (other, name)]
    assert [opened.request(each.thread.key, request) for each, request in asked] == [7, 0, 0]


def test_a_cached_entry_lasts_until_it_expires(opened):
    for key, entry, expires in [(b"a", b"old", 5.0), (b"a", b"new", 10.0), (b"b", b"kept", None)]:
        job(opened, opened.cache, key, "node", entry, expires)
    assert [opened.cached(b"a", 9.0), opened.cached(b"a", 10.0), opened.cached(b"c", 0.0)] == [b"new", None, None]
    job(opened, opened.prune, 0.0, None, 10.0)
    assert [opened.cached(b"a", 0.0), opened.cached(b"b", 1e12)] == [None, b"kept"]


def test_delete_leaves_nothing_of_a_thread_and_refuses_an_owned_one(opened):
    kept, lease = finished(opened, "kept", Head("paused", 1)), claim(opened, "t")
    key = lease.thread.key
    opened.commit([Batch(lease, 1, [(0,)], Head("paused", 1), Snapshot(1, b"state"), requests=[("r", 1)])])
    job(opened, opened.post, key, [(2, 1)], None)
    assert isinstance(job(opened, opened.delete, "t"), ThreadBusy)
    opened.abandon(lease)
    job(opened, opened.delete, "t")
    left = [opened.find("t"), opened.read(key, 0), opened.mail(key, 0), opened.snapshot(key), opened.request(key, "r")]
    assert (left, len(opened.read(kept, 0))) == ([None, [], [], None, 0], 1)
    assert claim(opened, "t").thread.key > key


def test_prune_takes_only_ended_threads_without_an_owner(opened):
    for status in ("running", "paused", "failed", "completed", "cancelled"):
        finished(opened, status, Head(status, 1))
    finished(opened, "owned", Head("completed", 1))
    claim(opened, "owned")
    counts = [job(opened, opened.prune, *given, 0.0) for given in [(0.0, None), (1e12, "other"), (1e12, "w")]]
    opened.shrink()
    assert counts == [0, 0, 2]
    assert [thread.thread_id for thread in opened.threads()] == ["owned", "failed", "paused", "running"]
