"""TensorRT-LLM's model classes, by the names that a config gives them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ...canonical.parts.attention import Attention
from ...common.errors import InputError, UnsupportedError, suggestion
from ...common.fields import Fields, integer, number, text
from . import layer_norm_classes, rms_classes
from .graph import Graph

_NAMES: dict[Callable[[Fields], Graph], str] = {
    rms_classes.llama: "Llama Mistral Mixtral Granite GraniteMoe",
    rms_classes.qwen: "QWen Qwen2 Qwen2Moe Qwen3 Qwen3Moe",
    rms_classes.gemma: "Gemma",
    rms_classes.gemma2: "Gemma2",
    rms_classes.gemma3: "Gemma3",
    rms_classes.phi3: "Phi3",
    rms_classes.glm: "ChatGLM",
    rms_classes.deepseek_v2: "DeepseekV2",
    layer_norm_classes.gpt: "GPT GPTBigCode Starcoder2 Nemotron",
    layer_norm_classes.opt: "OPT",
    layer_norm_classes.phi: "Phi",
    layer_norm_classes.phimoe: "PhiMoE",
    layer_norm_classes.gptj: "GPTJ",
    layer_norm_classes.gpt_neox: "GPTNeoX",
    layer_norm_classes.falcon: "Falcon RW",
    layer_norm_classes.bloom: "Bloom",
    layer_norm_classes.mpt: "MPT Mpt",
    layer_norm_classes.cohere: "Cohere",
    layer_norm_classes.dbrx: "Dbrx",
}
_CLASSES = {f"{name}ForCausalLM": read for read, names in _NAMES.items() for name in names.split()}
_CLASSES |= {"GPT2LMHeadModel": layer_norm_classes.gpt, "ChatGLMModel": rms_classes.glm}


def read_class(fields: Fields) -> Graph:
    name = fields.get("architecture", text)
    if name in ("EncoderModel", "DecoderModel", "WhisperEncoder"):
        raise UnsupportedError(f"{fields.origin} is half of an encoder-decoder ({name}). Only decoders can be read.")
    if name not in _CLASSES:
        raise UnsupportedError(f"{fields.origin}: the architecture {name} cannot be read. {suggestion(name, _CLASSES)}")
    graph = _CLASSES[name](fields)
    config, attention = graph.config, graph.config.find(Attention)
    dims = attention.rope.dims if attention and attention.rope else None
    for key in ("rotary_embedding_dim", "rotary_dim"):
        if fields.get(key, integer, dims) != dims and dims:
            raise InputError(f"{fields.origin}: {key} contradicts the {dims} channels that {name} rotates. Remove it.")
    scale = fields.get("output_multiplier_scale", number, config.head.scale)
    return replace(graph, config=config.with_head(scale=scale))
