"""How PostgreSQL finds the threads that are due."""

from contextlib import closing

import psycopg
import pytest
from postgres import sql

from ratoon.stores import store_at
from ratoon.stores.protocol import Batch, Head


@pytest.fixture
def opened(postgres_url):
    with closing(store_at(postgres_url)) as store:
        _, (lease,) = store.commit([], [lambda: store.claim("t", "w")])
        store.commit([Batch(lease, 1, [(0, 1.5, 0)], Head("running", 1, wake_at=0.0), release=True)])
        yield store


def test_a_job_that_began_long_ago_and_never_claimed_its_thread_is_replaced(opened, postgres_url):
    def job_after_a_sweep(change):
        sql(postgres_url, f"SET search_path = ratoon; {change}")
        opened.commit([], [lambda: opened.sweep(["w"], thorough=True)])
        return sql(postgres_url, "SELECT job FROM ratoon.threads")[0][0]

    age = "UPDATE procrastinate_events SET at = at - interval '1 hour'"
    first = job_after_a_sweep("")
    assert job_after_a_sweep(age) == first
    assert job_after_a_sweep("UPDATE procrastinate_jobs SET status = 'doing'") == first
    assert job_after_a_sweep(age) > first


def test_due_threads_are_found_without_reading_those_that_wait(opened, postgres_url):
    with psycopg.connect(postgres_url, options="-csearch_path=ratoon") as connection:
        connection.execute(
            "INSERT INTO threads (name, workflow, created_at, updated_at, status, turn, questions, tokens, wake_at, "
            "seen, posted, epoch) SELECT int8send(n), 'w', 0, 0, 'paused', 1, 0, 0, 1e9 + n, 0, 0, 1 "
            "FROM generate_series(1, 20000) n; ANALYZE threads"
        )
        test = opened.queries["counts_as_running"].replace("?", "5.0::float8")
        plan = str(connection.execute(f"EXPLAIN SELECT name FROM threads WHERE {test}").fetchall())
        connection.rollback()
    assert "Seq Scan" not in plan and "threads_sleeping" in plan, plan
