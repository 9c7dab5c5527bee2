"""What leaves as JSON follows its class's rules, and is the same value when it comes back."""

import dataclasses
import enum
import json
from collections import Counter, OrderedDict, defaultdict, deque
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from fractions import Fraction
from typing import Annotated, Any, Literal, NamedTuple
from zoneinfo import ZoneInfo

import jsonschema
import pydantic_ai
import pytest
from fastapi.testclient import TestClient
from pydantic import (
    AfterValidator,
    AliasPath,
    Base64Bytes,
    BaseModel,
    ConfigDict,
    Field,
    Json,
    RootModel,
    SecretStr,
    computed_field,
    field_serializer,
    model_validator,
)
from pydantic.alias_generators import to_camel

from ratoon import Agent, FunctionTool, Runner, UsageError, Workflow, node, register_type
from ratoon.cli.parsing.values import input_value
from ratoon.server import create_app
from ratoon.testing import ScriptedModel, ToolCall
from ratoon.values.conversion import Converter, Unfit
from ratoon.values.json.outward import jsonable


class Account(BaseModel):
    model_config = ConfigDict(extra="forbid", alias_generator=to_camel)
    owner_name: str
    pin: str = Field(exclude=True)
    card: str = Field(pattern=r"^\d+$")
    cents: int = Field(validation_alias="amount", serialization_alias="balance")

    @field_serializer("card", when_used="json")
    def masked(self, card):
        return "*" + card[-4:]

    @computed_field
    def euros(self) -> float:
        return self.cents / 100


def account() -> Account:
    return Account(ownerName="Ada", pin="p1n", card="0000111122223333", amount=250)


SHOWN = {"ownerName": "Ada", "card": "*3333", "balance": 250, "euros": 2.5}


@dataclasses.dataclass
class Badge:
    code: Annotated[str, Field(exclude=True)]
    holder: Any


@dataclasses.dataclass
class Box:
    held: Any


class Loose(BaseModel):
    held: Any


class Exact(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")
    at: datetime
    wait: timedelta
    price: Decimal
    pair: tuple[int, int]
    data: bytes
    count: int = Field(serialization_alias="n")
    deep: int = Field(0, validation_alias=AliasPath("inner", 0))

    @computed_field
    def double(self) -> int:
        return self.count * 2


def exact(data=b"text", zone=UTC):
    at, price = datetime(2027, 3, 7, tzinfo=zone), Decimal("1.10000000000000000001")
    return Exact(at=at, wait=timedelta(days=1, microseconds=1), price=price, pair=(1, 2), data=data, count=3, inner=[4])


class Login(BaseModel):
    user: str
    token: SecretStr


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = Field(9, serialization_alias="n")


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    tricks: int = Field(0, serialization_alias="n")


class Point(NamedTuple):
    x: int
    y: int


class Size(enum.Enum):
    SMALL = (1, 2)


class Word(str):
    def __str__(self):
        return "other"


register_type(Fraction, lambda f: (f.numerator, f.denominator), lambda pair: Fraction(*pair))


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        ({"a": [Box(account())]}, {"a": [{"held": SHOWN}]}),
        (Loose(held=[Badge("c0de", account())]), {"held": [{"holder": SHOWN}]}),
        (Loose(held=[Fraction(1, 2), SecretStr("s")]), {"held": ["1/2", "**********"]}),
        (Loose(held={frozenset([1]): b"\xff", 2: account()}), {"held": {"[1]": "/w==", "2": SHOWN}}),
        (RootModel[list[bytes]]([b"\xff"]), ["/w=="]),
        ([Fraction(1, 2), Point(1, 2), Size.SMALL, Word("w")], [[1, 2], [1, 2], [1, 2], "w"]),
        ([Counter("aa"), OrderedDict(a=1), defaultdict(list), deque([1])], [{"a": 2}, {"a": 1}, {}, [1]]),
        ({(1, 2): float("nan"), None: "\ud800", 1: 2**14000}, {"[1, 2]": "nan", "null": "\ud800", "1": hex(2**14000)}),
        ([timedelta(seconds=90), b"ab", ZoneInfo("Europe/Paris")], ["PT1M30S", "ab", "Europe/Paris"]),
    ],
    ids=range(9),
)
def test_a_value_is_written_by_the_rules_of_each_class_in_it(value, shown):
    assert jsonable(value) == shown


