"""What a callable holds is input, where it tells calls apart."""

import asyncio
import sys
import uuid
from dataclasses import dataclass
from datetime import datetime
from enum import Enum
from functools import cache, lru_cache, partial, wraps
from types import ModuleType

import pytest

from ratoon import Agent, BaseNode, Context, ReplayDivergence, Workflow, node
from ratoon.testing import ScriptedModel

parent = node(rerun_on_resume=True)


def pay(who):
    return f"paid {who}"


class Payee:
    def __init__(self, who):
        self.who = who

    def pay(self):
        return pay(self.who)

    __call__ = pay


@dataclass
class Invoice:
    id: int

    def pay(self):
        return pay(NAMES[self.id])


class PayNode(BaseNode):
    def __init__(self, who):
        super().__init__("pay")
        self.who = who

    async def run(self, ctx, node_input):
        return pay(self.who)


def pay_from_state(ctx: Context):
    return pay(ctx.state["who"])


async def through_state(ctx, who):
    ctx.state["who"] = who
    return await ctx.run_node(pay_from_state)


async def through_a_variable(ctx, who):
    payee = Payee(who)
    return await ctx.run_node(payee.pay)


async def through_a_callable(ctx, who):
    payee = Payee(who)
    return await ctx.run_node(payee)


async def through_a_list_of_jobs(ctx, who):
    jobs = [partial(pay, who)]
    return await ctx.run_node(jobs[0])


async def through_one_of_two_names(ctx, who):
    return await ctx.run_node((ANN if who == "ann" else BOB if who == "bob" else CY).pay)


def pay_row(row):
    return pay(row["who"])


def payer(who):
    return lambda: pay(who)


NAMES = ["ann", "bob", "cy"]
ANN, BOB, CY = map(Payee, NAMES)
ACCOUNTS, PAYERS = {who: Payee(who) for who in NAMES}, {who: payer(who) for who in NAMES}
INVOICES, ROWS = [Invoice(at) for at in range(3)], {who: {"who": who} for who in NAMES}
CALLS = {
    "variable": through_a_variable,
    "callable": through_a_callable,
    "list of jobs": through_a_list_of_jobs,
    "one of two names": through_one_of_two_names,
    "long-lived object": lambda ctx, who: ctx.run_node(ACCOUNTS[who].pay),
    "long-lived closure": lambda ctx, who: ctx.run_node(PAYERS[who]),
    "long-lived row": lambda ctx, who: ctx.run_node(partial(pay_row, ROWS[who])),
    "numbered object": lambda ctx, who: ctx.run_node(INVOICES[NAMES.index(who)].pay),
    "partial": lambda ctx, who: ctx.run_node(partial(pay, who)),
    "closure": lambda ctx, who: ctx.run_node(lambda: pay(who)),
    "default": lambda ctx, who: ctx.run_node(node(lambda _who=who: pay(_who), name="pay")),
    "factory": lambda ctx, who: ctx.run_node(payer(who)),
    "method": lambda ctx, who: ctx.run_node(Payee(who).pay),
    "node": lambda ctx, who: ctx.run_node(PayNode(who)),
    "state": through_state,
    "row": lambda ctx, who: ctx.run_node(partial(lambda row: pay(row["who"]), {"who": who})),
    "agent": lambda ctx, who: ctx.run_node(Agent("clerk", f"Pay {who}.", model=ScriptedModel([pay(who)]))),
    "workflow": lambda ctx, who: ctx.run_node(Workflow("pay", [("START", payer(who))])),
}


def payroll_of(chain, call, rows):
    @parent
    async def payroll(ctx: Context):
        receipts = {who: await call(ctx, who) for who in rows}
        await ctx.ask("Close the books?")
        return receipts

    thread = chain(payroll)
    thread.run()
    return thread


@pytest.mark.parametrize("kind", CALLS)
def test_reordered_calls_get_their_own_results(chain, kind):
    thread = payroll_of(chain, CALLS[kind], rows := ["ann", "bob", "cy"])
    rows.reverse()
    assert thread.answer(True).output == {who: pay(who) for who in rows}


