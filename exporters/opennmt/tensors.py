"""OpenNMT-py's names for the tensors of a fitted model."""

from __future__ import annotations

from ...canonical.model import DecoderModel
from ...tensors.compose import concat, full, pad
from ...tensors.tensor import Tensor
from .rewrite import POSITIONS

_EMBEDDINGS = "decoder.embeddings.make_embedding"
_IN_LAYER = {
    "attn_norm": "layer_norm_1",
    "attn.q": "self_attn.linear_query",
    "attn.k": "self_attn.linear_keys",
    "attn.v": "self_attn.linear_values",
    "attn.o": "self_attn.final_linear",
    "mlp_norm": "feed_forward.layer_norm",
    "mlp.gate": "feed_forward.w_1",
    "mlp.down": "feed_forward.w_2",
}
_NEVER = -1e4
"""A logit that is never sampled, and that fp16 holds."""


def decoder_and_generator(model: DecoderModel, rows: int) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """`rows` is the length of the token list, which may have one more entry than the model has rows."""
    embedding = pad(model["embed.weight"], rows)
    decoder = {f"{_EMBEDDINGS}.emb_luts.0.weight": embedding}
    if model.config.embedding.learned_positions:  # They take the place of the sinusoids, which load like a weight.
        table = pad(model["positions.weight"][:POSITIONS], POSITIONS)
        decoder[f"{_EMBEDDINGS}.pe.pe"] = table.reshape(POSITIONS, 1, table.columns)
    in_layer = _IN_LAYER | {"mlp.up": "feed_forward.w_3" if model.config.layers[0].mlp.gated else "feed_forward.w_1"}
    if model.config.layers[0].parallel:
        in_layer["mlp_norm"] = "layer_norm_res"
    for spec in model.config.tensors():
        if spec.layer is not None:
            decoder[f"decoder.transformer_layers.{spec.layer}.{in_layer[spec.module]}.{spec.kind}"] = model[spec.name]
        elif spec.role == "norm":
            decoder[f"decoder.layer_norm.{spec.kind}"] = model[spec.name]
    bias = model["head.bias"]
    if rows > bias.rows:
        bias = concat([bias, full([rows - bias.rows], _NEVER, bias.dtype)])
    return decoder, {"weight": embedding if model.config.head.tied else pad(model.head, rows), "bias": bias}
