"""Files of version 2 of the extended .yalm keep running. Those in version-2-yalm/ are never written again.

Together they have every part, and int4. `logits.json` is what the numpy engine computed from each when it was stored.
"""

import json
from pathlib import Path

import numpy as np
import pytest

import weightcast
from weightcast.engines.forward import NumpySession
from weightcast.engines.native import NativeSession

STORED = Path(__file__).with_name("version-2-yalm")
REFERENCE = json.loads((STORED / "logits.json").read_text())


@pytest.mark.parametrize(("name", "tolerance"), [("attention", 1e-3), ("hybrid", 1e-3), ("recurrent", 0.2)])
def test_a_stored_file_gives_its_logits_in_both_engines(name, tolerance):
    path, ids, expected = STORED / f"{name}.yalm", REFERENCE["ids"], REFERENCE["last"][name]
    np.testing.assert_allclose(NumpySession(weightcast.load(path)).feed(ids)[0], expected, atol=1e-3)
    np.testing.assert_allclose(NativeSession(path).feed(ids)[0], expected, atol=tolerance)  # int4 rounds its inputs.
