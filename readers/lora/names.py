"""From the name under which a tensor is stored to the one that transformers gives it on loading, which adapters use.

The sweep over transformers' classes (tests/by_name) shows when a release needs a new line here.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np

from ...common.errors import InputError
from ...common.fields import Fields, count
from ...tensors.dtypes import Array

_CONTAINERS = re.compile(
    r"(?<![^.])(model|language_model|text_model|llm|backbone|transformer)\.|(?<=vision_tower\.)vision_model\."
)
"""Modules that only hold others. Releases and wrappers nest them in different ways."""
_IN_ANY_MODEL = {
    r"\.block_sparse_moe\.": ".mlp.",
    r"(experts(\.\d+)?)\.w1\.": r"\1.gate_proj.",
    r"(experts(\.\d+)?)\.w2\.": r"\1.down_proj.",
    r"(experts(\.\d+)?)\.w3\.": r"\1.up_proj.",
    r"experts\.(gate_up|down)_projs\.(\d+)\.": r"experts.\2.\1_proj.",  # Unsloth's gpt-oss, as is the next.
    r"\.router\.linear\.": ".router.",
    r"^embed_out\.": "lm_head.",
}
_HYPER_CONNECTION = ("fn", "base", "scale")
_RENAMED: dict[str, dict[str, str]] = {
    "aria aria_text": {"experts.fc1.weight": "experts.gate_up_proj", "experts.fc2.weight": "experts.down_proj"},
    "axk1": {"post_mlp_layernorm": "mlp.post_mlp_layernorm"},
    "axk2": {"W_down": "mlp.fc1", "W_up": "mlp.fc2", "self_attn.q_b_proj": "self_attn.q_gate_proj"},
    "bailing_hybrid sarvam_moe param2moe": {
        "word_embeddings": "embed_tokens",
        "attention": "self_attn",
        "dense": "o_proj",
        "f_proj": "forget_gate.f_proj",
        "query_layernorm": "q_norm",
        "key_layernorm": "k_norm",
    },
    "cosmos3_omni": {
        **{
            part: f"visual.{part}" for part in ("patch_embed", "pos_embed", "blocks", "merger", "deepstack_merger_list")
        },
        **{f"to_{part}": f"{part}_proj" for part in "qkv"},
        "to_out": "o_proj",
        "norm_q": "q_norm",
        "norm_k": "k_norm",
    },
    "deepseek_v4": {
        "attn": "self_attn",
        "ffn": "mlp",
        "embed": "embed_tokens",
        "head": "lm_head",
        "attn_norm": "input_layernorm",
        "ffn_norm": "post_attention_layernorm",
        "q_norm": "q_a_norm",
        "indexer.weights_proj": "compressor.indexer.scorer.weights_proj",
        "indexer.wq_b": "compressor.indexer.q_b_proj",
        "indexer.compressor": "compressor.indexer",
        "wq_a": "q_a_proj",
        "wq_b": "q_b_proj",
        "wkv": "kv_proj",
        "wgate": "gate_proj",
        "wo_a": "o_a_proj",
        "wo_b": "o_b_proj",
        "self_attn.norm": "self_attn.kv_norm",
        "compressor.norm": "compressor.kv_norm",
        "indexer.norm": "indexer.kv_norm",
        "ape": "position_bias",
        "attn_sink": "sinks",
        "mlp.gate.bias": "mlp.gate.e_score_correction_bias",
        **{f"hc_{site}_{part}": f"{site}_hc.{part}" for site in ("attn", "ffn") for part in _HYPER_CONNECTION},
        **{f"hc_head_{part}": f"hc_head.hc_{part}" for part in _HYPER_CONNECTION},
    },
    "dory": {"self_attn.g_proj": "self_attn.gate_proj", "embeddings": "embed_tokens"},
    "ergo": {
        "tok_embeddings": "embed_tokens",
        "output": "lm_head",
        "feed_forward": "mlp",
        "attention": "self_attn",
        "wqkv": "qkv_proj",
        "wo": "o_proj",
        "mlp.up_proj": "mlp.experts.up_proj",
        "mlp.down_proj": "mlp.experts.down_proj",
        "up": "up_proj",
        "down": "down_proj",
        "gate_kernel": "gate.linear.weight",
        "shared_up_proj": "shared_experts.up_proj.weight",
        "shared_down_proj": "shared_experts.down_proj.weight",
        "attention_norm": "input_layernorm",
        "post_attention_norm": "post_attention_layernorm",
        "ffn_norm": "pre_feedforward_layernorm",
        "post_ffn_norm": "post_feedforward_layernorm",
        "post_attention_residual.scale": "attention_residual_gate.weight",
        "post_ffn_residual.scale": "feedforward_residual_gate.weight",
        "shared_expert_output_norm.scale": "shared_experts.norm.weight",
    },
    "exaone": {
        "wte": "embed_tokens",
        "h": "layers",
        "attn.attention": "self_attn",
        "out_proj": "o_proj",
        "c_fc_0": "gate_proj",
        "c_fc_1": "up_proj",
        "c_proj": "down_proj",
        "ln_1": "input_layernorm",
        "ln_2": "post_attention_layernorm",
        "ln_f": "norm",
    },
    "gemma4_unified": {
        "embed_vision.embedding_projection": "embed_vision.multimodal_embedder.embedding_projection",
        "vision_embedder": "embed_vision",
    },
    "granitemoe granitemoeshared granitemoehybrid granitemoe_swa": {
        "block_sparse_moe.input_linear.weight": "block_sparse_moe.experts.gate_up_proj",
        "block_sparse_moe.output_linear.weight": "block_sparse_moe.experts.down_proj",
        "router.layer": "router",
    },
    "hrm_text": {"attn": "self_attn"},
    "hy_v3": {"router.gate": "gate", "shared_mlp": "shared_experts"},
    "hy_v4": {
        "linear_gate": "gate_proj",
        **{f"hc_pre.hc_attn_layer.hc_{part}": f"attn_hc.{part}" for part in _HYPER_CONNECTION},
        **{f"hc_pre.hc_mlp_layer.hc_{part}": f"ffn_hc.{part}" for part in _HYPER_CONNECTION},
        **{f"hc_pre.hc_head.hc_head_{part}": f"hc_head.hc_{part}" for part in _HYPER_CONNECTION},
    },
    "hyperclovax_vision_v2": {"vision_projector": "projector"},
    "inkling2_text inkling2_loop_text": {
        "unembed": "lm_head",
        "embed": "embed_tokens",
        "attn": "self_attn",
        "attn_sink_proj": "sink_proj",
        "wq_du": "q_proj.linear",
        "wk_dv": "k_proj.linear",
        "wv_dv": "v_proj.linear",
        "wo_ud": "o_proj.linear",
        "wr_du": "relative_position_bias.linear",
        "gate_attn": "o_proj.gate_proj",
        "k_sconv": "k_proj.sconv",
        "v_sconv": "v_proj.sconv",
        "weight_proj": "weight_proj.weight",
        "attn_sconv": "post_attention_convolution",
        "mlp_sconv": "post_mlp_convolution",
        "controllers.self_attn": "q_message_gate",
        "controllers.k": "k_message_gate",
        "controllers.v": "v_message_gate",
        "controllers.mlp": "mlp_message_gate",
        "down_weight": "down_proj.weight",
        "gain_weight": "message_gate_proj.weight",
        "forget_weight": "forget_gate_proj.weight",
    },
    "inkling_mm_model": {f"visual.layers.linear_{i}": f"vision_tower.encoder_layers.{i}.projection" for i in range(8)},
    "inkling_text": {
        "unembed": "lm_head",
        "embed": "embed_tokens",
        "attn": "self_attn",
        "wq_du": "q_proj",
        "wk_dv": "k_proj",
        "wv_dv": "v_proj",
        "wr_du": "r_proj",
        "wo_ud": "o_proj",
    },
    "kimi_k25": {
        "blocks": "layers",
        "vision_tower.encoder": "vision_tower",
        "pos_emb.weight": "pos_emb.position_embeddings",
        "norm1": "norm2",
        "norm0": "norm1",
        "wo": "attn.proj",
        "mlp.fc1": "mlp.fc2",
        "mlp.fc0": "mlp.fc1",
        "proj.0": "in_proj",
        "proj.2": "out_proj",
    },
    "kimi_linear": {"f_a_proj": "forget_gate.f_a_proj", "f_b_proj": "forget_gate.f_b_proj"},
    "kolibri1": {"post_attn_norm": "post_self_attn_layernorm", "post_ffn_norm": "post_mlp_layernorm"},
    "laguna": {"shared_expert": "shared_experts"},
    "lara_mini": {"out_norm": "norm"},
    "lfm3": {"self_attn.gate_proj": "self_attn.g_proj"},
    "lfm3_vl": {"patchifier": "patch_embed"},
    "llava_onevision1_5": {
        "merger.ln_q": "merger.norm",
        "merger.mlp.0": "merger.linear_fc1",
        "merger.mlp.2": "merger.linear_fc2",
    },
    "minicpm5_moe": {"self_attn.q_proj": "self_attn.q_gate_proj"},
    "minimax_m3_vl": {
        "encoder.layers": "layers",
        "patch_merge_mlp.linear_1": "multi_modal_projector.merge_linear_1",
        "patch_merge_mlp.linear_2": "multi_modal_projector.merge_linear_2",
    },
    "minimax_m3_vl minimax_m3_vl_text": {
        f"index_{part}_{kind}": f"indexer.{part}_{kind}" for part in "qk" for kind in ("proj", "norm")
    },
    "olmo_hybrid": {"attention_layer_norm": "input_layernorm", "feedforward_layer_norm": "post_attention_layernorm"},
    "ovis2_5": {
        "visual_tokenizer.vit": "vision_tower",
        "encoder.layers": "layers",
        "visual_tokenizer.head.0": "multi_modal_projector.visual_tokenizer.linear",
        "visual_tokenizer.head.1": "multi_modal_projector.visual_tokenizer.norm",
        "vte": "multi_modal_projector.visual_embeddings_table",
    },
    "phimoe": {"gate": "router"},
    "qianfan_ocr": {
        "vision_model": "vision_tower",
        "encoder.layers": "layers",
        "attn.proj": "attention.projection_layer",
        "mlp1.0": "multi_modal_projector.layer_norm",
        "mlp1.1": "multi_modal_projector.linear_1",
        "mlp1.3": "multi_modal_projector.linear_2",
    },
    "step3p5 step3p7": {
        "share_expert": "mlp.shared_experts",
        **{f"moe.{part}_proj.weight": f"mlp.experts.{part}_proj" for part in ("gate", "up", "down")},
        "moe": "mlp",
    },
}
"""For some model types: runs of whole components, stored and loaded. They are replaced in this order."""

Start = Callable[[int, int, Mapping[str, Any]], int]
"""The first row of a part, given its rows, those of the whole, and the config."""


def _after(parts: int) -> Start:
    return lambda rows, total, config: parts * rows


def _from_end(parts: int) -> Start:
    return lambda rows, total, config: total - parts * rows


def _before_decay_rows(rows: int, total: int, config: Mapping[str, Any]) -> int:
    return total - rows - 2 * int(config.get("linear_num_value_heads", total))


_SPLIT: dict[str, dict[str, tuple[str, Start]]] = {
    "sarvam_moe param2moe": {
        "q_proj": ("query_key_value", _after(0)),
        "k_proj": ("query_key_value", _from_end(2)),
        "v_proj": ("query_key_value", _from_end(1)),
    },
    "hrm_text": {
        **{f"self_attn.{part}_proj": ("self_attn.gqkv_proj", _after(i)) for i, part in enumerate(("gate", *"qkv"))},
        **{f"mlp.{part}_proj": ("mlp.gate_up_proj", _after(i)) for i, part in enumerate(("gate", "up"))},
    },
    "kimi_k25": {f"attn.{part}_proj": ("wqkv", _after(i)) for i, part in enumerate("qkv")},
    "qianfan_ocr": {f"attention.{part}_proj": ("attn.qkv", _after(i)) for i, part in enumerate("qkv")},
    "lara_mini": {
        "in_proj_qkv": ("in_proj", _after(0)),
        "in_proj_z": ("in_proj", _before_decay_rows),
        "in_proj_b": ("in_proj", _from_end(2)),
        "in_proj_a": ("in_proj", _from_end(1)),
    },
}
"""Modules that loading cuts from the rows of a stored one."""
_TRANSPOSED_ON_LOADING = {"ergo": r"feed_forward\.(gate_kernel|shared_(up|down)_proj)$", "ovis2_5": r"vte\.weight$"}
_CONV1D = ("gpt2", "gpt-sw3", "openai-gpt", "imagegpt", "decision_transformer", "clvp", "clvp_decoder")
_TRANSPOSED_EXPERTS = ("gpt_oss", "aria", "aria_text", "ergo", "openai_privacy_filter")


class Names:
    def __init__(self, config: Mapping[str, Any]) -> None:
        sections = (config, config.get("text_config"))
        self._config = config
        self._types = {str(each.get("model_type")) for each in sections if isinstance(each, Mapping)}
        self._renamed = _of_types(_RENAMED, self._types)
        self._split = _of_types(_SPLIT, self._types)

    def key_of_stored(self, name: str) -> str:
        dotted = f".{name}."
        for stored, loaded in self._renamed.items():
            dotted = dotted.replace(f".{stored}.", f".{loaded}.")
        return key_of(dotted[1:-1])

    def fused_in(self, name: str) -> tuple[str, Callable[[int, int], int]] | None:
        """The tensor that `name` is cut from, and its first row given its rows and those of the whole."""
        for part, (whole, start) in self._split.items():
            if f".{part}." in name:
                return name.replace(f".{part}.", f".{whole}."), lambda rows, total: start(rows, total, self._config)  # noqa: B023
        return None

    def order_on_loading(self, name: str, rows: int) -> Array:
        """For each row of a part that is cut out, its row in that part as it is stored.

        Kimi's vision tower is stored with the pairs of rope side by side, and loaded with them in halves.
        """
        order = np.arange(rows)
        if "kimi_k25" not in self._types or not re.search(r"\.attn\.[qk]_proj\.", name):
            return order
        heads = self._section("vision_config").get("num_attention_heads", count, 16)
        if rows % (2 * heads):
            raise InputError(f"The adapter's {name} does not fit {heads} heads. Use the base that it was made for.")
        return order.reshape(heads, -1, 2).transpose(0, 2, 1).ravel()

    def gate_and_up_rows(self, rows: int) -> Sequence[Array]:
        """Where each lies in an expert's joined matrix."""
        order = np.arange(rows)
        return (order[::2], order[1::2]) if "gpt_oss" in self._types else np.array_split(order, 2)

    def is_loaded(self, layer: int, module: str) -> bool:
        """transformers loads no layer that drafts tokens, nor keys and values for one that shares another's."""
        config = self._section("text_config") if self._config.get("text_config") else Fields(self._config, "The config")
        layers, sharing = (config.raw(key) for key in ("num_hidden_layers", "num_kv_shared_layers"))
        if not isinstance(layers, int):
            return True
        is_shared = isinstance(sharing, int) and layer >= layers - sharing and module.endswith(("k_proj", "v_proj"))
        return layer < layers and not is_shared

    def _section(self, key: str) -> Fields:
        return Fields(self._config, "The config").section(key)

    def is_transposed_on_loading(self, stored: str) -> bool:
        return any(
            re.search(pattern, stored) for kind, pattern in _TRANSPOSED_ON_LOADING.items() if kind in self._types
        )

    def is_conv1d(self, name: str) -> bool:
        """GPT-2's linear layers hold their matrix as [in, out]."""
        return not self._types.isdisjoint(_CONV1D) and re.search(r"\.(c_\w+|q_attn)\.weight$", name) is not None

    @property
    def has_transposed_experts(self) -> bool:
        """Whether their class tells peft that each expert is [in, out]."""
        return not self._types.isdisjoint(_TRANSPOSED_EXPERTS)


def key_of(name: str) -> str:
    """What the names of one tensor have in common in all releases and wrappers."""
    name = _CONTAINERS.sub("", name)
    for pattern, replacement in _IN_ANY_MODEL.items():
        name = re.sub(pattern, replacement, name)
    return name


def _of_types(table: Mapping[str, Mapping[str, Any]], model_types: Collection[str]) -> dict[str, Any]:
    own = (entries for owners, entries in table.items() if any(each in model_types for each in owners.split()))
    return {key: value for entries in own for key, value in entries.items()}
