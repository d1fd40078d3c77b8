"""The table of engine, scheme and kind of model. It drives `--for`, `inspect`, `plan` and the compatibility page.

`ROWS` says what an engine loads for a dense model, and `LIMITS` where another kind of model differs. Both come from
reading the engine's source, in the release that `ENGINES` names. `RUN` lists the cells that it has also computed.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from ...quantization.schemes import offered_by
from ...runtime_formats.quantized.form import BLOCKS, BOTH, COMPRESSED, FLOATS, GPT_OSS, MODELOPT, OTHER

QUANTISED = "quantised"


class Engine(NamedTuple):
    title: str
    release: str
    target: str
    """The kind of export that it reads."""


ENGINES = {
    "trtllm": Engine("TensorRT-LLM", "1.3.0rc3", "hf"),
    "vllm": Engine("vLLM", "0.32", "hf"),
    "sglang": Engine("SGLang", "1.0.1", "hf"),
    "transformers": Engine("transformers", "5.27", "hf"),
    "trtllm-build": Engine("trtllm-build", "1.3.0rc3", "trtllm"),
    "llama.cpp": Engine("llama.cpp", "9222", "gguf"),
    "ollama": Engine("Ollama", "0.24", "gguf"),
}

KINDS = {
    "dense": "Attention and an MLP, as in Llama, Qwen, Mistral and Gemma",
    "fused": "q, k and v in one stored matrix, as in Phi-3",
    "latent": "Latent attention, as in DeepSeek",
    "recurrent": "Mamba or DeltaNet layers, as in Nemotron-H and Qwen3-Next",
    "experts": "Experts that every engine knows as a module for each matrix, as in Mixtral and Qwen3-MoE",
    "ungated": "The same, but without a gate, as in Nemotron 3",
    "stacks": "Experts that transformers knows only as stacks, as in Granite, Gemma 4 and Qwen3-VL",
    "llama4": "Llama 4, whose stacks are transposed",
    "gpt-oss": "gpt-oss, whose stacks are transposed and have biases",
    "other-stacks": "Experts in stacks of another form, as in DBRX",
}
"""A model may be of several kinds, and is dense only if it is of no other."""
K_EXAONE = "k-exaone"
"""A further kind of one family with `experts`. Only TensorRT-LLM tells it apart, so the page has no column for it."""

GENERATIONS = {
    "ampere": "Ampere (A100, A10)",
    "ada": "Ada (L4, L40S, RTX 40)",
    "hopper": "Hopper (H100, H200)",
    "blackwell": "Blackwell (B200, B300)",
    "rtx-blackwell": "RTX Blackwell (RTX 50, RTX PRO 6000)",
}


class Row(NamedTuple):
    engine: str
    schemes: Sequence[str]
    layouts: Sequence[str]
    """Those that it loads. `--for` writes the first."""
    gpus: Sequence[str] = ()
    """For TensorRT-LLM, the generations that have kernels for the scheme."""
    dtypes: Sequence[str] = ()
    """Those that the kernels compute in. Empty for any."""
    groups: Sequence[int] = ()
    """How many inputs may share a scale, where there is a choice."""
    tile: int = 1
    """A matrix's outputs must be a multiple of this."""
    whole_kv_heads: bool = False
    """Whether tp may not exceed the kv heads, as the engine copies a head's codes but not its scales."""
    misread: Sequence[str] = ()
    """The layouts at which it would not stop, but compute another model."""
    remark: str | None = None


class Limit(NamedTuple):
    engines: Sequence[str]
    schemes: Sequence[str]
    kinds: Sequence[str]
    refusal: str | None = None
    """Why the engine does not load it. It continues a sentence that starts with the engine's name."""
    layouts: Sequence[str] = ()
    """In place of the row's."""
    floats: Sequence[str] = ()
    """The modules that must stay in floats, by the ends of their names."""
    experts: str | None = None
    """`QUANTISED` or `FLOATS`, if the limit holds only where some experts are stored so."""
    misreads: bool = False
    """Whether the engine would then misread the row's layouts."""


_BEFORE_BLACKWELL = ("ampere", "ada", "hopper")
_BLACKWELL = ("blackwell", "rtx-blackwell")
_WITH_FP8 = ("ada", "hopper", *_BLACKWELL)
_ALL_GPUS = (*_BEFORE_BLACKWELL, *_BLACKWELL)
_HALVES = ("bf16", "fp16")
_MARLIN_GROUPS = (128, 64, 32)
_SERVERS = ("vllm", "sglang")
_ROUNDED = offered_by("hf")
_IN_GGUF = (FLOATS, *offered_by("gguf"))
_MODELOPT_ALONE = ("NVFP4_AWQ", "W4A8_AWQ", "W4A8_NVFP4_FP8", "W4A8_MXFP4_FP8", "W4A8_MXFP4_MXFP8", "MIXED_PRECISION")
"""Algorithms that weightcast has no scheme for, and can only copy."""


def _but(*schemes: str) -> list[str]:
    return [scheme for scheme in _ROUNDED if scheme not in schemes]


