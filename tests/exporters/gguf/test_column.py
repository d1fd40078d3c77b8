"""llama.cpp computes each cell of its column in the table of engines, and Ollama's refusals are the table's."""

import numpy as np
import pytest

import weightcast
from oracles import llama_cpp
from support.gguf_cases import for_llama_cpp
from support.kinds import CASES
from support.models import IDS
from weightcast.engines.forward import NumpySession
from weightcast.exporters.serving.cells import column

CELLS = {f"{cell.scheme} {cell.kinds[0]}": cell for cell in column("llama.cpp")}
CHANGES = {"gpt-oss": {"rope_scaling": {"rope_type": "default"}}}
"""llama.cpp rounds the ends of gpt-oss's YaRN, which the export warns of."""
MOST_ERROR = 0.05
"""For the median token. llama.cpp rounds activations to 8 bits, which may send a few tokens to other experts."""


def export_cell(cell, out):
    quant = None if cell.scheme == "floats" else cell.scheme
    source = for_llama_cpp(CASES[cell.kinds[0]], **CHANGES.get(cell.kinds[0], {}))
    return weightcast.export(source.path, out, "gguf", engine=cell.engine, quant=quant)


@pytest.mark.parametrize("cell", CELLS.values(), ids=CELLS)
def test_llama_cpp_computes_the_weights_that_the_file_holds(cell, tmp_path):
    assert cell.is_run
    export_cell(cell, tmp_path / "model.gguf")
    stored = weightcast.load(tmp_path / "model.gguf")
    assert cell.scheme in ("floats", next(iter(weightcast.inspect(stored).dtypes)))
    expected = NumpySession(stored).feed(IDS, all_logits=True)
    errors = (llama_cpp.logits(tmp_path / "model.gguf", IDS) - expected).std(axis=1) / expected.std()
    assert np.median(errors) < MOST_ERROR


@pytest.mark.parametrize("cell", [cell for cell in column("ollama") if cell.refusal])
def test_ollama_is_refused_in_the_words_of_the_table(cell, tmp_path):
    with pytest.raises(weightcast.UnsupportedError, match=cell.refusal):
        export_cell(cell, tmp_path / "model.gguf")
