"""The two recipes of docs/internals/quantization.md: a scheme is one entry, and a block type a grid and a packing."""

import subprocess
import sys
from dataclasses import replace

import gguf
import numpy as np

from oracles import with_quantizers
from support.models import tiny
from weightcast.quantization.algorithms.search import search
from weightcast.quantization.grid import Codes, Grid
from weightcast.quantization.packing import ggml
from weightcast.quantization.packing.ggml import Blocks, BlockType, plane, whole
from weightcast.tensors.compose import from_array
from weightcast.tensors.dtypes import F16, F32, I8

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


def test_a_grid_and_a_packing_give_a_block_type_that_is_rounded_to_and_read(monkeypatch):
    """It has the bytes of Q5_0, so that the gguf package can judge it, under a name that no table knows."""
    grid = Grid(Codes(I8, 5), columns=32, scales=F16, signed_scales=True)
    kind = BlockType("NEW", 6, grid, whole("scales", 2), plane("codes", 32, 1, 1, shift=4), plane("codes", 32, 4, 16))
    monkeypatch.setitem(ggml.BY_GRID, grid, kind)
    monkeypatch.setitem(ggml._BY_NUMBER, kind.number, kind)
    weights = np.random.default_rng(0).normal(size=(8, 64)).astype(F32)
    blocks = Blocks(search(from_array(weights), grid))
    values = gguf.dequantize(blocks.numpy(), gguf.GGMLQuantizationType.Q5_0)
    assert 0 < np.linalg.norm(values - weights) < 0.05 * np.linalg.norm(weights)
    read = ggml.from_blocks(blocks, kind.number)
    assert read.scheme.name == "new"
    np.testing.assert_array_equal(replace(read).numpy(), values)  # The copy goes by the grid, and not by a kernel.
