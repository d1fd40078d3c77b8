"""Brings a source into the form of its export, so that folded and padded tensors can still be compared one to one.

Nothing here is trusted: step 4 runs the result, and requires the logits of the source.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

from ..canonical import rewrite
from ..canonical.config import Config
from ..canonical.model import DecoderModel
from ..canonical.parts.attention import Attention
from ..canonical.parts.layer import Sublayer
from ..canonical.parts.mlp import Mlp
from ..canonical.parts.norm import Norm

Fold = Callable[[DecoderModel, Config], DecoderModel]
"""Given a model and the export's config: a model that computes the same, in a form nearer to the export's.

Tensors that need no change stay the same objects.
"""


def untie_head(model: DecoderModel, stored: Config) -> DecoderModel:
    return model if stored.head.tied else rewrite.untie(model)


def fold_norm_offset(model: DecoderModel, stored: Config) -> DecoderModel:
    return model if any(norm.offset for norm in stored.find_all(Norm)) else rewrite.fold_norm_offset(model)


def fold_projections(model: DecoderModel, stored: Config) -> DecoderModel:
    return model if stored.embedding.projected_from else rewrite.fold_projections(model)


def fold_embedding_scale(model: DecoderModel, stored: Config) -> DecoderModel:
    is_folded = stored.embedding.scale == 1 and not stored.head.tied
    return rewrite.fold_embedding_scale(model) if is_folded else model


def fold_embedding_norm(model: DecoderModel, stored: Config) -> DecoderModel:
    return model if stored.embedding.norm else rewrite.fold_embedding_norm(model)


def fold_logit_scale(model: DecoderModel, stored: Config) -> DecoderModel:
    return rewrite.fold_logit_scale(model) if stored.head.scale == 1 else model


def fold_residual_scale(model: DecoderModel, stored: Config) -> DecoderModel:
    is_folded = all(sublayer.scale == 1 for sublayer in stored.find_all(Sublayer))
    return rewrite.fold_residual_scale(model) if is_folded else model


def complete_norms(model: DecoderModel, stored: Config) -> DecoderModel:
    """Adds gains of one and biases of zero, if every norm of the export has them."""
    norms = list(stored.find_all(Norm))
    if not all(norm.gain for norm in norms):
        return model
    return rewrite.with_whole_norms(model, bias=all(norm.bias for norm in norms))


def add_zero_biases(model: DecoderModel, stored: Config) -> DecoderModel:
    """Adds each kind of bias that the export has throughout."""
    attentions, mlps = list(stored.find_all(Attention)), list(stored.find_all(Mlp))
    return rewrite.with_zero_biases(
        model,
        qkv={attention.qkv_bias for attention in attentions} == {True},
        out={attention.out_bias for attention in attentions} == {True},
        mlp={mlp.bias for mlp in mlps} == {True},
        head=stored.head.bias,
    )


USUAL_FOLDS: tuple[Fold, ...] = (untie_head, fold_norm_offset, fold_projections, fold_embedding_scale, add_zero_biases)
"""Each applies only if the export's config shows that it was made."""


def apply_folds(folds: Iterable[Fold], model: DecoderModel, stored: Config) -> DecoderModel:
    for fold in folds:
        model = fold(model, stored)
    return model


def folded_names(expected: DecoderModel, source: DecoderModel) -> set[str]:
    """The tensors of `expected` that were computed. An lm_head that is the embedding and added zeros were not."""
    originals = dict(source.tensors)
    for spec in expected.config.tensors():
        if (spec.role, spec.kind) == ("lm_head", "weight"):
            originals[spec.name] = source.head
    return {name for name, tensor in expected.tensors.items() if originals.get(name, tensor) is not tensor}