@pytest.mark.parametrize("kind", CALLS)
@pytest.mark.parametrize("before", [["ann"], ["ann", "bob"]])
def test_a_new_item_does_not_take_the_result_of_another(chain, kind, before):
    thread = payroll_of(chain, CALLS[kind], rows := [*before])
    rows.insert(0, "cy")
    with pytest.raises(ReplayDivergence):
        thread.answer(True)


@pytest.mark.parametrize("kind", CALLS)
def test_a_single_call_that_holds_something_else_is_a_divergence(chain, kind):
    thread = payroll_of(chain, CALLS[kind], rows := ["ann"])
    rows[0] = "cy"
    with pytest.raises(ReplayDivergence):
        thread.answer(True)
    assert thread.resume(on_divergence="reuse").output == {"cy": "paid ann"}


def test_the_only_object_of_a_list_that_the_parent_made_is_known_by_its_amount(chain):
    amounts = [10]

    @parent
    async def payroll(ctx: Context):
        payees = [Payee(amount) for amount in amounts]
        receipts = [await ctx.run_node(payee.pay) for payee in payees]
        await ctx.ask("Close the books?")
        return receipts

    async def in_a_loop(ctx: Context):
        for payee in [Payee(amount) for amount in amounts]:
            receipt = await ctx.run_node(payee.pay)
        await ctx.ask("Close the books?")
        return [receipt]

    for each in (payroll, parent(in_a_loop)):
        thread = chain(each)
        thread.run()
        amounts[0] = 12
        with pytest.raises(ReplayDivergence):
            thread.answer(True)
        amounts[0] = 10
        assert thread.resume().output == ["paid 10"]


def test_long_lived_objects_and_an_edited_instruction_raise_no_alarm(chain):
    class Client:
        def __init__(self, region):
            self.region, self.token, self.count, self.last = region, region, 0, ""

        async def ping(self):
            self.count, self.token, self.last = self.count + 1, self.token + "x", f"call {self.count}"
            return self.region, self.count

    east, west, instruction = Client("east"), Client("west"), ["Be brief."]

    @parent
    async def watch(ctx: Context):
        seen = []
        for _ in range(2):
            seen += [await ctx.run_node(client.ping) for client in (east, west, east)]
            await ctx.run_node(Agent("clerk", instruction[0], model=ScriptedModel(["Fine."])))
            await ctx.ask("Again?")
        return seen

    thread = chain(watch)
    thread.run()
    instruction[0] = "Be kind."
    thread.answer(True)
    assert thread.answer(True).output == [("east", 1), ("west", 1), ("east", 2), ("east", 3), ("west", 2), ("east", 4)]


def test_lambdas_keep_their_results_when_their_lines_move(chain):
    def deployed(first, second):
        source = f"async def both(ctx):\n    {first}\n    {second}\n    await ctx.ask('Go?')\n    return a, b"
        exec(source, names := {})
        return chain(parent(names["both"]))

    a, b = "a = await ctx.run_node(lambda: 'tea')", "b = await ctx.run_node(lambda: 'jam')"
    thread = deployed(a, b)
    thread.run()
    thread.workflow = deployed(f"# A comment.\n    {b}", a).workflow
    assert thread.answer(True).output == ("tea", "jam")


def test_what_a_long_lived_closure_collects_raises_no_alarm(chain):
    def recorder():
        seen = ["start"]
        return lambda: seen.append("called")

    record = recorder()

    @parent
    async def watch(ctx: Context):
        await ctx.run_node(record)
        await ctx.ask("Again?")

    thread = chain(watch)
    assert (thread.run().status, thread.answer(True).status) == ("paused", "completed")


