"""The towers that llama.cpp runs: what it calls their tensors, and the keys that describe them."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from ....common.fields import Fields, count, integer, list_of, number, text
from ....runtime_formats.gguf.writer import Value
from ....tensors.dtypes import F64
from .sources import Sources

Keys = dict[str, Value]
"""Without the `clip.` that starts each of them."""
_HALF = (0.5,)
_CLIP_MEAN, _CLIP_DEVIATION = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
_TANH_GELU = "gelu_pytorch_tanh"
_PATCHES = "v.patch_embd.weight"


@dataclass(frozen=True)
class Tower:
    modules: Mapping[str, str]
    """llama.cpp's name for each stored module or bare parameter. `{}` is a layer's number."""
    state: Callable[[Sources], Keys]
    """Gives the keys, and brings the tensors into llama.cpp's forms."""
    unused: tuple[str, ...] = ()
    """The starts of the names of modules that the model stores, and never runs."""


def _in_layers(stored: str, ours: str, modules: Mapping[str, str]) -> dict[str, str]:
    return {f"{stored}.{{}}.{module}": f"{ours}.{{}}.{name}" for module, name in modules.items()}


def _sizes(sources: Sources, *, layers: int, heads: int, image: int, epsilon: float) -> Keys:
    """The widths come from the tensors, since a config leaves out those that are its class's defaults."""
    width, hidden = sources.tensor("v.blk.0.ffn_up.weight").shape
    return {
        "has_vision_encoder": True,
        "vision.projection_dim": sources.model.config.hidden_size,
        "vision.image_size": image,
        "vision.patch_size": sources.tensor(_PATCHES).shape[-1],
        "vision.embedding_length": hidden,
        "vision.feed_forward_length": width,
        "vision.block_count": layers,
        "vision.attention.head_count": heads,
        "vision.attention.layer_norm_epsilon": epsilon,
    }


def _gelu(sources: Sources, key: str = "hidden_act") -> Keys:
    sources.require(sources.vision.get(key, text, _TANH_GELU) in (_TANH_GELU, "gelu", "gelu_new"), "GELU")
    return {"use_gelu": True}


# SigLIP, in Gemma 3 and SmolVLM


def _siglip_modules(base: str) -> dict[str, str]:
    layer = {f"self_attn.{name}_proj": f"attn_{name}" for name in ("q", "k", "v", "out")}
    layer |= {"layer_norm1": "ln1", "layer_norm2": "ln2", "mlp.fc1": "ffn_up", "mlp.fc2": "ffn_down"}
    return {
        f"{base}.embeddings.patch_embedding": "v.patch_embd",
        f"{base}.embeddings.position_embedding": "v.position_embd",
        f"{base}.post_layernorm": "v.post_ln",
        **_in_layers(f"{base}.encoder.layers", "v.blk", layer),
    }


def _siglip(sources: Sources, usual_heads: int) -> Keys:
    vision = sources.vision
    width, hidden = sources.tensor("v.blk.0.ffn_up.weight").shape
    sources.require(width != hidden, "an MLP that is not as wide as its hidden size")  # It would swap up and down.
    sizes = _sizes(
        sources,
        layers=vision.get("num_hidden_layers", count, 12),
        heads=vision.get("num_attention_heads", count, usual_heads),
        image=vision.get("image_size", count, 224),
        epsilon=vision.get("layer_norm_eps", number, 1e-6),
    )
    return sizes | _gelu(sources) | sources.normalisation(_HALF, _HALF)


