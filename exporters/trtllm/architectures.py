"""TensorRT-LLM's model classes: what each can express, and which one a model gets."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from ...canonical import rewrite
from ...canonical.config import Config
from ...canonical.features import features_of
from ...canonical.model import Model
from ...canonical.parts.rope import rotary_share
from ...common.errors import UnsupportedError
from ..base import MissingFeatureError
from . import gemma
from .rotary import scaling_objections

FIXED_EPSILON = 1e-5
"""That of every q and k norm, and of all norms in the Phi and OPT classes, whatever the config says."""


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Windows are a run-time setting, and the rest is folded into the weights.
_ANY = _names("sliding-window norm-offset embedding-scale projected-embedding")
_ACTIVATIONS = _names("gelu-tanh gelu-erf relu relu2")
_BIASES = _names("qkv-bias output-bias mlp-bias")
_ROTARY = _names("rope-scaling head-size")
_EXPERTS = _names("experts unnormalized-experts")
_DENSE = _ACTIVATIONS | _BIASES
_GEMMA2 = _DENSE | _names("head-size attention-scale logit-soft-cap")


@dataclass(frozen=True)
class Architecture:
    name: str
    family: str
    needs: frozenset[str]
    """The features that its graph always has."""
    allows: frozenset[str]
    keys: Callable[[Config], dict[str, Any]]
    """Its own keys of config.json."""
    objections: Callable[[Config], Iterable[str]] = lambda config: ()
    """What it cannot express, though the features fit."""
    scalings: tuple[str, ...] = ("linear", "dynamic", "llama3", "yarn")
    zero_biases: Callable[[Config], dict[str, bool]] = lambda config: {}
    """The biases that it insists on."""
    fuses_gate: bool = False
    pipelines: bool = True

    @property
    def features(self) -> frozenset[str]:
        return _ANY | self.needs | self.allows

    @property
    def is_gemma(self) -> bool:
        """These scale the embedding themselves, and always split it when tp > 1."""
        return "embedding-scale" in self.needs

    def adapt(self, model: Model) -> Model:
        """The same function, with exactly the tensors that this class holds."""
        model = rewrite.fold_norm_offset(rewrite.fold_projections(model))
        if not self.is_gemma:
            model = rewrite.fold_embedding_scale(model)
        return rewrite.untie(rewrite.with_zero_biases(model, **self.zero_biases(model.config)))


def _paired_biases(config: Config) -> dict[str, bool]:
    """One key stands for the biases of both qkv and the attention output."""
    attention = config.layers[0].attention
    return dict.fromkeys(("qkv", "out"), attention.qkv_bias or attention.out_bias)


def _all_biases(config: Config) -> dict[str, bool]:
    return dict.fromkeys(("qkv", "out", "mlp"), True)


def _llama_keys(config: Config) -> dict[str, Any]:
    layer = config.layers[0]
    keys: dict[str, Any] = {"attn_bias": layer.attention.qkv_bias, "mlp_bias": layer.mlp.bias}
    if experts := layer.experts:
        keys["moe"] = {
            "num_experts": experts.count,
            "top_k": experts.active,
            "normalization_mode": int(experts.router.renormalize),
        }
    return keys


def _qwen_keys(kind: str) -> Callable[[Config], dict[str, Any]]:
    def keys(config: Config) -> dict[str, Any]:
        experts = config.layers[0].experts
        width = {"moe_intermediate_size": experts.expert.width} if experts else {}
        # The class reads seq_length, but only log-n attention uses it.
        return _llama_keys(config) | {"qwen_type": kind, "seq_length": 8192} | width

    return keys


def _phi_keys(config: Config) -> dict[str, Any]:
    attention = config.layers[0].attention
    assert attention.rope
    return {"rotary_pct": rotary_share(attention.rope.dims, attention.head_dim)}


def _gpt_keys(config: Config) -> dict[str, Any]:
    attention = config.layers[0].attention
    return {"bias": True, "q_scaling": round(attention.head_dim**-0.5 / attention.score_scale, 15)}


def _fixed_shape_objections(config: Config) -> Iterator[str]:
    attention = config.layers[0].attention
    if attention.kv_heads != attention.heads:
        yield "fewer kv heads than heads"
    if not math.isclose(config.wiring.norm.eps, FIXED_EPSILON):
        yield f"a norm epsilon of {config.wiring.norm.eps:g}, as it always uses {FIXED_EPSILON:g}"


def _opt_objections(config: Config) -> Iterator[str]:
    yield from _fixed_shape_objections(config)
    if (config.final_norm is not None) != (config.wiring.placement == "pre"):
        yield "a final norm after post-norm blocks, or none after pre-norm blocks"


_LLAMA = Architecture(
    "LlamaForCausalLM", "llama", _names(""), _ROTARY | _DENSE, _llama_keys, zero_biases=_paired_biases
)
_GEMMA = replace(
    _LLAMA, name="GemmaForCausalLM", family="gemma", needs=_names("embedding-scale"), objections=gemma.objections
)
_LEARNED = _names("learned-positions no-rope layer-norm ungated-mlp")

# Of the classes that fit a model of no known family, the first is used, so the special stand before the general.
ARCHITECTURES = (
    _GEMMA,
    replace(
        _GEMMA,
        name="Gemma2ForCausalLM",
        family="gemma2",
        needs=_names("embedding-scale output-norms"),
        allows=_GEMMA2 | _names("attention-soft-cap rope-scaling"),
        keys=lambda config: _llama_keys(config) | gemma.gemma2_keys(config),
    ),
    # No rope scaling: the class would apply it to the windowed layers too, which Gemma 3 leaves unscaled.
    replace(
        _GEMMA,
        name="Gemma3ForCausalLM",
        family="gemma3_text",
        needs=_names("embedding-scale output-norms qk-norm"),
        allows=_GEMMA2 | _names("mixed-layers"),
        keys=lambda config: _llama_keys(config) | gemma.gemma3_keys(config),
    ),
    Architecture("Qwen2ForCausalLM", "qwen2", _names("qkv-bias"), _ROTARY | _ACTIVATIONS, _qwen_keys("qwen2")),
    Architecture(
        "Qwen3ForCausalLM", "qwen3", _names("qk-norm"), _ROTARY | _ACTIVATIONS | {"qkv-bias"}, _qwen_keys("qwen3")
    ),
    Architecture(
        "Qwen3MoeForCausalLM",
        "qwen3_moe",
        _names("qk-norm experts"),
        _ROTARY | _EXPERTS | {"qkv-bias"},
        _qwen_keys("qwen3_moe"),
        fuses_gate=True,
    ),
    _LLAMA,
    replace(_LLAMA, name="MistralForCausalLM", family="mistral"),
    replace(
        _LLAMA,
        name="MixtralForCausalLM",
        family="mixtral",
        needs=_names("experts"),
        allows=_ROTARY | _EXPERTS | _names("qkv-bias output-bias"),
        fuses_gate=True,
    ),
    Architecture(
        "Phi3ForCausalLM",
        "phi3",
        _names(""),
        _names("partial-rotary rope-scaling"),
        _phi_keys,
        scalings=("longrope",),
        fuses_gate=True,
        pipelines=False,
    ),
    Architecture(
        "PhiForCausalLM",
        "phi",
        _names("layer-norm parallel-block ungated-mlp"),
        _DENSE | _names("partial-rotary head-bias"),
        _phi_keys,
        _fixed_shape_objections,
        zero_biases=lambda config: _all_biases(config) | {"head": True},
        pipelines=False,
    ),
    Architecture("GPTForCausalLM", "gpt2", _LEARNED, _DENSE | {"attention-scale"}, _gpt_keys, zero_biases=_all_biases),
    Architecture(
        "OPTForCausalLM",
        "opt",
        _LEARNED,
        _DENSE | _names("post-norm no-final-norm"),
        lambda config: {"do_layer_norm_before": config.wiring.placement == "pre"},
        _opt_objections,
        zero_biases=_all_biases,
        pipelines=False,
    ),
)
FEATURES = frozenset().union(*(architecture.features for architecture in ARCHITECTURES))


def architectures_for(model: Model) -> list[Architecture]:
    """The classes that compute this model, best first. If there is none, the error says why the nearest does not."""
    config, present = model.config, features_of(model.config)

    def lacking(architecture: Architecture) -> list[str]:
        return [name for name in present if name not in architecture.features]

    def objections(architecture: Architecture) -> list[str]:
        if absent := sorted(architecture.needs.difference(present)):
            return [f"a model without {name}" for name in absent]
        return [*architecture.objections(config), *scaling_objections(config, architecture.scalings)]

    def distance(architecture: Architecture) -> int:
        return len(lacking(architecture)) + len(objections(architecture))

    ranked = sorted(ARCHITECTURES, key=lambda each: (distance(each), each.family != model.family))
    nearest = ranked[0]
    if not distance(nearest):
        return [architecture for architecture in ranked if not distance(architecture)]
    way_out = "TensorRT-LLM's PyTorch backend may serve it: use `weightcast export hf`."
    if lacking(nearest):
        raise MissingFeatureError("trtllm", lacking(nearest), f"Its nearest class is {nearest.name}. {way_out}")
    raise UnsupportedError(
        f"trtllm's nearest class, {nearest.name}, cannot express {'; '.join(objections(nearest))}. {way_out}"
    )