def test_numpy_values_are_written_as_numbers_and_lists():
    np = pytest.importorskip("numpy")
    values = [np.int8(1), np.bool_(True), np.array([[0.5, np.nan]]), np.datetime64("2027-03-07"), np.float64(2)]
    assert json.dumps(jsonable(values)) == '[1, true, [[0.5, "nan"]], "2027-03-07", 2.0]'
    assert jsonable(Loose(held=np.arange(2))) == {"held": [0, 1]}


def test_a_model_sees_only_what_the_class_allows_in_prompts_placeholders_and_tool_results():
    model = ScriptedModel([ToolCall("account", {}), "Done."])
    agent = Agent("desk", "{mine}", tools=[account], model=model)
    Runner(agent, store="memory").run_sync([account()], state={"mine": account()})
    first, second = model.requests
    assert list(map(json.loads, (first.instruction, first.prompt, second.prompt))) == [SHOWN, [SHOWN], SHOWN]


def test_a_wrapped_agents_tool_result_follows_the_class_too():
    def badges() -> Any:
        return {"all": [Badge("c0de", account())]}

    model = ScriptedModel([ToolCall("badges", {}), "Done."])
    Runner(pydantic_ai.Agent(model, name="theirs", tools=[badges]), store="memory").run_sync("Go")
    assert json.loads(model.requests[1].prompt) == {"all": [{"holder": SHOWN}]}


def test_a_model_can_pass_on_or_give_back_what_it_was_shown():
    got = []

    def keep(value: Exact):
        got.append(value)

    model = ScriptedModel([ToolCall("keep", {"value": jsonable(exact())}), {"n": 3}])
    result = Runner(Agent("desk", "Help.", tools=[keep], output_schema=Cat, model=model), store="memory").run_sync("Go")
    assert (got, result.output) == ([exact()], Cat(lives=3))


def test_a_scripted_object_arrives_whole_and_so_does_a_tools_input():
    def check(pin: str, card: str, cents: int, owner_name: str):
        return pin, card

    agent = Agent("desk", "Help.", output_schema=Account, model=ScriptedModel([account()]))
    runner = Runner(Workflow("w", [("START", agent, FunctionTool(check, True))]), store="memory")
    [question] = runner.run_sync("Go", thread_id="t").questions
    assert question.payload == SHOWN
    assert runner.resume_sync("t", {question.id: True}).output == ("p1n", "0000111122223333")


def serving(*nodes, **options):
    app = create_app(Workflow("w", [("START", *nodes)]), store="memory", token="secret", **options)
    return TestClient(app, headers={"Authorization": "Bearer secret"})


def test_every_route_shows_a_value_by_its_class():
    @node(rerun_on_resume=True)
    async def review(ctx, node_input):
        ctx.state["seen"] = node_input
        await ctx.ask("Fine?", payload=node_input)

    with serving(account, review) as client:
        paused = client.post("/api/threads?wait=10", json={"thread_id": "t"})
        call = client.get("/api/threads/t/calls").json()["calls"][1]["id"]
        paths = ["inbox", "threads/t", "threads/t/history", f"threads/t/calls/{call}", "threads/t/events"]
        for text in [paused.text, *(client.get(f"/api/{path}").text for path in paths)]:
            assert json.dumps(SHOWN).replace(" ", "") in text.replace(" ", "")
            assert "p1n" not in text and "00001111" not in text


def test_a_serializer_that_raises_hides_its_own_value_and_no_more():
    class Broken(BaseModel):
        pin: str

        @field_serializer("pin")
        def masked(self, pin):
            raise ValueError(pin)

    def make():
        return Broken(pin="p1n")

    with serving(make) as client:
        result = client.post("/api/threads?wait=10", json={}).json()
    assert result["status"] == "completed" and "Broken cannot be written" in result["output"]
    assert "p1n" not in result["output"]


