"""A reducer's total, of whatever type, is not added to itself, and an honest increment is not taken for one."""

import copy
import operator
from collections import Counter
from dataclasses import dataclass
from datetime import timedelta
from decimal import Decimal
from typing import Annotated, Any, TypedDict

import pytest
from pydantic import BaseModel

from ratoon import Context, Event, Runner, UsageError, Workflow

CENT, HOUR = Decimal("0.01"), timedelta(hours=1)
WORDS = [f"word {n}" for n in range(9)]


class Spent(BaseModel):
    cost: Decimal

    def __add__(self, other):
        return Spent(cost=self.cost + other.cost)


@dataclass(frozen=True)
class Tokens:
    used: int

    def __add__(self, other):
        return Tokens(self.used + other.used)


def run(step, total, reducer=operator.add):
    kind = type(total)

    class State(TypedDict):
        total: Annotated[kind, reducer]
        other: Any

    return Runner(Workflow("w", [("START", step)], state_schema=State), store="memory").run_sync(state={"total": total})


def writing(make):
    def write(total):
        return Event(state={"total": make(total)})

    return write


@pytest.mark.parametrize("amount", [CENT, HOUR, Tokens(3), b"ab", (True,), Counter(a=1), 1, [1]])
def test_plus_equals_is_refused_for_every_type(amount):
    def add(ctx: Context):
        ctx.state["total"] += amount

    with pytest.raises(UsageError, match="Write only"):
        run(add, amount)


@pytest.mark.parametrize(
    ("total", "make"),
    [
        (CENT, lambda total: total + CENT),
        (CENT, lambda total: (CENT + total * 2).quantize(CENT)),
        (HOUR, lambda total: HOUR + total),
        (HOUR, lambda total: total - HOUR),
        (1, lambda total: total - 1),
        (["a"], lambda total: [*total, "b"]),
        ([True], lambda total: [*total, False]),
        ([2, 1], sorted),
        (WORDS, lambda total: total[-2:]),
        (WORDS, lambda total: ["summary", *total[-3:]]),
        (WORDS, lambda total: [word for word in total if word != "word 8"]),
        (Tokens(3), lambda total: total + Tokens(1)),
        (Spent(cost=CENT), lambda total: Spent(cost=CENT) + total),
        (Counter(a=1), lambda total: total + Counter(b=1)),
    ],
)
def test_something_made_from_the_total_is_refused(total, make):
    with pytest.raises(UsageError, match="only the increment"):
        run(writing(make), total)


@pytest.mark.parametrize(
    ("total", "make", "result"),
    [
        ([1], lambda total: [1, 2], [1, 1, 2]),
        ([1, 2], lambda total: [0, 1, 2] if sum(total) else [], [1, 2, 0, 1, 2]),
        (("a",), lambda total: ("a", "b"), ("a", "a", "b")),
        (WORDS, lambda total: [total[0], total[-1]], [*WORDS, "word 0", "word 8"]),
        (WORDS, lambda total: ["word 7", "word 8"], [*WORDS, "word 7", "word 8"]),
        (Tokens(3), lambda total: Tokens(3 if total.used + 3 < 9 else 0), Tokens(6)),
        (Spent(cost=CENT), lambda total: Spent(cost=min(total.cost + CENT, CENT)), Spent(cost=2 * CENT)),
        (Counter(a=1), lambda total: Counter(a=2), Counter(a=3)),
        (Counter(a=1, b=1), lambda total: Counter(a=1, b=sum(total.values())), Counter(a=2, b=3)),
        (["word"], lambda total: [total[-1]], ["word", "word"]),
        (CENT, lambda total: 1 - total, Decimal(1)),
        (CENT, lambda total: Decimal(total * 2), 3 * CENT),
        (HOUR, lambda total: 3 * HOUR - total, 3 * HOUR),
    ],
)
def test_an_increment_may_resemble_the_total(total, make, result):
    assert run(writing(make), total).state["total"] == result


def test_a_total_that_was_read_earlier_is_still_known():
    def add(ctx: Context, total):
        ctx.state["total"] = ["second"]
        ctx.state["total"] = [*total, len(ctx.state["total"])]

    with pytest.raises(UsageError, match="only the increment"):
        run(add, ["first"])


def test_a_literal_dict_may_repeat_an_entry_of_the_total():
    assert run(writing(lambda total: {"a": 1, "b": 2}), {"a": 1}, operator.or_).state["total"] == {"a": 1, "b": 2}


def test_plus_equals_is_right_where_the_reducer_keeps_the_larger():
    def add(ctx: Context):
        ctx.state["total"] += CENT

    assert run(add, CENT, max).state["total"] == 2 * CENT


@pytest.mark.parametrize("total", [CENT, HOUR, [1, 2], {"a": 1}, Tokens(3), Spent(cost=CENT), Counter(a=1)])
def test_a_total_is_an_ordinary_value_elsewhere(total):
    def report(ctx: Context):
        ctx.state["other"] = {"seen": (seen := ctx.state["total"])}
        return [seen, copy.deepcopy(seen), repr(seen)]

    result = run(report, total, operator.or_ if type(total) is dict else operator.add)
    assert (result.output, result.state["other"]) == ([total, total, repr(total)], {"seen": total})
    assert type(result.output[0]) is type(result.state["other"]["seen"]) is type(total)
