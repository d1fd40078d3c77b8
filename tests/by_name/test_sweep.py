"""Every causal language model class of the installed transformers, and vision wrappers, through `export hf`.

A seeded sample runs by default. WEIGHTCAST_SWEEP=all runs every class, and WEIGHTCAST_SWEEP=a,b those model types.
"""

import json
import os
import random

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file

import weightcast
from support.any_class import CAUSAL, WRAPPERS, CannotShrinkError, logits, quiet, tiny_of

EVERY_CASE = sorted({*CAUSAL.items(), *WRAPPERS.items()})
ALWAYS = ("deepseek_v3", "gpt_oss", "llava", "mamba2")
MAMBAS = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")
"""peft refuses their out_proj."""
BYPASSED = ("falcon_mamba", "jamba", "longcat_flash", "mamba")
"""Their code takes a linear layer's weight without calling the layer, so only a merge gives its adapter effect."""
PUBLISHED_IN_STACKS = ("Qwen3_5MoeForCausalLM", "Qwen4MoeForCausalLM")
"""transformers saves their experts one by one, and the export has the published names."""
LARGE_TABLES = ("MiniMaxForCausalLM",)
"""Its tables of decays stay in fp32, and outweigh a tiny model."""


def chosen_cases():
    asked = os.environ.get("WEIGHTCAST_SWEEP", "")
    names = asked.split(",") if asked else [*ALWAYS, *random.Random(0).sample(sorted(CAUSAL), 4)]
    return [case for case in EVERY_CASE if asked == "all" or case[0] in names]


@pytest.fixture(scope="module", params=chosen_cases(), ids="-".join)
def source(request, tmp_path_factory):
    """A folder, and its class. What transformers itself cannot save and load again is no case."""
    try:
        module = tiny_of(*request.param)
    except CannotShrinkError as error:
        pytest.skip(f"{request.param[0]} cannot be shrunk: {error}")
    folder = tmp_path_factory.mktemp("source")
    with quiet():
        try:
            module.save_pretrained(folder)
            torch.testing.assert_close(logits(loaded(type(module), folder)), logits(module))
        except Exception as error:
            pytest.skip(f"transformers cannot save and load it: {' '.join(str(error).split())[:200]}")
        yield folder, type(module)


def loaded(model_class, folder, dtype=torch.float32):
    module, report = model_class.from_pretrained(
        folder, dtype=dtype, attn_implementation="eager", output_loading_info=True
    )
    assert not any(report.values()), report
    return module


def tensors_in(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def test_resharding_keeps_every_byte_and_key(source, tmp_path):
    folder, model_class = source
    weightcast.export(folder, tmp_path / "out", "hf", max_shard_size="40KB", modalities="all", verify=True)
    before, after = tensors_in(folder), tensors_in(tmp_path / "out")
    if model_class.__name__ in PUBLISHED_IN_STACKS:
        before, after = (loaded(model_class, each).state_dict() for each in (folder, tmp_path / "out"))
    assert len(list((tmp_path / "out").glob("*.safetensors"))) > 1
    assert before.keys() == after.keys()
    # docs/reference/hf.md says why OPT's positions differ.
    positions = [name for name in before if "opt" in str(model_class) and "embed_positions" in name]
    assert all(torch.equal(before[name], after[name]) for name in before if name not in positions)
    keys, written = (json.loads((each / "config.json").read_text()) for each in (folder, tmp_path / "out"))
    if "full_attention" in (keys.get("rope_parameters") or {}) and "rope_scaling" in written:
        del keys["rope_parameters"]  # docs/reference/families.md says where the older keys take its place.
    assert {key for key, value in keys.items() if value is not None} <= written.keys()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_cast_is_what_transformers_makes_of_the_source_in_that_dtype(source, dtype, tmp_path):
    """So whatever it keeps in fp32 has not been rounded."""
    folder, model_class = source
    weightcast.export(folder, tmp_path / "out", "hf", dtype=dtype, max_shard_size="40KB", modalities="all")
    sizes = [sum(each.nbytes for each in tensors_in(place).values()) for place in (tmp_path / "out", folder)]
    assert sizes[0] < (0.96 if model_class.__name__ in LARGE_TABLES else 0.9) * sizes[1]
    ours, theirs = (loaded(model_class, place, dtype) for place in (tmp_path / "out", folder))
    wanted = theirs.state_dict()
    differing = [name for name, tensor in ours.state_dict().items() if not torch.equal(tensor, wanted[name])]
    assert differing in ([], ["model.decoder.embed_positions.weight"] if "opt" in str(model_class) else [])
    torch.testing.assert_close(logits(ours.float()), logits(theirs.float()))


def test_an_adapter_on_all_linear_layers_gives_pefts_logits(source, tmp_path):
    folder, model_class = source
    base = loaded(model_class, folder)
    plain = logits(base)
    refused = ["out_proj"] if base.config.model_type in MAMBAS else None
    try:
        adapted = get_peft_model(
            base, LoraConfig(r=2, lora_alpha=3, target_modules="all-linear", exclude_modules=refused)
        )
        for parameter in adapted.parameters():
            parameter.data += torch.randn(parameter.shape) * 0.15 * parameter.requires_grad
        expected = logits(adapted)
    except Exception as error:
        pytest.skip(f"peft cannot adapt {model_class.__name__}: {' '.join(str(error).split())[:200]}")
    adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    weightcast.export(folder, tmp_path / "out", "hf", lora=tmp_path / "adapter", modalities="all")
    merged = loaded(model_class, tmp_path / "out")
    assert (expected - plain).abs().max() > 1e-2
    by_peft = adapted.merge_and_unload()
    expected = logits(by_peft) if base.config.model_type in BYPASSED else expected
    torch.testing.assert_close(logits(merged), expected, atol=2e-4, rtol=1e-3)
    wanted = by_peft.state_dict()  # Text does not reach a vision tower, nor every expert.
    others = {name: tensor for name, tensor in merged.state_dict().items() if "embed_positions" not in name}
    torch.testing.assert_close(others, {name: wanted[name] for name in others}, atol=1e-5, rtol=1e-4)
