"""Adapters for TensorRT-LLM to serve unmerged, judged by peft's logits and by TensorRT-LLM's own loader."""

import copy
import json
import shlex

import numpy as np
import pytest
import torch
from peft import PeftModel
from safetensors.numpy import load_file, save_file

import weightcast
from oracles import trtllm_source
from support.adapters import ATTENTION, PATTERNS, adapted
from support.cli import run
from support.models import IDS, tiny
from support.trtllm import windows_of

SERVED = {
    "plain": ("llama", {}),
    "patterns": ("llama-biases", PATTERNS),
    "only-up-and-k": ("mistral", {"target_modules": ["up_proj", "k_proj"], "layers_to_transform": [1]}),
    "only-gate": ("qwen3", {"target_modules": ["gate_proj"]}),
    "rslora": ("qwen2", {"use_rslora": True}),
    "gemma": ("gemma", {}),
    "gemma2": ("gemma2", {}),
    "gemma3": ("gemma3", {}),
    "granite": ("granite", {}),
    "fused": ("phi3", {"target_modules": ["qkv_proj", "o_proj", "down_proj"]}),
    "phi": ("phi", {"target_modules": ["q_proj", "v_proj"]}),
    "transposed": ("gpt2", {"fan_in_fan_out": True}),
    "starcoder2": ("starcoder2", {}),
    "mixture": ("mixtral", {"target_modules": ATTENTION}),
}
REFUSED = {
    "dora": ("llama", {"use_dora": True}, "uses DoRA"),
    "head": ("llama", {"target_modules": ["lm_head", "q_proj"]}, "changes head.weight"),
    "embedding": ("llama-tied", {"target_modules": ["embed_tokens"]}, "changes embed.weight"),
    "saved-norm": ("llama", {"modules_to_save": ["norm"]}, "norm.weight"),
    "saved-matrix": ("llama", {"target_modules": ["q_proj"], "modules_to_save": ["o_proj"]}, "whole trained tensor"),
    "token-rows": ("llama", {"trainable_token_indices": [3]}, "changes embed.weight"),
    "bias": ("llama-biases", {"lora_bias": True}, "attn.q.bias"),
    "phi3-mlp": ("phi3", {}, "mlp.gate.weight"),
    "shared-expert": ("qwen2-moe", {"target_modules": ["q_proj"]}, "takes no LoRA"),
    "no-lora": ("opt", {"target_modules": ["q_proj"]}, "takes no LoRA"),
}


def logits_of(model):
    with torch.no_grad():
        return model(torch.tensor([IDS])).logits[0].numpy()


def exported(case, settings, folder, **options):
    model = adapted(case, **settings)
    model.save_pretrained(folder / "peft")
    return model, weightcast.export(tiny(case).path, folder / "out", "trtllm-lora", lora=folder / "peft", **options)


def built(case, folder, adapters=("out",), **options):
    weightcast.export(tiny(case).path, folder / "base", "trtllm", **options)
    flags = [word for name in adapters for word in ("--lora", folder / name)]
    result = run("build", folder / "base", folder / "engine", *flags, "--dry-run", "--json")
    assert result.code == 0, result.err
    engine = trtllm_source.build(result.json["command"])
    if case == "phi3":
        mend_phi3_config(engine)
    return engine


