"""What threads spend, and the limits on that."""

import asyncio

import pytest
from fastapi.testclient import TestClient
from provider import Reply
from pydantic_ai.messages import ModelResponse, TextPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.usage import RequestUsage

from ratoon import Agent, Budget, Context, LimitExceeded, Usage, UsageError, node
from ratoon.ledger.records import Spent, TurnStarted, to_row
from ratoon.server import create_app
from ratoon.testing import ScriptedModel, ToolCall

EACH = 0.00125 + 0.001
"""What gpt-5 charges for 1,000 tokens in and 100 out."""


@pytest.fixture
def store(tmp_path):
    return str(tmp_path / "ledger.db")


def priced(name="gpt-5", **more):
    async def reply(messages, info):
        await asyncio.sleep(0)
        return ModelResponse([TextPart("Fine")], usage=RequestUsage(input_tokens=1000, output_tokens=100, **more))

    return FunctionModel(reply, model_name=name)


def test_a_providers_reply_is_priced_by_the_model_that_it_names(sdks, provider, desk, thread_of):
    provider.will(Reply("Hello", model="claude-sonnet-4-5"))
    thread = thread_of(desk(), model="anthropic:small")
    for usage in (thread.run("Hi").usage, thread.get().usage):
        assert usage.cost == pytest.approx(7 * 3e-6 + 3 * 15e-6)
        assert usage.by_model == {"claude-sonnet-4-5": usage}


def test_an_unknown_price_makes_the_sum_unknown_and_leaves_the_other_models_known(chain):
    known = Agent("a", "Hi", model=priced(cache_read_tokens=800, output_reasoning_tokens=60))
    thread = chain(known, Agent("b", "Hi", model=priced("homemade")))
    for usage in (thread.run("Hi").usage, thread.get().usage):
        assert usage == Usage(2, 2000, 200, cached_tokens=800, reasoning_tokens=60, cost=None)
        assert usage.by_model["homemade"].cost is None
        assert 0 < usage.by_model["gpt-5"].cost < EACH


def test_thread_usage_spans_turns_and_snapshots(thread_of):
    thread = thread_of(Agent("a", "Hi"), model=priced())
    for _ in range(12):
        last = thread.run("Hi")
    for result in (last, thread.get()):
        assert (result.usage.requests, result.thread_usage.by_model["gpt-5"].requests) == (1, 12)
        assert result.thread_usage.cost == pytest.approx(12 * EACH)


@pytest.mark.parametrize("limit", [{"cost": 2 * EACH}, {"tokens": 2000}, {"requests": 2}], ids="".join)
def test_a_budget_holds_across_turns_and_a_larger_one_goes_on(desk, thread_of, limit):
    thread = thread_of(desk(), model=priced(), budget=Budget(**limit))
    thread.run("One"), thread.run("Two")
    with pytest.raises(LimitExceeded, match=rf"Budget\({next(iter(limit))}="):
        thread.run("Three")
    assert thread_of(desk(), **thread.options).run("Another thread").output == "Fine"
    thread.options["budget"] = Budget(requests=3)
    assert thread.resume().thread_usage.requests == 3


@pytest.mark.parametrize("limit", [{"cost": 4.5 * EACH}, {"tokens": 5000}, {"requests": 5}], ids="".join)
def test_parallel_agents_share_one_budget(thread_of, limit):
    @node(rerun_on_resume=True)
    async def team(ctx: Context):
        return await asyncio.gather(*(ctx.run_node(Agent("a", "Hi"), str(number)) for number in range(20)))

    thread = thread_of(team, model=priced(), budget=Budget(**limit))
    with pytest.raises(LimitExceeded):
        thread.run()
    assert thread.get().usage.requests == 5
    thread.options["budget"] = Budget(requests=20)
    assert thread.resume().output == ["Fine"] * 20


def test_an_agent_that_is_a_tool_spends_from_the_same_budget(thread_of):
    model = ScriptedModel([ToolCall("expert", {"input": "Why?"}), "Because.", "Done"])
    thread = thread_of(Agent("a", "Hi", tools=[Agent("expert", "Explain.")]), model=model, budget=Budget(requests=1))
    with pytest.raises(LimitExceeded, match="expert"):
        thread.run("Hi")
    assert len(model.requests) == 1


def test_a_cost_budget_sends_nothing_to_a_model_of_unknown_price(desk, thread_of):
    model = ScriptedModel(["Hello"])
    with pytest.raises(UsageError, match=r"price of the model 'scripted' is unknown.*Budget\(tokens=\)"):
        thread_of(desk(), model=model, budget=Budget(cost=1)).run("Hi")
    assert model.requests == []


def test_a_cost_budget_stops_once_a_reply_could_not_be_priced(sdks, provider, thread_of):
    provider.will(Reply("Hello", model="homemade"))
    thread = thread_of(Agent("a", "Hi"), model="openai:gpt-5", budget=Budget(cost=1))
    thread.run("One")
    with pytest.raises(LimitExceeded, match="'homemade'"):
        thread.run("Two")


@pytest.mark.parametrize("limit", [{"cost": -1}, {"cost": float("nan")}, {"tokens": 1.5}, {"requests": True}])
def test_a_limit_that_makes_no_sense_is_refused(limit):
    with pytest.raises(UsageError, match="Budget"):
        Budget(**limit)


def test_a_server_shows_costs_and_holds_a_budget(store):
    app = create_app(Agent("a", "Hi"), store=store, token="made-up", model=priced(), budget=Budget(requests=1))
    with TestClient(app, base_url="http://127.0.0.1", headers={"Authorization": "Bearer made-up"}) as client:
        first, second = (
            client.post("/api/threads?wait=60", json={"input": "Hi", "thread_id": "t"}).json() for _ in range(2)
        )
    assert first["usage"]["cost"] == first["thread_usage"]["by_model"]["gpt-5"]["cost"] == pytest.approx(EACH)
    assert "Budget(requests=1)" in second["error"]


def test_turns_that_format_1_stored_count_towards_the_thread(thread_of, monkeypatch):
    def as_format_1(record, time):
        return to_row(record, time)[: {TurnStarted: 10, Spent: 7}.get(type(record))]

    thread = thread_of(Agent("a", "Hi"), model=priced())
    with monkeypatch.context() as patch:
        patch.setattr("ratoon.stores.journal.to_row", as_format_1)
        for _ in range(12):
            thread.run("Hi")
    assert thread.get().thread_usage == Usage(12, 12000, 1200, cost=None)
    thread.options["budget"] = Budget(cost=12.5 * EACH)
    assert thread.run("Hi").thread_usage.requests == 13
    with pytest.raises(LimitExceeded, match="has spent"):
        thread.run("Hi")
