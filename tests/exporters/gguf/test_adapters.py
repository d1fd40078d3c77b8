"""`export gguf-lora`: llama.cpp, given the base and the unmerged adapter, computes what peft does."""

import numpy as np
import pytest

import weightcast
from oracles import llama_cpp
from support.adapters import ADAPTERS, ATTENTION, ENDS, PATTERNS, adapted
from support.cli import run
from support.gguf_cases import for_llama_cpp
from support.models import IDS, reference_logits
from weightcast import UnsupportedError, VerificationError

SERVED = {
    "rslora-and-patterns": ("llama", PATTERNS | {"use_rslora": True}),
    "ends": ("llama", {"target_modules": ENDS}),
    "fused-in-both": ("phi3", {}),
    "interleaved-heads": ("gpt-neox", {}),
    "transposed": ("gpt2", {"fan_in_fan_out": True}),
    "stacked-experts": ADAPTERS["stacked-experts"],
    "delta-net": ("qwen3.5", {}),
    "gemma4": ("gemma4", {"target_modules": [*ATTENTION, "up_proj", "per_layer_input_gate", "per_layer_projection"]}),
    "latent-attention": ("deepseek-v3", {"target_modules": ["o_proj"]}),
}


def exported(folder, case, settings, **options):
    module = adapted(case, base=for_llama_cpp(case), **settings)
    module.save_pretrained(folder / "peft", save_embedding_layers=False)
    return module, weightcast.export(
        for_llama_cpp(case).path, folder / "a.gguf", "gguf-lora", lora=folder / "peft", **options
    )


@pytest.mark.parametrize("name", SERVED)
def test_llama_cpp_gives_pefts_logits(name, tmp_path):
    case, settings = SERVED[name]
    module, _ = exported(tmp_path, case, settings, verify=True)
    weightcast.export(for_llama_cpp(case).path, tmp_path / "base.gguf", "gguf")
    truth = reference_logits(module, IDS)
    effect = np.abs(truth - for_llama_cpp(case).logits()).max()
    found = llama_cpp.logits(tmp_path / "base.gguf", IDS, adapter=tmp_path / "a.gguf")
    assert np.abs(found - truth).max() < 0.02 * effect


def test_lora_reads_it_again(tmp_path):
    module, _ = exported(tmp_path, *SERVED["rslora-and-patterns"])
    weightcast.export(for_llama_cpp("llama").path, tmp_path / "merged.gguf", "gguf", lora=tmp_path / "a.gguf")
    found = llama_cpp.logits(tmp_path / "merged.gguf", IDS)
    np.testing.assert_allclose(found, reference_logits(module, IDS), atol=1e-3)


def test_verify_tells_another_adapter(tmp_path):
    exported(tmp_path, "llama", {}, dtype="bf16")
    assert weightcast.verify(tmp_path / "a.gguf").ok
    adapted("llama", lora_alpha=13).save_pretrained(tmp_path / "other")
    with pytest.raises(VerificationError, match="is not that of the source's adapter"):
        weightcast.verify(tmp_path / "a.gguf", for_llama_cpp("llama").path, lora=tmp_path / "other")


@pytest.mark.parametrize(
    ("case", "settings", "named"),
    [
        (*ADAPTERS["dora"], "DoRA"),
        (*ADAPTERS["lora-bias"], "attn.q.bias"),
        (*ADAPTERS["embedding-tied"], "one tensor"),
        (*ADAPTERS["head-tied"], "one tensor"),
        ("llama", {"modules_to_save": ["norm"]}, "final_norm.weight"),
        ("llama", {"modules_to_save": ["lm_head"]}, "a whole trained tensor"),
        ("deepseek-v3", {"target_modules": ["q_b_proj"]}, "attn.q_up.weight"),
    ],
)
def test_what_it_cannot_hold_is_refused_and_can_be_merged(case, settings, named, tmp_path):
    with pytest.raises(UnsupportedError, match=f"{named}.*export gguf"):
        exported(tmp_path, case, settings)
    weightcast.export(for_llama_cpp(case).path, tmp_path / "merged.gguf", "gguf", lora=tmp_path / "peft", dry_run=True)


def test_it_needs_an_adapter(tmp_path):
    assert "Add --lora" in run("export", "gguf-lora", for_llama_cpp("llama").path, tmp_path / "a.gguf").err


def test_ollama_applies_it_as_the_merged_model_computes(ollama, tmp_path):
    exported(tmp_path, "llama", {})
    base, modelfile = for_llama_cpp("llama").path, tmp_path / "base.Modelfile"
    weightcast.export(base, tmp_path / "base.gguf", "gguf", engine="ollama")
    weightcast.export(base, tmp_path / "merged.gguf", "gguf", engine="ollama", lora=tmp_path / "peft")
    modelfile.write_text(modelfile.read_text() + "ADAPTER ./a.gguf\n")

    def likeliest(name):
        reply = ollama.generate(ollama.create(tmp_path / f"{name}.Modelfile", name), "The quick brown fox")
        return [each["logprob"] for each in reply["logprobs"][0]["top_logprobs"]]

    assert likeliest("base") == pytest.approx(likeliest("merged"), abs=0.01)