def sent_back(payload, response_schema, edit=lambda shown: shown):
    got = []

    @node(rerun_on_resume=True)
    async def review(ctx):
        got.append(await ctx.ask("Edit it?", payload=payload, response_schema=response_schema))

    with serving(review) as client:
        [question] = client.post("/api/threads?wait=10", json={"thread_id": "t"}).json()["questions"]
        jsonschema.validate(question["payload"], question["schema"])
        answers = {"answers": {question["id"]: edit(question["payload"])}}
        done = client.post("/api/threads/t/answers?wait=10", json=answers)
    return got[0] if got else done.json()


class Settings(BaseModel):
    model_config = ConfigDict(extra="allow", ser_json_timedelta="float")
    wait: timedelta
    parsed: Json[list[int]]
    level: int = Field(exclude_if=lambda level: level == 1)


class Kitten(Cat):
    pass


ROUND_TRIPS = [
    (Settings(wait=1.5, parsed="[1]", level=1), Settings),
    (Kitten(lives=2), Cat),
    (SecretStr("s"), SecretStr),
    ({"key": SecretStr("s")}, dict[str, SecretStr]),
    (account(), Account),
    ({"a": [account()]}, dict[str, list[Account]]),
    ([account()], Annotated[list[Account], Field(min_length=1)]),
    (exact(b"\xff", ZoneInfo("Europe/Paris")), Exact),
    (Badge("c0de", 1), Badge),
    ([Dog(tricks=2), Cat()], list[Cat | Dog]),
    (b"\xff", bytes),
    (timedelta(days=400, microseconds=1), timedelta),
    (Decimal("1.10"), Decimal),
    (Point(1, 2), Point),
]


@pytest.mark.parametrize(("payload", "hint"), ROUND_TRIPS, ids=range(len(ROUND_TRIPS)))
def test_a_payload_fits_its_schema_and_comes_back_the_same(payload, hint):
    assert sent_back(payload, hint) == payload


def test_an_edited_payload_keeps_what_was_hidden_unless_that_is_replaced():
    assert sent_back(account(), Account, lambda shown: shown | {"balance": 1}) == account().model_copy(
        update={"cents": 1}
    )
    changed = sent_back(account(), Account, lambda shown: shown | {"card": "42", "pin": "new", "amount": 7})
    assert (changed.card, changed.pin, changed.cents) == ("42", "new", 7)
    old = exact(b"\xff", ZoneInfo("Europe/Paris"))
    new = sent_back(old, Exact, lambda shown: shown | {"wait": "PT1S"})
    assert new == old.model_copy(update={"wait": timedelta(seconds=1)}) and new.at.tzinfo == old.at.tzinfo
    assert sent_back(old, Exact, lambda shown: shown | {"n": "5"})["error"] == "InvalidAnswer"


def test_an_edit_runs_the_models_validators_but_changes_no_other_field_twice():
    class Line(BaseModel):
        count: int
        total: int = 0
        digest: Annotated[str, AfterValidator(lambda text: f"#{text}")]
        data: Base64Bytes

        @model_validator(mode="after")
        def add_up(self):
            self.total = self.count * 3
            return self

    old = Line(count=1, digest="a", data=b"/w==")
    new = Converter(Line).returned(jsonable(old) | {"count": 2}, old)
    assert (new.total, new.digest, new.data) == (6, "#a", b"\xff")


def test_an_item_that_is_moved_and_edited_keeps_its_own_secret_and_a_doubtful_one_is_refused():
    class Named(Login):
        note: str = ""

    old = [Named(user=name, token=name * 2) for name in "abc"]
    a, _, c = jsonable(old)
    new = Converter(list[Named]).returned([c | {"note": "x"}, a], old)
    assert [each.token.get_secret_value() for each in new] == ["cc", "aa"]
    with pytest.raises(Unfit, match=r"0\.token is the mask of a secret"):
        Converter(list[Named]).returned([a | {"user": "z"}], old)


