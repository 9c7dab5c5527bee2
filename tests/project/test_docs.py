"""The docs are true: their code runs, their links lead somewhere, and the reference is complete."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

import ratoon

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
LANGUAGES = {"python", "sh", "bash", "console", "text", "json", "toml", "mermaid"}


def tokens(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def script_of(page):
    """The page's python blocks, each at its own line, so that a traceback's line numbers are the page's."""
    lines = []
    for token in tokens(page):
        if token.type == "fence" and token.info == "python":
            lines += [""] * (token.map[0] + 1 - len(lines)) + token.content.splitlines()
    return "\n".join(lines)


def anchors(page):
    parsed = tokens(page)
    headings = [parsed[at + 1].content for at, token in enumerate(parsed) if token.type == "heading_open"]
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    inline = [child for token in tokens(page) for child in token.children or ()]
    return [child.attrs.get("href") or child.attrs["src"] for child in inline if child.type in ("link_open", "image")]


def each_of(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.relative_to(ROOT).as_posix())


@each_of([page for page in PAGES if script_of(page)])
def test_the_python_blocks_of_a_page_run_in_order(page, tmp_path):
    script = tmp_path / "page.py"
    script.write_text(script_of(page), encoding="utf-8")
    environment = {key: value for key, value in os.environ.items() if not key.startswith(("RATOON_", "PYTHONOPTIMIZE"))}
    done = subprocess.run(
        [sys.executable, script], cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=60
    )
    assert (done.returncode, done.stderr) == (0, "")


@each_of(PAGES)
def test_no_block_escapes_being_run_by_a_missing_or_mistyped_language(page):
    blocks = [token for token in tokens(page) if token.type in ("fence", "code_block")]
    assert [(token.map[0] + 1, token.info) for token in blocks if token.info not in LANGUAGES] == []


@each_of([*PAGES, ROOT / "CHANGELOG.md"])
def test_relative_links_lead_to_a_file_and_a_heading(page):
    for link in links(page):
        if not re.match(r"\w+:", link):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            assert target.exists(), link
            assert not anchor or anchor in anchors(target), link


def test_the_readme_links_to_every_page():
    linked = {ROOT / link for link in links(ROOT / "README.md")}
    assert [page for page in ROOT.glob("docs/*.md") if page not in linked] == []


def test_the_reference_names_everything_public():
    text = (ROOT / "docs/reference.md").read_text(encoding="utf-8")
    members = [name for cls in (ratoon.Runner, ratoon.Context) for name in vars(cls) if not name.startswith("_")]
    assert [name for name in [*ratoon.__all__, *members] if not re.search(rf"`(await )?{name}[`(]", text)] == []