@pytest.mark.parametrize("manner", ["in turn", "gathered", "behind a semaphore"])
def test_an_edited_closure_keeps_its_results(chain, manner):
    def before(node_input):
        return f"old {node_input}"

    def after(node_input):
        return f"new {node_input}"

    child = [node(before, name="work")]

    @parent
    async def each(ctx: Context):
        gate = asyncio.Semaphore(2 if manner == "behind a semaphore" else 9)

        async def one(item):
            async with gate:
                return await ctx.run_node(child[0], item)

        results = [await one(n) for n in range(5)] if manner == "in turn" else await asyncio.gather(*map(one, range(5)))
        await ctx.ask("Go on?")
        return results

    thread = chain(each)
    thread.run()
    child[0] = node(after, name="work")
    assert thread.answer(True).output == [f"old {n}" for n in range(5)]


def test_an_item_that_has_taken_anothers_place_does_not_get_its_result(chain):
    payees = [Payee("ann")]

    @parent
    async def payroll(ctx: Context):
        receipts = [await ctx.run_node(payee.pay) for payee in payees]
        await ctx.ask("Close the books?")
        return receipts

    thread = chain(payroll)
    thread.run()
    payees[0] = Payee("bob")
    with pytest.raises(ReplayDivergence, match=r"holds another self\.who"):
        thread.answer(True)
    assert thread.resume(on_divergence="rerun").output == ["paid bob"]


@pytest.mark.parametrize("holder", ["partial", "closure", "update"])
@pytest.mark.parametrize("before", [["ann"], ["ann", "bob"]])
def test_a_dict_that_a_loop_refills_tells_its_calls_apart(chain, holder, before):
    rows = [*before]

    @parent
    async def payroll(ctx: Context):
        receipts, request, other = {}, {}, {}
        for who in rows:
            request["who"] = who
            other.update(who=who)
            jobs = {"partial": partial(pay_row, request), "closure": lambda: pay_row(request)}
            receipts[who] = await ctx.run_node(jobs.get(holder, partial(pay_row, other)))
        await ctx.ask("Close the books?")
        await ctx.ask("Really?")
        return receipts

    thread = chain(payroll)
    thread.run()
    rows.reverse()
    thread.answer(True)
    rows[0] = "cy"
    with pytest.raises(ReplayDivergence):
        thread.answer(True)
    rows[:] = before[::-1]
    assert thread.resume().output == {who: pay(who) for who in rows}


class Service:
    def __init__(self, host, token="first", calls=0, label=None):
        self.host, self.token, self.calls = host, token, calls
        self.label = label or uuid.uuid4()
        self.trace, self.note, self.session = uuid.uuid4().hex[:6], "new", None

    def log_in(self):
        self.session = uuid.uuid4().hex

    def fetch(self):
        return "fetched"


@pytest.mark.parametrize("way", ["name", "variable", "getter", "key", "attribute"])
def test_a_client_that_the_parent_has_by_name_may_be_set_up_anew(chain, way):
    def deployed(host):
        client, spare = Service(host), Service("spare")
        services, outer = {"main": Service(host)}, Payee(Service(host))

        def get_client():
            return client

        @parent
        async def watch(ctx: Context):
            mine = {"variable": client, "getter": get_client(), "key": services["main"], "attribute": outer.who}
            await ctx.run_node(mine.get(way, client).fetch)
            await ctx.ask(f"Use {spare.host}?")

        return chain(watch)

    thread = deployed("old.example")
    thread.run()
    before, thread.workflow = thread.workflow, deployed("new.example").workflow
    assert (thread.answer(True).status, before.name) == ("completed", thread.workflow.name)


@pytest.mark.parametrize("is_made_there", [False, True])
def test_what_changes_in_a_picked_client_raises_no_alarm(chain, is_made_there):
    pool = [Service("east"), Service("west")]

    @parent
    async def watch(ctx: Context):
        client = Service("east") if is_made_there else pool[0]
        client.log_in()
        await ctx.run_node(client.fetch)
        client.host = "used"
        await ctx.ask("Again?")

    thread = chain(watch)
    thread.run()
    vars(pool[0]).update(token="second", calls=1, trace="other", note="old")
    assert thread.answer(True).status == "completed"


