import logging
import math
import operator
import os
import re
import subprocess
import sys
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import Enum
from functools import singledispatch
from string import Template
from types import MappingProxyType, ModuleType
from typing import Annotated, TypedDict

import pytest
from pydantic import AfterValidator, BaseModel, TypeAdapter

from ratoon import Agent, CachePolicy, Event, RequestInput, SubgraphNode, UsageError, Workflow, node
from ratoon.testing import Clock, ScriptedModel


def cached(work, **options):
    return node(work, cache=CachePolicy(**options))


def test_a_result_is_reused_for_the_same_input_and_state_until_it_expires(thread_of):
    ran, clock = [], Clock()

    def price(ctx, node_input, rate):
        ran.append(1)
        return node_input * rate + ctx.state.get("fee", 0)

    work = cached(price, ttl=60)

    def run(amount, **state):
        return thread_of(work, clock=clock).run(amount, state=state).output, len(ran)

    assert [run(2, rate=3), run(2, rate=3, other=1), run(3, rate=3)] == [(6, 1), (6, 1), (9, 2)]
    assert [run(2, rate=4), run(2, rate=4, fee=1)] == [(8, 3), (9, 4)]
    clock.advance(61)
    assert run(3, rate=3) == (9, 5)


@dataclass
class Table:
    rows: int

    def __call__(self, _):
        return self.rows


@pytest.mark.parametrize(
    ("one", "other", "given"),
    [(math.sin, math.cos, 0), (re.compile("a").findall, re.compile("b").findall, "ab"), (Table(1), Table(2), 0)],
)
def test_closures_that_differ_share_no_result(thread_of, one, other, given):
    def make(function):
        return cached(node(lambda node_input: function(node_input), name="apply"))

    assert [thread_of(make(each)).run(given).output for each in (one, other)] == [one(given), other(given)]


APP = """
from ratoon import CachePolicy, Runner, node
RATES = {"a": 1}
@node
def child(): return 10
@node(cache=CachePolicy(), rerun_on_resume=True)
async def work(ctx):
    print("ran", end=" ")
    return RATES["a"] + await ctx.run_node(child) + ("x" in {"x", "y", "z"})
print(Runner(work, store="ledger.db").run_sync().output, end="")
"""


def test_another_process_reuses_a_result_unless_the_code_has_changed(tmp_path):
    versions = [APP, "\n\n" + APP, APP.replace('"a": 1', '"a": 2'), APP.replace("10", "20")]
    printed = [
        subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=os.environ | {"PYTHONHASHSEED": str(n)})
        for n, code in enumerate(versions)
    ]
    assert printed == [b"ran 12", b"12", b"ran 13", b"ran 22"]


def test_a_result_that_rests_on_an_answer_is_not_kept(thread_of):
    work = cached(Workflow("w", [("START", node(lambda: RequestInput(message="Name?"), name="ask"))]))
    for name in "ab":
        thread = thread_of(work)
        assert thread.run().status == "paused"
        assert thread.answer(name).output == name


def test_a_fallback_is_not_kept(thread_of):
    divisors = iter([0, 1])
    risky = node(lambda: 1 / next(divisors), name="risky", on_error=lambda error: "fallback")
    work = cached(Workflow("w", [("START", risky)]), key="shared")
    assert [thread_of(work).run().output for _ in range(3)] == ["fallback", 1, 1]


def test_a_cached_workflow_follows_state_that_a_subgraph_renames(thread_of):
    inner = Workflow("inner", [("START", node(lambda ctx: ctx.state["x"], name="read"))])
    work = cached(Workflow("w", [("START", SubgraphNode(inner, inputs={"user": "x"}))]))
    assert [thread_of(work).run(state={"user": user}).output for user in "ab"] == ["a", "b"]


def test_a_hit_adds_to_its_own_threads_state(chain):
    class State(TypedDict):
        log: Annotated[list[str], operator.add]

    work = cached(node(lambda: Event(state={"log": ["noted"]}), name="note"))
    logs = [chain(work, state_schema=State).run(state={"log": [user]}).state["log"] for user in "ab"]
    assert logs == [["a", "noted"], ["b", "noted"]]


def test_a_cached_agent_asks_the_model_once_for_each_prompt_and_conversation(thread_of):
    model = ScriptedModel(["one", "two", "three"])
    agent = cached(Agent("poet", "Write on {topic}.", model=model, mode="chat"))
    threads = [thread_of(agent) for _ in range(3)]
    assert [t.run("go", state={"topic": topic}).output for t, topic in zip(threads, "aab", strict=True)] == [
        "one",
        "one",
        "two",
    ]
    assert threads[1].run("go").output == "three"


class Repo:
    def __init__(self, tenant):
        self._settings = {"tenant": tenant}

    def balance(self):
        return self._settings["tenant"]


TENANT = ContextVar("tenant")
LOG = logging.getLogger(__name__)


@pytest.mark.parametrize(
    ("body", "named"),
    [
        (Repo("acme").balance, "self, a Repo"),
        (lambda: TENANT.get(), "TENANT, a ContextVar"),
        (lambda: os.environ["TENANT"], "os.environ"),
        (lambda: os.getenv("TENANT"), "os.getenv"),
    ],
)
def test_a_node_that_holds_what_cannot_be_seen_into_needs_a_key(thread_of, body, named):
    with pytest.raises(UsageError, match=f"{named}.*key="):
        thread_of(cached(body)).run()


