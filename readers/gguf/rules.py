"""From keys to the fields of a config, as llama.cpp's model files take them."""

from __future__ import annotations

import numpy as np

from ...canonical.parts.mlp import XIELU
from ...canonical.parts.norm import Norm
from ...canonical.parts.positions import QueryTemperature
from ...common.errors import InputError, UnsupportedError, damaged
from ...common.fields import boolean, count, integer, number
from ...families.rules import Draft
from ...tensors.compose import from_array
from ...tensors.dtypes import F32
from .file import ModelFile, Rule
from .positions import LocalLayers, rope, rope_but_in_every_fourth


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


def xielu(file: ModelFile, draft: Draft) -> None:
    """The file has its numbers as keys, each with one for all layers or for each. They become tensors."""
    for name in XIELU:
        key = f"xielu.{name}"
        stated = file.all_keys.raw(key)
        values = np.ravel(stated) if isinstance(stated, np.ndarray) else np.array([file.all_keys.get(key, number)])
        if len(values) not in (1, file.layers):
            raise damaged(file.origin, f"{key} has {len(values)} entries for {file.layers} layers")
        for layer, value in enumerate(np.resize(values, file.layers)):
            file.tensors[f"blk.{layer}.{name}.weight"] = from_array(np.array([value], F32))


def minicpm3_scales(file: ModelFile, draft: Draft) -> None:
    draft["embedding.scale"] = 12.0
    draft["wiring.scale"] = 1.4 / file.layers**0.5
    draft["head.scale"] = 256 / draft["hidden_size"]


def cohere2_moe(file: ModelFile, draft: Draft) -> None:
    """The epsilon that the file has tells the kind of norm. Its dense layers have rope even without the window."""
    if "attention.layer_norm_rms_epsilon" not in file.keys:
        draft["norm.kind"], draft["norm.bias"] = "layer", False
    draft["experts.averages"] = file.has("ffn_up_shexp.weight")
    LocalLayers(4, starts_local=False)(file, draft)
    dense, window = file.keys.get("leading_dense_block_count", integer), draft.get("attention.window")
    if window:
        found = draft["attention.rope"](0)
        draft["attention.rope"] = lambda layer: found if layer < dense or window(layer) else None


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


def cohere_qk_norms(file: ModelFile, draft: Draft) -> None:
    if file.layers >= 64:
        draft["attention.qk_norm"], draft["attention.qk_norm_span"] = True, "each-head"


def stablelm_qk_norms(file: ModelFile, draft: Draft) -> None:
    if file.has("attn_q_norm.weight"):
        draft["attention.qk_norm.bias"], draft["attention.qk_norm_span"] = False, "each-head"
