"""What a pydantic-ai tool does to its deps is not lost in silence."""

import threading
from dataclasses import dataclass, field
from typing import Any

import pydantic_ai
import pytest

from ratoon import PydanticAgent, Runner, UsageError
from ratoon.testing import ScriptedModel, ToolCall


@dataclass
class Deps:
    cart: list[str] = field(default_factory=list)
    client: Any = field(default_factory=threading.Lock)


class Shop:
    def __init__(self, *tools):
        self.bought, self.store = [], "memory"
        self.model = ScriptedModel([*(ToolCall(name, {}) for name in (*tools, "buy")), "done"])

    def runner(self, deps):
        agent = pydantic_ai.Agent(name="shop", deps_type=Deps)

        @agent.tool
        def add(ctx: pydantic_ai.RunContext[Deps]) -> None:
            ctx.deps.cart.append("kettle")

        @agent.tool
        def clear(ctx: pydantic_ai.RunContext[Deps]) -> None:
            ctx.deps.cart.clear()

        @agent.tool(requires_approval=True)
        def buy(ctx: pydantic_ai.RunContext[Deps]) -> None:
            self.bought.append(list(ctx.deps.cart))

        runner = Runner(PydanticAgent(agent, deps=deps), store=self.store, model=self.model)
        self.store = runner.store
        return runner

    def buy(self, first, second):
        paused = self.runner(first).run_sync("go", thread_id="t")
        return self.runner(second).resume_sync("t", {paused.questions[0].id: True})


def test_a_lost_change_stops_the_agent_before_another_tool_acts():
    shop = Shop("add")
    with pytest.raises(UsageError, match=r"'add' changed deps\.cart"):
        shop.buy(Deps(), Deps())
    assert shop.bought == []
    assert shop.runner(Deps()).resume_sync("t", on_divergence="reuse").output == "done"


def test_deps_that_live_on_or_are_loaded_again_raise_no_alarm():
    for first, second in [(Deps(),) * 2, (Deps(), Deps(["kettle"]))]:
        (shop := Shop("add")).buy(first, second)
        assert shop.bought == [["kettle"]]


def test_a_change_that_was_undone_raises_no_alarm():
    (shop := Shop("add", "clear")).buy(Deps(), Deps())
    assert shop.bought == [[]]
