"""A draft layer stays in floats in a quantised folder, and TensorRT-LLM's PyTorch backend must load it so."""

import pytest

import weightcast
from oracles import trtllm_source
from support.drafts import add_draft
from support.pytorch_backend import in_blocks
from support.quantized import config_of, options_for

pytestmark = trtllm_source.needs_source()


@pytest.mark.parametrize("scheme", ["none", "fp8-block", "fp8-static", "nvfp4"])
@pytest.mark.parametrize("case", ["deepseek-v3", "glm4-moe"])
def test_the_loader_fills_a_draft_layer_of_floats(case, scheme, tmp_path):
    weightcast.export(add_draft(in_blocks(case), case), tmp_path, "hf", engine="trtllm", **options_for(scheme))
    prefix = f"model.layers.{config_of(tmp_path)['num_hidden_layers']}."
    sizes = trtllm_source.call("pytorch_backend", "draft_parameters", str(tmp_path), prefix)
    assert f"{prefix}eh_proj.weight" in sizes
    assert not [name for name, size in sizes.items() if size == 1]


def test_the_loader_needs_the_draft_layer_among_the_exclusions(tmp_path):
    source = add_draft(in_blocks("glm4-moe"), "glm4-moe")
    weightcast.export(source, tmp_path, "hf", engine="trtllm", **options_for("nvfp4"))
    prefix = f"model.layers.{config_of(tmp_path)['num_hidden_layers']}"
    for file in tmp_path.glob("*config.json"):
        file.write_text(file.read_text().replace(prefix, "elsewhere"))
    with pytest.raises(trtllm_source.RejectedError):
        trtllm_source.call("pytorch_backend", "draft_parameters", str(tmp_path), f"{prefix}.")
