"""What a layer has in place of plain attention."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from ...canonical.parts.attention import Attention
from ...canonical.parts.delta_net import DeltaNet
from ...canonical.parts.experts import Experts
from ...canonical.parts.latent_attention import LatentAttention
from ...canonical.parts.mamba2 import Mamba2
from ...canonical.parts.mlp import Mlp
from ...canonical.parts.rope import YarnScaling, yarn_magnitude
from ...canonical.parts.short_conv import ShortConv
from ...common.errors import UnsupportedError
from ...common.fields import count, integer, number
from ...families.rules import Draft
from .file import ModelFile, Rule
from .rope import read_rope


def latent_attention(file: ModelFile, draft: Draft) -> None:
    """Files from before 2025 have no keys that end in _mla."""
    keys = file.keys
    head_dim = keys.get("attention.key_length_mla", count, None) or draft.head_dim
    found = read_rope(file, draft.head_dim)
    draft["latent.heads"], draft["latent.plain_dim"] = draft["attention.heads"], head_dim - found.dims
    value_dim = keys.get("attention.value_length_mla", count, None)
    draft["latent.value_dim"] = value_dim or keys.get("attention.value_length", count)
    draft["latent.kv_rank"] = keys.get("attention.kv_lora_rank", count)
    draft["latent.q_rank"] = keys.get("attention.q_lora_rank", integer, 0) or None
    multiplier = keys.get("rope.scaling.yarn_log_multiplier", number, 0)
    if isinstance(scaling := found.scaling, YarnScaling) and scaling.factor >= 1:
        if multiplier:
            weight = 10 * multiplier if file.architecture == "deepseek32" else 1
            scaling = replace(scaling, magnitude=scaling.magnitude / yarn_magnitude(scaling.factor, weight))
        on_both = scaling.magnitude * (1 + multiplier * math.log(scaling.factor))
        if not math.isclose(on_both, 1, rel_tol=1e-6):
            draft["latent.scale"] = on_both * on_both / math.sqrt(head_dim)
    elif scaling:
        raise UnsupportedError(f"{file.origin} has latent attention with {scaling.kind} rope, which no family has.")
    draft["latent.rope"] = replace(found, scaling=scaling)


def expanded_latent_attention(file: ModelFile, draft: Draft) -> None:
    """MiniCPM 3's, which caches whole keys and values. The latter share out the hidden size unless the file says."""
    keys, heads = file.keys, draft["attention.heads"]
    draft["mixer"], draft["latent.heads"] = LatentAttention, heads
    draft["latent.rope"] = found = read_rope(file, draft.head_dim)
    draft["latent.plain_dim"] = draft.head_dim - found.dims
    draft["latent.value_dim"] = keys.get("attention.value_length", count, draft["hidden_size"] // heads)
    draft["latent.kv_rank"] = keys.get("attention.kv_lora_rank", count)
    draft["latent.q_rank"] = keys.get("attention.q_lora_rank", count)


def mamba(file: ModelFile, draft: Draft) -> None:
    keys = file.keys
    draft["mamba.heads"] = heads = keys.get("ssm.time_step_rank", count)
    draft["mamba.head_dim"] = keys.get("ssm.inner_size", count) // heads
    draft["mamba.state_size"] = keys.get("ssm.state_size", count)
    draft["mamba.groups"] = draft["mamba.norm_groups"] = keys.get("ssm.group_count", count)
    draft["mamba.conv_width"] = keys.get("ssm.conv_kernel", count)


def delta_net(file: ModelFile, draft: Draft) -> None:
    keys = file.keys
    draft["delta.key_heads"] = keys.get("ssm.group_count", count)
    draft["delta.value_heads"] = heads = keys.get("ssm.time_step_rank", count)
    draft["delta.key_dim"] = keys.get("ssm.state_size", count)
    draft["delta.value_dim"] = keys.get("ssm.inner_size", count) // heads
    draft["delta.conv_width"] = keys.get("ssm.conv_kernel", count)
    recurs = _recurrent_layers(file)
    draft["mixer"] = lambda layer: DeltaNet if recurs(layer) else Attention


def _recurrent_layers(file: ModelFile) -> Callable[[int], object]:
    """Ollama's files tell them by having no kv heads."""
    period, kv_heads = file.keys.get("full_attention_interval", count, 4), file.by_layer("attention.head_count_kv", 1)
    if "attention.recurrent_layers" in file.keys:
        return file.by_layer("attention.recurrent_layers")
    if not all(map(kv_heads, range(file.layers))):
        return lambda layer: not kv_heads(layer)
    return lambda layer: (layer + 1) % period


def short_conv(file: ModelFile, draft: Draft) -> None:
    draft["short_conv.conv_width"] = file.keys.get("shortconv.l_cache", count)
    if file.switch("attention.sliding_window"):
        draft["attention.window"] = file.keys.get("attention.sliding_window", count)


def attention_or(other: type[Mamba2 | ShortConv]) -> Rule:
    """A layer without kv heads has the other mixer."""

    def rule(file: ModelFile, draft: Draft) -> None:
        kv_heads = draft["attention.kv_heads"]
        draft["mixer"] = lambda layer: Attention if kv_heads(layer) else other

    return rule


def one_op_in_each_layer(file: ModelFile, draft: Draft) -> None:
    kv_heads, width = draft["attention.kv_heads"], draft["mlp.width"]
    mlp = Experts if draft.get("experts.count") else Mlp
    draft["ops"] = lambda layer: (mlp if width(layer) else Attention if kv_heads(layer) else Mamba2,)
