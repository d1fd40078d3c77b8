"""From a trainer's checkpoint and a config to a model."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ...canonical.checkpoint import Checkpoint
from ...canonical.model import Model
from ...canonical.tokenizer import Tokenizer
from ...common.coded import Coded
from ...common.errors import InputError
from ...common.fields import Fields
from ...storage.location import Location
from ...tensors.dtypes import F32, DType
from ..base import Overrides
from ..common.assemble import as_one_rank
from ..hf import READER as HF
from ..hf.generation import generation_file
from ..hf.model import read_model
from ..lora import adapter_beside
from ..lora.adapter import Adapter
from ..lora.merge import merge_adapter
from ..tokenizers import find_tokenizer
from . import adapters, frozen
from .config import NAME, Described, contradictions, declared_dtype, given_config, held_config, own_config
from .folders import PLAIN, find_container, homes, weight_files
from .forms import open_container
from .saved import Saved
from .weights import Weights, dialect_of


def read_run(
    source: Location, overrides: Overrides, config: Location | Fields | None, loras: Sequence[Location] = ()
) -> Model:
    """`source` is one step, for which `find_container` finds something. `config` is --config."""
    container = find_container(source)
    assert container
    given = None if config is None else given_config(config)
    saved, folders, where = open_container(container), list(homes(container)), str(source)
    base, adapter = adapters.split(saved.first_slices)
    stated = {key: value for key, value in overrides.items() if adapter and key in adapters.SETTABLE}
    overrides = {key: value for key, value in overrides.items() if key not in stated}
    if not adapter:
        unmerged = adapter_beside(source, loras) if container.form == PLAIN else ()
        model = _warned(_read_whole(saved, given, folders, overrides, where), unmerged)
    elif base:
        model = _read_whole(replace(saved, slices=as_one_rank(base)), given, folders, overrides, where)
    else:
        model = replace(_read_base(given, overrides, where), layout=saved.layout)
    if adapter:
        model = merge_adapter(model, adapters.as_adapter(adapter, folders, stated, where))
    return _with_tokenizer(model, config, folders)


def read_run_adapter(source: Location) -> Adapter:
    """For --lora: the adapter alone, without the base that the run may have saved around it."""
    container = find_container(source)
    assert container
    _, adapter = adapters.split(open_container(container).first_slices)
    if not adapter:
        raise InputError(f"--lora {source} is a checkpoint without a LoRA. Give it as the source instead.")
    return adapters.as_adapter(adapter, list(homes(container)), {}, str(source))


def _read_whole(
    saved: Saved, given: Described | None, folders: Sequence[Location], overrides: Overrides, where: str
) -> Model:
    held = held_config(folders)
    fields, folder = given or own_config(saved.settings, held, where)
    warnings = list(contradictions(given.fields, saved.settings, held)) if given else []
    if (dialect := dialect_of(saved)) and dialect.never_ties:
        fields = Fields({**fields.values, "tie_word_embeddings": False}, fields.origin)
    weights = Weights(saved, given.folder if given else None, where)
    generation = next(filter(None, map(generation_file, filter(None, [folder, *folders]))), None)
    model = read_model(fields, generation, overrides, weights.tensors, where, folder)
    assert model.checkpoint
    checkpoint = replace(model.checkpoint, weight_files=weight_files(folder) if folder else ())
    return replace(
        model,
        layout=saved.layout,
        checkpoint=checkpoint,
        trained_dtype=_trained_dtype(saved, fields, checkpoint),
        warnings=(*model.warnings, *warnings, *weights.warnings),
        checks=(*model.checks, *weights.checks),
    )


def _trained_dtype(saved: Saved, fields: Fields, checkpoint: Checkpoint) -> DType | None:
    """Frozen weights have no master copy, so most of a model may be in that dtype already."""
    dtype = saved.dtype or declared_dtype(fields)
    return dtype if checkpoint.dtype == F32 or (dtype is not None and checkpoint.dtype == dtype) else None


def _read_base(given: Described | None, overrides: Overrides, where: str) -> Model:
    if not (given and given.folder and frozen.has_weights(given.folder)):
        raise InputError(f"{where} holds only a LoRA, and not the model that it changes. {frozen.ADVICE}")
    note = Coded("frozen-from-base", f"The run saved only its LoRA, which is merged into {given.folder}.")
    return _warned(HF.read(given.folder, overrides), [note])


def _warned(model: Model, warnings: Sequence[str]) -> Model:
    return replace(model, warnings=(*model.warnings, *warnings))


def _with_tokenizer(model: Model, config: Location | Fields | None, folders: Sequence[Location]) -> Model:
    """That of --config comes before the run's own."""
    given = model.tokenizer
    if not given and isinstance(config, Location) and config.name == NAME:
        given = find_tokenizer(config.parent)
    if config is None and given:
        return model
    own = next(filter(None, map(find_tokenizer, folders)), None)
    checks = (_SameTokens(given, own),) if given and own else ()
    return replace(model, tokenizer=given or own, checks=(*model.checks, *checks))


@dataclass(frozen=True)
class _SameTokens:
    """A run may have added tokens or a chat template. This is a check since it loads both tokenizers."""

    given: Tokenizer
    own: Tokenizer

    def __call__(self) -> Iterator[str]:
        try:
            ours, theirs = ((len(each.tokens()), each.chat_template) for each in (self.given, self.own))
        except InputError:  # A damaged tokenizer is reported where it is needed.
            return
        if ours != theirs:
            yield Coded(
                "tokenizer-contradicted",
                "The tokenizer of --config is used, but the checkpoint's own has other tokens or another chat "
                "template. To use that one, give its folder to --tokenizer.",
            )
