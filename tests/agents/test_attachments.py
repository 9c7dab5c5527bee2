import pydantic_ai
import pytest
from pydantic import BaseModel, Field
from pydantic_ai import BinaryContent, ImageUrl

from ratoon import Agent, Runner
from ratoon.testing import ScriptedModel

PHOTO = BinaryContent(b"\x89PNG\r\n\x1a\n" + bytes(range(256)), media_type="image/png")
LINK = ImageUrl("https://example.com/kettle.png")


class Claim(BaseModel):
    photo: BinaryContent
    passport: BinaryContent = Field(exclude=True)


def sent(agent, given):
    model = ScriptedModel(["Seen."])
    Runner(agent, store="memory", model=model).run_sync(given)
    return model.requests[0].messages[-1].parts[-1].content


@pytest.mark.parametrize("agent", [Agent("desk", "Look."), pydantic_ai.Agent(name="desk")], ids=["ours", "theirs"])
@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (PHOTO, [PHOTO]),
        (["Broken?", PHOTO, "", LINK, {"order": 7}], ["Broken?", PHOTO, LINK, '{"order": 7}']),
        (["a", "b"], '["a", "b"]'),
        ("caf\udce9", "caf\ufffd"),
    ],
)
def test_files_in_an_input_reach_the_model_as_files(agent, given, expected):
    assert sent(agent, given) == expected


@pytest.mark.parametrize(
    "given", [{"photo": PHOTO}, Claim(photo=PHOTO, passport=BinaryContent(b"secret", media_type="image/png"))]
)
def test_a_file_inside_a_value_follows_its_text_unless_its_class_hides_it(given):
    text, _, photo = sent(Agent("desk", "Look."), given)
    assert (text, photo.data) == (f'{{"photo": "See file {PHOTO.identifier}."}}', PHOTO.data)
