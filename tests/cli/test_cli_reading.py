import datetime as dt
import re
from decimal import Decimal
from enum import Enum
from pathlib import Path
from typing import Any, Literal, TypedDict

import pytest
from pydantic import BaseModel

from ratoon import InvalidAnswer, Question, UsageError, Workflow, node
from ratoon.cli.parsing.files import input_text
from ratoon.cli.parsing.values import answer_value, input_value, state_values
from ratoon.values.answers import expectation
from ratoon.values.codec import decode


class Order(BaseModel):
    count: int


class Size(Enum):
    SMALL = "small"
    SEVEN = 7


def taking(hint):
    def first(node_input: hint): ...

    return Workflow("w", [("START", first)])


def asking(response_schema):
    return Question("q1", "w@1", "?", None, decode(expectation(response_schema, "w@1")[0]))


@pytest.mark.parametrize(
    ("hint", "text", "value"),
    [
        (Any, "007", "007"),
        (str, '"a"\n', '"a"\n'),
        (int | str, "7", "7"),
        (int, "007", 7),
        (int | None, "null", None),
        (bool, "no\n", False),
        (Decimal, "0.10000000000000000001", Decimal("0.10000000000000000001")),
        (Path, "123", Path("123")),
        (dt.date, "2024-02-01", dt.date(2024, 2, 1)),
        (Literal["1", "2"], "1", "1"),
        (list[int], "[1, 2]", [1, 2]),
        (Order, '{"count": 2}', Order(count=2)),
        (re.Pattern, "a+", "a+"),
    ],
)
def test_input_is_read_by_the_first_nodes_annotation(hint, text, value):
    read = input_value(taking(hint), text)
    assert (read, type(read)) == (value, type(value))


@pytest.mark.parametrize(
    ("hint", "text", "said"),
    [
        (int, "x", "no int"),
        (Order, '{"count": "x"}', "count"),
        (Order, "{count", "not valid JSON"),
        (int, None, "INPUT"),
    ],
)
def test_an_unfit_or_missing_input_says_why(hint, text, said):
    with pytest.raises(UsageError, match=said):
        input_value(taking(hint), text)


def test_state_is_read_by_the_schema_or_a_parameter_and_else_stays_text():
    class State(TypedDict):
        tags: list[str]

    def first(limit: int): ...

    workflow = Workflow("w", [("START", first)], state_schema=State)
    assert state_values(workflow, {"tags": '["a"]'}) == {"tags": ["a"]}
    assert state_values(node(first), {"limit": "007", "other": "007"}) == {"limit": 7, "other": "007"}


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (None, "007", "007"),
        (str, "true", "true"),
        (bool, "yes", True),
        (bool, "No", False),
        (bool | None, "null", None),
        (bool | int, "1", 1),
        (int, "007", 7),
        (float, "2", 2.0),
        (Size, "Small", "small"),
        (Size | None, "7", 7),
        (Literal["a", "A"], "A", "A"),
        (Order, '{"count": 2}', {"count": 2}),
        ({"required": ["a"]}, '{"a": 1}', {"a": 1}),
    ],
)
def test_an_answer_is_read_by_its_schema(schema, text, value):
    read = answer_value(asking(schema), text)
    assert (read, type(read)) == (value, type(value))


@pytest.mark.parametrize(("schema", "said"), [(bool, "yes or no"), (Size, "small or 7"), (Order, "object with count")])
def test_an_unfit_answer_says_what_to_type(schema, said):
    with pytest.raises(InvalidAnswer, match=said):
        answer_value(asking(schema), "perhaps")


def test_an_input_file_may_come_from_windows_but_must_be_utf8(tmp_path):
    (file := tmp_path / "in.txt").write_bytes("é\r\nb".encode("utf-8-sig"))
    assert input_text(None, str(file)) == "é\nb"
    file.write_bytes("é".encode("utf-16"))
    with pytest.raises(UsageError, match="Save it as UTF-8"):
        input_text(None, str(file))
