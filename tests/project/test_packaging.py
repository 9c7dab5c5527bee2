"""The wheel holds the files that are not Python, which an editable install would never miss."""

import subprocess
import sys
from pathlib import Path
from zipfile import ZipFile

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    """The wheel's files, by name."""
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=ROOT, check=True)
    (built,) = folder.glob("*.whl")
    with ZipFile(built) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def metadata(wheel, name):
    (content,) = (content for path, content in wheel.items() if path.endswith(f".dist-info/{name}"))
    return content.decode()


def test_the_wheel_is_marked_as_typed(wheel):
    assert "ratoon/py.typed" in wheel


def test_the_wheel_has_the_licence(wheel):
    assert "Apache License" in metadata(wheel, "licenses/LICENSE")
    assert "License-Expression: Apache-2.0" in metadata(wheel, "METADATA")


def test_the_wheel_has_every_sql_file(wheel):
    source = {path.relative_to(ROOT / "src").as_posix() for path in ROOT.glob("src/ratoon/**/*.sql")}
    assert source
    assert source <= wheel.keys()


def test_the_wheel_offers_the_command_and_the_all_extra(wheel):
    assert "ratoon = ratoon.cli:main" in metadata(wheel, "entry_points.txt")
    assert "Provides-Extra: all" in metadata(wheel, "METADATA")
