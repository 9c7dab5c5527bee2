"""A node's limits across worker processes."""

import asyncio
import runpy
import subprocess
import sys
import time
from functools import partial
from itertools import accumulate

import pytest
import sharing_app as app
from postgres import sql
from working import until

from ratoon import Agent, Runner, StoreError, Workflow, node
from ratoon.nodes.base import queued_nodes
from ratoon.testing import ScriptedModel


def two_workers(fleet, concurrency):
    return fleet.ready(*(fleet.launch("--concurrency", str(concurrency), app=app.__file__) for _ in range(2)))


def test_max_concurrency_holds_across_workers_and_a_killed_one_frees_its_places(fleet):
    workers = two_workers(fleet, 3)
    threads = [fleet.submit(app.crowd, "gate") for _ in range(6)]
    fleet.until(lambda: len(fleet.notes("here")) == 6 and len(fleet.notes("in")) >= 2)
    fleet.until(lambda: len(sql(fleet.url, "SELECT id FROM ratoon.places")) >= 4)
    holders = fleet.notes("in")
    assert len(holders) == 2

    killed = next(worker for worker in workers if str(worker.pid) == holders[0][-1])
    killed.kill()
    killed.wait()

    def survivors():
        return [words[0] for words in fleet.notes() if words[0] in ("in", "out") and words[-1] != str(killed.pid)]

    fleet.until(lambda: len(survivors()) >= 2)
    fleet.open("gate")
    assert {fleet.wait(app.crowd, thread).status for thread in threads} == {"completed"}
    assert max(accumulate(1 if kind == "in" else -1 for kind in survivors())) == 2


def test_rates_of_nodes_and_of_agents_requests_hold_across_workers_and_restarts(fleet):
    workers = two_workers(fleet, 4)
    threads = [fleet.submit(app.paced, kind) for kind in ["rare", "request"] * 3]
    fleet.until(lambda: len(fleet.notes("here")) == 6 and fleet.statuses("paced").count("completed") >= 4)
    for worker in workers:
        worker.kill()
        worker.wait()
    fleet.worker(app=app.__file__)
    fleet.until(lambda: len(fleet.notes("here")) >= 8)
    fleet.wait(app.refund, fleet.submit(app.refund, "by now they could have run"))
    assert (len(fleet.notes("rare")), len(fleet.notes("request"))) == (2, 2)
    for thread in threads:
        fleet.do(app.paced, lambda runner, thread=thread: runner.cancel(thread))
    assert fleet.statuses("paced").count("cancelled") == 2


def test_limited_nodes_that_call_each_other_on_two_workers_both_finish(fleet):
    two_workers(fleet, 1)
    threads = {workflow: fleet.submit(workflow, True) for workflow in (app.lefts, app.rights)}
    fleet.until(lambda: len(fleet.notes("holding")) == 2)
    fleet.open("cross")
    assert [fleet.wait(*each).output for each in threads.items()] == ["right", "left"]


def test_a_shared_rate_lets_calls_through_as_time_passes(postgres_url):
    async def main():
        async with Runner(app.oftens, store=postgres_url) as runner:
            began = time.time()
            return max(each.output for each in await asyncio.gather(*(runner.run() for _ in range(6)))) - began

    assert asyncio.run(main()) > 0.45


@pytest.mark.parametrize("ending", ["pause", "cancel", "recursion"])
def test_a_shared_place_is_free_for_the_next_call(postgres_url, ending):
    entered = asyncio.Event()

    @node(max_concurrency=1, rerun_on_resume=True)
    async def single(ctx, node_input):
        entered.set()
        if node_input == "pause":
            await ctx.ask("Go on?")
        elif node_input == "cancel":
            await asyncio.Event().wait()
        elif node_input == "recursion":
            await asyncio.gather(*(ctx.run_node(single, "leaf") for _ in range(5)))
        return node_input

    async def main():
        async with Runner(single, store=postgres_url) as runner, asyncio.timeout(30):
            first = asyncio.create_task(runner.run(ending))
            await entered.wait()
            second = asyncio.create_task(runner.run("next"))
            if ending == "cancel":
                first.cancel()
            await asyncio.wait([first])
            assert (await second).output == "next"

            async def none_is_left():
                return not sql(postgres_url, "SELECT id FROM ratoon.places")

            await until(none_is_left)

    asyncio.run(main())


def test_a_wide_fan_out_keeps_to_its_limit_behind_a_pooler_with_one_connection(behind_pgbouncer):
    inside = []

    @node(max_concurrency=3, rate_limit=(1000, 1))
    async def narrow(node_input):
        inside.append(node_input)
        await asyncio.sleep(0.005)
        most = len(inside)
        inside.remove(node_input)
        return most

    @node(rerun_on_resume=True)
    async def wide(ctx):
        return await asyncio.gather(*(ctx.run_node(narrow, number) for number in range(40)))

    async def main():
        async with Runner(wide, store=behind_pgbouncer(default_pool_size=1)) as runner, asyncio.timeout(60):
            return (await runner.run()).output

    seen = asyncio.run(main())
    assert len(seen) == 40 and max(seen) <= 3


