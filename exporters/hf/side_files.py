"""The files of a Hugging Face folder beside its config and its weights."""

from __future__ import annotations

from collections.abc import Mapping

from ...canonical.model import DecoderModel, Model
from ...canonical.parts.ngrams import NgramEmbedding
from ...tensors.tensor import Tensor
from ..companions import companion_files, token_ids
from ..travel import copies
from ..travel.needed import has_other_tokenizer, model_files

GENERATION = "generation_config.json"


def side_files(model: Model, config: Mapping[str, object]) -> dict[str, bytes | Tensor]:
    """Copies of the source's, unless --tokenizer, --lora or --set gave another tokenizer or generation settings."""
    files = copies(model.folder, model_files(model, config))
    if tokenizer := model.tokenizer:
        if isinstance(model, DecoderModel) or has_other_tokenizer(model):
            files |= tokenizer.files()
        elif tokenizer.kind == "tokenizer.json":  # The same, as transformers 4 reads them too.
            files |= {name: data for name, data in tokenizer.files().items() if name in files}
    if isinstance(model, DecoderModel) or _has_other_generation(model):
        files[GENERATION] = companion_files(model)[GENERATION]
    return files


def _has_other_generation(model: Model) -> bool:
    if model.checkpoint is None or model.generation != model.checkpoint.generation:
        return True
    is_in_memory = not model.folder and bool(model.generation.stop_ids or model.generation.settings)
    return is_in_memory or any(key.endswith("_token_id") for key in model.origin.overrides)


def token_ids_for_config(model: Model) -> dict[str, object]:
    """An n-gram embedding computes with config.json's eos_token_id, so only generation_config.json gets the stops."""
    ids = token_ids(model)
    if isinstance(model, DecoderModel) and model.config.find(NgramEmbedding):
        del ids["eos_token_id"]
    return ids
