"""`--lora`: an adapter's weights, tokenizer and stop ids, laid over a model of any layout."""

from __future__ import annotations

from dataclasses import replace

from ...canonical.model import Model
from ...storage.location import Location
from ..common.saved_over_base import laid_over
from ..gguf import READER as GGUF
from ..gguf import model_file
from .adapter import Adapter, read_adapter
from .checkpoint import merge_checkpoint
from .completeness import Untrained
from .embedding_modules import with_embedding_modules
from .gguf import read_gguf_adapter
from .tensors import merge_canonical


def merge_lora(model: Model, adapter: Location) -> Model:
    """The model with the adapter merged. What was saved beside the adapter beats the base's."""
    if GGUF.detect(adapter):
        return merge_adapter(model, read_gguf_adapter(model_file(adapter), model))
    weights, folder = read_adapter(adapter), adapter.folder
    return laid_over(merge_adapter(with_embedding_modules(model, folder), weights), folder)


def merge_adapter(model: Model, adapter: Adapter) -> Model:
    """Into the checkpoint, if `export hf` may write that, so that what the canonical model leaves out is merged too."""
    checkpoint = model.as_stored
    reading = checkpoint.reading if checkpoint else None
    # Only a family can say in its config that a module has gained a bias.
    gains_biases = any("b_bias" in change.tensors for change in adapter.changes.values())
    is_canonical = reading and not reading.left_out and (reading.is_respelled or gains_biases)
    merged = merge_checkpoint(model, checkpoint, adapter) if checkpoint and not is_canonical else None
    merged = merged or merge_canonical(model, adapter)
    checks = (*merged.checks, Untrained(adapter))
    return replace(merged, warnings=(*merged.warnings, *adapter.settings.warnings()), checks=checks)
