"""transformers computes each cell of its column in the table of engines, and misreads those that are said to be so."""

import numpy as np
import pytest

import weightcast
from oracles import with_quantizers
from support.kinds import CASES, export_cell, model_of
from support.models import IDS
from weightcast.exporters.serving.cells import column

CELLS = {f"{cell.scheme} {cell.kinds[0]}": cell for cell in column("transformers")}
LOADED = {name: cell for name, cell in CELLS.items() if cell.layouts}
MOST_ERROR = {"fp8": 0.3, "fp8-static": 0.3, "nvfp4": 0.65, "nvfp4-wo": 0.15, "mxfp4": 0.15}
"""It rounds activations where the scheme does, and computes FP4 in bf16. A lost scale gives 0.85 or more."""


def error_of(folder, scheme, scratch):
    """Of transformers' logits for the folder, against those for its weights as we dequantise them."""
    weightcast.export(folder, scratch, "hf", quant="none", dtype="fp32")
    expected = with_quantizers.logits(scratch, IDS)
    found = with_quantizers.logits(folder, IDS, "bfloat16" if "fp4" in scheme else "float32")
    return np.sqrt(np.mean((found - expected) ** 2)) / expected.std()


@pytest.mark.parametrize("cell", LOADED.values(), ids=LOADED)
def test_transformers_computes_what_the_table_allows(cell, tmp_path):
    assert cell.is_run
    report = export_cell(cell, tmp_path / "out")
    assert "transformers" in report.usage[0]
    assert error_of(tmp_path / "out", cell.scheme, tmp_path / "floats") < MOST_ERROR.get(cell.scheme, 0.03)


@pytest.mark.parametrize("name", [name for name in CELLS if name not in LOADED])
def test_the_other_cells_are_refused(name, tmp_path):
    with pytest.raises(weightcast.UnsupportedError, match=CELLS[name].refusal):
        export_cell(CELLS[name], tmp_path, dry_run=True)


def test_it_would_misread_experts_in_nvfp4_so_by_default_they_get_a_layout_at_which_it_stops(tmp_path):
    source = model_of(CASES["experts"]).path
    weightcast.export(source, tmp_path / "vllm", "hf", quant="nvfp4-wo", engine="vllm")
    assert error_of(tmp_path / "vllm", "nvfp4-wo", tmp_path / "floats") > 0.8
    report = weightcast.export(source, tmp_path / "any", "hf", quant="nvfp4-wo", verify=True)
    assert report.usage[0].startswith("vllm serve")
    with pytest.raises(with_quantizers.RejectedError, match="mismatched"):
        with_quantizers.logits(tmp_path / "any", IDS)


def test_it_stops_at_the_blocks_of_experts_that_k_exaone_needs_in_tensorrt_llm(tmp_path):
    source = model_of("exaone-moe").path
    report = weightcast.export(source, tmp_path / "any", "hf", quant="fp8-block", verify=True)
    assert any("transformers does not load fp8-block" in note for note in report.notes)
    with pytest.raises(with_quantizers.RejectedError, match="conversion"):
        with_quantizers.logits(tmp_path / "any", IDS)
    weightcast.export(source, tmp_path / "own", "hf", quant="fp8-block", engine="transformers")
    assert error_of(tmp_path / "own", "fp8-block", tmp_path / "floats") < 0.03
