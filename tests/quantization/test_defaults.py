"""What becomes of a quantised source when --quant does not say."""

import os
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import weightcast
from oracles import quantizers, with_quantizers
from oracles.quantizers import made
from support.folders import edit_json
from support.models import IDS, tiny
from support.quantized import BLOCKS, adapter_for, assert_same_bits, config_of, options_for, tensors_in

DOWN = "model.layers.0.mlp.down_proj"
RANKS = BLOCKS | {"head_dim": 64, "num_key_value_heads": 2}


def rounded(scheme, folder, target="hf", case="llama", **options):
    weightcast.export(tiny(case, dtype="bfloat16", **RANKS).path, folder, target, **options_for(scheme), **options)
    return folder


@pytest.mark.parametrize("name", ["bnb-nf4", "compressed-nvfp4", "fp8-blocks", "gptq", "awq"])
@pytest.mark.parametrize("has_family", [True, False])
def test_an_adapter_on_codes_gives_floats_with_all_of_its_change(name, has_family, tmp_path):
    source, base = shutil.copytree(made(name)[0], tmp_path / "source"), made(name)[1][f"{DOWN}.weight"]
    if not has_family:
        edit_json(source / "config.json", model_type="new_model", architectures=["NewForCausalLM"])
    (change,) = adapter_for(tmp_path / "lora", {DOWN: base.shape}).values()
    report = weightcast.export(source, tmp_path / "out", "hf", lora=tmp_path / "lora", verify=True)
    assert "requantised" not in report.warning_codes and "quantization_config" not in config_of(tmp_path / "out")
    written = tensors_in(tmp_path / "out")[f"{DOWN}.weight"].float()
    np.testing.assert_allclose(written, base + change, rtol=2**-7, atol=2e-3)


@pytest.mark.parametrize("model_type", ["llama", "new_model"])
def test_two_adapters_are_rounded_again_on_request(model_type, tmp_path):
    source, base = shutil.copytree(made("gptq")[0], tmp_path / "source"), made("gptq")[1]
    edit_json(source / "config.json", model_type=model_type)
    adapter_for(tmp_path / "lora", {DOWN: base[f"{DOWN}.weight"].shape})
    loras = [tmp_path / "lora", shutil.copytree(tmp_path / "lora", tmp_path / "other")]
    weightcast.export(source, tmp_path / "out", "hf", lora=loras, quant="keep", verify=True)
    assert tensors_in(tmp_path / "out").keys() == tensors_in(source).keys()


@pytest.mark.parametrize("layout", ["hf", "trtllm"])
@pytest.mark.parametrize("target", ["hf", "trtllm"])
def test_calibrated_codes_are_kept_between_layouts_unless_an_adapter_changes_them(layout, target, tmp_path):
    source = rounded("fp8-static", tmp_path / "source", layout, kv_cache="fp8")
    report = weightcast.export(source, tmp_path / "kept", target, verify=True)
    assert not report.warnings and report.options["quant"] == "keep"
    direct = rounded("fp8-static", tmp_path / "direct", target, kv_cache="fp8")
    (file,) = direct.glob("*.safetensors")
    kept, expected = load_file(tmp_path / "kept" / file.name), load_file(file)
    assert kept.keys() == expected.keys()
    names = [name for name in expected if not name.endswith(("k_scale", "v_scale"))]  # Ranks have one for both.
    assert_same_bits(*({name: each[name] for name in names} for each in (kept, expected)))
    adapter_for(tmp_path / "lora", {DOWN: (256, 512)})
    weightcast.export(source, tmp_path / "tuned", target, lora=tmp_path / "lora", verify=True)
    assert not (tmp_path / "tuned" / "hf_quant_config.json").exists()
    assert {tensor.element_size() for tensor in load_file(tmp_path / "tuned" / file.name).values()} == {2}


@pytest.mark.parametrize("quant", ["none", "fp8", "fp8-block"])
def test_the_side_file_of_another_scheme_is_left_behind(quant, tmp_path):
    weightcast.export(rounded("nvfp4", tmp_path / "source"), tmp_path / "out", "hf", quant=quant, verify=True)
    assert not (tmp_path / "out" / "hf_quant_config.json").exists()


def test_ranks_keep_integers_and_take_floats_where_they_have_no_layer(tmp_path):
    quantizers.awq(tiny(dtype="float16", **RANKS).path, tmp_path / "awq", group_size=64)
    weightcast.export(tmp_path / "awq", tmp_path / "kept", "trtllm", tp=2, verify=True)
    assert config_of(tmp_path / "kept")["quantization"]["quant_algo"] == "W4A16_AWQ"
    for name in ("fp8-blocks", "bnb-nf4", "gptq-act-order"):
        report = weightcast.export(made(name)[0], tmp_path / name, "trtllm", verify=True)
        assert "dequantised" in report.warning_codes
        assert config_of(tmp_path / name)["quantization"]["quant_algo"] is None


def train_qlora(base, folder, ids, steps):
    """Runs where bitsandbytes is installed. Saves the NF4 base and its adapter, and returns the loss of each."""
    import peft
    import transformers

    torch.manual_seed(0)
    nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = transformers.AutoModelForCausalLM.from_pretrained(base, quantization_config=nf4, device_map="cpu")
    model.save_pretrained(os.path.join(folder, "nf4"))
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear"))
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], lr=1e-3)
    batch, losses = torch.tensor([ids]), []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = model(input_ids=batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    model.save_pretrained(os.path.join(folder, "adapter"))
    return losses[0], losses[-1]


def test_a_qlora_says_what_its_adapter_taught_it(tmp_path):
    ids, base = list(IDS[:12]), str(tiny(dtype="bfloat16", **RANKS).path)
    before, after = with_quantizers.call("quantization.test_defaults", "train_qlora", base, str(tmp_path), ids, 30)
    assert after < 0.1 * before
    weightcast.export(tmp_path / "nf4", tmp_path / "out", "hf", lora=tmp_path / "adapter")
    logits = torch.tensor(with_quantizers.logits(tmp_path / "out", ids))
    assert logits.argmax(-1).tolist()[:-1] == ids[1:]
    assert torch.nn.functional.cross_entropy(logits[:-1], torch.tensor(ids[1:])) < 1.2 * after