def test_a_dict_that_children_fill_raises_no_alarm(chain):
    @parent
    async def watch(ctx: Context):
        progress = {"last": "none"}

        def work():
            progress["last"] = uuid.uuid4().hex

        for _ in range(3):
            await ctx.run_node(work)
        await ctx.ask("Again?")

    thread = chain(watch)
    assert (thread.run().status, thread.answer(True).status) == ("paused", "completed")


class Kind(Enum):
    CRM = 1


class Container:
    shared = None

    def __init__(self):
        self._services = {}

    def get(self, key):
        return self._services[key]

    @property
    def crm(self):
        return self._services["hidden"]

    @classmethod
    def instance(cls):
        return cls.shared


CONTAINER, SERVICE_KEY, SETTINGS = Container(), "by a constant", {}


@cache
def only_client():
    return Service(SETTINGS["host"])


@lru_cache
def client_for(name):
    return Service(name + SETTINGS["host"])


def imports_its_client(ctx):
    from wiring import client

    return ctx.run_node(client.fetch)


LOOKUPS = {
    "class": lambda ctx: ctx.run_node(CONTAINER.get(Service).fetch),
    "enum": lambda ctx: ctx.run_node(CONTAINER.get(Kind.CRM).fetch),
    "constant": lambda ctx: ctx.run_node(CONTAINER.get(SERVICE_KEY).fetch),
    "property": lambda ctx: ctx.run_node(CONTAINER.crm.fetch),
    "singleton": lambda ctx: ctx.run_node(Container.instance().fetch),
    "cache": lambda ctx: ctx.run_node(only_client().fetch),
    "cache by name": lambda ctx: ctx.run_node(client_for("crm").fetch),
    "import": imports_its_client,
}


@pytest.mark.parametrize("way", LOOKUPS)
def test_a_client_that_is_looked_up_by_a_constant_may_be_set_up_anew(chain, monkeypatch, way):
    def deploy(host):
        CONTAINER._services = {key: Service(host) for key in (Service, Kind.CRM, SERVICE_KEY, "hidden")}
        monkeypatch.setitem(sys.modules, "wiring", wiring := ModuleType("wiring"))
        SETTINGS["host"], Container.shared, wiring.client = host, Service(host), Service(host)
        only_client.cache_clear()
        client_for.cache_clear()

    deploy("old.example")
    thread = payroll_of(chain, lambda ctx, _: LOOKUPS[way](ctx), ["ann"])
    deploy("new.example")
    assert thread.answer(True).output == {"ann": "fetched"}


@pytest.mark.parametrize("size", [None, 10])
def test_another_object_from_a_cache_is_a_divergence_in_a_new_process(chain, size):
    account = lru_cache(size)(Payee)
    thread = payroll_of(chain, lambda ctx, who: ctx.run_node(account(who).pay), rows := ["ann"])
    account.cache_clear()
    rows[0] = "cy"
    with pytest.raises(ReplayDivergence):
        thread.answer(True)


def test_clients_in_two_lambdas_may_be_set_up_anew(chain):
    crm, bank = Service("crm"), Service("bank")

    @parent
    async def watch(ctx: Context):
        seen = [await ctx.run_node(lambda: crm.fetch()), await ctx.run_node(lambda: bank.fetch().upper())]
        await ctx.ask("Again?")
        return seen

    thread = chain(watch)
    thread.run()
    crm.host, bank.host = "new crm", "new bank"
    assert thread.answer(True).output == ["fetched", "FETCHED"]


class Meter:
    def __init__(self, count=0):
        self.count = count

    def tick(self):
        self.count += 1
        return self.count

    __call__ = tick


def collector(seen):
    return lambda: seen.append("called") or len(seen)


METER, COLLECT = Meter(), collector(["start"])
COLLECTING = node(collector(["start"]), name="collect")
HANDLERS = {"ann": (shared := Meter()), "bob": shared}


def with_a_timeout(ctx, func):
    return ctx.run_node(node(func, name="job", timeout=60))