def _gemma3(sources: Sources) -> Keys:
    sources.change("mm.soft_emb_norm.weight", lambda gain: gain.map(lambda values: values + 1))
    patches = math.isqrt(sources.tensor("v.position_embd.weight").rows)
    tokens = math.isqrt(sources.config.get("mm_tokens_per_image", count, 256))
    return _siglip(sources, 12) | {"projector_type": "gemma3", "vision.projector.scale_factor": patches // tokens}


def _smolvlm(sources: Sources) -> Keys:
    keys = _siglip(sources, 16)
    return keys | {
        "projector_type": "idefics3",
        "vision.projector.scale_factor": sources.config.get("scale_factor", count, 2),
        "vision.preproc_image_size": sources.processor.section("size").get(
            "longest_edge", count, keys["vision.image_size"]
        ),
    }


GEMMA3 = Tower(
    _siglip_modules("vision_tower")
    | {
        "multi_modal_projector.mm_input_projection_weight": "mm.input_projection.weight",
        "multi_modal_projector.mm_soft_emb_norm": "mm.soft_emb_norm",
    },
    _gemma3,
    unused=("vision_tower.head.",),
)
SMOLVLM = Tower(_siglip_modules("vision_model") | {"connector.modality_projection.proj": "mm.model.fc"}, _smolvlm)

# Qwen3-VL, Qwen 3.5 and Qwen 4


def _qwen(sources: Sources) -> Keys:
    vision, tensors = sources.vision, sources.tensors
    kernel = sources.tensor(_PATCHES)
    sources.require(len(kernel.shape) == 5 and kernel.shape[2] == 2, "a temporal_patch_size of 2")
    sources.require(vision.get("spatial_merge_size", count, 2) == 2, "a spatial_merge_size of 2")
    hidden, channels, _, patch, _ = kernel.shape
    frames, area = kernel.reshape(hidden * channels, 2 * patch * patch), patch * patch
    tensors[_PATCHES] = frames[:, :area].reshape(hidden, channels, patch, patch)
    tensors[f"{_PATCHES}.1"] = frames[:, area:].reshape(hidden, channels, patch, patch)
    layers = vision.get("depth", count, 27)
    sizes = _sizes(
        sources,
        layers=layers,
        heads=vision.get("num_heads", count, 16),
        image=math.isqrt(sources.tensor("v.position_embd.weight").rows) * patch,
        epsilon=1e-6,
    )
    tapped = _number_mergers_by_layer(sources)
    own: Keys = {"projector_type": "qwen3vl_merger", "vision.spatial_merge_size": 2}
    own["vision.is_deepstack_layers"] = np.isin(np.arange(min(layers, len(tensors))), tapped)
    return sizes | own | _gelu(sources) | sources.normalisation(_HALF, _HALF)


def _number_mergers_by_layer(sources: Sources) -> tuple[int, ...]:
    """Each of the further mergers takes the output of one layer. Gives those layers."""
    stored = {name: sources.tensors.pop(name) for name in list(sources.tensors) if name.startswith("v.deepstack.")}
    tapped = sources.vision.get("deepstack_visual_indexes", list_of(integer), (8, 16, 24)) if stored else ()
    numbers = {int(name.split(".")[2]) for name in stored}
    is_sound = numbers == set(range(len(tapped))) and list(tapped) == sorted(set(tapped))
    sources.require(is_sound, "one merger for each of deepstack_visual_indexes, in rising order")
    for name, tensor in stored.items():
        _, _, merger, rest = name.split(".", 3)
        sources.tensors[f"v.deepstack.{tapped[int(merger)]}.{rest}"] = tensor
    return tapped


_QWEN_LAYER = {"norm1": "ln1", "norm2": "ln2", "attn.qkv": "attn_qkv", "attn.proj": "attn_out"}
_QWEN_LAYER |= {"mlp.linear_fc1": "ffn_up", "mlp.linear_fc2": "ffn_down"}
_QWEN_MERGER = {"norm": "norm", "linear_fc1": "fc1", "linear_fc2": "fc2"}
QWEN = Tower(
    {
        "visual.patch_embed.proj": "v.patch_embd",
        "visual.pos_embed": "v.position_embd",
        "visual.merger.norm": "v.post_ln",
        "visual.merger.linear_fc1": "mm.0",
        "visual.merger.linear_fc2": "mm.2",
        **_in_layers("visual.blocks", "v.blk", _QWEN_LAYER),
        **_in_layers("visual.deepstack_merger_list", "v.deepstack", _QWEN_MERGER),
    },
    _qwen,
)

# Pixtral, in Mistral 3


def _rope_base(vision: Fields, usual: float) -> float:
    return vision.section("rope_parameters").get("rope_theta", number, vision.get("rope_theta", number, usual))


def _pixtral(sources: Sources) -> Keys:
    config, vision, tensors = sources.config, sources.vision, sources.tensors
    activation, heads = vision.get("hidden_act", text, "gelu"), vision.get("num_attention_heads", count, 16)
    sources.require(activation in ("gelu", "silu"), "GELU or SiLU")
    sources.require(config.get("projector_hidden_act", text, "gelu") == "gelu", "GELU in its projector")
    sources.require(config.get("vision_feature_layer", list_of(integer), (-1,)) == (-1,), "its last layer's output")
    sources.require(_rope_base(vision, 1e4) == 1e4, "a rope_theta of 10,000")
    for name, tensor in tensors.items():
        if name.endswith(("attn_q.weight", "attn_k.weight")):  # Its rope turns neighbouring rows together.
            sources.require(tensor.rows % (2 * heads) == 0, "heads of an even size")
            tensors[name] = tensor.take(np.arange(tensor.rows).reshape(heads, 2, -1).transpose(0, 2, 1).ravel())
    embedding = sources.model["embed.weight"]
    spellings = list(sources.model.require_tokenizer("gguf").spellings[: embedding.rows])
    sources.require("[IMG_BREAK]" in spellings, "the token [IMG_BREAK]")
    tensors["v.token_embd.img_break"] = embedding[spellings.index("[IMG_BREAK]")]
    sizes = _sizes(
        sources,
        layers=vision.get("num_hidden_layers", count, 24),
        heads=heads,
        image=vision.get("image_size", count, 1024),
        epsilon=1e-5,
    )
    own: Keys = {"projector_type": "pixtral", f"use_{activation}": True}
    own["vision.spatial_merge_size"] = config.get("spatial_merge_size", count, 2)
    return sizes | own | sources.normalisation(_CLIP_MEAN, _CLIP_DEVIATION)


_PIXTRAL_LAYER = {"attention_norm": "ln1", "ffn_norm": "ln2", "attention.o_proj": "attn_out"}
_PIXTRAL_LAYER |= {f"attention.{name}_proj": f"attn_{name}" for name in "qkv"}
_PIXTRAL_LAYER |= {f"feed_forward.{name}_proj": f"ffn_{name}" for name in ("gate", "up", "down")}
PIXTRAL = Tower(
    {
        "vision_tower.patch_conv": "v.patch_embd",
        "vision_tower.ln_pre": "v.pre_ln",
        "multi_modal_projector.norm": "mm.input_norm",
        "multi_modal_projector.patch_merger.merging_layer": "mm.patch_merger",
        "multi_modal_projector.linear_1": "mm.1",
        "multi_modal_projector.linear_2": "mm.2",
        **_in_layers("vision_tower.transformer.layers", "v.blk", _PIXTRAL_LAYER),
    },
    _pixtral,
)

# Gemma 4, whose small models also hear

_FIXED_IN_AUDIO = {"attention_chunk_size": 12, "attention_context_left": 13, "attention_context_right": 0}
_MEL_BINS = 128


def _gemma4(sources: Sources) -> Keys:
    vision, tensors = sources.vision, sources.tensors
    tensors.update({name: tensor.reshape(1) for name, tensor in tensors.items() if not tensor.shape})
    heads, patch = vision.get("num_attention_heads", count, 12), vision.get("patch_size", count, 16)
    sources.require(vision.get("num_key_value_heads", count, heads) == heads, "a kv head for each head")
    sources.require(_rope_base(vision, 100) == 100, "a rope_theta of 100")
    matrix = sources.tensor(_PATCHES)
    sources.require(matrix.columns == 3 * patch * patch, "three channels of colour")
    channels_first = np.arange(matrix.columns).reshape(-1, 3).T.ravel()
    tensors[_PATCHES] = matrix.T.take(channels_first).T.reshape(matrix.rows, 3, patch, patch)
    sizes = _sizes(
        sources,
        layers=vision.get("num_hidden_layers", count, 16),
        heads=heads,
        image=224,  # llama.cpp needs the key, though this tower takes any size.
        epsilon=vision.get("rms_norm_eps", number, 1e-6),
    )
    own: Keys = {"vision.projector_type": "gemma4v"}
    own["vision.projector.scale_factor"] = vision.get("pooling_kernel_size", count, 3)
    audio = _gemma4_audio(sources) if any(name.startswith("a.") for name in tensors) else {}
    return sizes | own | _gelu(sources, "hidden_activation") | sources.normalisation((0,), (1,)) | audio


def _gemma4_audio(sources: Sources) -> Keys:
    audio, tensors = sources.config.section("audio_config"), sources.tensors
    for key, fixed in _FIXED_IN_AUDIO.items():
        sources.require(audio.get(key, integer, fixed) == fixed, f"an {key} of {fixed}")
    for name, tensor in tensors.items():
        if name.endswith("per_dim_scale.weight"):
            tensors[name] = tensor.map(lambda values: np.logaddexp(0, values.astype(F64)))  # softplus
        elif name.endswith("conv_dw.weight"):
            tensors[name] = tensor.reshape(tensor.shape[0], tensor.size // tensor.shape[0])
    width, hidden = sources.tensor("a.blk.0.ffn_up.weight").shape
    return {
        "has_audio_encoder": True,
        "audio.projector_type": "gemma4a",
        "audio.projection_dim": sources.model.config.hidden_size,
        "audio.embedding_length": hidden,
        "audio.feed_forward_length": width,
        "audio.block_count": audio.get("num_hidden_layers", count, 12),
        "audio.attention.head_count": audio.get("num_attention_heads", count, 8),
        "audio.attention.layer_norm_epsilon": audio.get("rms_norm_eps", number, 1e-6),
        "audio.num_mel_bins": _MEL_BINS,
    }


_GEMMA4_LAYER = {
    **{f"self_attn.{name}_proj": f"attn_{name}" for name in "qkv"},
    **{f"self_attn.{name}_norm": f"attn_{name}_norm" for name in "qk"},
    **{f"mlp.{name}_proj": f"ffn_{name}" for name in ("gate", "up", "down")},
    "self_attn.o_proj": "attn_out",
    "input_layernorm": "ln1",
    "post_attention_layernorm": "attn_post_norm",
    "pre_feedforward_layernorm": "ln2",
    "post_feedforward_layernorm": "ffn_post_norm",
}
_AUDIO_MLP = {"pre_layer_norm": "norm", "post_layer_norm": "post_norm", "ffw_layer_1": "up", "ffw_layer_2": "down"}
_AUDIO_LAYER = {
    **{f"self_attn.{name}_proj": f"attn_{name}" for name in "qkv"},
    **{f"feed_forward1.{module}": f"ffn_{name}" for module, name in _AUDIO_MLP.items()},
    **{f"feed_forward2.{module}": f"ffn_{name}_1" for module, name in _AUDIO_MLP.items()},
    "self_attn.post": "attn_out",
    "self_attn.relative_k_proj": "attn_k_rel",
    "self_attn.per_dim_scale": "per_dim_scale.weight",
    "norm_pre_attn": "attn_pre_norm",
    "norm_post_attn": "attn_post_norm",
    "norm_out": "ln2",
    "lconv1d.pre_layer_norm": "conv_norm",
    "lconv1d.linear_start": "conv_pw1",
    "lconv1d.depthwise_conv1d": "conv_dw",
    "lconv1d.conv_norm": "norm_conv",
    "lconv1d.linear_end": "conv_pw2",
}
_SUBSAMPLING = "audio_tower.subsample_conv_projection"
GEMMA4 = Tower(
    {
        "vision_tower.patch_embedder.input_proj": "v.patch_embd",
        "vision_tower.patch_embedder.position_embedding_table": "v.position_embd.weight",
        "vision_tower.std_bias": "v.std_bias",
        "vision_tower.std_scale": "v.std_scale",
        "embed_vision.embedding_projection": "mm.input_projection",
        **_in_layers("vision_tower.encoder.layers", "v.blk", _GEMMA4_LAYER),
        **{f"{_SUBSAMPLING}.layer{index}.conv": f"a.conv1d.{index}" for index in (0, 1)},
        **{f"{_SUBSAMPLING}.layer{index}.norm": f"a.conv1d.{index}.norm" for index in (0, 1)},
        f"{_SUBSAMPLING}.input_proj_linear": "a.input_projection",
        "audio_tower.output_proj": "a.pre_encode.out",
        "embed_audio.embedding_projection": "mm.a.input_projection",
        **_in_layers("audio_tower.layers", "a.blk", _AUDIO_LAYER),
    },
    _gemma4,
)

TOWERS = {
    "gemma3": GEMMA3,
    "gemma4": GEMMA4,
    "mistral3": PIXTRAL,
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe", "qwen4_exp", "qwen4_moe"), QWEN),
    **dict.fromkeys(("idefics3", "smolvlm"), SMOLVLM),
}
"""By the model type of the whole model."""
