"""How large a model's weights are, as their files hold them. Only headers are read."""

from __future__ import annotations

import functools
import re
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from ..canonical.checkpoint import Checkpoint, original_dtype
from ..canonical.model import DecoderModel, Model
from ..canonical.parts.experts import Experts
from ..common.errors import InputError
from ..common.fields import Fields
from ..families.drafts import is_draft
from ..quantization.packing.ggml import Decoded, type_name
from ..quantization.quantized_tensor import QuantizedTensor
from ..runtime_formats.quantized import decode, is_quantized
from ..tensors.dtypes import FLOATS, name_of
from ..tensors.reading import Readable, ancestry
from ..tensors.tensor import Tensor
from .like_experts import Folded, folded

_PARTS = {
    "vision": r"vision|visual|image|multi_modal_projector|mm_projector|(^|\.)connector\.",
    "audio": r"audio|speech",
    "multi-token prediction": r"(^|\.)mtp(_layers)?\.|nextn",
    "experts": r"\.experts\.|moe\.(in|out)put_linear",
    "attention": r"attn|attention(?!_(layer)?norm)|\.mixer\.[qkvo]_proj",
    "recurrent layers": r"mamba|\.mixer\.(in_proj|out_proj|x_proj|dt_|conv1d|A_log|D)|\.conv\.",
    "mlp": r"mlp|ffn|feed_forward|moe\.|shared_expert|\.fc\d|(intermediate|output)\.dense|\.mixer\.(up|down|gate)",
    "embedding": r"embed(?!_out)|(^|\.)w[tp]e\.",
    "lm_head": r"(^|\.)(lm_head|embed_out|cls\.predictions)\.|^(\w+\.)?(head|output)\.(weight|bias)",
}
"""Names are all that a model known by name has, and these only group its sizes for the eye. The first match counts."""
_PART = re.compile("|".join(f"(?=.*?(?:{pattern}))(?P<_{i}>)" for i, pattern in enumerate(_PARTS.values())))
_ALL_DIGITS_ALIKE = bytes.maketrans(b"0123456789", b"1111111111")
"""So that a mixture's many names are matched as a few."""
_EXPERTS = re.compile(_PARTS["experts"])
_SIDE_VALUES = re.compile(r"scale|zero|g_idx|absmax|quant_(map|state)|weight_shape|\.biases$")
EXPERT_COUNT_KEYS = ("n_routed_experts", "num_local_experts", "num_experts", "moe_num_experts")
_ACTIVE = ("num_experts_per_tok", "num_experts_per_token", "top_k_experts", "moe_topk", "moe_top_k", "moe_k")


class WeightSummary(NamedTuple):
    parameters: int
    active_parameters: int
    size: int
    dtypes: dict[str, int]
    quantization: str | None
    parts: dict[str, int]


def summarize(model: Model) -> WeightSummary:
    checkpoint = model.as_stored
    stored = folded(_without_aliases(checkpoint.tensors) if checkpoint else {})
    weights, declared = _weights(model, checkpoint, stored)
    dtypes: Counter[str] = Counter()
    schemes: Counter[str] = Counter()
    for name, tensor in weights.tensors.items():
        origin, size = _origin(tensor), tensor.size * weights.copies(name)
        dtypes[_dtype_name(origin)] += size
        if isinstance(origin, QuantizedTensor | Decoded):
            schemes[origin.scheme.name if isinstance(origin, QuantizedTensor) else _dtype_name(origin)] += size
    parts = _parts_of_files(checkpoint, stored) if checkpoint else _parts_of_model(model.tensors)
    parameters = sum(dtypes.values())
    return WeightSummary(
        parameters,
        parameters - _idle_parameters(model, weights),
        sum(parts.values()),
        dict(dtypes.most_common()),
        ", ".join(scheme for scheme, _ in schemes.most_common()) or declared or _by_builder(model),
        dict(parts.most_common()),
    )


def stated_count(config: Mapping[str, Any], *keys: str) -> int:
    """The first of these keys that the language model's config has, or 0."""
    sections = (each for each in (config.get("text_config"), config) if isinstance(each, Mapping))
    return next((section[key] for section in sections for key in keys if type(section.get(key)) is int), 0)


