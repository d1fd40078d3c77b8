"""Every stored manifest is read, and written back byte for byte."""

import json
from pathlib import Path

import pytest

from weightcast.common.errors import InputError
from weightcast.common.fields import Fields
from weightcast.runtime_formats.manifest import parse_manifest

STABLE = Path(__file__).parents[1] / "stable"
STORED = sorted(STABLE.rglob("*weightcast.json"))


def stored_values():
    return json.loads(STORED[0].read_bytes())


@pytest.mark.parametrize("path", STORED, ids=lambda path: path.relative_to(STABLE).as_posix())
def test_a_stored_manifest_is_written_back_the_same(path):
    stored = path.read_text().encode()
    assert parse_manifest(Fields(json.loads(stored), "file")).to_bytes() == stored


def test_a_path_that_is_no_unicode_is_kept():
    values = stored_values()
    values["job"]["source"]["path"] = "./caf\udce9"
    assert json.loads(parse_manifest(Fields(values, "file")).to_bytes()) == values


def test_the_keys_of_a_later_release_are_ignored():
    later = stored_values()
    later["planted"] = later["job"]["planted"] = later["files"][0]["planted"] = "new"
    assert parse_manifest(Fields(later, "file")) == parse_manifest(Fields(stored_values(), "file"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 2}, "newer weightcast"),
        ({"job": None}, r"`null` - at `\$.job`"),
        ({"job": {"target": "hf", "options": 3}}, r"Expected `object`.*job\.options"),
        ({"files": [3]}, r"Expected `object`.*files\[0\]"),
        ({"files": [{"name": "a", "size": "big"}]}, r"Expected `int`.*files\[0\]\.size"),
    ],
)
def test_damage_is_named(change, message):
    with pytest.raises(InputError, match=message):
        parse_manifest(Fields(stored_values() | change, "file"))
