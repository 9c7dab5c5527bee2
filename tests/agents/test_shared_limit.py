"""A provider's rate limit is shared by all requests to its model, and an agent's own counts requests."""

import asyncio
import time
from types import SimpleNamespace

import pytest
from provider import Refusal
from pydantic_ai.exceptions import ModelRateLimitError
from pydantic_ai.messages import ModelResponse, TextPart
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel

from ratoon import Agent, RetryConfig, Runner
from ratoon.agents.pacing import Pace
from ratoon.testing import Clock, ScriptedModel, ToolCall


def now():
    return asyncio.get_running_loop().time()


@pytest.mark.steady
def test_thirty_threads_slow_down_together():
    accepted, refused = [], []

    async def twelve_a_second(messages, info):
        await asyncio.sleep(0)
        if sum(now() - at < 1 for at in accepted) >= 12:
            refused.append(True)
            raise ModelRateLimitError("limited", "Slow down.", retry_after=1)
        accepted.append(now())
        return ModelResponse([TextPart("Fine")])

    async def main():
        runner = Runner(Agent("a", "Hi"), store="memory", model=FunctionModel(twelve_a_second))
        return await asyncio.gather(*(runner.run("Hi") for _ in range(30)))

    assert [result.output for result in asyncio.run(main())] == ["Fine"] * 30
    assert len(refused) < 30  # The first burst has 18.


def test_a_request_of_another_agent_waits_as_long_as_the_provider_asked(provider, desk):
    model = provider.will(Refusal(429, {"Retry-After": "1"}), "Hello")
    first = Agent("a", "Hi", retry_config=RetryConfig(max_attempts=1), on_error=lambda error: "Busy")
    assert Runner(first, store="memory", model=model).run_sync("Hi").output == "Busy"
    Runner(desk(), store="memory", model=model).run_sync("Hi")
    assert provider.requests[1].at - provider.requests[0].at >= 0.99


def test_a_fallback_model_waits_as_long_as_its_providers_ask(sdks, provider):
    provider.will(Refusal(503, {"Retry-After": "1"}), Refusal(503, {"Retry-After": "500"}), "Hello")
    agent = Agent("a", "Hi", retry_config=RetryConfig(initial_delay=0))
    model = FallbackModel("openai:small", "anthropic:small")
    assert Runner(agent, store="memory", model=model).run_sync("Hi").output == "Hello"
    assert provider.requests[2].at - provider.requests[1].at >= 0.99


def test_a_refusal_after_a_quiet_time_does_not_slow_requests_to_a_crawl():
    pace = Pace(clock := Clock())
    with pace.watching():
        pass
    clock.advance(200)
    with pytest.raises(ModelRateLimitError), pace.watching(), pace.watching():
        raise ModelRateLimitError("limited", "Slow down.", retry_after=1)
    clock.advance(1)
    asyncio.run(pace.wait())
    assert pace._next_start() - clock.now() == 1


def test_a_tests_clock_skips_the_wait():
    model = ScriptedModel([ModelRateLimitError("scripted", "Slow down.", retry_after=500), "Hello"])
    assert Runner(Agent("a", "Hi"), store="memory", model=model, clock=Clock()).run_sync("Hi").output == "Hello"


@pytest.mark.parametrize("rate_limit", [10, (1, 0.1)])
def test_an_agents_rate_limit_counts_its_requests(desk, rate_limit):
    def look():
        return "seen"

    model, began = ScriptedModel([*[ToolCall("look", {})] * 3, "Done"]), time.monotonic()
    Runner(desk(tools=[look], rate_limit=rate_limit), store="memory", model=model).run_sync("Hi")
    assert time.monotonic() - began >= 0.29


@pytest.mark.steady
def test_requests_that_a_refusal_held_up_still_keep_to_the_agents_rate(monkeypatch):
    monkeypatch.setattr("ratoon.engine.policies.throttle.time", SimpleNamespace(monotonic=now))
    accepted, refused = [], []

    async def refuses_the_first(messages, info):
        if not refused:
            refused.append(now())
            raise ModelRateLimitError("limited", "Slow down.", retry_after=1)
        accepted.append(now())
        return ModelResponse([TextPart("Fine")])

    async def main():
        runner = Runner(Agent("a", "Hi", rate_limit=5), store="memory", model=FunctionModel(refuses_the_first))
        await asyncio.gather(*(runner.run("Hi") for _ in range(5)))

    asyncio.run(main())
    assert accepted[-1] - refused[0] >= 1.6
