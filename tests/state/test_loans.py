"""Large values are lent again instead of copied. That must never show."""

import asyncio
import heapq
import operator
import random
import sys
import threading
from collections import Counter, OrderedDict, defaultdict
from copy import deepcopy
from dataclasses import dataclass, field
from decimal import Decimal
from enum import StrEnum
from functools import cached_property
from typing import Annotated, Any, TypedDict
from uuid import UUID, uuid4

import numpy
import pytest
from pydantic import AfterValidator, BaseModel, Field, Secret, create_model

from ratoon import END, Context, Event, JoinNode, Runner, UsageError, Workflow, node
from ratoon.state.cells import Sum
from ratoon.values.codec import encode


class Role(StrEnum):
    USER = "user"


class Note(BaseModel):
    text: str
    flag: Any = 1
    tags: list[str] = []


@dataclass
class Part:
    flag: Any = 1
    tags: list[str] = field(default_factory=list)


@dataclass(slots=True)
class Slotted:
    flag: Any = 1


def table():
    def row(n):
        plain = {"id": n, "flag": 1, "zero": 0.0, "role": "user", "price": Decimal("1.0"), "todo": [3, 4], "done": [1]}
        return plain | {"note": Note(text="x"), "part": Part(), "slotted": Slotted(), "pair": (1, []), "set": {1}}

    return [row(n) for n in range(20)]


def run(*nodes, state=None, **options):
    steps = [node(each, name=f"n{at}") if callable(each) else each for at, each in enumerate(nodes)]
    return Runner(Workflow("w", [("START", *steps)], **options), store="memory").run_sync(state=state)


async def glance(ctx: Context):
    ctx.state["rows"]


