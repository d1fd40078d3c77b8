"""A checkpoint as a model: as it is stored, and without what it holds only to suit OpenNMT-py."""

from __future__ import annotations

import bisect
from dataclasses import replace

from ...canonical.config import Config
from ...canonical.generation import Generation
from ...canonical.model import Check, DecoderModel
from ...canonical.parts.norm import Norm
from ...canonical.rewrite import fold_embedding_scale, without_neutral
from ...common.coded import Coded
from ...runtime_formats.checks import Same, Zero, is_zero
from ...storage.location import Location
from ...tensors.dtypes import BF16, F16, F32
from ...tensors.tensor import Tensor
from ..base import Overrides
from ..common.inventory import Inventory
from ..common.overrides import apply_overrides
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
_BY_TOKEN = ("embedding", "lm_head")
_NEVER = -1000
"""A generator bias below this keeps its token from ever being chosen."""


def read_as_stored(file: Location) -> DecoderModel:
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
        tensors |= {spec.name: tensors[spec.name][:-1] for spec in config.tensors() if spec.role in _BY_TOKEN}
    stop_id = vocabulary.id_of("</s>")
    generation = Generation(vocabulary.id_of(vocabulary.start or "<s>"), () if stop_id is None else (stop_id,))
    tokenizer = tokenizer_beside(file, vocabulary)
    return DecoderModel(tensors, "opennmt", None, tokenizer, generation, saved.warnings, tuple(checks), config=config)


def read(file: Location, overrides: Overrides) -> DecoderModel:
    model = fold_embedding_scale(_without_fillers(read_as_stored(file)))
    lost = "the rules that split text into words, and the chat template" if model.tokenizer else "its tokenizer"
    warning = Coded(
        "tokenizer-settings-lost", f"{file} has lost {lost}. Restore the model's own tokenizer with --tokenizer PATH."
    )
    model = replace(model, warnings=(*model.warnings, warning))
    return apply_overrides(
        model, overrides, None if model.config.embedding.learned_positions else "max_position_embeddings"
    )


def _claim_all(saved: Saved) -> tuple[Config, dict[str, Tensor], list[Check]]:
    config, interleaved = read_options(saved.opt, len(saved.vocabulary.tokens))
    inventory = Inventory(saved.tensors, saved.opt.origin)
    inner = _INNER if config.layers[0].mlp.gated else _INNER | {"mlp.up": _INNER["mlp.gate"]}
    if config.layers[0].parallel:
        inner = inner | {"mlp_norm": "layer_norm_res"}
    tensors: dict[str, Tensor] = {}
    for spec in config.with_head(tied=False).tensors():
        if spec.role == "positions":
            rows, columns = spec.shape
            tensors[spec.name] = inventory.claim(_TABLE, (rows, 1, columns), _DTYPES).reshape(rows, columns)
            continue
        in_layer = f"decoder.transformer_layers.{spec.layer}."
        stem = _OUTER[spec.module] if spec.layer is None else in_layer + inner[spec.module]
        tensor = inventory.claim(f"{stem}.{spec.kind}", spec.shape, _DTYPES)
        tensors[spec.name] = spec.rotary.from_interleaved(tensor) if interleaved and spec.rotary else tensor
    inventory.finish()
    if tensors["head.weight"] is tensors["embed.weight"]:
        del tensors["head.weight"]
        return config.with_head(tied=True), tensors, []
    # Under share_decoder_embeddings the generator overwrites the embedding as it loads.
    return config, tensors, [Same(tensors["embed.weight"], tensors.pop("head.weight"))] if config.head.tied else []


def _without_fillers(model: DecoderModel) -> DecoderModel:
    """OpenNMT-py insists on a head bias, whole LayerNorms, and an output bias beside those of q, k and v."""
    model = without_neutral(model, model.config.with_head(bias=False))
    model = without_neutral(model, model.config.map_attention(lambda attention: replace(attention, out_bias=False)))
    model = without_neutral(model, model.config.map(Norm, lambda norm: replace(norm, bias=False)))
    if model.config.wiring.norm.kind != "layer":
        return model
    return without_neutral(model, model.config.map(Norm, lambda norm: replace(norm, gain=False)))
