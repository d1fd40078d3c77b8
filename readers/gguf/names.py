"""What a GGUF file calls each tensor."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace

from ...common.fields import boolean, integer, list_of
from ...families.naming import QKV, Naming, Slot
from ...families.naming.recurrent import NegativeExponential
from ...families.naming.steps import InterleaveRope, WholeNumbers
from ...tensors.compose import concat
from ...tensors.tensor import Tensor
from .file import ModelFile
from .scales import with_matrix_scales

_BY_STORED_NAME = {
    "token_embd": "embed",
    "token_embd_norm": "embed_norm",
    "position_embd": "positions",
    "output_norm": "final_norm",
    "output": "head",
    "attn_norm": "attn_norm mamba_norm short_conv_norm delta_norm",
    "attn_q": "attn.q attn.gate",
    "attn_qkv": "delta.q delta.k delta.v",
    "attn_k": "attn.k",
    "attn_v": "attn.v",
    "attn_q_norm": "attn.q_norm",
    "attn_k_norm": "attn.k_norm",
    "attn_sinks": "attn.sinks",
    "attn_output": "attn.o",
    "post_attention_norm": "attn_out_norm",
    "attn_q_a": "attn.q_down",
    "attn_q_a_norm": "attn.q_latent_norm",
    "attn_q_b": "attn.q_up",
    "attn_kv_a_mqa": "attn.kv_down",
    "attn_kv_a_norm": "attn.kv_latent_norm attn.kv_norm",
    "attn_kv_b": "attn.kv_up",
    "attn_kv": "attn.kv",
    "attn_output_a": "attn.o_down",
    "attn_compressor_kv": "attn.compressor.kv",
    "attn_compressor_gate": "attn.compressor.gate",
    "attn_compressor_ape": "attn.compressor.offsets",
    "attn_compressor_norm": "attn.compressor.norm",
    "indexer.attn_q_b": "attn.indexer.q",
    "indexer.attn_k": "attn.indexer.k",
    "indexer.q_norm": "attn.indexer.q_norm",
    "indexer.k_norm": "attn.indexer.k_norm",
    "indexer.proj": "attn.indexer.head_weights",
    "indexer_compressor_kv": "attn.indexer.compressor.kv",
    "indexer_compressor_gate": "attn.indexer.compressor.gate",
    "indexer_compressor_ape": "attn.indexer.compressor.offsets",
    "indexer_compressor_norm": "attn.indexer.compressor.norm",
    "hc_attn_fn": "attn_streams",
    "hc_attn_base.weight": "attn_streams.bias",
    "hc_attn_scale": "attn_streams.scales",
    "hc_ffn_fn": "mlp_streams",
    "hc_ffn_base.weight": "mlp_streams.bias",
    "hc_ffn_scale": "mlp_streams.scales",
    "output_hc_fn": "final_streams",
    "output_hc_base.weight": "final_streams.bias",
    "output_hc_scale": "final_streams.scales",
    **{
        f"{stem}_{end}": " ".join(f"{op}_streams.{end}" for op in ops)
        for stem, ops in {"hc_attn": ["attn", "delta"], "hc_ffn": ["mlp"], "output_hc": ["final"]}.items()
        for end in ("norm", "down", "up", "inject")
    },
    "ple.layer_multipliers": "ngrams.multipliers.weight",
    "ple.head_offsets": "ngrams.offsets.weight",
    "ple.head_vocab_sizes": "ngrams.sizes.weight",
    "ple_key": "ngrams.key",
    "ple_value": "ngrams.value",
    "ple_norm_key": "ngrams.key_norm",
    "ple_norm_query": "ngrams.query_norm",
    "ple_norm_conv": "ngrams.conv_norm",
    "ple_conv1d": "ngrams.conv",
    "ffn_gate_tid2eid": "mlp.choices",
    "ffn_latent_down": "mlp.to_latent",
    "ffn_latent_up": "mlp.from_latent",
    "ffn_norm": "mlp_norm mlp.shared_norm",
    "ffn_gate": "mlp.gate",
    "ffn_up": "mlp.up",
    "ffn_down": "mlp.down",
    "post_ffw_norm": "mlp_out_norm",
    "ffn_gate_inp": "mlp.router",
    "exp_probs_b": "mlp.selection",
    "ffn_gate_exps.weight": "mlp.experts.gate.weight",
    "ffn_up_exps.weight": "mlp.experts.up.weight",
    "ffn_down_exps.weight": "mlp.experts.down.weight",
    "ffn_gate_exps.bias": "mlp.experts.gate.bias",
    "ffn_up_exps.bias": "mlp.experts.up.bias",
    "ffn_down_exps.bias": "mlp.experts.down.bias",
    "ffn_gate_shexp": "mlp.shared.gate",
    "ffn_up_shexp": "mlp.shared.up",
    "ffn_down_shexp": "mlp.shared.down",
    "ffn_gate_inp_shexp": "mlp.shared_gate",
    "ssm_in": "mamba.in",
    "ssm_conv1d": "mamba.conv delta.conv",
    "ssm_dt.bias": "mamba.step.bias delta.step.bias",
    "ssm_a": "mamba.decay.weight delta.decay.weight",
    "ssm_d": "mamba.skip.weight",
    "ssm_norm": "mamba.gated_norm delta.gated_norm",
    "ssm_out": "mamba.out delta.out",
    "attn_gate": "delta.gate attn.head_gate",
    "ssm_beta": "delta.beta",
    "ssm_alpha": "delta.step",
    "per_layer_token_embd": "layer_inputs.table ngrams.table",
    "per_layer_model_proj": "layer_inputs.projection",
    "per_layer_proj_norm": "layer_inputs.norm",
    "inp_gate": "input.gate",
    "proj": "input.out",
    "post_norm": "input_out_norm",
    "layer_output_scale": "gain",
    "post_ffw_norm_1": "mlp.shared_out_norm",
    "pre_ffw_norm_2": "mlp.routed_norm",
    "post_ffw_norm_2": "mlp.routed_out_norm",
    "ffn_gate_inp.scale": "mlp.router_norm.weight",
    "ffn_down_exps.scale": "mlp.expert_scales.weight",
    "shortconv.in_proj": "short_conv.in",
    "shortconv.conv": "short_conv.conv",
    "shortconv.out_proj": "short_conv.out",
}
DECAYS = NegativeExponential(("mamba.decay", "delta.decay"))
NAMES = Naming(
    {module: stored for stored, modules in _BY_STORED_NAME.items() for module in modules.split()},
    base="",
    layer="blk.{}.",
    steps=[DECAYS, WholeNumbers()],
    buffers=r"(?!)",
)

_IF_PRESENT = {
    "ffn_gate_up_exps.weight": {f"mlp.experts.{name}.weight": "ffn_gate_up_exps.weight" for name in ("gate", "up")},
    "ffn_up.0.weight": {
        f"mlp.experts.{name}.weight": f"ffn_{name}.{{expert}}.weight" for name in ("gate", "up", "down")
    },
    "attn_norm_2.weight": {"attn_norm": "attn_norm_2", "mlp_norm": "attn_norm"},
    "attn_qkv_gate.weight": {f"delta.{name}": "attn_qkv_gate" for name in ("q", "k", "v", "gate")},
    "ssm_beta_alpha.weight": {"delta.beta": "ssm_beta_alpha", "delta.step": "ssm_beta_alpha"},
    "hc_attn_down_inject.weight": {
        f"{op}_streams.{end}": "hc_attn_down_inject" for op in ("attn", "delta") for end in ("down", "inject")
    },
    "hc_ffn_down_inject.weight": {f"mlp_streams.{end}": "hc_ffn_down_inject" for end in ("down", "inject")},
}
"""Other spellings, by a tensor that gives each away: fused matrices, early Mixtral's experts, Falcon 40B's norms."""


def names_in(file: ModelFile, naming: Naming) -> Naming:
    if file.has("attn_qkv.weight") and not file.has("attn_k.weight"):
        naming = naming.having(dict.fromkeys(QKV, "attn_qkv"))
    for tensor, modules in _IF_PRESENT.items():
        naming = naming.having(modules) if file.has(tensor) else naming
    if file.architecture == "glm4" and _has_rope_sections(file):  # llama.cpp's rope for images pairs only halves.
        naming = replace(naming, steps=[step for step in naming.steps if not isinstance(step, InterleaveRope)])
    if file.architecture.startswith("qwen35") and not file.keys.get("ssm.v_head_reordered", boolean, True):
        naming = replace(naming, adapt=None)
    return naming


def _has_rope_sections(file: ModelFile) -> bool:
    sections = file.keys.get("rope.dimension_sections", list_of(integer), ())
    return len(sections) > 1 and min(sections[:2]) > 0


def in_slot_shapes(stored: Mapping[str, Tensor], slots: Mapping[str, Slot], blocks: Iterable[int]) -> dict[str, Tensor]:
    """Some vectors are stored as a row for each head or group, and llama-quantize drops leading axes of length 1."""
    tensors = _with_whole_expansions(with_matrix_scales(stored, slots), blocks)
    for name, slot in slots.items():
        tensor, shape = tensors.get(name), slot.shape
        lengths = [length for length in shape if length > 1]
        if tensor and tensor.shape != shape and lengths == [tensor.size]:
            tensors[name] = tensor.reshape(*shape)
    return tensors


def _with_whole_expansions(tensors: dict[str, Tensor], blocks: Iterable[int]) -> dict[str, Tensor]:
    """Latent attention's expansion is stored in two stacks of heads, that of the keys transposed."""
    tensors = dict(tensors)
    for layer in blocks:
        names = [f"blk.{layer}.attn_{part}_b.weight" for part in "kv"]
        keys, values = map(tensors.get, names)
        if keys and values and len(keys.shape) == len(values.shape) == 3 and keys.shape[:2] == values.shape[::2]:
            heads = [part for head in range(keys.shape[0]) for part in (keys[head].T, values[head])]
            tensors[f"blk.{layer}.attn_kv_b.weight"] = concat(heads)
            del tensors[names[0]], tensors[names[1]]
    return tensors