EDITS = {
    "one for True": lambda rows: rows[3].update(flag=True),
    "a zero's sign": lambda rows: rows[3].update(zero=-0.0),
    "an equal Enum": lambda rows: rows[3].update(role=Role.USER),
    "an equal Decimal": lambda rows: rows[3].update(price=Decimal("1.00")),
    "the order of keys": lambda rows: rows[3].update(id=rows[3].pop("id")),
    "the name of the last key": lambda rows: rows[3].update(other=rows[3].pop("set")),
    "a row that is filled again": lambda rows: (row := rows[3].copy(), rows[3].clear(), rows[3].update(row, id=3.0)),
    "an equal OrderedDict": lambda rows: rows.__setitem__(3, OrderedDict(rows[3])),
    "an item that moves to the next list": lambda rows: rows[3]["done"].append(rows[3]["todo"].pop(0)),
    "a change made in C": lambda rows: heapq.heappush(rows[3]["todo"], 0),
    "a model's field": lambda rows: setattr(rows[3]["note"], "flag", True),
    "which of a model's fields are set": lambda rows: setattr(rows[3]["note"], "flag", 1),
    "a list in a model": lambda rows: rows[3]["note"].tags.append("x"),
    "a dataclass's field": lambda rows: setattr(rows[3]["part"], "flag", 1.0),
    "a new attribute": lambda rows: setattr(rows[3]["part"], "extra", 1),
    "a slot": lambda rows: setattr(rows[3]["slotted"], "flag", True),
    "a list in a tuple": lambda rows: rows[3]["pair"][1].append(1),
    "a set": lambda rows: rows[3]["set"].add(2),
    "the order of rows": lambda rows: rows.reverse(),
    "one row more": lambda rows: rows.append({"id": 99}),
    "one row more, and an edit": lambda rows: (rows.append({"id": 99}), rows[0].update(flag=True)),
    "one row less": lambda rows: rows.pop(),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_any_change_to_a_copy_that_was_lent_before_is_a_write_and_a_child_sees_it(edit):
    edit(expected := table())

    async def look(rows):
        return encode(rows)

    @node(rerun_on_resume=True)
    async def change(ctx: Context, rows: list):
        await ctx.run_node(glance)
        edit(rows)
        return await ctx.run_node(look)

    result = run(glance, glance, change, state={"rows": table()})
    assert result.output == encode(result.state["rows"]) == encode(expected)


@pytest.mark.parametrize("keep", [lambda rows: rows, lambda rows: rows[3], lambda rows: rows[3]["note"].tags])
@pytest.mark.parametrize("lets_go", [False, True])
def test_what_a_node_kept_of_its_copy_is_nobody_elses(keep, lets_go):
    kept = []

    async def keeps(rows):
        kept.append(keep(rows))

    def spoil():
        piece = kept.pop() if lets_go else kept[0]
        (piece[3] if len(piece) == 20 else piece).clear() if piece else piece.append("spoilt")

    async def spoils():
        spoil()

    async def spoils_while_reading(rows):
        spoil()
        return rows == table()

    for last in ([spoils, lambda rows: rows == table()], [spoils_while_reading]):
        kept.clear()
        result = run(glance, keeps, *last, state={"rows": table()})
        assert (result.output, result.state) == (True, {"rows": table()})


@pytest.mark.parametrize("at", [0, 700, 1499])
@pytest.mark.parametrize("lets_go", [False, True])
def test_a_piece_kept_from_anywhere_in_a_long_table_is_nobody_elses(at, lets_go):
    kept, rows = [], [{"id": n, "tags": []} for n in range(1500)]

    async def keeps(rows):
        kept.append(rows[at]["tags"])
        rows[1000]["id"] = None

    async def spoils():
        (kept.pop() if lets_go else kept[0]).append("spoilt")

    async def reads(rows):
        for piece in kept:
            piece.append("spoilt")
        return rows[at]["tags"]

    result = run(glance, keeps, spoils, reads, state={"rows": rows})
    rows[1000]["id"] = None
    assert (result.output, result.state) == ([], {"rows": rows})


def test_a_long_table_may_change_all_over_and_then_in_one_place():
    def slides(rows):
        rows.append(rows.pop(0))

    def renames(rows):
        rows[1400]["labels"] = rows[1400].pop("tags")

    rows, steps = [{"id": n, "tags": [n / 2]} for n in range(1500)], (slides, slides, renames, slides)
    result = run(*steps, state={"rows": rows})
    for step in steps:
        step(rows)
    assert encode(result.state["rows"]) == encode(rows)


def test_a_change_to_the_attributes_of_an_object_that_were_written_as_a_dict_is_a_write():
    parts = [Part(tags=["x" * 300]) for _ in range(20)]

    async def write(ctx: Context):
        ctx.state["rows"] = [vars(part) for part in parts]
        parts[3].flag = True

    assert run(write).state["rows"][3]["flag"] is True


def test_a_node_may_write_a_dict_while_it_goes_through_it():
    async def write(ctx: Context):
        todo = dict.fromkeys("abcd", "x" * 300)
        del todo["a"]
        for name in todo:
            ctx.state["rows"] = [todo]
            ctx.state[name] = "done"

    assert run(write).state.keys() == {"rows", "b", "c", "d"}


def test_an_item_that_took_the_place_of_an_equal_one_is_not_shared_afterwards():
    async def alias(rows):
        rows[1] = rows[0]

    async def change(rows):
        rows[0]["n"] = 1

    result = run(glance, alias, change, state={"rows": [{"n": 0, "text": "x" * 200} for _ in range(3)]})
    assert [row["n"] for row in result.state["rows"]] == [1, 0, 0]


def test_parallel_branches_never_hold_the_same_copy():
    changed = asyncio.Event()

    async def edits(rows):
        rows[0]["flag"] = "edited"
        changed.set()

    async def reads(rows):
        await changed.wait()
        return rows[0]["flag"]

    result = run(glance, (reads, edits), JoinNode("join"), state={"rows": table()})
    assert (result.output["reads"], result.state["rows"][0]["flag"]) == (1, "edited")


def test_a_failed_attempts_change_is_not_in_the_next_copy():
    async def fails(rows):
        rows[0]["flag"] = "spoilt"
        raise ValueError

    step = node(fails, on_error=lambda: None)
    assert run(glance, step, lambda rows: rows[0]["flag"], state={"rows": table()}).output == 1


@pytest.mark.parametrize(
    ("inner", "edit"),
    [
        (dict.fromkeys("abc"), lambda seen: seen.update(a=seen.pop("a"))),
        (Counter(a=0), lambda seen: seen.update(b=seen.pop("a"))),
    ],
    ids=["a key moves to the end", "a count of nothing gets another name"],
)
def test_a_change_to_nothing_but_the_keys_of_an_inner_dict_is_a_write(inner, edit):
    edit(expected := inner.copy())
    result = run(lambda rows: edit(rows[-1]), state={"rows": [*table(), inner]})
    assert list(result.state["rows"][-1]) == list(expected)


@dataclass(eq=False)
class Visitor:
    visits: int = 0


@pytest.mark.parametrize("is_added", [False, True])
def test_a_change_inside_a_key_is_a_write(is_added):
    class State(TypedDict):
        rows: Annotated[dict, operator.or_] if is_added else dict

    async def add(ctx: Context, rows):
        ctx.state["rows"] = {Visitor(): ""} if is_added else rows | {Visitor(): ""}

    async def visit(rows):
        list(rows)[-1].visits += 1

    steps, options = (add, glance, visit), {"state": {"rows": {"text": "x" * 300}}, "state_schema": State}
    if is_added:
        with pytest.raises(UsageError, match="in place"):
            run(*steps, **options)
    else:
        assert list(run(*steps, **options).state["rows"])[-1].visits == 1


def test_an_edit_does_not_repeat_a_key_that_equals_nothing():
    result = run(lambda rows: rows.update(n=2), lambda rows: len(rows), state={"rows": {numpy.nan: "x" * 300, "n": 1}})
    assert result.output == 2


def test_a_value_may_lead_back_to_itself_through_what_is_not_stored():
    class Team(BaseModel):
        text: str = "x" * 300

        @cached_property
        def everyone(self):
            return [self]

    async def write(ctx: Context):
        ctx.state["team"] = team = Team().everyone[0]
        team.text = "changed"

    assert run(write).state["team"].text == "changed"


def test_a_sync_branch_that_is_overtaken_while_it_reads_a_total_sees_each_increment_once():
    class State(TypedDict):
        rows: Annotated[list, operator.add]

    is_reading, is_overtaken = threading.Event(), threading.Event()

    def stall(frame, event, _):
        if event == "return" and frame.f_code is Sum.increments_since.__code__:
            is_reading.set()
            is_overtaken.wait(60)

    def slow(ctx: Context):
        sys.setprofile(stall)
        try:
            return len(ctx.state["rows"])
        finally:
            sys.setprofile(None)

    def quick(ctx: Context):
        assert is_reading.wait(60)
        count = len(ctx.state["rows"])
        ctx.state["rows"] = []
        is_overtaken.set()
        return count

    steps = glance, lambda: Event(state={"rows": [{"n": 1}]}), (slow, quick), JoinNode("join")
    assert run(*steps, state={"rows": [{"n": 0}]}, state_schema=State).output == {"slow": 2, "quick": 2}


def test_an_edit_stores_what_a_changed_class_made_of_the_other_items(tmp_path, monkeypatch):
    def deploy(**new_fields):
        model = create_model("Ticket", __module__=__name__, text=(str, "x" * 50), **new_fields)
        monkeypatch.setitem(globals(), "Ticket", model)
        return model

    async def extend(tickets):
        tickets.append(ticket())
        return [getattr(each, "id", None) for each in tickets]

    ticket = deploy()
    Runner(extend, store=tmp_path / "ledger.db").run_sync(thread_id="t", state={"tickets": [ticket()] * 9})
    ticket = deploy(id=(UUID, Field(default_factory=uuid4)))
    first, second = (Runner(extend, store=tmp_path / "ledger.db").run_sync(thread_id="t").output for _ in range(2))
    assert None not in first
    assert first == second[:-1]


def test_a_change_inside_an_array_is_noticed():
    async def change(rows):
        rows[0]["array"][5] = 1

    result = run(glance, change, state={"rows": [{"array": numpy.zeros(100)}]})
    assert result.state["rows"][0]["array"].sum() == 1


def test_each_reader_gets_what_its_own_annotation_makes():
    async def as_models(rows: list[Note]):
        assert {type(row) for row in rows} == {Note}

    async def as_dicts(rows: list[dict]):
        assert {type(row) for row in rows} == {dict}

    rows = [{"text": "x" * 50} for _ in range(9)]
    assert run(*[as_dicts, as_models, glance] * 3, state={"rows": rows}).state == {"rows": rows}


def test_a_new_item_is_checked_against_the_annotation_of_a_reader_and_of_the_schema():
    class State(TypedDict):
        rows: Annotated[list, operator.add]
        plain: list[str]
        short: Annotated[list[str], Field(max_length=100)]

    async def texts(rows: list[str]):
        return Event(state={"rows": [None]})

    with pytest.raises(UsageError, match="parameter 'rows'"):
        run(texts, texts, state={"rows": ["text"] * 100}, state_schema=State)
    with pytest.raises(UsageError, match="unfit value to the state key 'plain'"):
        run(lambda plain: plain.append(None), state={"plain": ["text"] * 100}, state_schema=State)
    with pytest.raises(UsageError, match="at most 100"):
        run(lambda short: short.append("more"), state={"short": ["text"] * 100}, state_schema=State)


def test_an_appended_item_is_converted_as_the_schema_says():
    class State(TypedDict):
        rows: list[Annotated[str, AfterValidator(str.lower)]]

    result = run(lambda rows: rows.append("MORE"), state={"rows": ["text"] * 100}, state_schema=State)
    assert result.state["rows"][-1] == "more"


def test_an_appended_item_is_the_writers_own_afterwards():
    item = {"n": 0}

    async def appends(rows):
        rows.append(item)

    async def spoils(rows):
        item["n"] = 1
        return rows[-1]

    result = run(appends, spoils, state={"rows": table()})
    assert result.output == result.state["rows"][-1] == {"n": 0}


def test_an_item_that_a_child_has_seen_can_be_taken_away_again():
    @node(rerun_on_resume=True)
    async def relents(ctx: Context, rows):
        rows.append("for the child")
        await ctx.run_node(glance)
        rows.pop()

    assert run(relents, state={"rows": table()}).state == {"rows": table()}


def test_a_change_inside_a_secret_is_noticed():
    result = run(lambda rows: rows.get_secret_value().append(1), state={"rows": Secret([0])})
    assert result.state["rows"].get_secret_value() == [0, 1]


def test_the_order_of_a_union_decides_what_each_reader_gets():
    class Memo(Note):
        pass

    async def notes(rows: list[Note | Memo]):
        assert type(rows[0]) is Note

    async def memos(rows: list[Memo | Note]):
        return type(rows[0]) is Memo

    assert run(notes, memos, state={"rows": [{"text": "x"}] * 100}).output is True


def by_id(total, more):
    return list(({row["id"]: row for row in total} | {row["id"]: row for row in more}).values())


def marks_the_old(total, more):
    for row in total[-1:]:
        row["n"] += 1
    total.extend(more)
    return total


def deep_merge(total, more):
    for key, row in more.items():
        total.setdefault(key, defaultdict(int))["n"] += row["n"]
    return total


@pytest.mark.parametrize(
    ("kind", "reducer"),
    [
        *((list, each) for each in (operator.add, lambda a, b: a + b, lambda a, b: (a + b)[-9:], by_id, marks_the_old)),
        *((dict, each) for each in (operator.or_, lambda a, b: {**a, **b}, deep_merge)),
        (list, None),
        (dict, None),
    ],
)
@pytest.mark.parametrize(("store", "seed"), [("memory", 0), ("memory", 1), ("sqlite", 2)], indirect=["store"])
def test_every_step_of_a_long_run_sees_what_a_plain_model_says(thread_of, kind, reducer, seed):
    """Steps read or not, call children, keep pieces and spoil them later, and pause."""
    chance, steps, kept = random.Random(seed), 60, []
    rows = [{"id": chance.randrange(25), "n": n, "text": "x" * chance.randrange(400)} for n in range(steps)]
    more = [[row] if kind is list else {row["id"]: row} for row in rows]
    plan = [chance.choice(["reads", "reads", "reads", "keeps", "blind", "child", "assigns"]) for _ in rows]
    totals = [kind()]
    for each in more:
        totals.append((reducer or (operator.add if kind is list else operator.or_))(*deepcopy((totals[-1], each))))

    class State(TypedDict):
        at: int
        total: Annotated[kind, reducer] if reducer else kind

    async def add(ctx: Context, at: int):
        for piece in kept:
            piece["n"] = -1
        if plan[at] != "blind":
            total = ctx.state["total"]
            assert encode(total) == encode(totals[at])
            kept.extend([*(total if kind is list else total.values())][-1:] if plan[at] == "keeps" else ())
        if reducer:
            ctx.state["total"] = deepcopy(more[at])
        elif plan[at] == "assigns":
            ctx.state["total"] = total + deepcopy(more[at]) if kind is list else total | deepcopy(more[at])
        else:
            (operator.iadd if kind is list else operator.ior)(ctx.state["total"], deepcopy(more[at]))

    @node(rerun_on_resume=True)
    async def step(ctx: Context, at: int):
        if at % 25 == 24:
            await ctx.ask("Go on?")
        if plan[at] == "child":
            assert ctx.state["total"] == totals[at]
            await ctx.run_node(add)
            assert ctx.state["total"] == totals[at + 1]
        return Event(route="rest" if plan[at] == "child" else "add")

    async def advance(at: int):
        return Event(state={"at": at + 1}, route="again" if at + 1 < steps else "done")

    edges = [("START", step, {"add": add, "rest": advance}), (add, advance, {"again": step, "done": END})]
    thread = thread_of(Workflow("w", edges, state_schema=State, max_steps=1000))
    result = thread.run(state={"at": 0, "total": kind()})
    while result.status == "paused":
        result = thread.answer("yes")
    assert encode(result.state["total"]) == encode(thread.get().state["total"]) == encode(totals[-1])


@pytest.mark.parametrize("kind", [list, dict])
@pytest.mark.parametrize("seed", range(6))
def test_edits_here_and_there_in_a_large_table_add_up_as_in_plain_python(kind, seed):
    """A step may edit twice with a child in between, undo its edit, keep a row, or give one a long text."""

    def edit(rows, chance):
        keys = range(len(rows)) if kind is list else list(rows)
        at, other, what = chance.choice(keys), chance.choice(keys), chance.randrange(40)
        if what < 15:
            rows[at]["tags"].append(what)
        elif what < 20:
            rows[at]["flag"] = chance.choice([1, True])
        elif what < 25:
            rows[at], rows[other] = rows[other], rows[at]
        elif what < 28:
            rows[at] = deepcopy(rows[at])
        elif what < 33:
            rows.append(row()) if kind is list else rows.setdefault(f"new {chance.random()}", row())
        elif what == 33:
            del rows[at]
        elif what == 34 and seed % 2:
            rows[at]["text"] = "x" * chance.choice([1, 20_000])
        elif what == 35 and kind is dict and seed == 4:
            rows[1, 2] = row()
        return rows[other] if other in (range(len(rows)) if kind is list else rows) else row()

    def row():
        return {"flag": 1, "tags": []}

    async def look(rows):
        return encode(rows)

    async def step(ctx: Context, rows, at: int):
        for each in kept:
            each["tags"].append("spoilt")
        for turn in range(at % 3):
            assert encode(rows) == encode(expected)
            piece = edit(rows, random.Random(f"{seed} {at} {turn}"))
            edit(expected, random.Random(f"{seed} {at} {turn}"))
            if at % 4 == 0:
                assert await ctx.run_node(look) == encode(expected)
        if at % 3 and at % 7 == 0:
            kept.append(piece)
        return Event(state={"at": at + 1}, route="again" if at < 90 else "done")

    kept, step = [], node(step, rerun_on_resume=True)
    expected = [row() for _ in range(300)] if kind is list else {n: row() for n in range(300)}
    runner = Runner(Workflow("w", [("START", step, {"again": step, "done": END})]), store="memory")
    assert encode(runner.run_sync(state={"at": 0, "rows": expected}).state["rows"]) == encode(expected)