def mend_phi3_config(engine):
    """The builder writes lists of names where its own reader takes one, which the export warns of."""
    with pytest.raises(trtllm_source.RejectedError, match="Input should be a valid string"):
        trtllm_source.call("lora", "factors", engine)
    config = json.loads((engine / "config.json").read_text())
    names = config["build_config"]["lora_config"]["trtllm_modules_to_hf_modules"]
    names |= {module: each[0] for module, each in names.items() if isinstance(each, list)}
    (engine / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("name", ["patterns", "only-up-and-k", "rslora", "fused", "starcoder2"])
def test_peft_reads_the_folder_as_the_same_adapter(name, tmp_path):
    case, settings = SERVED[name]
    model, report = exported(case, settings, tmp_path, verify=True)
    again = PeftModel.from_pretrained(copy.deepcopy(tiny(case).module), tmp_path / "out")
    np.testing.assert_allclose(logits_of(again), logits_of(model), atol=2e-4)
    assert report.verified and weightcast.verify(tmp_path / "out", max_kl=1e-6).ok


@trtllm_source.needs_source()
@pytest.mark.parametrize("name", SERVED)
def test_the_built_graph_with_what_the_loader_holds_gives_pefts_logits(name, tmp_path):
    case, settings = SERVED[name]
    model, _ = exported(case, settings, tmp_path, verify=True)
    engine = built(case, tmp_path, tp=2)
    logits = trtllm_source.call("lora", "logits", engine, IDS, windows_of(tmp_path / "base"))
    assert np.abs(logits_of(model) - tiny(case).logits()).max() > 0.05
    np.testing.assert_allclose(logits, logits_of(model), atol=2e-3 if "gelu" in str(tiny(case).module.config) else 3e-4)


@trtllm_source.needs_source()
def test_one_engine_serves_adapters_of_other_modules_and_ranks(tmp_path):
    settings = [{"target_modules": ["q_proj"], "r": 2}, {"target_modules": ["up_proj"], "r": 70}]
    models = [exported("llama", each, tmp_path / str(index))[0] for index, each in enumerate(settings)]
    engine = built("llama", tmp_path, ["0/out", "1/out"])
    for index, model in enumerate(models):
        np.testing.assert_allclose(
            trtllm_source.call("lora", "logits", engine, IDS, (), index), logits_of(model), atol=3e-4
        )


@trtllm_source.needs_source()
@pytest.mark.parametrize("case", ["mixtral", "qwen3-moe"])
def test_what_the_loader_holds_for_experts_is_pefts_update(case, tmp_path):
    """The stand-in for the MoE plugin applies no LoRA, so the loader's factors are added to the weights here."""
    targets = {"target_modules": [], "target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]}
    model, _ = exported(case, targets, tmp_path, verify=True)
    held, plain = trtllm_source.call("lora", "factors", built(case, tmp_path)), copy.deepcopy(tiny(case).module)
    for layer, block in enumerate(plain.model.layers):
        gate, up, down = (held[layer, f"moe_{name}"] for name in ("h_to_4h", "gate", "4h_to_h"))
        block.mlp.experts.gate_up_proj.data += torch.tensor(np.concatenate([b @ a for a, b in (gate, up)], axis=1))
        block.mlp.experts.down_proj.data += torch.tensor(down[1] @ down[0])
    np.testing.assert_allclose(logits_of(plain), logits_of(model), atol=3e-4)


@trtllm_source.needs_source()
@pytest.mark.parametrize(("name", "dtype"), [("patterns", "float16"), ("only-gate", "bfloat16"), ("fused", "float32")])
def test_the_arrays_are_those_that_the_loader_makes(name, dtype, tmp_path):
    exported(*SERVED[name], tmp_path, dtype=dtype, verify=True)
    trtllm_source.call("lora", "save_arrays", built(SERVED[name][0], tmp_path), dtype, tmp_path)

    def rows(folder):
        config, weights = (np.load(folder / f"model.lora_{part}.npy") for part in ("config", "weights"))
        assert config.dtype == np.int32
        return weights.dtype, {tuple(key[:3]): row.tobytes() for key, row in zip(config[0], weights[0], strict=True)}

    assert rows(tmp_path / "out") == rows(tmp_path / "adapter")


@trtllm_source.needs_source()
def test_the_pytorch_backend_takes_the_printed_line(tmp_path):
    line = exported("llama", {}, tmp_path)[1].usage[1]
    assert trtllm_source.serve(line.replace("BASE", shlex.quote(str(tiny().path))))["ranks"] == 1


def test_adapters_in_memory_or_one_upon_another(tmp_path):
    model, from_files = exported("llama", PATTERNS, tmp_path)
    assert weightcast.export(model, tmp_path / "memory", "trtllm-lora", verify=True).files == from_files.files
    adapted("llama", r=3, target_modules=["q_proj"]).save_pretrained(tmp_path / "second")
    both = [tmp_path / "peft", tmp_path / "second"]
    report = weightcast.export(tiny().path, tmp_path / "both", "trtllm-lora", lora=both, max_kl=1e-6)
    assert report.options["rank"] == 8


@pytest.mark.parametrize("name", REFUSED)
def test_what_the_loader_would_drop_is_refused_and_the_advice_works(name, tmp_path):
    case, settings, message = REFUSED[name]
    with pytest.raises(weightcast.UnsupportedError, match=f"{message}.*Merge the adapter"):
        exported(case, settings, tmp_path)
    with pytest.raises(weightcast.UnsupportedError, match=message):
        weightcast.export(adapted(case, **settings), tmp_path / "out", "trtllm-lora")
    assert (
        run("export", "trtllm", tiny(case).path, tmp_path / "out", "--lora", tmp_path / "peft", "--dry-run").code == 0
    )


@pytest.mark.parametrize("fault", ["alpha", "swapped", "missing", "arrays", "stray"])
def test_verify_finds_a_planted_fault(fault, tmp_path):
    out = tmp_path / "out"
    exported("llama", {}, tmp_path, dtype="fp16")
    (out / "weightcast.json").unlink()
    command = "verify", out, "--source", tiny().path, "--lora", tmp_path / "peft"
    assert run(*command).code == 0
    tensors, arrays = load_file(out / "adapter_model.safetensors"), np.load(out / "model.lora_weights.npy")
    if fault == "alpha":  # In the source's adapter, so that only the values can tell.
        adapted("llama", lora_alpha=12.2).save_pretrained(tmp_path / "peft")
    elif fault == "swapped":
        tensors = {
            key.replace("gate_proj", "@").replace("up_", "gate_").replace("@", "up_proj"): each
            for key, each in tensors.items()
        }
    elif fault == "missing":
        del tensors[next(key for key in tensors if "lora_B" in key)]
    elif fault == "stray":
        tensors["base_model.model.lm_head.lora_A.weight"] = np.ones((5, 4), np.float16)
    else:
        arrays[0, 3, 7] += 1
    save_file(tensors, out / "adapter_model.safetensors")
    np.save(out / "model.lora_weights.npy", arrays)
    assert run(*command).code == 3


@pytest.mark.parametrize(
    ("base", "options", "adapter", "message"),
    [
        ("llama", {}, "peft", "weightcast export trtllm-lora BASE OUT"),
        ("gpt2", {}, "out", "base of other sizes"),
        ("llama", {"quant": "fp8"}, "out", "takes no LoRA under FP8_PER_CHANNEL_PER_TOKEN"),
    ],
)
def test_build_refuses_an_adapter_that_would_not_be_served(base, options, adapter, message, tmp_path):
    exported("llama", {}, tmp_path)
    weightcast.export(tiny(base).path, tmp_path / "base", "trtllm", **options)
    result = run("build", tmp_path / "base", tmp_path / "engine", "--lora", tmp_path / adapter, "--dry-run")
    assert result.code == 2 and message in result.err


def test_without_an_adapter_there_is_nothing_to_write(tmp_path):
    assert "Add --lora" in run("export", "trtllm-lora", tiny().path, tmp_path / "out").err
