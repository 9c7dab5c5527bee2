"""Finding the threads that are due, a page at a time."""

from contextlib import closing
from functools import partial

import pytest

from ratoon.stores import store_at
from ratoon.stores.protocol import Batch, Head, Store

HEADS = {
    "submitted": Head("running", 1, wake_at=0.0),
    "owned": Head("running", 1),
    "woken": Head("paused", 1, wake_at=5.0),
    "asleep": Head("paused", 1, wake_at=50.0),
    "mailed": Head("paused", 1),
    "waiting": Head("paused", 1),
    "failed": Head("failed", 1, wake_at=5.0),
}


def named(*kinds):
    return [f"{kind} {number}" for number in range(3) for kind in kinds]


@pytest.fixture
def mixed(store):
    with closing(store if isinstance(store, Store) else store_at(store)) as opened:
        for name in named(*HEADS):
            kind = name.split()[0]
            _, (lease,) = opened.commit([], [partial(opened.claim, name, "w")])
            mail = [partial(opened.post, lease.thread.key, [(2, 1)], None)] if kind == "mailed" else []
            opened.commit([Batch(lease, 1, [(0, 1.5, 0)], HEADS[kind], release=kind != "owned")], mail)
        yield opened


@pytest.mark.parametrize("limit", [1, 2, 4, 100])
def test_full_pages_give_each_due_thread_once_and_the_oldest_first(mixed, limit):
    found = []
    while page := mixed.due(10.0, found[-1].key if found else 0, limit):
        assert len(page) == min(limit, 9 - len(found))
        found += page
    assert [thread.thread_id for thread in found] == named("submitted", "woken", "mailed")


def test_a_list_at_a_time_counts_the_threads_that_are_due_by_then_as_running(mixed):
    def listed(status):
        return [thread.thread_id for thread in mixed.threads(status=status, at=10.0)][::-1]

    assert listed("running") == named("submitted", "owned", "woken", "mailed")
    assert (listed("paused"), listed("failed")) == (named("asleep", "waiting"), named("failed"))