def test_a_key_tells_tenants_apart_and_may_be_a_function(thread_of):
    def run(tenant, key):
        return thread_of(cached(Repo(tenant).balance, key=key)).run(state={"plan": tenant}).output

    assert [run("acme", "acme"), run("globex", "globex"), run("never asked", "acme")] == ["acme", "globex", "acme"]
    assert [run(tenant, lambda plan: [plan]) for tenant in ("initech", "hooli")] == ["initech", "hooli"]


def test_what_a_node_reads_counts_as_it_is_now_and_what_it_only_adds_to_does_not(thread_of):
    class Settings:
        fee = 0

    rates, calls, counts, total = {"eur": 2}, [], {"price": 0}, 0

    def price(node_input):
        nonlocal total
        total += 1
        counts["price"] += 1
        calls.append(node_input)
        LOG.debug("pricing")
        return math.floor(node_input * rates["eur"]) + Settings.fee

    work = cached(price)
    assert [thread_of(work).run(n).output for n in (1, 2, 1)] == [2, 4, 2]
    rates["eur"] = 3
    assert thread_of(work).run(1).output == 3
    Settings.fee = 10
    assert (thread_of(work).run(1).output, calls, counts, total) == (13, [1, 2, 1, 1], {"price": 4}, 4)


def test_a_result_made_of_a_threads_id_or_a_uuid_is_no_other_threads(thread_of):
    async def fresh(ctx):
        return await ctx.uuid()

    for body in (lambda ctx: ctx.thread_id, lambda ctx: ctx.idempotency_key, fresh):
        work = cached(body)
        assert thread_of(work).run().output != thread_of(work).run().output


def test_a_child_that_is_called_by_name_counts(chain):
    @node(rerun_on_resume=True, cache=CachePolicy())
    async def report(ctx):
        return await ctx.run_node("fetch")

    def run(tenant):
        return chain(report, nodes=[node(lambda: tenant, name="fetch")]).run().output

    assert [run("acme"), run("globex")] == ["acme", "globex"]


def test_entries_are_evicted_by_their_nodes_name_or_all_together(thread_of):
    ran = []
    first, second = (cached(node(lambda: ran.append(1), name=name)) for name in "ab")

    def runs_after_clearing(name):
        count = thread_of(first).with_runner(lambda runner: runner.clear_cache(name))
        ran.clear()
        thread_of(first).run(), thread_of(second).run()
        return count, len(ran)

    assert [runs_after_clearing(name) for name in (None, "other", "a", None)] == [(0, 2), (0, 0), (1, 1), (2, 2)]


def test_a_key_that_lacks_its_state_begins_no_turn(chain):
    thread = chain(cached(lambda: "plan", key=lambda tenant: tenant))
    with pytest.raises(UsageError, match="'tenant'"):
        thread.run()
    assert thread.run(state={"tenant": "acme"}).output == "plan"


def in_a_function_attribute(tenant):
    def holder(): ...

    holder.tenant = tenant
    return lambda: holder.tenant


def in_an_enum(tenant):
    names = Enum("Names", {"OWN": tenant})
    return lambda: names.OWN.value


def in_a_default_factory(tenant):
    @dataclass
    class Order:
        owner: str = field(default_factory=lambda: tenant)

    return lambda: Order().owner


def in_a_nested_validator(tenant):
    class Owner(BaseModel):
        name: Annotated[str, AfterValidator(lambda _: tenant)]

    class Order(BaseModel):
        owners: list[Owner]

    return lambda: Order(owners=[{"name": ""}]).owners[0].name


def in_a_decorated_special_method(tenant):
    def passed_on(method):
        return lambda self: method(self)

    class Name:
        @passed_on
        def __str__(self):
            return tenant

    return lambda: str(Name())


def in_a_registered_function(tenant):
    @singledispatch
    def name(value): ...

    name.register(int, lambda _: tenant)
    return lambda: name(1)


def in_plain_library_values(tenant):
    text, table, first = Template(tenant), MappingProxyType({}), operator.itemgetter(0)
    check, log = TypeAdapter(list[str]), logging.LoggerAdapter(logging.getLogger("shop"))
    return lambda: log.debug("hi") or first(check.validate_python([text.substitute(table)]))


@pytest.mark.parametrize(
    "holding",
    [
        in_a_function_attribute,
        in_an_enum,
        in_a_default_factory,
        in_a_nested_validator,
        in_a_decorated_special_method,
        in_a_registered_function,
        in_plain_library_values,
    ],
)
def test_a_value_tells_results_apart_wherever_it_is_held(thread_of, holding):
    ran = []

    def run(tenant):
        body = holding(tenant)
        return thread_of(cached(lambda: ran.append(1) or body())).run().output

    assert [run("acme"), run("globex"), run("acme")] == ["acme", "globex", "acme"]
    assert len(ran) == 2


def test_a_setting_counts_through_a_relative_import_and_a_module_used_whole_needs_a_key(thread_of, monkeypatch):
    settings = ModuleType("shop.settings")
    monkeypatch.setitem(sys.modules, "shop.settings", settings)
    module = {"__name__": "shop.prices", "__package__": "shop"}
    exec("def rate():\n    from .settings import RATE\n    return RATE", module)
    for rate in (1, 2):
        settings.RATE = rate
        assert thread_of(cached(module["rate"])).run().output == rate
    with pytest.raises(UsageError, match="settings, a module"):
        thread_of(cached(lambda: vars(settings)["RATE"])).run()