def get_meter():
    return METER


WRAPPED = {
    "node from a getter": lambda ctx, _: ctx.run_node(node(get_meter(), name="tick")),
    "node from a table": lambda ctx, who: ctx.run_node(node(HANDLERS[who], name="tick")),
    "node of an argument": lambda ctx, _: with_a_timeout(ctx, COLLECT),
    "partial": lambda ctx, _: ctx.run_node(partial(METER.tick)),
    "node": lambda ctx, _: ctx.run_node(node(METER.tick, timeout=60)),
    "node of a partial": lambda ctx, _: ctx.run_node(node(partial(METER.tick))),
    "node of an object": lambda ctx, _: ctx.run_node(node(METER, name="tick")),
    "node of a closure": lambda ctx, _: ctx.run_node(node(COLLECT, name="collect")),
    "workflow of a closure": lambda ctx, _: ctx.run_node(Workflow("job", [("START", COLLECT)])),
    "workflow of a node": lambda ctx, _: ctx.run_node(Workflow("job", [("START", COLLECTING)])),
}


@pytest.mark.parametrize("way", WRAPPED)
def test_a_long_lived_object_may_change_inside_something_made_for_the_call(chain, way):
    thread = payroll_of(chain, WRAPPED[way], ["ann", "bob"])
    first, second = thread.answer(True).output.values()
    assert second == first + 1


class Refund:
    def __init__(self, amount):
        self.amount = amount

    def send(self):
        return self.amount

    __call__ = send


def node_of_a_variable(ctx, amount):
    refund = Refund(amount)
    return ctx.run_node(node(refund.send, timeout=60))


def partial_of_a_variable(ctx, amount):
    refund = Refund(amount)
    return ctx.run_node(partial(refund.send))


@pytest.mark.parametrize(
    "call",
    [
        node_of_a_variable,
        partial_of_a_variable,
        lambda ctx, amount: ctx.run_node(node(Refund(amount).send)),
        lambda ctx, amount: ctx.run_node(partial(Refund(amount).send)),
        lambda ctx, amount: ctx.run_node(node(Refund(amount), name="send")),
        lambda ctx, amount: ctx.run_node(node(partial(pay, amount))),
    ],
)
def test_an_amount_inside_something_made_for_the_call_is_input(chain, call):
    amounts = {"ann": 5}
    thread = payroll_of(chain, lambda ctx, who: call(ctx, amounts[who]), ["ann"])
    amounts["ann"] = 7
    with pytest.raises(ReplayDivergence):
        thread.answer(True)


def test_each_of_two_objects_in_variables_is_input(chain):
    amounts = [5, 6]

    @parent
    async def refunds(ctx: Context):
        first, second = Refund(amounts[0]), Refund(amounts[1])
        sent = [await ctx.run_node(first), await ctx.run_node(second.send)]
        await ctx.ask("Close the books?")
        return sent

    thread = chain(refunds)
    thread.run()
    amounts[1] = 7
    with pytest.raises(ReplayDivergence):
        thread.answer(True)


def traced_payer(amount):
    def traced(func):
        return wraps(func)(lambda: func())

    @traced
    def step():
        return pay(amount)

    return step


@pytest.mark.parametrize(
    "call",
    [
        lambda ctx, number: ctx.run_node(partial(pay, [number])),
        lambda ctx, number: ctx.run_node(node(partial(pay, {"order": number}), timeout=60)),
        lambda ctx, number: ctx.run_node(partial(pay, datetime(2030, 1, number, 9, 30))),
        lambda ctx, number: ctx.run_node(traced_payer(number)),
    ],
    ids=["list of numbers", "dict of numbers", "appointment", "decorated closure"],
)
def test_the_only_call_does_not_take_the_result_of_the_one_that_it_replaces(chain, call):
    thread = payroll_of(chain, call, rows := [1])
    rows[0] = 2
    with pytest.raises(ReplayDivergence):
        thread.answer(True)
    rows[0] = 1
    assert thread.resume().status == "completed"
