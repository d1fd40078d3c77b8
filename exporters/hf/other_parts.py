"""What a folder that is written anew holds besides the decoder: a draft layer, pooling, or a classifier."""

from __future__ import annotations

from ...canonical.model import DecoderModel, Model
from ...canonical.pooling import Pooling
from ...families import Family
from ...families.drafts import COUNTS, false_counts, with_true_counts
from ...runtime_formats.text import json_bytes
from ...tensors.dtypes import F32, DType
from ..other_parts import tower_names
from .contents import Contents

_MODES = {"mean": "mean_tokens", "first": "cls_token", "last": "lasttoken"}


def add_drafts(contents: Contents, model: DecoderModel, family: Family, dtype: DType) -> None:
    from ...families.draft_forms import DRAFTS
    from ..drafts import draft_keys, drafts_of, stored_drafts

    drafts = drafts_of(model) if family.model_type in DRAFTS else ()
    if not drafts:
        return
    tensors = stored_drafts(drafts, model, family)
    contents.config |= draft_keys(drafts, model, family)
    contents.tensors |= tensors
    contents.dtypes |= {name: dtype if name.endswith(".weight") else F32 for name in tensors}
    contents.settled += [] if tower_names(model) else ["text-model-only"]


def correct_draft_count(contents: Contents, model: Model) -> None:
    """transformers saves a fine-tune without its draft layers, but with their count."""
    stated = false_counts(contents.config, contents.tensors)
    if stated and not any(key.endswith(COUNTS) for key in model.origin.overrides):
        contents.config = with_true_counts(contents.config, contents.tensors)
        contents.notes.append(
            f"The model has no layers that draft tokens, so {stated[0]} is set to 0. To keep those of its base, give "
            "that folder or hub id to --config."
        )


def add_pooling(contents: Contents, pooling: Pooling, hidden_size: int, dtype: DType) -> None:
    """A classifier changes the model's class. An embedding model gets sentence-transformers' files."""
    if pooling.classifier is None:
        contents.files |= _modules(pooling, hidden_size)
        return
    contents.tensors["score.weight"] = pooling.classifier
    contents.dtypes["score.weight"] = dtype
    contents.config |= {
        "architectures": [contents.config["architectures"][0].replace("CausalLM", "SequenceClassification")],
        "id2label": dict(enumerate(pooling.labels)),
        "label2id": {label: row for row, label in enumerate(pooling.labels)},
    }


def _modules(pooling: Pooling, hidden_size: int) -> dict[str, bytes]:
    """In the spelling that every release of sentence-transformers reads."""
    stages = ["Transformer", "Pooling", "Normalize"] if pooling.is_normalised else ["Transformer", "Pooling"]
    modules = [
        {
            "idx": at,
            "name": str(at),
            "path": f"{at}_{kind}" if at else "",
            "type": f"sentence_transformers.models.{kind}",
        }
        for at, kind in enumerate(stages)
    ]
    switches = {f"pooling_mode_{mode}": tokens == pooling.tokens for tokens, mode in _MODES.items()}
    return {
        "modules.json": json_bytes(modules),
        "1_Pooling/config.json": json_bytes({"word_embedding_dimension": hidden_size, **switches}),
    }
