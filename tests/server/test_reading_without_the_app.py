"""A reader that lacks the app shows nothing that a class or a state_schema keeps from leaving."""

import asyncio
import dataclasses
import json
import subprocess
import sys
from typing import Annotated

import pytest
from fastapi.testclient import TestClient
from preloading import POSTGRES
from pydantic import BaseModel, Field, PlainSerializer, RootModel, SerializeAsAny, model_serializer
from pydantic_core import core_schema
from typing_extensions import TypedDict

from ratoon import Runner, StateConflict, Threads, Workflow
from ratoon.server import create_app
from ratoon.values.json.outward import jsonable

pytestmark = pytest.mark.preloaded(*POSTGRES)

MASK = "**********"
Card = Annotated[str, PlainSerializer(lambda card: "*" + card[-4:])]


class User(BaseModel):
    name: str = Field(serialization_alias="login")


class StoredUser(User):
    password: str


ADA = StoredUser(name="Ada", password="h4sh")


class Wallet(BaseModel):
    pin: str = Field("", exclude=True)
    card: Card = ""
    owner: User | None = None


class WalletKeys(TypedDict, total=False):
    pin: Annotated[str, Field(exclude=True)]
    card: Card
    owner: User


def fill(ctx):
    ctx.state.update(pin="p1n", card="0000111122223333", owner=ADA)


@pytest.mark.parametrize("schema", [Wallet, WalletKeys])
def test_the_rules_of_a_state_schema_hold_for_every_reader(tmp_path, schema):
    store, inner = str(tmp_path / "s.db"), Workflow("inner", [("START", fill)])
    flow = Workflow("w", [("START", inner)], state_schema=schema)
    assert Runner(flow, store=store).run_sync(thread_id="t").state["pin"] == "p1n"

    async def read():
        async with Threads(store) as threads:
            return await threads.history("t"), [each.data async for each in threads.events("t") if each.kind == "state"]

    tree, states = asyncio.run(read())
    written = {write.key: write.value for write in tree.children[0].children[0].writes}
    assert [written] == states == [{"card": MASK, "owner": {"login": "Ada"}}]
    show = [sys.executable, "-m", "ratoon", "show", "t", "--all", "--store", store]
    texts = [subprocess.run(show, capture_output=True, text=True, check=True).stdout]
    for served in (flow, Workflow("other", [("START", fill)])):
        with TestClient(
            create_app(served, store=store, token="secret"), headers={"Authorization": "Bearer secret"}
        ) as client:
            call = client.get("/api/threads/t/calls").json()["calls"][-1]["id"]
            texts += [client.get(f"/api/threads/t/{path}").text for path in ("history", "events", f"calls/{call}")]
    for text in texts:
        assert "Ada" in text and not any(hidden in text for hidden in ("p1n", "00001111", "h4sh"))


def test_a_conflict_over_an_excluded_key_quotes_neither_value():
    def other(ctx):
        ctx.state["pin"] = "p2n"

    with pytest.raises(StateConflict, match="'pin'") as conflict:
        Runner(Workflow("w", [("START", fill), ("START", other)], state_schema=Wallet), store="memory").run_sync()
    assert "p1n" not in str(conflict.value) and "p2n" not in str(conflict.value)


class Team(BaseModel):
    lead: User = Field(serialization_alias="head")
    others: dict[str, list[User | None]]


class OpenTeam(BaseModel):
    lead: SerializeAsAny[User]
    deputy: User | StoredUser


@dataclasses.dataclass
class Note:
    text: str
    author: str = dataclasses.field(metadata={"exclude": True})


class Summary(BaseModel, extra="allow"):
    @model_serializer
    def nothing(self):
        return dict.fromkeys(self.model_extra, MASK)


class Iban(str):
    @classmethod
    def __get_pydantic_core_schema__(cls, source, handler):
        return core_schema.str_schema(serialization=core_schema.plain_serializer_function_ser_schema(lambda _: MASK))


class Payee(BaseModel):
    iban: Iban


@pytest.mark.parametrize(
    "value",
    [
        Team(lead=ADA, others={"a": [ADA, None]}),
        RootModel[list[User]]([ADA]),
        OpenTeam(lead=ADA, deputy=ADA),
        Note("a", "b"),
        Summary(salary=1),
        Payee(iban="FR76"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_value_is_shown_as_its_class_would_write_it(value):
    def make():
        return value

    runner = Runner(make, store="memory")
    assert runner.run_sync(thread_id="t").output == value
    assert json.dumps(asyncio.run(Threads(runner.store).history("t")).output) == json.dumps(jsonable(value))
