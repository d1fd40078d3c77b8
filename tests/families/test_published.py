"""Configs and weights as their makers publish them."""

import copy
import json
import math

import numpy as np
import pytest
import torch
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import weightcast
from support.folders import assert_computes, copied, edit_json, edit_tensors
from support.models import IDS, reference_logits, tiny
from support.published import write_configs
from weightcast.common.fields import Fields
from weightcast.engines.forward import NumpySession
from weightcast.families import family_for


@pytest.mark.parametrize(
    "name",
    [
        *("Qwen3.5-27B", "Qwen3.5-35B-A3B", "Qwen3.6-27B-NVFP4", "Gemma-4-26B-A4B", "Llama-4-Scout", "gpt-oss-20b"),
        *("DeepSeek-V3", "Nemotron-3-Nano-30B-A3B"),
    ],
)
def test_a_config_implies_as_many_values_as_transformers_allocates(name, tmp_path):
    write_configs(name, tmp_path)
    fields = Fields(json.loads((tmp_path / "config.json").read_text()), name)
    family = family_for(fields)
    config = family.read_config(fields)
    with torch.device("meta"):
        module = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path).get_text_config())
    distinct = {id(tensor): tensor.numel() for tensor in module.state_dict(keep_vars=True).values()}
    assert sum(map(math.prod, config.shapes().values())) == sum(distinct.values())
    assert family.write_config(config)["model_type"] == module.config.model_type


@pytest.mark.parametrize("hub_id", ["EleutherAI/pythia-70m", "ibm-granite/granite-4.0-350m"])
def test_a_real_model_gives_the_logits_of_transformers(hub_id):
    folder = snapshot_download(hub_id, allow_patterns=["*.json", "*.safetensors", "*.txt", "*.jinja"])
    ids = AutoTokenizer.from_pretrained(folder)("The capital of France is Paris, and that of Italy is").input_ids
    expected = reference_logits(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32), ids)
    logits = NumpySession(weightcast.load(folder)).feed(ids, all_logits=True)
    np.testing.assert_allclose(logits, expected, atol=1e-4 * np.abs(expected).max())
    assert (logits.argmax(axis=1) == expected.argmax(axis=1)).all()


def test_gpt_oss_with_its_experts_in_mxfp4(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    source = copied(tmp_path, "gpt-oss", intermediate_size=96)
    module, generator = copy.deepcopy(tiny("gpt-oss", intermediate_size=96).module), torch.Generator().manual_seed(0)

    def pack(tensors):
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, inputs, outputs = tensors.pop(name).shape
            shape = (experts, outputs, inputs // 32)
            blocks = tensors[f"{name}_blocks"] = torch.randint(256, (*shape, 16), generator=generator).byte()
            scales = tensors[f"{name}_scales"] = torch.randint(120, 123, shape, generator=generator).byte()
            module.get_parameter(name).data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)

    edit_tensors(source / "model.safetensors", pack)
    edit_json(source / "config.json", quantization_config={"quant_method": "mxfp4"})
    assert_computes(source, reference_logits(module, IDS))
