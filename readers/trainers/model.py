"""From a trainer's checkpoint and a config to a model."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from dataclasses import replace

from ...canonical.checkpoint import Checkpoint, text_section
from ...canonical.model import Model
from ...common.coded import Coded
from ...common.errors import InputError, listing
from ...common.fields import Fields
from ...storage.location import Location
from ...tensors.dtypes import F32, DType
from ..base import Overrides
from ..common.assemble import as_one_rank
from ..common.saved_over_base import laid_over
from ..hf.model import read_model
from ..lora import adapter_beside
from ..lora.merge import merge_adapter
from . import adapters, frozen
from .config import chosen_config, declared_dtype, differences, given_config, held_config, with_values
from .dialect import refuse_cut_tokens
from .folders import PLAIN, find_container, homes
from .forms import open_container
from .heads import with_the_runs_class
from .saved import Saved
from .side_files import SideFiles
from .weights import RunWeights, dialect_of

_OF_THE_STORED_WEIGHTS = ("architectures", "quantization_config", "tie_word_embeddings", "vocab_size")


def read_run(
    source: Location, overrides: Overrides, config: Location | Fields | None, loras: Sequence[Location] = ()
) -> Model:
    """`source` is one step, for which `find_container` finds something. `config` is --config."""
    container = find_container(source)
    assert container
    given = None if config is None else given_config(config)
    saved, folders, where = open_container(container), list(homes(container)), str(source)
    files = SideFiles(folders, held_config(folders), given, config)
    base, adapter = adapters.split(saved.first_slices)
    stated = {key: value for key, value in overrides.items() if adapter and key in adapters.SETTABLE}
    overrides = {key: value for key, value in overrides.items() if key not in stated}
    if not adapter:
        unmerged = adapter_beside(source, loras) if container.form == PLAIN else ()
        return _warned(_read_whole(saved, files, overrides, where), unmerged)
    if base:
        model = _read_whole(replace(saved, slices=as_one_rank(base)), files, overrides, where)
    else:
        model = replace(_read_base(files, overrides, where), layout=saved.layout)
    return merge_adapter(model, adapters.as_adapter(adapter, folders, stated, where))


def merge_run(base: Model, source: Location) -> Model:
    """For --lora: the run's adapter and text files, without the base that the run may have saved around them."""
    container = find_container(source)
    assert container
    _, adapter = adapters.split(open_container(container).first_slices)
    if not adapter:
        raise InputError(f"--lora {source} is a checkpoint without a LoRA. Give it as the source instead.")
    folders = list(homes(container))
    held = held_config(folders)
    if held and base.checkpoint and (found := differences(held.fields, Fields(base.checkpoint.config, "The config"))):
        raise InputError(
            f"The run was trained with another config than the source's: {listing(found)}. To use the run's, give "
            f"{shlex.quote(str(source))} as the source, and its base to --config."
        )
    model = merge_adapter(base, adapters.as_adapter(adapter, folders, {}, str(source)))
    for folder in reversed(folders):
        model = laid_over(model, folder)
    return model


def _read_whole(saved: Saved, files: SideFiles, overrides: Overrides, where: str) -> Model:
    fields, warnings = chosen_config(saved.settings, files.held, files.given, where)
    dialect = dialect_of(saved)
    if dialect is None:
        fields = with_the_runs_class(fields, saved.first_slices, overrides, where)
    elif dialect.never_ties:
        fields = with_values(fields, {"tie_word_embeddings": False})
    weights = RunWeights(saved, frozen.base_in(files.base), overrides.keys(), where)
    model = read_model(fields, files.generation, overrides, weights.tensors, where, files.folder)
    model = files.laid_over(model, overrides)
    if dialect and dialect.pads_vocabulary and "vocab_size" not in overrides:
        refuse_cut_tokens(model.as_decoder(), saved, dialect)
    checkpoint = model.checkpoint
    assert checkpoint
    if checkpoint.reading and weights.has_the_bases_experts:
        checkpoint = replace(checkpoint, reading=replace(checkpoint.reading, is_respelled=False))
    return replace(
        model,
        checkpoint=checkpoint,
        layout=saved.layout,
        trained_dtype=_trained_dtype(saved, fields, checkpoint),
        warnings=(*model.warnings, *warnings, *weights.warnings),
        checks=(*model.checks, *weights.checks),
    )


def _trained_dtype(saved: Saved, fields: Fields, checkpoint: Checkpoint) -> DType | None:
    """Frozen weights have no master copy, so most of a model may be in that dtype already."""
    dtype = saved.dtype or declared_dtype(fields)
    return dtype if checkpoint.dtype == F32 or (dtype is not None and checkpoint.dtype == dtype) else None


def _read_base(files: SideFiles, overrides: Overrides, where: str) -> Model:
    """The base's weights with the run's config, but for the keys that describe how those weights are stored."""
    base = frozen.base_in(files.base)
    if base is None or files.given is None:
        raise InputError(f"{where} holds only a LoRA, and not the model that it changes. {frozen.ADVICE}")
    stored = base.checkpoint
    fields, warnings = chosen_config(None, files.held, files.given, where)
    if fields.values.get("model_type") != stored.config.get("model_type"):  # The run loaded only its language model.
        inner = text_section(stored.config)
        fields = with_values(files.given.fields, {"text_config": fields.values} if inner is not stored.config else {})
    fields = with_values(fields, {key: stored.config.get(key) for key in _OF_THE_STORED_WEIGHTS})
    model = read_model(
        fields, files.generation, overrides, lambda _: stored.tensors, stored.where, files.folder, is_published=True
    )
    note = Coded("frozen-from-base", f"The run saved only its LoRA, which is merged into {base.folder}.")
    return _warned(files.laid_over(model, overrides, stored.weight_files), [*warnings, note])


def _warned(model: Model, warnings: Sequence[str]) -> Model:
    return replace(model, warnings=(*model.warnings, *warnings))
