"""Files of the extended .yalm keep running. Those in version-1-yalm/ and version-2-yalm/ are never written again.

The first have every feature of version 1, and the second every part, and int4. `logits.json` is what the numpy engine
computed from each when it was stored.
"""

import json
from pathlib import Path

import numpy as np
import pytest

import weightcast
from weightcast.canonical.features import features_of
from weightcast.engines.forward import NumpySession
from weightcast.engines.native import NativeSession
from weightcast.readers.yalm import version1

FILES = [(1, "parallel", 1e-3), (1, "post", 1e-3), (1, "scaled", 1e-3)]
FILES += [(2, "attention", 1e-3), (2, "hybrid", 1e-3), (2, "recurrent", 0.2)]  # int4 rounds its inputs.


def folder_of(version):
    return Path(__file__).with_name(f"version-{version}-yalm")


@pytest.mark.parametrize(("version", "name", "tolerance"), FILES)
def test_a_stored_file_gives_its_logits_in_both_engines(version, name, tolerance):
    reference = json.loads((folder_of(version) / "logits.json").read_text())
    path, ids, expected = folder_of(version) / f"{name}.yalm", reference["ids"], reference["last"][name]
    np.testing.assert_allclose(NumpySession(weightcast.load(path)).feed(ids)[0], expected, atol=1e-3)
    np.testing.assert_allclose(NativeSession(path).feed(ids)[0], expected, atol=tolerance)


def test_the_files_of_version_1_verify_and_have_all_its_features():
    files = sorted(folder_of(1).glob("*.yalm"))
    assert [weightcast.verify(file).steps["checksums"].status for file in files] == ["passed"] * 3
    assert {name for file in files for name in features_of(weightcast.load(file).config)} == version1.FEATURES