@pytest.mark.parametrize(("table", "limit"), [("places", "max_concurrency"), ("starts", "rate_limit")])
def test_a_store_that_fails_under_a_limit_stops_the_run_and_is_no_failure_of_the_node(postgres_url, table, limit):
    limited = node(lambda: "ran", name="limited", on_error=lambda error: "fallback", **{limit: 100})

    async def main():
        async with Runner(limited, store=postgres_url) as runner, asyncio.timeout(30):
            await runner.threads()
            sql(postgres_url, f"ALTER TABLE ratoon.{table} RENAME TO hidden")
            try:
                with pytest.raises(StoreError, match=table):
                    await runner.run(thread_id="t")
            finally:
                sql(postgres_url, f"ALTER TABLE ratoon.hidden RENAME TO {table}")
            return (await runner.resume("t")).output

    assert asyncio.run(main()) == "ran"


def test_renamed_copies_of_a_node_share_its_places(postgres_url):
    inside = []

    @node(max_concurrency=1)
    async def fetch():
        inside.append(None)
        await asyncio.sleep(0.05)
        count = len(inside)
        inside.pop()
        return count

    copies = Workflow("copies", [("START", tuple(node(fetch, name=name) for name in "abc"))])
    assert Runner(copies, store=postgres_url).run_sync().output == {"a": 1, "b": 1, "c": 1}


def test_renamed_copies_of_a_node_share_its_rate(postgres_url):
    stamp = node(lambda: time.time(), name="stamp", rate_limit=10)
    copies = Workflow("copies", [("START", tuple(node(stamp, name=name) for name in "abcd"))])
    began = time.time()
    assert max(Runner(copies, store=postgres_url).run_sync().output.values()) - began > 0.29
    assert sql(postgres_url, "SELECT count(DISTINCT node) FROM ratoon.starts") == [(1,)]


def rates_in_use(url, *nodes):
    for each in nodes:
        Runner(each, store=url).run_sync("Go.")
    return sql(url, "SELECT count(DISTINCT node) FROM ratoon.starts")[0][0]


def test_a_limit_goes_by_its_file_and_outlasts_a_deploy(postgres_url, tmp_path):
    def rates_after(path, reply):
        (path := tmp_path / path).parent.mkdir(exist_ok=True)
        path.write_text(f"from ratoon import node\nfetch = node(lambda: {reply}, name='fetch', rate_limit=(9, 60))")
        fetch = runpy.run_path(str(path))["fetch"]
        return rates_in_use(postgres_url, fetch)

    assert rates_after("old/billing.py", 1) == rates_after("new/billing.py", 1) == 1
    assert rates_after("new/shipping.py", 1) == 2


def test_a_model_request_counts_a_little_longer_than_the_period_since_it_may_arrive_late(postgres_url):
    agent = Agent("writer", "Write.", model=ScriptedModel(["Done."]), rate_limit=(50, 60))
    began = time.time()
    Runner(agent, store=postgres_url).run_sync("Go.")
    assert sql(postgres_url, "SELECT counts_until FROM ratoon.starts")[0][0] >= began + 61


class Account:
    def __init__(self, tenant):
        self.tenant, self.calls = tenant, 0

    def fetch(self):
        self.calls += 1


@pytest.mark.parametrize("kind", ["function", "closure", "partial", "method", "agent"])
def test_namesakes_have_a_limit_each_unless_they_are_the_same_node_made_twice(postgres_url, kind):
    def make(tenant):
        if kind == "agent":
            return Agent(kind, f"Serve {tenant}.", model=ScriptedModel(["Done."]), rate_limit=(9, 60))
        body = {
            "function": (lambda: "a plan") if tenant == "acme" else (lambda: "a parcel"),
            "closure": lambda: tenant,
            "partial": partial(lambda who: who, tenant),
            "method": Account(tenant).fetch,
        }[kind]
        return node(body, name=kind, rate_limit=(9, 60))

    assert rates_in_use(postgres_url, make("acme"), make("globex"), make("acme")) == 2


def test_processes_agree_on_namesakes_whatever_their_order_and_their_own_values(postgres_url, tmp_path):
    (script := tmp_path / "tenants.py").write_text(
        "import os, sys\n"
        "from ratoon import Runner, node\n"
        "def make(tenant, pid=os.getpid()):\n"
        "    return node(lambda: (tenant, pid), name='fetch', rate_limit=(9, 60))\n"
        "for each in list(map(make, sys.argv[2:])):\n"
        "    Runner(each, store=sys.argv[1]).run_sync()\n"
    )
    for tenants in ("ab", "ba"):
        subprocess.run([sys.executable, script, postgres_url, *tenants], check=True)
    assert sql(postgres_url, "SELECT count(*) FROM ratoon.starts GROUP BY node") == [(2,), (2,)]


def test_a_copy_of_a_limited_node_is_the_only_one_of_its_name_in_its_queue():
    copied = node(node(lambda: None, name="far", queue="only-copy", max_concurrency=1), timeout=5)
    assert queued_nodes("only-copy") == [copied]
