"""Where each model class of TensorRT-LLM takes LoRA, and the names by which its loader finds that in a PEFT folder."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

MODULE_IDS = {
    "attn_qkv": 0,
    "attn_q": 1,
    "attn_k": 2,
    "attn_v": 3,
    "attn_dense": 4,
    "mlp_h_to_4h": 5,
    "mlp_4h_to_h": 6,
    "mlp_gate": 7,
    "moe_h_to_4h": 13,
    "moe_4h_to_h": 14,
    "moe_gate": 15,
    "moe_router": 16,
}


class Module(NamedTuple):
    target: str
    """TensorRT-LLM's name for it."""
    peft: str
    """Its name in a layer of the folder. {} stands for the number of an expert."""
    matrices: tuple[str, ...]
    """The canonical modules whose rows it holds, in order."""


Group = tuple[Module, ...]
"""Modules that the graph applies only if it has them all. Zeros stand in for those that an adapter leaves alone."""


def _group(*modules: tuple[str, str, str]) -> Group:
    return tuple(Module(target, peft, tuple(matrices.split())) for target, peft, matrices in modules)


def _gated(kind: str, peft: str, canonical: str, names: str = "gate_proj up_proj down_proj") -> Group:
    """TensorRT-LLM calls the gate h_to_4h, and the up projection its gate."""
    targets, roles = (f"{kind}_h_to_4h", f"{kind}_gate", f"{kind}_4h_to_h"), ("gate", "up", "down")
    rows = zip(targets, names.split(), roles, strict=True)
    return _group(*((target, f"{peft}.{name}", f"{canonical}.{role}") for target, name, role in rows))


_QKV = _group(*((f"attn_{x}", f"self_attn.{x}_proj", f"attn.{x}") for x in "qkv"))
_FUSED_QKV = _group(("attn_qkv", "self_attn.qkv_proj", "attn.q attn.k attn.v"))
_OUT = _group(("attn_dense", "self_attn.o_proj", "attn.o"))
_MLP = _gated("mlp", "mlp", "mlp")
_GATE_AND_UP, _DOWN = _MLP[:2], _MLP[2:]

_LLAMA = (_QKV, _OUT, _GATE_AND_UP, _DOWN)
_MIXTRAL = (
    _QKV,
    _OUT,
    _gated("moe", "block_sparse_moe.experts.{}", "mlp.experts", "w1 w3 w2"),
    _group(("moe_router", "block_sparse_moe.gate", "mlp.router")),
)
_QWEN3_MOE = (
    _QKV,
    _OUT,
    _gated("moe", "mlp.experts.{}", "mlp.experts"),
    _group(("moe_router", "mlp.gate", "mlp.router")),
)
_STARCODER2 = (
    _QKV,
    _OUT,
    _group(("mlp_h_to_4h", "mlp.c_fc", "mlp.up")),
    _group(("mlp_4h_to_h", "mlp.c_proj", "mlp.down")),
)

GROUPS: Mapping[str, tuple[Group, ...]] = {
    "LlamaForCausalLM": _LLAMA,
    "MistralForCausalLM": _LLAMA,
    "GemmaForCausalLM": _LLAMA,
    "Gemma2ForCausalLM": _LLAMA,
    "Gemma3ForCausalLM": _LLAMA,
    "Qwen2ForCausalLM": _LLAMA,
    "Qwen3ForCausalLM": _LLAMA,
    "MixtralForCausalLM": _MIXTRAL,
    "Qwen3MoeForCausalLM": _QWEN3_MOE,
    "Phi3ForCausalLM": (_FUSED_QKV, _OUT, _DOWN),  # It loads an update of gate_up_proj, and its MLP never applies that.
    "PhiMoEForCausalLM": _MIXTRAL,
    "PhiForCausalLM": (_QKV,),
    "GPTForCausalLM": _STARCODER2,
}
"""By class. The others take no LoRA. Qwen2-MoE has code for it, on which the builder fails."""
PYTORCH_MODULES = frozenset(module for group in (*_LLAMA, _FUSED_QKV) for module in group)
"""Those that the PyTorch backend finds under these names."""
