"""Damaged safetensors and JSON files give our own error, and nothing else."""

import json

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given, settings
from hypothesis import strategies as st

from weightcast import InputError
from weightcast.common import limits
from weightcast.runtime_formats.safetensors import read_safetensors
from weightcast.runtime_formats.text import parse_json
from weightcast.storage.local import LocalLocation

ARRAYS = {"a": np.arange(12, dtype="f4").reshape(3, 4), "b": np.ones((0, 2), "i1"), "c": np.array(2.5, "f2")}
GOOD = safetensors.numpy.save(ARRAYS, {"key": "value"})
HEADER_END = 8 + int.from_bytes(GOOD[:8], "little")
JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.sampled_from(["F32", "F4", ""]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["dtype", "shape", "x"]), inner),
    max_leaves=5,
)


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    path = tmp_path_factory.mktemp("safetensors") / "model.safetensors"

    def load(data):
        path.write_bytes(data)
        return {name: tensor.numpy() for name, tensor in read_safetensors(LocalLocation(path)).tensors.items()}

    return load


def with_header(header):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + GOOD[HEADER_END:]


def test_reads_what_the_library_writes(load):
    np.testing.assert_equal(load(GOOD), ARRAYS)


def test_every_truncation_is_named(load):
    for length in range(len(GOOD)):
        with pytest.raises(InputError, match=r"model.safetensors is cut short"):
            load(GOOD[:length])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer.*git lfs pull"),
        (b"\n<!doctype html><html>Sign in</html>", "HTML"),
        (b"PK\x03\x04" + bytes(60), "does not start as a safetensors file"),
        (GOOD + b"\0", "1 bytes follow its last tensor"),
        ((limits.HEADER_BYTES + 1).to_bytes(8, "little") + b"{}", "header size .* above the limit"),
        (with_header({name: {"dtype": "U8", "shape": [50], "data_offsets": [0, 50]} for name in "xy"}), "y does not"),
    ],
)
def test_damage_is_named(load, data, message):
    with pytest.raises(InputError, match=message):
        load(data)


def test_the_tensor_count_is_limited(load, monkeypatch):
    monkeypatch.setattr(limits, "TENSORS", 2)
    with pytest.raises(InputError, match="lists over 2 tensors, the limit"):
        load(GOOD)


@settings(max_examples=400)
@given(st.data())
def test_fuzzed_headers_load_whole_or_are_refused(load, data):
    header = json.loads(GOOD[8:HEADER_END])
    holder = data.draw(st.sampled_from([header, *header.values()]))
    holder[data.draw(st.sampled_from(sorted(holder)))] = data.draw(JSON)
    fuzzed = bytearray(with_header(header))
    for position in data.draw(st.lists(st.integers(0, len(fuzzed) - 1), max_size=2)):
        fuzzed[position] = data.draw(st.integers(0, 255))
    try:
        assert sum(array.nbytes for array in load(fuzzed).values()) == len(GOOD) - HEADER_END
    except InputError as error:
        assert "model.safetensors" in str(error)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_json_in_any_unicode_encoding(encoding):
    assert parse_json('{\r\n"a": "é"\r\n}'.encode(encoding), "f") == {"a": "é"}


@pytest.mark.parametrize("depth", [limits.JSON_DEPTH + 1, 1_000_000])
def test_json_nesting_is_limited(depth):
    with pytest.raises(InputError, match="nests deeper"):
        parse_json(b"[" * depth + b"]" * depth, "f")
