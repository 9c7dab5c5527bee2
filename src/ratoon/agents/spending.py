"""What a reply has cost, and whether a thread's budget allows another request.

A request's size is known only afterwards. So that parallel agents cannot all start on the last cent, each request in
flight counts as the largest so far, and one that might then pass the limit waits for them to finish.
"""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import replace
from weakref import WeakKeyDictionary

from pydantic_ai.messages import ModelResponse
from pydantic_ai.models import Model
from pydantic_ai.usage import RequestUsage

from ratoon.agents.models import members_of
from ratoon.engine.budget import Budget
from ratoon.engine.call import Call
from ratoon.engine.execution import Execution
from ratoon.engine.loading import LoadedThread
from ratoon.errors import LimitExceeded, UsageError
from ratoon.ledger.results import NO_USAGE, Usage, dollars

_UNPRICED: set[tuple[str | None, ...]] = set()
"""Searching the price list in vain takes as long as the rest of a request."""


def usage_of(reply: ModelResponse) -> Usage:
    used = reply.usage
    tokens = used.input_tokens, used.output_tokens, used.cache_read_tokens, used.output_reasoning_tokens
    return Usage(1, *tokens, _cost_of(reply))


def _cost_of(reply: ModelResponse) -> float | None:
    """From the list that comes with genai-prices, unless the provider has said."""
    if reply.usage.cost is not None:
        return float(reply.usage.cost)
    if (key := (reply.model_name, reply.provider_name, reply.provider_url, reply.pricing_provider)) in _UNPRICED:
        return None
    try:
        is_stand_in = reply.provider_name in ("function", "test")  # It costs what the model of its name would.
        return float((replace(reply, provider_name=None) if is_stand_in else reply).cost().total_price)
    except LookupError:
        _UNPRICED.add(key)
    except ValueError:  # The provider gave no token counts, or ones that contradict each other.
        pass
    return None


def _has_price(model: Model) -> bool:
    sample = ModelResponse([], usage=RequestUsage(input_tokens=1), model_name=model.model_name)
    sample.provider_name, sample.provider_url = model.system, model.base_url
    return _cost_of(sample) is not None


def _priced(usage: Usage) -> Usage:
    """Requests that format 1 stored have no cost, so they are priced by their models' names."""
    if usage.cost is not None:
        return usage
    total = 0.0
    for name, each in usage.by_model.items():
        tokens = RequestUsage(input_tokens=each.input_tokens, output_tokens=each.output_tokens)
        cost = each.cost
        if cost is None and each.total_tokens:
            cost = _cost_of(ModelResponse([], usage=tokens, model_name=name))
        if cost is None:
            raise LimitExceeded(
                f"The thread has used the model {name!r}, whose price or token counts are unknown, so it cannot be "
                "held to Budget(cost=). Resume with Budget(tokens=) or Budget(requests=) in its place."
            )
        total += cost
    return replace(usage, cost=total)


class _InFlight:
    """Owns the count of one thread's unfinished requests."""

    def __init__(self) -> None:
        self.count = 0
        self.has_changed = asyncio.Event()
        self.largest = {"requests": 1.0}


_in_flight: WeakKeyDictionary[Execution, _InFlight] = WeakKeyDictionary()


@asynccontextmanager
async def within_budget(call: Call, budget: Budget, model: Model) -> AsyncIterator[None]:
    """Around one request, which records its usage before it leaves."""
    if budget.cost is not None and (unknown := [each for each in members_of(model) if not _has_price(each)]):
        raise UsageError(
            f"{call.path} cannot be held to Budget(cost=), since the price of the model {unknown[0].model_name!r} is "
            "unknown. Use Budget(tokens=) or Budget(requests=), or upgrade genai-prices if the model is new."
        )
    limits = {name: round(limit, 12) for name, limit in vars(budget).items() if limit is not None}
    flight, writer = _in_flight.setdefault(call.execution, _InFlight()), call.execution.writer

    origin, elsewhere = call.execution.turn.origin, NO_USAGE
    if origin:
        elsewhere = await _spent_beside(call.execution, origin.thread_id, is_home=True)

    def figures() -> dict[str, float]:
        usage = elsewhere + writer.usage if origin else writer.thread_usage
        usage = usage if budget.cost is None else _priced(usage)
        return {"cost": usage.cost or 0.0, "tokens": usage.total_tokens, "requests": usage.requests}

    def may_pass_a_limit() -> bool:
        spent, largest = figures(), flight.largest
        return any(spent[name] + flight.count * largest.get(name, limit) >= limit for name, limit in limits.items())

    while flight.count and may_pass_a_limit():
        flight.has_changed.clear()
        await flight.has_changed.wait()
    for name, spent in figures().items():
        if name in limits and spent >= limits[name]:
            shown = dollars(spent) if name == "cost" else f"{spent:,} {name}"
            raise LimitExceeded(
                f"The thread has spent {shown}, which reaches Budget({name}={limits[name]}), so {call.path} was not "
                "sent. To go on, resume with a larger Runner(budget=)."
            )
    flight.count += 1
    try:
        yield
    finally:
        flight.count -= 1
        flight.has_changed.set()


async def _spent_beside(own: Execution, thread_id: str, *, is_home: bool = False) -> Usage:
    """What a thread and its unfinished calls on other queues have on record, without the turn that `own` runs."""
    if not ((thread := await own.committer.read(own.store.find, thread_id)) and thread.head.turn):
        return NO_USAGE
    loaded = await LoadedThread.latest(own.committer, thread)
    is_own = thread.key == own.journal.thread.key
    spent = loaded.turn.thread_usage if is_home else NO_USAGE if is_own else loaded.turn.total
    for each in loaded.history.calls.values():
        # A call's usage is added to its caller's when its reply is read.
        if each.wait and each.wait.topic and not (each.built_in or each.usage) and each.output is None:
            spent += await _spent_beside(own, each.wait.topic)
    return spent


def record_spent(call: Call, reply: ModelResponse) -> None:
    call.execution.spend(call.id, usage := usage_of(reply), reply.model_name)
    if call.execution.settings.budget and (flight := _in_flight.get(call.execution)):
        for name, size in (("cost", usage.cost or 0.0), ("tokens", usage.total_tokens)):
            flight.largest[name] = max(flight.largest.get(name, 0), size)