ROWS = (
    Row("trtllm", [FLOATS], [FLOATS, MODELOPT], _ALL_GPUS),
    Row("trtllm", ["fp8"], [MODELOPT], ["hopper"], _HALVES, whole_kv_heads=True),
    Row(
        "trtllm", ["fp8-block"], [BLOCKS, COMPRESSED, MODELOPT], ["hopper", "blackwell"], ["bf16"], whole_kv_heads=True
    ),
    Row("trtllm", ["fp8-static"], [MODELOPT, BOTH], _WITH_FP8, _HALVES),
    Row("trtllm", ["nvfp4"], [MODELOPT], _BLACKWELL, _HALVES),
    Row("trtllm", ["mxfp4"], [], ["hopper", *_BLACKWELL], ["bf16"]),
    Row(
        "trtllm",
        ["int4-group"],
        [MODELOPT],
        [*_BEFORE_BLACKWELL, "blackwell"],
        _HALVES,
        groups=(128, 64),
        tile=64,
        whole_kv_heads=True,
    ),
    Row("trtllm", _MODELOPT_ALONE, [MODELOPT]),
    *(
        row
        for engine in (*_SERVERS, "transformers")
        for row in (
            Row(engine, [FLOATS], [FLOATS, COMPRESSED]),
            Row(engine, ["fp8-block"], [BLOCKS, COMPRESSED]),
            Row(engine, ["int4-group", "int8"], [COMPRESSED], groups=_MARLIN_GROUPS),
        )
    ),
    Row("vllm", ["fp8"], [COMPRESSED, MODELOPT]),
    Row("vllm", ["fp8-static"], [COMPRESSED, BOTH, MODELOPT, BLOCKS]),
    Row("vllm", ["nvfp4"], [MODELOPT, COMPRESSED]),
    Row("vllm", ["nvfp4-wo"], [COMPRESSED, MODELOPT]),
    Row("vllm", ["mxfp4"], [COMPRESSED], remark="vLLM rounds activations to MXFP4 too, on GPUs that have it."),
    Row("vllm", ["MIXED_PRECISION"], [MODELOPT]),
    Row("vllm", [OTHER], [COMPRESSED, BLOCKS, "gptq", "awq", "auto-round", "bitsandbytes", "fbgemm_fp8"]),
    Row("sglang", ["fp8", "mxfp4"], [COMPRESSED]),
    Row("sglang", ["fp8-static"], [COMPRESSED, BOTH, MODELOPT, BLOCKS]),
    Row("sglang", ["nvfp4"], [MODELOPT, COMPRESSED]),
    Row("sglang", ["nvfp4-wo"], [COMPRESSED, MODELOPT]),
    Row("sglang", [OTHER], [COMPRESSED, BLOCKS, "gptq", "awq", "auto-round", "bitsandbytes"]),
    Row("transformers", ["fp8"], [COMPRESSED], misread=[MODELOPT]),
    Row("transformers", ["nvfp4", "nvfp4-wo", "mxfp4"], [COMPRESSED], dtypes=["bf16"]),
    Row("transformers", ["fp8-static"], [COMPRESSED, BOTH, BLOCKS], misread=[MODELOPT]),
    Row(
        "transformers", [OTHER], [COMPRESSED, BLOCKS, "gptq", "awq", "auto-round", "bitsandbytes", "fbgemm_fp8", OTHER]
    ),
    Row("trtllm-build", [FLOATS], ["ranks"], _ALL_GPUS),
    Row("trtllm-build", ["fp8"], ["ranks"], ["ada", "hopper"]),
    Row("trtllm-build", ["fp8-static"], ["ranks"], _WITH_FP8),
    Row("trtllm-build", ["nvfp4"], ["ranks"], _BLACKWELL),
    Row("trtllm-build", ["int4-group", "int8-wo", "int4-wo", "gptq", "awq"], ["ranks"], _BEFORE_BLACKWELL),
    Row("llama.cpp", _IN_GGUF, ["gguf"]),
    Row(
        "ollama",
        _IN_GGUF,
        ["gguf"],
        remark="Ollama before 0.30 does not compute DeepSeek V3 with its own tokenizer, so that is refused.",
    ),
)

_HF_ENGINES = ("trtllm", *_SERVERS, "transformers")
_FOUR_BITS = ("int4-group", "nvfp4", "nvfp4-wo", "mxfp4")
_AS_MODULES = ("experts", "ungated")
_STACKS_ONLY = "knows these experts only as stacks"
_of_experts = partial(Limit, experts=QUANTISED)

