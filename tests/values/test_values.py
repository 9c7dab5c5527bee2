import datetime as dt
import enum
import subprocess
import sys
from dataclasses import dataclass, field
from decimal import Decimal
from fractions import Fraction
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo

import pytest
from pydantic import BaseModel, ConfigDict, Field, HttpUrl, PrivateAttr, RootModel
from pydantic.dataclasses import dataclass as pydantic_dataclass

from ratoon import RequestInput, UnsupportedValue, UsageError, node, register_type

T = TypeVar("T")


class Access(enum.Flag):
    READ = 1
    WRITE = 2


class Size(enum.StrEnum):
    BIG = "big"


class Point(NamedTuple):
    x: int
    y: object = None


@dataclass(frozen=True, slots=True)
class Frozen:
    value: object


@dataclass
class Doubled:
    value: int
    derived: int = field(init=False)

    def __post_init__(self):
        self.value *= 2
        self.derived = self.value + 1


@pydantic_dataclass
class Checked:
    value: int


class Page(BaseModel, Generic[T]):
    items: list[T]


class Open(BaseModel):
    model_config = ConfigDict(extra="allow", frozen=True)
    url: HttpUrl = Field(alias="URL")
    unset: int = 1
    _secret: str = PrivateAttr("default")


class Names(RootModel[list[str]]):
    _note: str = "note"


def with_secret():
    value = Open(URL="https://example.com/a", more=(1,))
    value._secret = "set"
    return value


register_type(Fraction, Fraction.as_integer_ratio, lambda pair: Fraction(*pair))

VALUES = [
    None, True, -(2**200), float("nan"), -0.0, "\0\ud800", b"\xff", (1, [2]), {1}, frozenset({(1,)}),
    {1: 1, (2,): 2, None: 3}, dt.datetime(2024, 10, 27, 1, 30, fold=1, tzinfo=ZoneInfo("Europe/Dublin")),
    dt.time(1, tzinfo=dt.timezone(dt.timedelta(hours=1), "X")), dt.date.min, dt.timedelta.max, Decimal("1.10"),
    UUID(int=1), Path("a/b"), Access.READ | Access.WRITE, Access(0), Size.BIG, Point(1, Point(2)),
    {Frozen(1): Frozen([2])}, Doubled(1), Checked(1), Page[Point](items=[Point(1)]), with_secret(), Names(["a"]),
    RootModel[int](1), {"third": Fraction(1, 3)},
]  # fmt: skip


def test_values_are_the_same_live_and_replayed(chain):
    seen = []

    @node(rerun_on_resume=True)
    async def parent(ctx):
        seen.append(await ctx.run_node(lambda: VALUES))
        ctx.state["values"] = VALUES
        await ctx.ask("Go?")

    thread = chain(parent)
    thread.run()
    thread.answer(True)
    live, replayed = seen
    for values in (live, replayed, thread.get().state["values"]):
        for got, expected in zip(values, VALUES, strict=True):
            assert (type(got), repr(got)) == (type(expected), repr(expected))
            assert got == expected or expected != expected


@pytest.mark.parametrize("value", [object(), range(3), [{"f": print}], Frozen(range(3))])
def test_another_type_is_refused_at_the_node_that_made_it(chain, value):
    with pytest.raises(UnsupportedValue, match=r"make@1 holds a \w+\.\w+.*register_type"):
        chain(node(lambda: value, name="make")).run()


def test_another_type_put_into_state_in_place_names_node_and_key(chain):
    def spoil(doubled):
        doubled.value = object()

    with pytest.raises(UnsupportedValue, match=r"'doubled' of w@1/spoil@1"):
        chain(spoil).run(state={"doubled": Doubled(1)})


def test_a_dataclass_that_is_also_a_container_is_refused(chain):
    @dataclass
    class Bag(dict):
        label: str

    with pytest.raises(UnsupportedValue, match="Bag"):
        chain(lambda: Bag("a")).run()


def test_a_registered_type_can_be_an_annotation(chain):
    def total(node_input: list[Fraction]):
        return RequestInput("?", payload=sum(node_input))

    assert chain(total).run([Fraction(1, 3)] * 2).questions[0].payload == Fraction(2, 3)


def test_a_decoder_that_fails_is_named(chain):
    class Odd: ...

    register_type(Odd, lambda odd: 1, lambda data: 1 / 0)
    with pytest.raises(UnsupportedValue, match=r"register_type.*Odd.*ZeroDivisionError"):
        chain(lambda: Odd()).run()


def test_a_built_in_type_cannot_be_registered():
    with pytest.raises(UsageError):
        register_type(tuple, list, tuple)


APP = """
from dataclasses import dataclass
from typing import Generic, TypeVar
from pydantic import BaseModel
from ratoon import Runner

T = TypeVar("T")

@dataclass
class Invoice:
    total: int

class Page(BaseModel, Generic[T]):
    item: T

def make():
    return Page[Invoice](item=Invoice(5))

runner = Runner(make, store="ledger.db")
if __name__ == "__main__":
    runner.run_sync(thread_id="t")
"""


def python(folder, *arguments):
    return subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True, timeout=60)


def test_a_scripts_classes_are_found_under_its_module_name_and_never_imported(tmp_path):
    (tmp_path / "shop").mkdir()
    (tmp_path / "shop" / "app.py").write_text(APP)
    assert python(tmp_path, "shop/app.py").stderr == ""

    read = "from shop.app import *; print(runner.resume_sync('t').output == Page(item=Invoice(5)))"
    assert python(tmp_path, "-c", read).stdout == "True\n"

    (tmp_path / "app.py").write_text("print('imported')")
    read = "from ratoon import *; Runner(node(lambda: 1, name='make'), store='ledger.db').resume_sync('t').output"
    without = python(tmp_path, "-c", read)
    assert without.stdout == ""
    assert "UnsupportedValue: A stored value is a Invoice from the module 'app'" in without.stderr
