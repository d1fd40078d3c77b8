"""TensorRT-LLM exports, run by our executor or by TensorRT-LLM's own builder."""

import shlex

import yaml

import weightcast
from oracles import trtllm, trtllm_source

from .cli import run
from .models import CASES, IDS, MORE_CASES, tiny


def windows_of(folder):
    """Those that the server is told to use."""
    file = folder / "serve.yaml"
    if not file.exists():
        return []
    return yaml.safe_load(file.read_text())["kv_cache_config"].get("max_attention_window", [])


def executed_logits(source, out, ids=IDS, **options):
    """Export to `out`, and run the files with our executor."""
    weightcast.export(source, out, "trtllm", **options)
    return trtllm.logits(out, ids, windows_of(out))


def builder_line(report):
    """The trtllm-build line that an export prints, or that the `weightcast build` which it prints would run."""
    program, *words = shlex.split(report.usage[0])
    return run(*words, "--dry-run", "--json").json["command"] if program == "weightcast" else report.usage[0]


def built_logits(source, out, ids=IDS, **options):
    """Export to `out`, build with the command that the export prints, and run the graphs. Needs the source tree."""
    report = weightcast.export(source, out, "trtllm", **options)
    engine = trtllm_source.build(builder_line(report))
    return trtllm_source.logits(engine, ids, windows_of(out))


FURTHER_CASES = {
    "gptj": "GPTJ",
    "gpt-neox": "GPTNeoX",
    **dict.fromkeys(("falcon-7b", "falcon-11b", "falcon-40b", "falcon-rw"), "Falcon"),
    "bloom": "Bloom",
    "mpt": "MPT",
    **dict.fromkeys(("cohere", "cohere-qk-norm"), "Cohere"),
    **dict.fromkeys(("dbrx", "olmo"), "Dbrx"),
    **dict.fromkeys(("phimoe", "phimoe-longrope"), "PhiMoE"),
    "qwen2-moe": "Qwen2Moe",
    "glm": "ChatGLM",
    **dict.fromkeys(("gpt-neox-sequential", "gpt-bigcode", "gpt-bigcode-all-heads", "starcoder2"), "GPT"),
    **dict.fromkeys(("nemotron", "persimmon", "stablelm"), "GPT"),
    **dict.fromkeys(("granite", "granite4", "ministral"), "Llama"),
    "granitemoe": "Mixtral",
}
"""Those of `MORE_CASES` that the target takes, with their classes."""
WITHOUT_STAGES = {"GPTJ", "GPTNeoX", "Bloom", "MPT", "PhiMoE", "ChatGLM"}


_TILED_SIZES = {
    **dict.fromkeys(("hidden_size", "n_embd", "d_model", "moe_intermediate_size"), 256),
    **dict.fromkeys(("intermediate_size", "n_inner", "ffn_dim"), 1024),
    **dict.fromkeys(("shared_intermediate_size", "shared_expert_intermediate_size"), 512),
    **dict.fromkeys(("num_attention_heads", "n_head", "n_heads"), 8),
    "head_dim": 32,
    "ffn_config": {"ffn_hidden_size": 256, "moe_num_experts": 4, "moe_top_k": 2},
}


def tiled(case, **changes):
    """An fp16 model whose sizes suit every quantised kernel at tp 2, and the attention plugin."""
    _, config = (CASES | MORE_CASES)[case]
    return tiny(case, dtype="float16", **{key: size for key, size in _TILED_SIZES.items() if key in config} | changes)


def tolerance(model):
    """The tanh form of GELU stands in for erf."""
    has_erf = any(type(module).__name__ in ("GELU", "GELUActivation") for module in model.module.modules())
    return 5e-3 if has_erf else 2e-4


def greedy(hub_id):
    """A prompt's ids, and those followed by what transformers generates in fp32."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    prompt = AutoTokenizer.from_pretrained(hub_id)(
        "The capital of France is Paris, and the capital of Italy is"
    ).input_ids
    module = AutoModelForCausalLM.from_pretrained(hub_id, dtype=torch.float32)
    return prompt, module.generate(torch.tensor([prompt]), do_sample=False, max_new_tokens=12)[0].tolist()
