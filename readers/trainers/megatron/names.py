"""Megatron-Core's names. They differ with the layer's implementation and the container, so they are first made one."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

from ....common import limits
from ....common.errors import InputError
from ....families.naming import QKV, Naming
from ....families.naming.steps import InterleaveHeads
from ....tensors.compose import concat
from ....tensors.tensor import Tensor
from ..dialect import Dialect

EMBEDDING, HEAD = "embedding.word_embeddings.weight", "output_layer.weight"
LAYER = re.compile(r"^decoder\.layers\.(\d+)\.")
EXPERT = re.compile(r"\.local_experts\.(\d+)\.")
_MLP = {"gate": "linear_fc1", "up": "linear_fc1", "down": "linear_fc2"}

NAMES = Naming(
    {
        "embed": "embedding.word_embeddings",
        "positions": "embedding.position_embeddings",
        "attn_norm": "input_layernorm",
        **dict.fromkeys(QKV, "self_attention.linear_qkv"),
        "attn.q_norm": "self_attention.q_layernorm",
        "attn.k_norm": "self_attention.k_layernorm",
        "attn.o": "self_attention.linear_proj",
        "mlp_norm": "pre_mlp_layernorm",
        **{f"mlp.{ours}": f"mlp.{theirs}" for ours, theirs in _MLP.items()},
        "mlp.router": "mlp.router",
        **{f"mlp.experts.{ours}": f"mlp.experts.local_experts.{{expert}}.{theirs}" for ours, theirs in _MLP.items()},
        "final_norm": "decoder.final_layernorm",
        "head": "output_layer",
    },
    base="",
    layer="decoder.layers.{}.",
    steps=[InterleaveHeads()],
)
DIALECT = Dialect("Megatron", r"^decoder\.layers\..*self_attention\.linear_proj\.", [NAMES], pads_vocabulary=True)

_RESPELLINGS = {
    r"self_attention\.linear_qkv\.layer_norm_": "input_layernorm.",  # Transformer Engine fuses its norms.
    r"mlp\.linear_fc1\.layer_norm_": "pre_mlp_layernorm.",
    r"experts\.(linear_fc\d\.(?:weight|bias))(\d+)$": r"experts.local_experts.\2.\1",  # Its grouped experts.
    r"experts\.experts\.(\d+)\.": r"experts.local_experts.\1.",
}
_STACKED_LAYERS = re.compile(r"^(decoder\.layers\.)(?!\d)")
_STACKED_EXPERTS = re.compile(r"(\.experts\.)experts\.(?!\d)")


def respelled(name: str) -> str:
    for pattern, spelling in _RESPELLINGS.items():
        name = re.sub(pattern, spelling, name)
    return name


def unstacked(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """`torch_dist` has layers and experts as leading axes, and may keep gate and up apart as `_w` and `_v`."""
    layers = dict(_along_first_axis(tensors, _STACKED_LAYERS, r"\g<1>{}."))
    found = dict(_along_first_axis(layers, _STACKED_EXPERTS, r"\1local_experts.{}."))
    for gate in [name for name in found if name.endswith("_w") and f"{name[:-2]}_v" in found]:
        if found[gate].shape == found[f"{gate[:-2]}_v"].shape != ():
            found[gate[:-2]] = concat([found.pop(gate), found.pop(f"{gate[:-2]}_v")])
    return {respelled(name): tensor for name, tensor in found.items()}


def _along_first_axis(
    tensors: Mapping[str, Tensor], stacked: re.Pattern[str], numbered: str
) -> Iterator[tuple[str, Tensor]]:
    total = sum(tensor.shape[0] for name, tensor in tensors.items() if tensor.shape and stacked.search(name))
    limits.within("The tensor count of this Megatron checkpoint", total, limits.TENSORS)
    for name, tensor in tensors.items():
        if not stacked.search(name):
            yield name, tensor
            continue
        if len(tensor.shape) < 2:
            raise InputError(f"{tensor.label} has no axis for its layers or experts. Copy the checkpoint again.")
        yield from ((stacked.sub(numbered.format(index), name), tensor[index]) for index in range(tensor.shape[0]))
