"""A weight-only scheme on an existing grid is one entry in the table, as docs/internals/quantization.md says."""

import subprocess
import sys

import numpy as np

from oracles import with_quantizers
from support.models import tiny

WITH_MORE_SCHEMES = """
import sys
from weightcast.quantization.schemes import *

for scheme in (
    Scheme("fp8-weights", FP8_ROWS, targets=("hf",)),
    Scheme("int8-groups", Grid(INT8, columns=16), targets=("hf",)),
):
    SCHEMES[scheme.name] = scheme

source, folder, *names = sys.argv[1:]

from weightcast.exporters.serving import table

table.ROWS += (table.Row("transformers", names, [table.COMPRESSED]),)

from weightcast.cli import main

sys.exit(any(main(["export", "hf", source, f"{folder}/{name}", "--quant", name, "--verify"]) for name in names))
"""


def test_one_entry_gives_a_flag_and_a_folder_that_transformers_reads(tmp_path):
    source, ids, names = tiny(dtype="bfloat16").path, list(range(3, 40)), ["fp8-weights", "int8-groups"]
    subprocess.run([sys.executable, "-c", WITH_MORE_SCHEMES, source, tmp_path, *names], check=True)
    expected = with_quantizers.logits(source, ids)
    for name in names:
        error = np.linalg.norm(with_quantizers.logits(tmp_path / name, ids) - expected) / np.linalg.norm(expected)
        assert 0.001 < error < 0.15, name