def _weights(model: Model, checkpoint: Checkpoint | None, stored: Folded) -> tuple[Folded, str | None]:
    """One tensor for each weight, without scales; and the name of a scheme that cannot be unpacked."""
    if checkpoint is None or (checkpoint.reading and not checkpoint.reading.left_out):
        return Folded(model.tensors, {}), None
    if not is_quantized(stored.tensors):
        return stored, None
    with suppress(InputError):
        found = decode(stored.tensors, Fields(checkpoint.config, ""), model.folder, checkpoint.where)
        return Folded(found.floats, stored.counts), None
    stated = checkpoint.config.get("quantization_config")
    method = stated.get("quant_algo") or stated.get("quant_method") if isinstance(stated, Mapping) else None
    codes = {name: tensor for name, tensor in stored.tensors.items() if not _SIDE_VALUES.search(name)}
    remark = "not unpacked: each stored value counts as one parameter"
    return Folded(codes, stored.counts), f"{method or 'unknown'} ({remark})"


def _without_aliases(tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    """A tensor with several names, such as a tied head in a torch file, keeps the first."""
    if len(set(tensors.values())) == len(tensors):
        return tensors
    first_names = {tensor: name for name, tensor in reversed(list(tensors.items()))}
    return {name: tensor for name, tensor in tensors.items() if first_names[tensor] == name}


def _by_builder(model: Model) -> str | None:
    scheme = model.quantization.by_builder
    return f"{scheme} (stored as floats, which the engine's builder rounds)" if scheme else None


def _origin(tensor: Readable) -> Readable:
    """The stored tensor, or the quantised weight, that a tensor is a view of."""
    while tensor.parents and not isinstance(tensor, QuantizedTensor | Decoded):
        tensor = tensor.parents[0]
    return tensor


def _dtype_name(origin: Readable) -> str:
    if block_type := type_name(origin):
        return block_type.lower()
    if not isinstance(origin, QuantizedTensor):
        return name_of(origin.dtype)
    codes = origin.grid.codes
    if codes.dtype in FLOATS:
        return name_of(codes.dtype)
    return f"{'fp' if codes.levels else 'int'}{codes.bits}"


def _part_of(name: str) -> str:
    return _part_of_pattern(name.encode(errors="replace").translate(_ALL_DIGITS_ALIKE))


@functools.lru_cache(4096)
def _part_of_pattern(name: bytes) -> str:
    match = _PART.match(name.decode())
    return list(_PARTS)[int(str(match.lastgroup)[1:])] if match else "other"


def _bytes(tensor: Tensor) -> int:
    return tensor.size * original_dtype(tensor, tensor.dtype).itemsize if tensor.parents else tensor.nbytes


def _parts_of_files(checkpoint: Checkpoint, stored: Folded) -> Counter[str]:
    parts: Counter[str] = Counter()
    for name, tensor in stored.tensors.items():
        part = "multi-token prediction" if is_draft(name, checkpoint.config) else _part_of(name)
        parts[part] += _bytes(tensor) * stored.copies(name)
    return parts


def _parts_of_model(weights: Mapping[str, Tensor]) -> Counter[str]:
    """Codes and scales may be shared by several weights, so the bytes of each are counted only the first time."""
    parts: Counter[str] = Counter()
    counted: set[Readable] = set()
    for name, tensor in weights.items():
        if isinstance(_origin(tensor), QuantizedTensor | Decoded):
            stored = {each for each in ancestry([tensor]) if not each.parents} - counted
            counted |= stored
            parts[_part_of(name)] += sum(each.nbytes for each in stored)
        else:
            parts[_part_of(name)] += _bytes(tensor)
    return parts


def _idle_parameters(model: Model, weights: Folded) -> int:
    """Those of the experts that a token is not routed to."""
    if isinstance(model, DecoderModel):
        shares = [1 - each.active / each.count for each in model.config.find_all(Experts)]
        share = shares[0] if shares else 0.0
    else:
        config = model.checkpoint.config if model.checkpoint else {}
        active, count = stated_count(config, *_ACTIVE), stated_count(config, *EXPERT_COUNT_KEYS)
        share = 1 - active / count if 0 < active < count else 0.0
    sizes = (each.size * weights.copies(name) for name, each in weights.tensors.items() if _EXPERTS.search(name))
    return round(share * sum(sizes)) if share else 0
