"""A Hugging Face folder is read as any source is. Its consumers are less forgiving, so its small files are checked."""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from ...canonical import rewrite
from ...canonical.checkpoint import Checkpoint
from ...canonical.config import Config
from ...canonical.model import DecoderModel, Model
from ...canonical.parts.norm import Norm
from ...common.errors import InputError, listing
from ...common.fields import Fields, boolean, integer, list_of, text
from ...exporters.hf.repairs import KINDS
from ...families import family_for, portable_config
from ...families.drafts import with_true_counts
from ...readers.common.generation import generation_file
from ...runtime_formats.checks import AGAIN, differing_blocks
from ...runtime_formats.quantized import DECLARING_KEYS
from ...tensors.dtypes import E4M3, E5M2
from ..export import Export
from ..folds import USUAL_FOLDS
from ..requantised import comparable
from ..rules import FileCheck, TargetRules
from ..scale_names import lacking_scales
from ..stored_files import compare_files, is_from_before_forms
from ..stored_headers import header_faults
from ..stored_values import compare_stored, key_faults
from ..tokens import require_tokenizer

_TIED = "tie_word_embeddings"
_REPAIRED = ("architectures", *DECLARING_KEYS, *KINDS)
"""An export may correct these keys. Other checks judge those that matter."""


def _config(export: Export) -> Fields:
    return Fields(export.model.checkpoint.config if export.model.checkpoint else {}, f"{export.location}/config.json")


def _is_inherited(export: Export, source: Model | None, key: str) -> bool:
    """A folder with its own code keeps its source's oddities, and so did one from before forms were recorded."""
    theirs, ours = source.as_stored if source else None, _config(export).values
    if theirs is None or not (is_from_before_forms(export) or "auto_map" in ours):
        return False
    return theirs.config.get(key) == ours.get(key)


def _undeclared_fp8(export: Export, source: Model | None) -> Iterator[str]:
    def is_undeclared(checkpoint: Checkpoint | None) -> bool:
        if checkpoint is None or checkpoint.config.get("quantization_config"):
            return False
        return any(tensor.dtype in (E4M3, E5M2) for tensor in checkpoint.tensors.values())

    if is_undeclared(export.model.checkpoint) and not is_undeclared(source.checkpoint if source else None):
        yield f"{_config(export).origin} has no quantization_config, so the FP8 weights would go unscaled. {AGAIN}"


def _wrong_class(export: Export, source: Model | None) -> Iterator[str]:
    """vLLM and TensorRT-LLM pick their code by `architectures`, and transformers by `model_type`."""
    config, checkpoint = _config(export), export.model.checkpoint
    if checkpoint is None or checkpoint.reading is None or _is_inherited(export, source, "architectures"):
        return
    stated, family = list(config.get("architectures", list_of(text), ())), family_for(config)
    right = [family.architecture]
    if checkpoint.is_wrapper:
        right = (source.checkpoint.config.get("architectures") if source and source.checkpoint else None) or stated
    if stated != right and not set(stated) & set(family.aliases):
        yield f"{config.origin}: architectures must be [{listing(right)}], not [{listing(stated)}]. {AGAIN}"


def _wrong_tie(export: Export, source: Model | None) -> Iterator[str]:
    """Consumers that obey the key never read a stored lm_head."""
    config, model = _config(export), export.model
    if not isinstance(model, DecoderModel) or model.config.head.tied or _is_inherited(export, source, _TIED):
        return
    is_stated = config.get(_TIED, boolean, True) and family_for(config).read_config(config).head.tied
    if is_stated and any(differing_blocks(model["embed.weight"], model.head)):
        yield f"{config.origin}: tie_word_embeddings must be false, as the lm_head differs from the embedding. {AGAIN}"


def _rope_lost_in_transformers_4(export: Export, source: Model | None) -> Iterator[str]:
    """It ignores `rope_parameters`. A config that states `torch_dtype` is meant for it too."""
    config, checkpoint = _config(export), export.model.checkpoint
    reading = checkpoint.reading if checkpoint else None
    is_meant_for_it = "torch_dtype" in config and not is_from_before_forms(export)
    if reading and is_meant_for_it and config.raw("rope_parameters") and "rope_theta" in portable_config(config.values):
        older = Fields({key: value for key, value in config.values.items() if key != "rope_parameters"}, config.origin)
        family = family_for(config)
        if "rope_theta" not in config or family.read_config(older) != family.read_config(config):
            yield (
                f"{config.origin}: rope_theta and rope_scaling do not say what rope_parameters does, so transformers 4 "
                f"would compute another model. {AGAIN}"
            )


