"""Stored objects under a later version of their class, in format 2 and in format 1."""

import sys
from types import ModuleType

import pytest
from msgpack import ExtType

from ratoon import UnsupportedValue
from ratoon.values.classes.labels import find_class, remember
from ratoon.values.codec import decode, encode
from ratoon.values.fingerprint import brief, difference, fingerprint
from ratoon.values.packing import pack, unpack
from ratoon.values.sameness import same_value

IMPORTS = """
import enum
from dataclasses import dataclass, field
from typing import *
from uuid import UUID, uuid4
import pydantic
from pydantic import *
T = TypeVar("T")
"""
MODEL, PYDANTIC_DATACLASS = "class A(BaseModel):", "@pydantic.dataclasses.dataclass\nclass A:"
KINDS = [MODEL, PYDANTIC_DATACLASS, "@dataclass\nclass A:", "@dataclass(frozen=True, slots=True)\nclass A:"]
KINDS += ["class A(NamedTuple):", "class A(BaseModel, Generic[T]):"]
CENTS = "\n @field_validator('n')\n @classmethod\n def cents(cls, n): return n * 100"


@pytest.fixture
def deploy(monkeypatch):
    def load(source):
        monkeypatch.setitem(sys.modules, "shop", module := ModuleType("shop"))
        exec(IMPORTS + source, vars(module))
        return module

    return load


def in_format_1(value):
    def parts(items):
        return items[:2] if items and type(items[0]) is ExtType and items[0].code == 35 else items

    return pack(unpack(encode(value), ext_hook=lambda c, data: ExtType(c, data.split(b"\0")[0]), list_hook=parts))


@pytest.fixture(params=[encode, in_format_1])
def stored(request):
    return request.param


@pytest.mark.parametrize("kind", KINDS)
def test_a_changed_type_converts_and_a_new_field_gets_its_default(deploy, stored, kind):
    blob = stored([deploy(f"{kind} n: str").A(n="3")])
    new = deploy(f"{kind} n: int; note: str = 'none'")
    assert decode(blob) == [new.A(n=3)]
    assert same_value(blob, encode([new.A(n=3)]))
    assert not same_value(blob, encode([new.A(n=3, note="other")]))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ("n: str; rebate: int = 0", "off"),
        ("n: int; off: int; more: int = 0", "n"),
        ("n: str; off: int; new: int", "new"),
    ],
)
def test_a_dropped_unfit_or_missing_field_is_named(deploy, stored, kind, fields, name):
    blob = stored(deploy(f"{kind} n: str; off: int = 0").A(n="many", off=15))
    deploy(f"{kind} {fields}")
    with pytest.raises(UnsupportedValue, match=f"stored A .*'{name}'"):
        decode(blob)


@pytest.mark.parametrize("kind", [MODEL, PYDANTIC_DATACLASS])
def test_an_alias_carries_a_renamed_field_and_a_new_limit_is_checked(deploy, stored, kind):
    blob = stored(deploy(f"{kind} off: int").A(off=15))
    deploy(f"{kind} rebate: int = Field(0, validation_alias=AliasChoices('rebate', 'off'))")
    assert decode(blob).rebate == 15
    deploy(f"{kind} off: int = Field(lt=10)")
    with pytest.raises(UnsupportedValue, match=r"'off'.*less than 10"):
        decode(blob)


@pytest.mark.parametrize(
    "source",
    [
        MODEL + "\n n: int{}" + CENTS,
        PYDANTIC_DATACLASS + "\n n: int{}" + CENTS,
        MODEL + "\n n: Annotated[list[int], BeforeValidator(lambda n: [n + 1])]{}",
        "@dataclass\nclass A:\n n: int{}\n def __post_init__(self): self.n *= 100; self.seen = True",
    ],
)
@pytest.mark.parametrize("more", ["", "; note: str = ''"])
def test_a_validator_is_not_applied_twice_to_a_field_that_has_not_changed(deploy, stored, source, more):
    blob = stored(deploy(source.format("")).A(n=2))
    new = deploy(source.format(more))
    assert vars(decode(blob)) == vars(new.A(n=2))


@pytest.mark.parametrize("moved", ["data.pop('name')", "data['name']"])
def test_a_model_validator_can_move_an_old_field(deploy, stored, moved):
    blob = stored(deploy(f"{MODEL} name: str").A(name="Ada L"))
    hook = (
        f"@model_validator(mode='before')\n @classmethod\n def old(cls, data): data['first'] = {moved}[:3]; return data"
    )
    deploy(f"{MODEL}\n first: str = ''\n {hook}")
    assert decode(blob).first == "Ada"


def test_extras_are_kept_promoted_or_named(deploy, stored):
    blob = stored(deploy("class A(BaseModel, extra='allow'): n: int").A(n=1, size="2", tag="x"))
    deploy("class A(BaseModel, extra='allow'): n: int; size: int = 0")
    assert decode(blob).model_dump() == {"n": 1, "size": 2, "tag": "x"}
    deploy(f"{MODEL} n: int; size: int = 0")
    with pytest.raises(UnsupportedValue, match="'tag'"):
        decode(blob)


