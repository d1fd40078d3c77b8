"""The stored manifest follows its schema, whatever the classes hold."""

import dataclasses
import json
from pathlib import Path

import pytest

from weightcast.common.errors import InputError
from weightcast.common.fields import Fields, text
from weightcast.runtime_formats.manifest import FILE_V1, INPUT_V1, JOB_V1, MANIFEST_V1, parse_manifest
from weightcast.runtime_formats.schema import Key, Schema

STORED = sorted((Path(__file__).parents[1] / "stable" / "version-1").glob("*/*weightcast.json"))


def stored_values():
    return json.loads(STORED[0].read_bytes())


def with_new_field(instance, value="new", **changes):
    planted = [("planted", str | None, value)]
    later = dataclasses.make_dataclass("Later", planted, bases=(type(instance),), frozen=True)
    return later(**vars(instance) | changes)


@pytest.mark.parametrize("path", STORED, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_a_stored_manifest_is_written_back_the_same_even_with_new_fields(path):
    stored = path.read_text().encode()
    manifest = parse_manifest(Fields(json.loads(stored), "file"))
    assert manifest.to_bytes() == stored
    job = with_new_field(manifest.job, source=with_new_field(manifest.job.source))
    files = tuple(map(with_new_field, manifest.files))
    assert with_new_field(manifest, job=job, files=files).to_bytes() == stored


@pytest.mark.parametrize("schema", [FILE_V1, INPUT_V1, JOB_V1, MANIFEST_V1], ids=lambda schema: schema.build.__name__)
def test_no_field_is_lost_for_want_of_a_key(schema):
    assert {key.name for key in schema.keys} == {field.name for field in dataclasses.fields(schema.build)}


@pytest.mark.parametrize(("value", "added"), [(None, {}), ("new", {"planted": "new"})])
def test_a_new_key_is_stored_only_off_its_default(value, added):
    stored = stored_values()["files"][0]
    record = with_new_field(FILE_V1.read(Fields(stored, "file")), value)
    later = Schema(type(record), [*FILE_V1.keys, Key("planted", text, None)])
    assert later.write(record) == stored | added
    assert later.read(Fields(stored | added, "file")) == record


def test_the_keys_of_a_later_release_are_ignored():
    later = stored_values()
    later["planted"] = later["job"]["planted"] = later["files"][0]["planted"] = "new"
    assert parse_manifest(Fields(later, "file")) == parse_manifest(Fields(stored_values(), "file"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 2}, "newer weightcast"),
        ({"job": None}, "gives no job.target"),
        ({"job": {"target": "hf", "options": 3}}, "job.options must be an object"),
        ({"files": [3]}, "files must be an object"),
        ({"files": [{"name": "a", "size": "big"}]}, "files.size must be a whole number"),
    ],
)
def test_damage_is_named(change, message):
    with pytest.raises(InputError, match=message):
        parse_manifest(Fields(stored_values() | change, "file"))
