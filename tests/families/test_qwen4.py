"""What Qwen 4 has that no other family does: a table in shards, a stored hash, and an end token in its arithmetic."""

import copy
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import weightcast
from oracles import llama_cpp_converter
from support.cases.hybrids import DELTA
from support.folders import assert_computes, edit_json, edit_tensors
from support.gguf_cases import for_llama_cpp
from support.models import IDS, MORE_CASES, reference_logits, tiny, with_random_weights
from support.quantized import config_of, tensors_in
from support.tools import converter_script
from support.with_vision import QWEN_TOWER
from weightcast.engines.forward import NumpySession

HASH = "model.layers.2.ple.ple_embedding"


@pytest.fixture
def source(tmp_path):
    weightcast.export(tiny("qwen4-exp").path, tmp_path / "source", "hf")
    return tmp_path / "source"


def test_the_stored_hash_counts_and_not_the_seed(source):
    edit_json(source / "config.json", seed=1)
    assert_computes(source, tiny("qwen4-exp").logits())


def test_heads_outside_the_table_are_refused(source):
    name = f"{HASH}.ngram_heads_offsets"
    edit_tensors(source / "model.safetensors", lambda tensors: tensors | {name: tensors[name] + 99})
    with pytest.raises(weightcast.InputError, match="do not lie within"):
        NumpySession(weightcast.load(source)).feed(IDS)


def test_a_table_in_fp8_has_one_scale_for_its_shards(source, tmp_path):
    module, table = copy.deepcopy(tiny("qwen4-exp").module), f"{HASH}.ngram_embedding"
    weight = module.get_parameter(f"{table}.weight")
    codes = (weight.data * 64).to(torch.float8_e4m3fn)
    weight.data = codes.float() / 64
    stored = {f"{table}.shard_{index}.weight": shard.clone() for index, shard in enumerate(codes.chunk(3))}
    stored[f"{table}.weight_scale"] = torch.tensor([1 / 64])
    edit_tensors(source / "model.safetensors", lambda tensors: tensors | stored)
    edit_json(source / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    assert_computes(source, reference_logits(module, IDS))
    weightcast.export(source, tmp_path / "out", "hf", quant="none", verify=True)
    assert_computes(tmp_path / "out", reference_logits(module, IDS))


def test_a_gguf_becomes_a_folder_whose_end_token_is_still_that_of_the_hash(tmp_path):
    model = for_llama_cpp("qwen4-exp")
    weightcast.export(model.path, tmp_path / "model.gguf", "gguf")
    weightcast.export(tmp_path / "model.gguf", tmp_path / "out", "hf", verify=True)
    module = AutoModelForCausalLM.from_pretrained(tmp_path / "out", attn_implementation="eager")
    assert module.config.eos_token_id == IDS[9] != module.generation_config.eos_token_id
    np.testing.assert_allclose(reference_logits(module, IDS), model.logits(), atol=1e-4)


def test_what_vllm_needs_in_floats_is_left_so_and_declared(tmp_path):
    weightcast.export(tiny("qwen4-exp").path, tmp_path, "hf", quant="fp8", engine="vllm", verify=True)
    rounded = {name.split(".")[-2] for name, each in tensors_in(tmp_path).items() if each.element_size() == 1}
    assert rounded == {"in_proj_qkv", "in_proj_z", "out_proj", "o_proj", "gate_proj", "up_proj", "down_proj"}
    assert f"{HASH}.ngram_embedding" in config_of(tmp_path)["quantization_config"]["ignore"]


@pytest.mark.parametrize("case", ["qwen4", "qwen4-exp", "qwen4-moe"])
def test_with_vision(case):
    text_type, text = json.loads(json.dumps(MORE_CASES[case]))
    tower = {key: value for key, value in QWEN_TOWER.items() if key != "deepstack_visual_indexes"}
    config = AutoConfig.for_model(text_type.removesuffix("_text"), text_config=text, vision_config=tower)
    model = with_random_weights(AutoModelForImageTextToText.from_config(config, attn_implementation="eager"), case)
    assert assert_computes(model.path, model.logits()).family == text_type


def test_a_file_of_llama_cpp_s_converter_is_read(tmp_path):
    """It joins the matrices that read one input. Another model_type keeps transformers from respelling keys."""
    model, out = for_llama_cpp("qwen4-exp"), tmp_path / "model.gguf"
    source = shutil.copytree(model.path, tmp_path / "qwen3.8")
    edit_json(source / "config.json", model_type="other", layer_types=DELTA["layer_types"], full_attention_interval=2)
    subprocess.run([sys.executable, llama_cpp_converter.__file__, converter_script(), source, out], check=True)
    assert out.exists(), out.with_suffix(".error").read_text()
    assert_computes(out, model.logits())