def test_nested_generic_and_root_models_convert(deploy, stored):
    source = "class R(RootModel[list[{}]]): pass\nclass P(BaseModel, Generic[T]): item: T; n: {}"
    old = deploy(source.format("str", "str"))
    blob = stored(old.P[old.R](item=old.R(["1"]), n="2"))
    deploy(source.format("int", "int"))
    assert decode(blob).model_dump() == {"item": [1], "n": 2}


def test_a_dict_that_becomes_a_model_loses_no_key(deploy, stored):
    blob = stored(deploy(f"{MODEL} to: dict").A(to={"city": "Lyon", "zip": 1}))
    deploy(f"class To(BaseModel): city: str\n{MODEL} to: To")
    with pytest.raises(UnsupportedValue, match=r"'to\.zip'"):
        decode(blob)


@pytest.mark.parametrize(
    ("kind", "more"),
    [
        (MODEL, "id: UUID = Field(default_factory=uuid4)"),
        (MODEL, "_id: UUID = PrivateAttr(default_factory=uuid4)"),
        (MODEL, "_id: int = 7"),
        ("@dataclass\nclass A:", "id: UUID = field(default_factory=uuid4)"),
    ],
)
def test_a_new_default_that_varies_changes_no_identity(deploy, stored, kind, more):
    blob = stored(deploy(f"{kind} n: int").A(n=1))
    new = deploy(f"{kind} n: int; {more}")
    assert getattr(decode(blob), more.partition(":")[0])
    assert same_value(blob, encode(new.A(n=1)))
    assert same_value(encode(decode(blob)), encode(decode(blob)))
    assert not same_value(blob, encode(new.A(n=2)))


def test_values_of_an_unchanged_class_that_differ_are_not_the_same(deploy):
    a = deploy(f"{MODEL} on: bool = False; tags: list = Field(default_factory=list)\n").A
    changed = a()
    changed.tags.append(1)
    assert not same_value(encode(a()), encode(a(on=False)))
    assert not same_value(encode(a()), encode(changed))


def test_another_spelling_of_the_same_annotations_is_the_same_shape(deploy):
    before = encode(deploy("@dataclass\nclass A: n: Optional[List[int]]; m: int").A([1], 2))
    after = encode(deploy("@dataclass\nclass A: n: 'None | list[int]'; m: int = 5").A([1], 2))
    assert before == after


@pytest.mark.parametrize("fields", ["{k: (int, 0)}", "{'n': (str, k)}"])
def test_classes_of_one_name_are_told_apart(deploy, fields):
    source = f"made = [create_model('Twin', **{fields}, __module__='shop') for k in 'ab']"
    made = deploy(source).made
    blob, names = encode([cls() for cls in made]), [remember(cls) for cls in made]
    assert [type(each) for each in decode(blob)] == [find_class(name) for name in names] == made


SECRETS = """
class A(BaseModel):
    ship_to: str = Field("Lyon", serialization_alias="shipTo")
    hash: str = Field("h4sh", exclude=True)
    maybe: str = Field("h4sh", exclude_if=bool)
    card: str = "h4sh"
    cards: list[Annotated[str, PlainSerializer(len)]] = ["h4sh"]
    key: SecretStr = SecretStr("h4sh")
    _own: str = "h4sh"
    @field_serializer("card")
    def masked(self, card): return card[-1:]
"""
SHOWN = {"shipTo": "Lyon", "card": "*" * 10, "cards": "*" * 10, "key": "*" * 10}


def test_a_reader_without_the_class_sees_what_the_class_allows(deploy):
    blob = encode(deploy(SECRETS).A()).replace(b"shop:", b"gone:")
    assert decode(blob, plain=True) == SHOWN
    with pytest.raises(UnsupportedValue, match="no such class"):
        decode(blob)


def test_a_loaded_class_hides_the_fields_of_format_1_too(deploy):
    assert decode(in_format_1(deploy(SECRETS).A()), plain=True) == SHOWN


def test_a_hidden_field_counts_as_a_change_but_is_in_no_message(deploy):
    a = deploy(SECRETS).A
    before, after = encode(a()), encode(a(hash="h4sh2"))
    assert fingerprint(before) != fingerprint(after)
    assert "hidden field" in difference("input", before, after)
    assert "h4sh" not in difference("input", before, after) + brief([a()])


@pytest.mark.parametrize(
    ("field", "given"),
    [
        ("n: int" + CENTS, 2),
        ("n: Annotated[list[str], BeforeValidator(lambda text: text.split())]", "a b"),
        ("n: Json[list[int]]", "[1]"),
        ("n: enum.Enum('Size', {'S': 's'})\n model_config = {'use_enum_values': True}", "s"),
    ],
)
def test_a_validated_field_keeps_its_value_when_another_field_changes(deploy, stored, field, given):
    blob = stored(deploy(f"{MODEL}\n off: str\n {field}").A(n=given, off="5"))
    new = deploy(f"{MODEL}\n rebate: int = Field(validation_alias='off')\n {field}")
    assert decode(blob) == new.A(n=given, off=5)