def _wrong_token_ids(export: Export, source: Model | None) -> Iterator[str]:
    """`generate` obeys generation_config.json alone if there is one, and servers read either file."""
    if source is None:
        return
    config, generation = _config(export), generation_file(export.location.folder)
    original = generation_file(source.folder) if source.checkpoint and source.folder else None
    stated = [source.checkpoint.config] if source.checkpoint else []
    stated += [original.values] if original else []

    def ids(values: Any, key: str) -> set[int]:
        return {id for id in Fields(values, config.origin).get(key, list_of(integer), ()) if id >= 0}

    stops = {*source.generation.stop_ids}
    allowed: dict[str, set[Any]] = {
        "bos_token_id": {source.generation.bos_id}.union(*(ids(each, "bos_token_id") for each in stated)),
        "eos_token_id": stops.union(*(ids(each, "eos_token_id") for each in stated)),
    }
    with suppress(InputError):  # A tokenizer that cannot be read is step 5's matter.
        allowed["eos_token_id"] |= {source.tokenizer.eos_id} if source.tokenizer else set()
    for file in filter(None, (config, generation)):
        for key, right in allowed.items():
            if right - {None} and (wrong := ids(file.values, key) - right):
                wanted = listing(right - {None})
                yield f"{file.origin}: {key} has {listing(wrong)}, but the source's is {wanted}. {AGAIN}"
    if generation and (lacking := stops - ids(generation.values, "eos_token_id")):
        is_copy = original is not None and original.raw("eos_token_id") == generation.raw("eos_token_id")
        if not is_copy:
            yield f"{generation.origin}: eos_token_id lacks {listing(lacking)}, where it must stop. {AGAIN}"


def _beyond_the_language_model(export: Export, source: Model | None) -> Iterator[str]:
    """Steps 3 and 4 see only the canonical model, and not a vision tower, further heads or the model's own code."""
    if not (isinstance(export.model, DecoderModel) and isinstance(source, DecoderModel)):
        return
    ours, source = comparable(export, source)
    theirs = source.as_stored
    if not (ours and ours.reading and theirs and theirs.reading) or ours.is_wrapper != theirs.is_wrapper:
        return
    manifest = export.manifest
    keeps_all = manifest is None or "modalities" in manifest.job.options  # The first release kept the model alone.
    if not keeps_all:
        return
    yield from compare_files(export, source).faults
    if theirs.reading.is_respelled:
        return
    beyond = set(theirs.reading.left_out)
    left_out = [name for name in theirs.tensors if name in beyond]
    with ThreadPoolExecutor(2) as pool:
        yield from (each.fault for each in compare_stored(export, ours, theirs, left_out, pool) if each.fault)
    if is_from_before_forms(export) and not theirs.is_wrapper:
        return
    unread = [key for key in theirs.reading.unread_keys if theirs.is_wrapper or manifest or key == "auto_map"]
    if family_for(_config(export)).ships_code and "auto_map" in unread:  # transformers' class computes the same.
        unread.remove("auto_map")
    configs = (portable_config(with_true_counts(each.config, each.tensors)) for each in (ours, theirs))
    kept, wanted = ({key: each[key] for key in unread if key in each and key not in _REPAIRED} for each in configs)
    yield from (fault for fault in key_faults(kept, wanted, _config(export).origin) if "_token_id" not in fault)


def _store_gains_less_one(model: DecoderModel, stored: Config) -> DecoderModel:
    """A model whose gains are whole may be written as a Gemma, which adds 1 to them."""
    return rewrite.with_norm_offset(model, True) if all(n.offset for n in stored.find_all(Norm) if n.gain) else model


_FILE_CHECKS: tuple[FileCheck, ...] = (
    *(_undeclared_fp8, _wrong_class, _wrong_tie, _rope_lost_in_transformers_4),
    *(lacking_scales, header_faults, _wrong_token_ids, _beyond_the_language_model),
)
RULES = TargetRules(
    file_checks=_FILE_CHECKS,
    folds=(*USUAL_FOLDS, _store_gains_less_one),
    check_tokens=require_tokenizer,
)
