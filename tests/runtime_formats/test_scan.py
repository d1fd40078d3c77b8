"""The walks that run before parsing, against the standard library's parsers."""

import io
import json
import pickle
import pickletools
from collections import Counter
from fractions import Fraction
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from weightcast.runtime_formats import scan

TRICKY = st.text('"\\[]{},é\n', max_size=6)
VALUES = st.recursive(
    st.none() | st.integers() | st.floats(allow_nan=False) | TRICKY,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(TRICKY, inner, max_size=4),
)


def values_by_level(value, level=1):
    if not isinstance(value, list | dict):
        return Counter()
    children = value.values() if isinstance(value, dict) else value
    return sum((values_by_level(child, level + 1) for child in children), Counter({level: max(1, len(value))}))


def test_the_walks_were_built():
    assert scan._native


@given(VALUES, st.sampled_from([None, 2]))
def test_json_is_counted_as_it_parses(value, indent):
    expected = values_by_level(value)
    text = json.dumps(value, indent=indent, ensure_ascii=False).encode()
    assert scan.json_levels(text) == [expected[level] for level in range(len(expected) + 1)]


@settings(max_examples=500)
@given(st.text('"\\[]{},a', max_size=30) | st.builds(lambda depth: "[" * depth, st.integers(60, 70)))
def test_c_and_python_agree_on_any_text(text):
    with mock.patch.object(scan, "_native", None):
        expected = scan.json_levels(text.encode())
    assert scan.json_levels(text.encode()) == expected


def depth(value):
    children = value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ()
    return max((1 + depth(child) for child in children), default=0)


PROTOCOLS = pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))


@PROTOCOLS
@given(value=VALUES, chunk=st.integers(400, 500))
def test_a_pickle_is_counted_as_pickletools_does(protocol, value, chunk):
    data = pickle.dumps([value, Fraction(1, 3), {b"a" * 300}, *range(250, 400), value], protocol)
    stream = io.BytesIO(b"before" + data + data)
    stream.seek(9)
    with mock.patch.object(scan, "_CHUNK_BYTES", chunk):
        assert scan.pickle_extent(stream, 6)[:2] == (len(list(pickletools.genops(data))), len(data))
    assert stream.tell() == 9


@PROTOCOLS
@given(value=VALUES, widths=st.lists(st.integers(0, 4), max_size=4))
def test_a_pickle_is_as_deep_as_its_value(protocol, value, widths):
    for width in widths:
        value = (*range(width), value)
    value = [value]
    assert scan.pickle_extent(io.BytesIO(pickle.dumps(value, protocol)), 0).depth == depth(value)


@settings(max_examples=500)
@given(st.binary(max_size=40) | st.lists(st.sampled_from(b"(]}Naestu01b\x85\x87"), max_size=60).map(bytes))
def test_any_bytes_have_no_more_steps_than_bytes(data):
    extent = scan.pickle_extent(io.BytesIO(data), 0)
    assert 0 <= extent.depth <= extent.steps <= len(data)


def test_a_failed_read_is_passed_on():
    stream = mock.Mock(**{"read.side_effect": [b"NN", OSError("gone")]})
    with pytest.raises(OSError, match="gone"):
        scan.pickle_extent(stream, 0)
