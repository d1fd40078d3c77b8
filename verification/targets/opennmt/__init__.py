"""The verification rules of an OpenNMT-py checkpoint."""

from __future__ import annotations

from dataclasses import replace

from ....canonical.config import Config
from ....canonical.model import DecoderModel
from ....readers.opennmt.model import read_as_stored
from ....readers.opennmt.options import TABLE_ROWS
from ...export import Export
from ...folds import (
    add_zero_biases,
    complete_norms,
    fold_embedding_norm,
    fold_logit_scale,
    fold_norm_offset,
    fold_projections,
    fold_residual_scale,
    untie_head,
)
from ...rules import TargetRules
from ...shortfalls import Nearest, other_activation, window_not_stored
from .files import inference_config_faults, vocabulary_file_faults
from .folds import pad_heads, pad_hidden_size, rescale_embedding
from .vocabulary import check_vocabulary


def _short_position_table(source: DecoderModel, stored: Config) -> Nearest | None:
    config = source.config
    if not config.embedding.learned_positions or config.context <= TABLE_ROWS:
        return None
    cut = {spec.name: source[spec.name][:TABLE_ROWS] for spec in config.tensors() if spec.role == "positions"}
    model = replace(source, config=replace(config, context=TABLE_ROWS), tensors={**source.tensors, **cut})
    return Nearest(model, f"OpenNMT-py has positions for {TABLE_ROWS:,} tokens only.")


def _with_context(stored: Config, expected: Config) -> Config:
    """A checkpoint states no context length. Only a position table implies one."""
    return stored if stored.embedding.learned_positions else replace(stored, context=expected.context)


RULES = TargetRules(
    open_as_stored=lambda file, source: Export(file, read_as_stored(file)),
    file_checks=(inference_config_faults, vocabulary_file_faults),
    shortfalls=(
        other_activation("opennmt", lacking="gelu-tanh", instead="gelu-erf"),
        window_not_stored,
        _short_position_table,
    ),
    folds=(
        untie_head,
        complete_norms,
        fold_embedding_norm,
        fold_logit_scale,
        fold_residual_scale,
        fold_norm_offset,
        fold_projections,
        rescale_embedding,
        pad_hidden_size,
        pad_heads,
        add_zero_biases,
    ),
    complete_config=_with_context,
    check_tokens=check_vocabulary,
)
