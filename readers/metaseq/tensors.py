"""metaseq's tensor names and splits."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from ...canonical.model import Check
from ...tensors.compose import split
from ...tensors.tensor import Tensor
from ..common.sharded import Replicas, join
from .sizes import POSITION_OFFSET

_NAME = re.compile(r"decoder\.(?P<layer>layers\.\d+\.)?(?P<module>.+)\.(?P<kind>weight|bias)")
_OUTSIDE_LAYERS: dict[str, tuple[str, int | None]] = {
    "embed_tokens": ("embed", 0),
    "embed_positions": ("positions", None),
    "project_in_dim": ("project_in", None),
    "layer_norm": ("final_norm", None),
    "project_out_dim": ("project_out", None),
    "output_projection": ("head", 0),
}
"""The canonical name, and the axis along which parts join: None where each part holds the whole."""
_IN_LAYERS: dict[str, tuple[str, int | None]] = {
    "self_attn_layer_norm": ("attn_norm", None),
    "self_attn.q_proj": ("attn.q", 0),
    "self_attn.k_proj": ("attn.k", 0),
    "self_attn.v_proj": ("attn.v", 0),
    "self_attn.out_proj": ("attn.o", 1),
    "final_layer_norm": ("mlp_norm", None),
    "fc1": ("mlp.up", 0),
    "fc2": ("mlp.down", 1),
}


def unfused(part: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Whatever its name says, the thirds of qkv_proj are K, V and Q, within each part."""
    tensors: dict[str, Tensor] = {}
    for name, tensor in part.items():
        if ".qkv_proj." in name and tensor.shape and tensor.shape[0] % 3 == 0:
            names = [name.replace("qkv_proj", f"{letter}_proj") for letter in "kvq"]
            if part.keys().isdisjoint(names):
                tensors.update(zip(names, split(tensor, 3), strict=True))
                continue
        if name != "decoder.version":
            tensors[name] = tensor
    return tensors


def joined(slices: Mapping[str, Sequence[Tensor]]) -> tuple[dict[str, Tensor], Check]:
    """Whole tensors under canonical names, and the check of those that every part repeats."""
    tensors, copies = {}, []
    for name, parts in slices.items():
        match = _NAME.fullmatch(name)
        known = match and (_IN_LAYERS if match["layer"] else _OUTSIDE_LAYERS).get(match["module"])
        if not match or not known:
            tensors[f"unclaimed {name}"] = parts[0]
            continue
        module, axis = known
        if axis == 1 and match["kind"] == "bias":  # It is added once, after the parts' results are summed.
            axis = None
        if module == "positions" and parts[0].shape:
            parts = [part[POSITION_OFFSET:] for part in parts]
        if axis is None:
            copies.append(parts)
        tensors[f"{match['layer'] or ''}{module}.{match['kind']}"] = parts[0] if axis is None else join(parts, axis)
    return tensors, Replicas(copies)
