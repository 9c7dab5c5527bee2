import os

import pytest
from preloading import AGENTS

pytestmark = pytest.mark.preloaded(*AGENTS)

PNG = b"\x89PNG\r\n\x1a\n" + bytes(range(256))
SAME = "@node\ndef root_agent(node_input):\n    return node_input"
LOOKS = """
from pydantic_ai.messages import ModelResponse, TextPart
from pydantic_ai.models.function import FunctionModel
def look(messages, info):
    text, photo, notes, link = messages[-1].parts[-1].content
    seen = text, photo.identifier, photo.media_type, len(photo.data), notes.data, link.kind, link.url
    return ModelResponse([TextPart(repr(seen))])
desk = Agent("desk", "Look.", model=FunctionModel(look))
"""


def test_files_and_urls_reach_the_model_after_the_text(ratoon):
    ratoon.app(LOOKS)
    ratoon.env["HOME"] = str(ratoon.folder)
    (ratoon.folder / "my kettle #2.PNG").write_bytes(PNG)
    (ratoon.folder / "NOTES").write_text("café", "utf-8-sig")
    url = "https://shop.example/Receipt.PDF?v=1"
    attached = [f"--attach={each}" for each in ("~/my kettle #2.PNG", "NOTES;type=text/plain", url)]
    seen = "What?", "my kettle #2.PNG", "image/png", len(PNG), "café".encode(), "document-url", url
    assert ratoon("run", "app.py", "What?", *attached).stdout == f"{seen}\n"


def test_a_submitted_file_is_printed_as_its_name_type_and_size(ratoon):
    ratoon.app(SAME)
    (ratoon.folder / "a.png").write_bytes(PNG)
    ratoon("submit", "app.py", "--attach", "a.png", "--thread", "t")
    assert ratoon("resume", "app.py", "t").stdout == '[\n  "<a.png, image/png, 264 bytes>"\n]\n'
    [shown] = ratoon.json("run", "app.py", "--attach", "a.png")["output"]
    assert (shown["identifier"], shown["size"], "data" in shown) == ("a.png", 264, False)
    assert "<a.png, image/png, 264 bytes>" in ratoon("show", "t").stdout
    assert ratoon.json("show", "t")["root"]["input"] == [shown]
    for command in (["show", "t", "--all"], ["show", "t", "--json"], ["events", "t", "--json"]):
        assert "iVBOR" not in ratoon(*command).stdout


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("gone.png", "No such file"),
        (".", "Is a directory"),
        ("a.zip", "'application/zip'"),
        ("a", "no known type"),
        ("a.txt", "not UTF-8"),
        ("huge.png", "larger than 67,108,864 bytes"),
        ("ftp://shop.example/a.png", "not an http"),
    ],
)
def test_an_unfit_attachment_is_named_and_nothing_is_recorded(ratoon, path, cause):
    ratoon.app(SAME)
    for name in ("a.zip", "a", "a.txt", "huge.png"):
        (ratoon.folder / name).write_bytes(PNG)
    os.truncate(ratoon.folder / "huge.png", 2**26 + 1)
    error = ratoon("run", "app.py", "--attach", path, code=2).stderr
    assert f"--attach {path} " in error and cause in error
    assert not (ratoon.folder / ".ratoon").exists()


def test_a_first_node_that_takes_only_text_refuses_files(ratoon):
    ratoon.app("@node\ndef root_agent(node_input: str):\n    return node_input")
    (ratoon.folder / "a.png").write_bytes(PNG)
    assert "takes a str" in ratoon("submit", "app.py", "Hi", "--attach", "a.png", code=2).stderr
