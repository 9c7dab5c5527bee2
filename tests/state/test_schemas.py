"""A state_schema is obeyed whole, and an annotation drops nothing from state."""

from dataclasses import dataclass
from typing import TypedDict

import pytest
from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from ratoon import Event, JoinNode, Runner, UsageError, Workflow, node


def run(*steps, state=None, schema=None):
    return Runner(Workflow("w", [("START", *steps)], state_schema=schema), store="memory").run_sync(state=state).state


def writes(name="write", /, **values):
    return node(lambda: Event(state=values), name=name)


class After(BaseModel):
    paid: int = 100
    refund: int = 0
    note: str

    @model_validator(mode="after")
    def within(self):
        assert self.refund <= self.paid, "too much"
        assert self.note != "unset keys are skipped"
        return self


class Before(BaseModel):
    paid: int = 100
    refund: int = 0

    @model_validator(mode="before")
    @classmethod
    def within(cls, data):
        if data["refund"] > data["paid"]:
            raise ValueError("too much")
        return data


class WithInfo(BaseModel):
    paid: int = 100
    refund: int = 0

    @field_validator("refund")
    @classmethod
    def within(cls, refund, info):
        assert refund <= info.data["paid"], "too much"
        return refund


@dataclass
class PostInit:
    paid: int = 100
    refund: int = 0

    def __post_init__(self):
        assert self.refund <= self.paid, "too much"


@pytest.mark.parametrize("schema", [After, Before, WithInfo, PostInit])
def test_a_rule_over_several_keys_holds_at_the_start_after_a_node_and_at_a_merge(schema):
    for steps, state in [
        ([writes()], {"refund": 200}),
        ([writes(refund=200)], None),
        ([(writes("a", refund=80), writes("b", paid=50)), JoinNode("join")], None),
    ]:
        with pytest.raises(UsageError, match="too much"):
            run(*steps, state=state, schema=schema)
    assert run(writes(refund=200, paid=300), schema=schema) == {"paid": 300, "refund": 200}


def test_what_a_model_validator_changes_is_written():
    class Order(BaseModel):
        count: int = 0
        total: int = 0

        @model_validator(mode="after")
        def priced(self):
            self.total = self.count * 5
            return self

    assert run(writes(count=2), schema=Order) == {"count": 2, "total": 10}


def test_the_model_config_and_aliases_are_obeyed():
    class Form(BaseModel):
        model_config = ConfigDict(str_strip_whitespace=True, strict=True, extra="allow")
        user_name: str = Field("", alias="userName")
        age: int = 0

    assert run(writes(other=1), state={"userName": " Ada "}, schema=Form) == {"user_name": "Ada", "age": 0, "other": 1}
    assert run(writes(userName=" Bo "), schema=Form)["user_name"] == "Bo"
    with pytest.raises(UsageError):
        run(writes(age="3"), schema=Form)


class AsDict(TypedDict):
    visits: int


class AsModel(BaseModel):
    visits: int


@dataclass
class AsData:
    visits: int


def in_dict(user: AsDict):
    user["visits"] += 1


def in_model(user: AsModel):
    user.visits += 1


def assigned(user: AsData):
    return Event(state={"user": AsData(user.visits + 1)})


def dumped(user: AsModel):
    return Event(state={"user": user.model_dump() | {"visits": 2}})


@pytest.mark.parametrize("visit", [in_dict, in_model, assigned, dumped])
def test_a_narrow_parameter_drops_no_key(visit):
    assert run(visit, state={"user": {"visits": 1, "plan": "pro"}})["user"] == {"visits": 2, "plan": "pro"}


def test_narrow_items_keep_their_own_keys_when_a_list_is_edited():
    def edit(users: list[AsModel]):
        users.reverse()
        users[0].visits += 1

    users = [{"visits": 1, "plan": "free"}, {"visits": 5, "plan": "pro"}]
    assert run(edit, state={"users": users})["users"] == [{"visits": 6, "plan": "pro"}, users[0]]


def test_a_narrow_key_of_the_schema_drops_no_key():
    class State(TypedDict):
        user: AsDict

    assert run(writes(user={"visits": "1", "plan": "pro"}), schema=State) == {"user": {"visits": 1, "plan": "pro"}}
