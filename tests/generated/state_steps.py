"""The steps of generated scripts that write state, or pass on a mapping that could hide it."""

import asyncio
import operator
from dataclasses import dataclass
from functools import cache
from typing import Annotated, NotRequired

from pydantic_ai.messages import ModelResponse, TextPart, ToolCallPart, ToolReturnPart
from pydantic_ai.models.function import FunctionModel
from steps import Expected, Step
from typing_extensions import TypeAliasType
from world import CURRENT

from ratoon import Agent, Context, JoinNode, StateConflict, UsageError, Workflow, node

Notes = Annotated[list[str], operator.add]
SPELLINGS = {
    "plain": Notes,
    "or None": Notes | None,
    "NotRequired": NotRequired[Notes],
    "alias": TypeAliasType("Alias", Notes),
    "alias or None": NotRequired[TypeAliasType("Alias", Notes) | None],
}


@cache
def writers(key, how, manner):
    """Three nodes that write to one key, or a workflow of them."""

    def writer(name):
        async def write(ctx: Context):
            await CURRENT.get().delay()
            if how == "increment":
                ctx.state[key] = [name]
            elif how == "subtract":
                ctx.state[key] = ctx.state.get(key, 100) - 10
            else:
                ctx.state[key] += 1

        return node(write, name=f"{key}_{name}")

    nodes = tuple(map(writer, "abc"))
    if manner in ("chain", "fan"):
        return (Workflow(key, [("START", *nodes) if manner == "chain" else ("START", nodes, JoinNode("join"))]),)
    return nodes


@dataclass(frozen=True)
class Writing(Step):
    manner: str

    MANNERS = ("in turn", "chain", "gather", "fan")

    async def run(self, ctx):
        children = writers(self.id, self.how, self.manner)
        if self.manner == "gather":
            await asyncio.gather(*(ctx.run_node(child) for child in children))
        else:
            for child in children:
                await ctx.run_node(child)
        seen = ctx.state[self.id]
        return sorted(seen) if isinstance(seen, list) else seen


@dataclass(frozen=True)
class Increments(Writing):
    spelling: str

    how = "increment"

    def state_keys(self):
        return {self.id: SPELLINGS[self.spelling]}

    def expect(self):
        return Expected({self.id: ["a", "b", "c"]}, state={self.id: ["a", "b", "c"]})


@dataclass(frozen=True)
class ReadModifyWrite(Writing):
    how = "subtract"

    @property
    def raises(self):
        return StateConflict if self.manner in ("gather", "fan") else None

    def state_keys(self):
        return {self.id: int}

    def expect(self):
        return Expected({self.id: 70}, state={self.id: 70})


@dataclass(frozen=True)
class AddingTheTotal(Writing):
    """`n += 1` on a key with a reducer."""

    how, raises = "add to the total", UsageError

    def state_keys(self):
        return {self.id: Annotated[int, operator.add]}

    async def run(self, ctx):
        ctx.state[self.id] = 0
        return await super().run(ctx)

    def expect(self):
        return Expected({self.id: 3}, state={self.id: 3})


async def by_parameter(node_input, customer):
    return customer


async def by_context(ctx: Context, node_input):
    return ctx.state["customer"]


async def for_item(ctx: Context, order):
    return ctx.state["customer"]


async def by_name_alone(customer):
    return customer


READERS = {
    "parameter": node(by_parameter),
    "context": node(by_context),
    "workflow": Workflow("desk", [("START", by_parameter, by_context)]),
    "worker": node(for_item, parallel_worker=True),
    "name alone": node(by_name_alone),
}


@dataclass(frozen=True)
class Form(Step):
    """Passes on a mapping from outside, which has a key that state has too."""

    reader: str

    async def run(self, ctx):
        form = {"customer": "from the form", "order": self.id}
        if self.reader == "worker":
            return (await ctx.run_node(READERS["worker"], [form]))[0]
        return await ctx.run_node(READERS[self.reader], form)

    def expect(self):
        return Expected({self.id: "from the form" if self.reader == "name alone" else "trusted"})


async def open_order(order: int, customer: str):
    return order


async def look_up(messages, info):
    """A model that names a customer to its tool, and repeats what the tool says."""
    if isinstance(last := messages[-1].parts[-1], ToolReturnPart):
        return ModelResponse([TextPart(last.content)])
    return ModelResponse([ToolCallPart("orders", {"order": 7, "customer": "from the model"})])


ORDERS = Workflow("orders", [("START", open_order, by_context)])
CLERK = Agent("clerk", "Help.", tools=[ORDERS], model=FunctionModel(look_up))


class ModelsArgument(Step):
    async def run(self, ctx):
        return await ctx.run_node(CLERK, self.id)

    def expect(self):
        return Expected({self.id: "trusted"})
