import asyncio
import os

import pydantic_ai
import pytest
from pydantic import BaseModel, Field
from pydantic_ai import BinaryContent, ImageUrl, ModelHTTPError

from ratoon import Agent, Runner
from ratoon.agents.content import as_content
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
        (BinaryContent(b"a,b", media_type="text/csv"), [BinaryContent(b"a,b", media_type="text/plain")]),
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


@pytest.mark.parametrize("agent", [Agent("desk", "Look."), pydantic_ai.Agent(name="desk")], ids=["ours", "theirs"])
def test_a_file_stays_in_the_conversation_and_is_stored_once(agent, tmp_path):
    scan = BinaryContent(os.urandom(300_000), media_type="application/pdf", identifier="scan")
    model, path = ScriptedModel(["Seen."] * 12), tmp_path / "store.db"

    async def say(given):
        async with Runner(agent, store=path, model=model) as runner:
            await runner.run(given, thread_id="t")
            return await runner.messages("t")

    said = [asyncio.run(say(given)) for given in [["Read this", scan, LINK], *["More"] * 11]][-1]
    assert model.requests[-1].messages[0].parts[0].content == ["Read this", scan, LINK]
    assert (said[0].content, said[0].files, said[0].files[0].identifier) == ("Read this", [scan, LINK], "scan")
    assert path.stat().st_size < 1.9 * len(scan.data)


def test_a_chat_does_not_read_its_files_again_for_each_turn(tmp_path, monkeypatch):
    async def main():
        async with Runner(Agent("desk"), store=tmp_path / "store.db", model=ScriptedModel(["Seen."] * 24)) as runner:
            read, large = [], type(runner.store).large
            for given in [BinaryContent(os.urandom(50_000), media_type="image/png"), *["More"] * 11]:
                await runner.run(given, thread_id="t")
            monkeypatch.setattr(
                type(runner.store), "large", lambda *given: read.append(found := large(*given)) or found
            )
            for _ in range(12):
                await runner.run("More", thread_id="t")
            return [value for found in read for value in found.values() if len(value) > 50_000]

    assert asyncio.run(main()) == []


def test_a_file_that_can_no_longer_be_sent_is_left_out_from_then_on():
    model = ScriptedModel(["A kettle.", ModelHTTPError(400, "m", "The link has expired."), "Red.", "Welcome."])
    runner = Runner(Agent("desk", "Look."), store="memory", model=model)
    for given in (["What is it?", LINK], "Which colour?", "Thanks"):
        runner.run_sync(given, thread_id="t")
    assert model.requests[-1].messages[0].parts[0].content == "What is it?\n[A file is left out here.]"


def test_two_files_of_one_name_inside_a_dict_are_both_sent():
    before, after = (BinaryContent(data, media_type="image/png", identifier="photo.png") for data in (b"1", b"2"))
    text, *parts = as_content({"before": before, "after": after})
    assert text == '{"before": "See file photo.png.", "after": "See file photo.png (2)."}'
    assert parts == ["This is file photo.png:", before, "This is file photo.png (2):", after]


@pytest.mark.parametrize("model", ["openai:small", "openai-chat:small"])
def test_openai_is_told_what_a_document_is_called(sdks, provider, model):
    provider.replies += ["Read.", "Yes."]
    runner = Runner(Agent("desk", model=model), store="memory")
    runner.run_sync(
        ["Read", BinaryContent(b"%PDF", media_type="application/pdf", identifier="bill.pdf")], thread_id="t"
    )
    runner.run_sync("Is it paid?", thread_id="t")
    assert [str(each.body).count("This is file bill.pdf:") for each in provider.requests] == [1, 1]
    assert asyncio.run(runner.messages("t"))[0].content == "Read"
