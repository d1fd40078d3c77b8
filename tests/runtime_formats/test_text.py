"""The limits on JSON, against what the standard library parses."""

import json
from collections import Counter
from contextlib import suppress
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from weightcast.common import limits
from weightcast.common.errors import InputError
from weightcast.runtime_formats.text import parse_json

TRICKY = st.text('"\\[]{},é\nna/', max_size=6)
VALUES = st.recursive(
    st.none() | st.integers() | st.floats(allow_nan=False) | TRICKY,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(TRICKY, inner, max_size=4),
)


def values_by_level(value, level=1):
    if not isinstance(value, list | dict):
        return Counter()
    children = value.values() if isinstance(value, dict) else value
    counts = Counter({level: len(value)})
    for child in children:
        counts.update(values_by_level(child, level + 1))
    return counts


@given(st.lists(VALUES, min_size=1, max_size=4), st.sampled_from([None, 2]), st.integers(1, 2), st.booleans())
def test_json_is_read_up_to_each_limit(value, indent, tensor_level, ensure_ascii):
    data = json.dumps(value, indent=indent, ensure_ascii=ensure_ascii).encode()
    counts = values_by_level(value)
    tensor_level = min(tensor_level, len(counts))
    for limit, found, message in [
        ("JSON_DEPTH", len(counts), "nests deeper"),
        ("TENSORS", counts[tensor_level], "tensors, the limit"),
    ]:
        with mock.patch.object(limits, limit, found):
            assert parse_json(data, "file", tensor_level) == value
        with mock.patch.object(limits, limit, found - 1), pytest.raises(InputError, match=message):
            parse_json(data, "file", tensor_level)


def test_values_are_read_up_to_the_limit(monkeypatch):
    monkeypatch.setattr(limits, "JSON_VALUES", 4)
    assert parse_json(b'{"a": [1, 2], "b": 3}', "file") == {"a": [1, 2], "b": 3}
    with pytest.raises(InputError, match="over 4 values"):
        parse_json(b'{"a": [1, 2, 3], "b": 3}', "file")


@settings(max_examples=500)
@given(st.text('"\\[]{},a', max_size=30))
def test_any_text_gives_only_our_error(text):
    with suppress(InputError):
        parse_json(text.encode(), "file", tensor_level=1)
