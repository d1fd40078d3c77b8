"""genai_config.json, as onnxruntime-genai reads it, against the graph and the source."""

from __future__ import annotations

from collections.abc import Iterator

from ....canonical.model import Model
from ....common.fields import Fields, integer
from ....runtime_formats.checks import AGAIN
from ....runtime_formats.onnx import GRAPH_FILE
from ....runtime_formats.text import read_fields
from ....storage.location import Location
from ...export import Export
from .graph import attention_in_graph, usable_context


def read_genai_config(folder: Location) -> Fields:
    return read_fields(folder / "genai_config.json")


def genai_config_faults(export: Export, source: Model | None) -> Iterator[str]:
    whole, config = read_genai_config(export.location.folder), export.decoder.config
    model, search = whole.section("model"), whole.section("search")
    decoder, attention = model.section("decoder"), attention_in_graph(config.layers[0])
    inputs, outputs = decoder.section("inputs"), decoder.section("outputs")
    required: list[tuple[Fields, str, object]] = [
        (model, "type", "decoder"),
        (model, "vocab_size", config.vocab_size),
        (model, "context_length", usable_context(config)),
        (decoder, "filename", GRAPH_FILE),
        (decoder, "num_hidden_layers", len(config.layers)),
        (decoder, "hidden_size", config.hidden_size),
        (decoder, "num_attention_heads", attention.heads),
        (decoder, "num_key_value_heads", attention.kv_heads),
        (decoder, "head_size", attention.head_dim),
        *((inputs, name, name) for name in ("input_ids", "attention_mask", "position_ids")),
        *((inputs, f"past_{part}_names", f"past_key_values.%d.{part}") for part in ("key", "value")),
        *((outputs, f"present_{part}_names", f"present.%d.{part}") for part in ("key", "value")),
        (outputs, "logits", "logits"),
        (search, "past_present_share_buffer", False),
    ]
    if source and source.generation.bos_id is not None:
        required.append((model, "bos_token_id", source.generation.bos_id))
    for fields, key, value in required:
        if fields.raw(key) != value:
            yield f"{fields.origin}: {fields.prefix}{key} must be {value}, not {fields.raw(key)}. {AGAIN}"
    if search.get("max_length", integer, 0) > usable_context(config):
        yield f"{whole.origin}: search.max_length is more than the graph's {usable_context(config):,} tokens. {AGAIN}"