LIMITS = (
    Limit(["vllm"], [FLOATS, *_ROUNDED], ["other-stacks"], "does not load DBRX"),
    _of_experts(_HF_ENGINES, ["mxfp4"], ["gpt-oss"], layouts=[GPT_OSS]),
    _of_experts(_HF_ENGINES, _but("mxfp4"), ["gpt-oss"], "needs gpt-oss's experts in mxfp4"),
    _of_experts(_HF_ENGINES, _ROUNDED, ["other-stacks"], _STACKS_ONLY),
    _of_experts(_HF_ENGINES, ["fp8-block"], ["llama4"], _STACKS_ONLY),
    # TensorRT-LLM
    Limit(["trtllm"], ["fp8-block"], ["fused"], "reads Phi-3's fused matrices without their scales", misreads=True),
    Limit(["trtllm"], ["fp8", "int4-group"], ["fused"], "cuts the scales of Phi-3's fused matrices wrongly"),
    Limit(["trtllm"], _ROUNDED, ["latent"], floats=[".indexer.wk"]),  # It joins kv_a_proj_with_mqa there.
    Limit(["trtllm"], _but("fp8-block"), ["latent"], floats=[".kv_b_proj", ".kv_a_proj_with_mqa"]),
    Limit(["trtllm"], ["fp8", "int4-group"], ["recurrent"], floats=[".in_proj", ".in_proj_qkvz"]),
    _of_experts(["trtllm"], ["fp8"], [*_AS_MODULES, "llama4"], "has no layer for experts with a scale for each row"),
    _of_experts(["trtllm"], ["int4-group"], [*_AS_MODULES, "llama4"], "runs experts in int4 only with FP8 activations"),
    _of_experts(["trtllm"], ["fp8-block"], ["ungated"], "does not load experts without a gate in blocks"),
    _of_experts(["trtllm"], _ROUNDED, ["stacks"], _STACKS_ONLY),
    _of_experts(["trtllm"], ["fp8-block"], [K_EXAONE], layouts=[COMPRESSED]),
    _of_experts(["trtllm"], _but("fp8-block"), [K_EXAONE], "finds the scales of K-EXAONE's experts only in fp8-block"),
    Limit(["trtllm"], ["fp8-static"], ["llama4"], layouts=[MODELOPT]),
    Limit(["trtllm"], ["nvfp4"], ["gpt-oss"], "takes gpt-oss in NVFP4 only with its attention in floats"),
    # vLLM and SGLang
    _of_experts(_SERVERS, ["fp8", "nvfp4", "nvfp4-wo"], ["llama4"], layouts=[COMPRESSED]),
    _of_experts(_SERVERS, ["fp8-static"], ["llama4"], layouts=[COMPRESSED, BOTH]),
    Limit(["sglang"], _FOUR_BITS, ["latent"], floats=[".kv_b_proj"]),
    # transformers
    Limit(["transformers"], _FOUR_BITS, _AS_MODULES, "does not load experts in floats beside 4 bits", experts=FLOATS),
    _of_experts(["transformers"], ["fp8-block"], _AS_MODULES, layouts=[BLOCKS]),
    _of_experts(["transformers"], _ROUNDED, ["stacks"], _STACKS_ONLY, misreads=True),
    _of_experts(["transformers"], ["nvfp4", "nvfp4-wo"], _AS_MODULES, "drops experts' global scales", misreads=True),
    # Ollama
    Limit(["ollama"], _IN_GGUF, ["llama4"], "before 0.30 takes Llama 4's RMS norms for layer norms"),
)

_MODULES = ("dense", "fused", "latent", "recurrent", *_AS_MODULES)

RUN: dict[str, dict[str, Sequence[str]]] = {
    "trtllm": {
        FLOATS: (*_MODULES, "llama4", "gpt-oss"),
        "fp8": ("dense", "latent", "recurrent"),
        "fp8-block": ("dense", "latent", "recurrent", "experts"),
        "fp8-static": (*_MODULES, "llama4"),
        "nvfp4": (*_MODULES, "llama4"),
        "mxfp4": ["gpt-oss"],
        "int4-group": ("dense", "latent", "recurrent"),
    },
    "vllm": {
        **dict.fromkeys(("fp8", "fp8-static", "nvfp4", "nvfp4-wo", "int4-group"), (*_MODULES, "stacks", "llama4")),
        **dict.fromkeys((FLOATS, "mxfp4"), (*_MODULES, "stacks", "llama4", "gpt-oss")),
        "fp8-block": (*_MODULES, "stacks"),
    },
    "transformers": {
        FLOATS: list(KINDS),
        "fp8": (*_MODULES, "llama4"),
        "fp8-block": _MODULES,
        "fp8-static": (*_MODULES, "llama4"),
        "nvfp4": ("dense", "fused", "latent", "recurrent", "llama4"),
        "nvfp4-wo": ("dense", "fused", "latent", "recurrent", "llama4"),
        "mxfp4": (*_MODULES, "llama4", "gpt-oss"),
        "int4-group": (*_MODULES, "llama4"),
    },
    "trtllm-build": {
        **dict.fromkeys((FLOATS, "int4-group", "int8-wo"), ("dense", "fused", "experts", "stacks", "other-stacks")),
        **dict.fromkeys(("fp8", "nvfp4"), ("dense", "fused")),
        "fp8-static": ("dense", "fused", "experts"),
        "int4-wo": ("dense", "experts"),
    },
    "llama.cpp": dict.fromkeys(_IN_GGUF, tuple(KINDS)),
    "ollama": {FLOATS: [kind for kind in KINDS if kind not in ("ungated", "llama4")]},
}
"""By engine and scheme, the kinds of model whose exports the engine has computed, in a test or a sweep."""
