"""From keys to the fields of a config, as llama.cpp's model files take them."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from ...canonical.parts.attention import Attention
from ...canonical.parts.base import Op
from ...canonical.parts.delta_net import DeltaNet
from ...canonical.parts.experts import Experts
from ...canonical.parts.mamba2 import Mamba2
from ...canonical.parts.mlp import Mlp
from ...canonical.parts.norm import Norm
from ...canonical.parts.positions import Alibi, QueryTemperature
from ...canonical.parts.rope import Rope, YarnScaling, yarn_magnitude
from ...canonical.parts.short_conv import ShortConv
from ...common.errors import InputError, UnsupportedError
from ...common.fields import boolean, count, integer, list_of, number
from ...families.rules import Draft
from .file import ModelFile, Rule
from .rope import original_context, read_rope


def sizes(file: ModelFile, draft: Draft) -> None:
    keys, embedding = file.keys, file.tensors.get("token_embd.weight")
    if embedding is None:
        raise InputError(f"{file.origin} has no token_embd.weight. If it holds only a vocabulary, fetch the model.")
    hidden, heads = keys.get("embedding_length", count), file.largest("attention.head_count")
    draft["hidden_size"], draft["context"], draft["layers"] = hidden, keys.get("context_length", count), file.layers
    draft["embedding.vocab_size"] = embedding.shape[0]
    draft["head.tied"] = not file.has("output.weight")
    is_rms = draft.get("norm.kind", "rms") == "rms"
    rms_epsilon = keys.get("attention.layer_norm_rms_epsilon", number, None) if is_rms else None
    draft["norm.eps"] = rms_epsilon or keys.get("attention.layer_norm_epsilon", number)
    draft["mlp.width"] = file.by_layer("feed_forward_length", 0)
    draft["attention.heads"] = max(heads, 1)
    draft["attention.kv_heads"] = file.by_layer("attention.head_count_kv", heads)
    draft["attention.head_dim"] = keys.get("attention.key_length", count, hidden // max(heads, 1))
    draft["attention.qkv_bias"] = file.has("attn_q.bias") or file.has("attn_qkv.bias")


def present(path: str, tensor: str) -> Rule:
    """For what llama.cpp computes if the file has a tensor for it."""
    return lambda file, draft: draft.__setitem__(path, file.has(tensor))


def optional(path: str, key: str) -> Rule:
    return lambda file, draft: draft.__setitem__(path, file.switch(key))


def rope(file: ModelFile, draft: Draft) -> None:
    draft["attention.rope"] = read_rope(file, draft.head_dim)


def rope_but_in_every_fourth(file: ModelFile, draft: Draft) -> None:
    found = read_rope(file, draft.head_dim)
    draft["attention.rope"] = lambda layer: found if (layer + 1) % 4 else None


def rope_pattern(file: ModelFile, draft: Draft) -> None:
    """Newer files list the layers that have rope."""
    if "attention.rope_pattern" in file.keys and (found := draft.get("attention.rope")):
        ropes = [found(layer) if callable(found) else found for layer in range(file.layers)]
        usual, turns = next(filter(None, ropes), None), file.by_layer("attention.rope_pattern")
        draft["attention.rope"] = lambda layer: (ropes[layer] or usual) if turns(layer) else None


@dataclass(frozen=True)
class LocalLayers:
    """Layers with a sliding window, which are all but the last of each period, and the rope of both kinds."""

    period: int
    ropes: Callable[[ModelFile, Rope], tuple[Rope | None, Rope | None]] = lambda file, rope: (rope, rope)
    """Those of the local layers and of the others."""
    usual_window: int = 0

    def __call__(self, file: ModelFile, draft: Draft) -> None:
        window = file.keys.get("attention.sliding_window", integer, self.usual_window)
        found = read_rope(file, draft.head_dim)
        if not window:
            draft["attention.rope"] = found
            return
        is_local, (local_rope, other_rope) = self._pattern(file), self.ropes(file, found)
        draft["attention.window"] = lambda layer: window if is_local(layer) else None
        draft["attention.rope"] = lambda layer: local_rope if is_local(layer) else other_rope

    def _pattern(self, file: ModelFile) -> Callable[[int], bool]:
        key = "attention.sliding_window_pattern"
        if isinstance(file.keys.raw(key), list):
            listed = file.keys.get(key, list_of(boolean))
            return lambda layer: layer < len(listed) and listed[layer]
        period = file.keys.get(key, integer, self.period)
        return lambda layer: period == 0 or layer % period < period - 1


def local_rope_only(file: ModelFile, rope: Rope) -> tuple[Rope, None]:
    return rope, None


def local_rope_unscaled(file: ModelFile, rope: Rope) -> tuple[Rope, Rope]:
    return replace(rope, scaling=None), rope


def local_rope_of_its_own(file: ModelFile, rope: Rope) -> tuple[Rope, Rope]:
    return Rope(file.keys.get("rope.freq_base_swa", number, 1e4), rope.dims), rope


def experts(file: ModelFile, draft: Draft) -> None:
    """They are as wide as the MLP would be."""
    if total := file.keys.get("expert_count", integer, 0):
        draft["experts.count"], draft["experts.active"] = total, file.by_layer("expert_used_count")
        if (groups := file.keys.get("expert_group_count", integer, 1)) > 1:
            draft["experts.router.groups"] = groups
            draft["experts.router.active_groups"] = file.keys.get("expert_group_used_count", count)


def narrow_experts(file: ModelFile, draft: Draft) -> None:
    experts(file, draft)
    usual = file.largest("feed_forward_length", 0) // max(1, file.largest("expert_used_count"))
    draft["experts.expert.width"] = file.largest("expert_feed_forward_length", usual)


def shared_expert(file: ModelFile, draft: Draft) -> None:
    if file.has("ffn_up_shexp.weight"):
        usual = file.largest("feed_forward_length", 0)
        draft["experts.shared.width"] = file.keys.get("expert_shared_feed_forward_length", count, usual)


def routing(file: ModelFile, draft: Draft) -> None:
    scores = {0: draft.get("experts.router.score"), 1: "softmax", 2: "sigmoid"}
    if (function := file.keys.get("expert_gating_func", integer, 0)) not in scores:
        raise UnsupportedError(f"{file.origin} has the unknown expert_gating_func {function}.")
    draft["experts.router.score"] = scores[function]
    draft["experts.router.renormalize"] = file.keys.get("expert_weights_norm", boolean, False)
    draft["experts.router.scale"] = file.switch("expert_weights_scale")
    draft["experts.router.selection_bias"] = file.has("exp_probs_b.bias")


def dense_layers_first(mixer: type[Op]) -> Rule:
    def rule(file: ModelFile, draft: Draft) -> None:
        dense = file.keys.get("leading_dense_block_count", integer, 0)
        draft["ops"] = lambda layer: (mixer, Mlp if layer < dense else Experts)
        if shared := file.keys.get("expert_shared_count", integer):
            draft["experts.shared.width"] = shared * draft["experts.expert.width"]

    return rule


def latent_attention(file: ModelFile, draft: Draft) -> None:
    """Files from before 2025 have no keys that end in _mla."""
    keys = file.keys
    head_dim = keys.get("attention.key_length_mla", count, None) or draft.head_dim
    found = read_rope(file, draft.head_dim)
    draft["latent.heads"], draft["latent.plain_dim"] = draft["attention.heads"], head_dim - found.dims
    draft["latent.value_dim"] = keys.get("attention.value_length_mla", count, None) or keys.get(
        "attention.value_length", count
    )
    draft["latent.kv_rank"] = keys.get("attention.kv_lora_rank", count)
    draft["latent.q_rank"] = keys.get("attention.q_lora_rank", integer, 0) or None
    multiplier = keys.get("rope.scaling.yarn_log_multiplier", number, 0)
    if isinstance(scaling := found.scaling, YarnScaling) and scaling.factor >= 1:
        if multiplier:
            scaling = replace(scaling, magnitude=scaling.magnitude / yarn_magnitude(scaling.factor))
        on_both = scaling.magnitude * (1 + multiplier * math.log(scaling.factor))
        if not math.isclose(on_both, 1, rel_tol=1e-6):
            draft["latent.scale"] = on_both * on_both / math.sqrt(head_dim)
    elif scaling:
        raise UnsupportedError(f"{file.origin} has latent attention with {scaling.kind} rope, which no family has.")
    draft["latent.rope"] = replace(found, scaling=scaling)


def gemma_scales(layers_of_27b: int = 0) -> Rule:
    def rule(file: ModelFile, draft: Draft) -> None:
        draft["embedding.scale"] = draft["hidden_size"] ** 0.5
        if file.layers == layers_of_27b:
            draft["attention.scale"] = max(1, draft["hidden_size"] // draft["attention.heads"]) ** -0.5

    return rule


def gemma2_soft_caps(file: ModelFile, draft: Draft) -> None:
    draft["attention.soft_cap"] = file.keys.get("attn_logit_softcapping", number, 50.0)
    draft["head.soft_cap"] = file.keys.get("final_logit_softcapping", number, 30.0)


def granite_scales_and_rope(file: ModelFile, draft: Draft) -> None:
    draft["embedding.scale"], draft["wiring.scale"] = file.switch("embedding_scale"), file.switch("residual_scale")
    draft["attention.scale"] = file.switch("attention.scale")
    draft["head.scale"] = 1 / (file.switch("logit_scale") or 1)
    if file.keys.get("rope.scaling.finetuned", boolean, True):
        rope(file, draft)


def rope_and_temperature(file: ModelFile, draft: Draft) -> None:
    found = read_rope(file, draft.head_dim, has_betas=True)
    weight = file.switch("rope.scaling.yarn_log_multiplier")
    if weight and weight > 0 and isinstance(scaling := found.scaling, YarnScaling):
        magnitude = scaling.magnitude / yarn_magnitude(scaling.factor, weight)
        found = replace(found, scaling=replace(scaling, magnitude=magnitude))
    draft["attention.rope"] = found
    if strength := file.switch("attention.temperature_scale"):
        draft["attention.temperature"] = QueryTemperature(strength, original_context(file))


def llama4(file: ModelFile, draft: Draft) -> None:
    step, total = file.keys.get("interleave_moe_layer_step", count), file.keys.get("expert_count", count)
    draft["experts.count"] = lambda layer: None if (layer + 1) % step else total
    draft["experts.shared.width"] = draft["experts.expert.width"]
    qk_norm = None if total == 128 else Norm(eps=draft["norm.eps"], gain=False)
    if file.keys.get("attention.sliding_window", integer, None) == 0:
        raise UnsupportedError(f"{file.origin} is a llama4 without chunked attention, which weightcast does not read.")
    rope_but_in_every_fourth(file, draft)
    draft["attention.qk_norm"] = lambda layer: qk_norm if (layer + 1) % 4 else None
    draft["attention.chunk"] = lambda layer: 8192 if (layer + 1) % 4 else None
    draft["attention.temperature"] = lambda layer: None if (layer + 1) % 4 else QueryTemperature(0.1, 8192, 1)


def parallel_residual(file: ModelFile, draft: Draft) -> None:
    draft["wiring.placement"] = "parallel-own-norms" if file.keys.get("use_parallel_residual", boolean) else "pre"


def placement_by(tensor: str, with_it: str, without: str) -> Rule:
    return lambda file, draft: draft.__setitem__("wiring.placement", with_it if file.has(tensor) else without)


def optional_alibi(file: ModelFile, draft: Draft) -> None:
    if max_bias := file.switch("attention.max_alibi_bias"):
        draft["attention.alibi"] = Alibi(max_bias)


def cohere_qk_norms(file: ModelFile, draft: Draft) -> None:
    if file.layers >= 64:
        draft["attention.qk_norm"], draft["attention.qk_norm_span"] = True, "each-head"


def stablelm_qk_norms(file: ModelFile, draft: Draft) -> None:
    if file.has("attn_q_norm.weight"):
        draft["attention.qk_norm.bias"], draft["attention.qk_norm_span"] = False, "each-head"


def exaone4_positions(file: ModelFile, draft: Draft) -> None:
    (LocalLayers(4, local_rope_only, 4096) if file.layers == 64 else rope)(file, draft)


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
    period, mlp = keys.get("full_attention_interval", count, 4), Experts if draft.get("experts.count") else Mlp
    is_listed = "attention.recurrent_layers" in keys
    recurs = file.by_layer("attention.recurrent_layers") if is_listed else lambda layer: (layer + 1) % period
    draft["ops"] = lambda layer: (DeltaNet if recurs(layer) else Attention, mlp)


def short_conv(file: ModelFile, draft: Draft) -> None:
    draft["short_conv.conv_width"] = file.keys.get("shortconv.l_cache", count)
    if file.switch("attention.sliding_window"):
        draft["attention.window"] = file.keys.get("attention.sliding_window", count)


def attention_or(other: type[Mamba2 | ShortConv]) -> Rule:
    """A layer without kv heads has the other mixer."""

    def rule(file: ModelFile, draft: Draft) -> None:
        kv_heads, mlp = draft["attention.kv_heads"], Experts if draft.get("experts.count") else Mlp
        draft["ops"] = lambda layer: (Attention if kv_heads(layer) else other, mlp)

    return rule


def one_op_in_each_layer(file: ModelFile, draft: Draft) -> None:
    kv_heads, width = draft["attention.kv_heads"], draft["mlp.width"]
    mlp = Experts if draft.get("experts.count") else Mlp
    draft["ops"] = lambda layer: (mlp if width(layer) else Attention if kv_heads(layer) else Mamba2,)
