"""A checkpoint as a model: as it is stored, and without what it holds only to suit OpenNMT-py."""

from __future__ import annotations

import bisect
from dataclasses import replace

from ...canonical.config import Config, TensorName
from ...canonical.model import Check, Generation, Model
from ...canonical.rewrite import fold_embedding_scale
from ...storage.location import Location
from ...tensors.compose import from_adjacent_pairs
from ...tensors.dtypes import BF16, F16, F32
from ...tensors.tensor import Tensor
from ..base import Overrides
from ..common.checks import Same, Zero, is_zero
from ..common.inventory import Inventory
from ..common.overrides import restore
from . import READER
from .files import Saved, read_saved
from .options import TABLE_ROWS, read_options
from .tokenizer import tokenizer_beside

_DTYPES = (F32, F16, BF16)
_TABLE = "decoder.embeddings.make_embedding.pe.pe"
_OUTER = {
    "embed": "decoder.embeddings.make_embedding.emb_luts.0",
    "final_norm": "decoder.layer_norm",
    "head": "generator",
}
_INNER = {
    "attn_norm": "layer_norm_1",
    "attn.q": "self_attn.linear_query",
    "attn.k": "self_attn.linear_keys",
    "attn.v": "self_attn.linear_values",
    "attn.o": "self_attn.final_linear",
    "mlp_norm": "feed_forward.layer_norm",
    "mlp.gate": "feed_forward.w_1",
    "mlp.down": "feed_forward.w_2",
    "mlp.up": "feed_forward.w_3",
}
_NEVER = -1000
"""A generator bias below this keeps its token from ever being chosen."""


def read_as_stored(file: Location) -> Model:
    """The model that OpenNMT-py computes, less the rows that only pad its tables."""
    saved = read_saved(file)
    vocabulary = saved.vocabulary
    config, tensors, checks = _claim_all(saved)
    if config.embedding.learned_positions:
        table = tensors["positions.weight"]
        rows = bisect.bisect_left(range(TABLE_ROWS), True, lo=1, key=lambda row: is_zero(table[row : row + 1]))
        config, tensors["positions.weight"] = replace(config, context=rows), table[:rows]
        checks.append(Zero(table[rows:]))
    if vocabulary.tokens[-1] == "<blank>" and tensors["head.bias"][-1:].numpy(F32).item() < _NEVER:
        config = config.with_embedding(vocab_size=config.vocab_size - 1)
        tensors |= {name: tensor[:-1] for name, tensor in tensors.items() if name.startswith(("embed.", "head."))}
    stop_id = vocabulary.id_of("</s>")
    generation = Generation(vocabulary.id_of(vocabulary.start or "<s>"), () if stop_id is None else (stop_id,))
    tokenizer = tokenizer_beside(file, vocabulary)
    return Model(config, tensors, READER.name, None, tokenizer, generation, saved.warnings, tuple(checks))


def read(file: Location, overrides: Overrides) -> Model:
    model = fold_embedding_scale(_without_zero_biases(read_as_stored(file)))
    lost = "the rules that split text into words, and the chat template" if model.tokenizer else "its tokenizer"
    warning = f"{file} has lost {lost}. Restore the model's own tokenizer with --tokenizer PATH."
    model = replace(model, warnings=(*model.warnings, warning))
    return restore(model, overrides, None if model.config.embedding.learned_positions else "max_position_embeddings")


def _claim_all(saved: Saved) -> tuple[Config, dict[str, Tensor], list[Check]]:
    config, interleaved = read_options(saved.opt, len(saved.vocabulary.tokens))
    inventory, attention = Inventory(saved.tensors, saved.opt.origin), config.layers[0].attention
    inner = _INNER if config.layers[0].mlp.gated else _INNER | {"mlp.up": _INNER["mlp.gate"]}
    shapes = config.shapes()
    tensors: dict[str, Tensor] = {}
    if shape := shapes.pop("positions.weight", None):
        tensors["positions.weight"] = inventory.claim(_TABLE, (shape[0], 1, shape[1]), _DTYPES).reshape(*shape)
    for name, shape in {**shapes, "head.weight": shapes["embed.weight"]}.items():
        layer, _, module, kind = TensorName.parse(name)
        stem = _OUTER[module] if layer is None else f"decoder.transformer_layers.{layer}.{inner[module]}"
        tensors[name] = inventory.claim(f"{stem}.{kind}", shape, _DTYPES)
        if interleaved and module in ("attn.q", "attn.k"):
            tensors[name] = from_adjacent_pairs(tensors[name], attention.head_dim, attention.head_dim)
    inventory.finish()
    if tensors["head.weight"] is tensors["embed.weight"]:
        del tensors["head.weight"]
        return config.with_embedding(tied=True), tensors, []
    # Under share_decoder_embeddings the generator overwrites the embedding as it loads.
    return config, tensors, [Same(tensors["embed.weight"], tensors.pop("head.weight"))] if config.embedding.tied else []


def _without_zero_biases(model: Model) -> Model:
    """OpenNMT-py insists on a head bias, and on an output bias beside those of q, k and v. Few families have them."""
    config = model.config
    if config.norm.placement != "parallel" and is_zero(model["head.bias"]):
        config = config.with_embedding(head_bias=False)
    outputs = [tensor for name, tensor in model.tensors.items() if name.endswith("attn.o.bias")]
    if config.norm.kind == "rms" and all(map(is_zero, outputs)):
        config = config.map_attention(lambda attention: replace(attention, out_bias=False))
    return replace(model, config=config, tensors={name: model[name] for name in config.shapes()})