def test_a_secret_goes_through_the_store_a_question_and_a_restart_and_is_never_shown(tmp_path):
    def load():
        return Login(user="a", token="t0ken")

    @node(rerun_on_resume=True)
    async def review(ctx, node_input):
        kept = await ctx.ask("Edit it?", payload=node_input, response_schema=Login)
        replaced = await ctx.ask("Again?", payload=kept, response_schema=Login)
        return [kept == Login(user="b", token="t0ken"), replaced == Login(user="b", token="new")]

    def posted(path, body):
        app = create_app(Workflow("w", [("START", load, review)]), store=tmp_path / "s.db", token="secret")
        with TestClient(app, headers={"Authorization": "Bearer secret"}) as client:
            reply = client.post(f"/api/threads{path}?wait=10", json=body)
            assert "t0ken" not in reply.text + client.get("/api/threads/t/history").text
        return reply.json()

    result = posted("", {"thread_id": "t"})
    for edit in ({"user": "b"}, {"token": "new"}):
        [question] = result["questions"]
        result = posted("/t/answers", {"answers": {question["id"]: question["payload"] | edit}})
    assert result["output"] == [True, True]


def test_a_mask_never_becomes_the_secret():
    with pytest.raises(Unfit, match="token is the mask of a secret"):
        Converter(Login)(jsonable(Login(user="a", token="s")))
    old = {"user": "a", "token": SecretStr("s")}
    settings = Settings(wait=1, parsed="[1]", level=1, key=SecretStr("s"))
    edited = Converter(Settings).returned(jsonable(settings) | {"parsed": [2]}, settings)
    assert edited == settings.model_copy(update={"parsed": [2]})
    assert Converter(Any).returned(jsonable(old) | {"user": "b"}, old) == old | {"user": "b"}


def test_an_output_is_the_same_value_as_an_input_over_http_and_on_the_command_line():
    def take(node_input: Exact):
        return node_input == exact()

    with serving(take) as client:
        assert client.post("/api/threads?wait=10", json={"input": jsonable(exact())}).json()["output"] is True
    assert input_value(node(take), json.dumps(jsonable(exact()))) == exact()


def test_a_front_ends_edit_of_state_keeps_what_it_was_not_shown():
    def chat(ctx, node_input):
        mine = ctx.state.setdefault("mine", account())
        return f"{mine.pin == 'p1n'} {mine.card[:2]} {mine.cents}"

    with serving(chat, client_state=["mine"]) as client:
        for run, state in enumerate([{}, {"mine": SHOWN | {"balance": 1}}]):
            messages = [{"id": "m", "role": "user", "content": "Hi"}]
            body = {"threadId": "t", "runId": str(run), "state": state, "messages": messages}
            text = client.post("/api/agui", json=body | {"tools": [], "context": [], "forwardedProps": {}}).text
    assert "True 00 1" in text and "p1n" not in text and "*3333" in text


def test_an_error_about_an_unfit_value_quotes_nothing_hidden():
    def count(node_input: int):
        pass

    with pytest.raises(UsageError, match="Account") as failed:
        Runner(Workflow("w", [("START", account, count)]), store="memory").run_sync()
    assert "p1n" not in str(failed.value) and "00001111" not in str(failed.value)
    for hint, value in [(int, [account()]), (Account, {"pin": "p1n"}), (Login, {"token": "p1n"})]:
        with pytest.raises(Unfit) as unfit:
            Converter(hint)(value)
        assert "p1n" not in str(unfit.value)


class Wallet(BaseModel):
    pin: str = Field("", exclude=True)
    card: str = ""
    cents: int = Field(0, serialization_alias="balance")

    @field_serializer("card")
    def masked(self, card):
        return "*" + card[-4:]

    @computed_field
    def euros(self) -> float:
        return self.cents / 100


def test_the_rules_of_a_state_schema_hold_for_its_keys_on_the_way_out_and_back():
    def fill(ctx, card: str, cents: int):
        if not card:
            ctx.state.update(pin="p1n", card="0000111122223333", cents=250)
        return [len(card), cents]

    app = create_app(Workflow("w", [("START", fill)], state_schema=Wallet), store="memory", token="secret")
    with TestClient(app, headers={"Authorization": "Bearer secret"}) as client:
        state = client.post("/api/threads?wait=10", json={"thread_id": "t"}).json()["state"]
        assert state == {"card": "*3333", "balance": 250, "euros": 2.5}
        for text in (client.get(f"/api/threads/t/{path}").text for path in ("history", "events")):
            assert "*3333" in text and "p1n" not in text and "00001111" not in text
        again = client.post("/api/threads?wait=10", json={"thread_id": "t", "state": state | {"balance": 1}})
    assert again.json()["output"] == [16, 1]
