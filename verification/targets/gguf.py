"""The verification rules of a GGUF file, by what llama.cpp computes from it."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from ...canonical import rewrite
from ...canonical.config import Config
from ...canonical.model import DecoderModel, Model
from ...canonical.parts.attention import Attention
from ...canonical.parts.latent_attention import LatentAttention
from ...canonical.parts.norm import Norm
from ...canonical.parts.rope import DynamicScaling, Rope, YarnScaling
from ...canonical.tokenizer import Tokenizer
from ...canonical.tokenizer.chat import for_chats
from ...exporters.gguf.projector import projector_of
from ...readers.gguf import model_file
from ...readers.gguf.file import ModelFile
from ...readers.gguf.model import as_computed
from ...readers.gguf.names import DECAYS
from ...readers.gguf.tokenizer import Vocabulary
from ...readers.hf.bounds import with_bounds_unchecked
from ...runtime_formats.gguf.layout import projector_name, stem_of
from ...runtime_formats.gguf.reader import read_gguf
from ...storage.location import Location
from ..export import Export
from ..folds import USUAL_FOLDS
from ..other_parts import tensor_faults
from ..report import Step, judged
from ..rules import TargetRules
from ..shortfalls import Nearest, context_cut_to_window, other_activation, window_not_stored
from ..tokens import compare_tokenizers


def _open(location: Location, source: Model | None) -> Export:
    file = ModelFile(model_file(location))
    return Export(location, as_computed(file), had_imatrix="quantize.imatrix.file" in file.all_keys)


def _nearest_rope(source: DecoderModel, stored: Config) -> Nearest | None:
    if dynamic := source.config.find(DynamicScaling):
        config = source.config.map(Rope, lambda rope: replace(rope, scaling=None) if rope.scaling == dynamic else rope)
        note = (
            f"Dynamic rope scaling is not stored, so the export is exact for {dynamic.original_context:,} tokens only."
        )
        return Nearest(replace(source, config=config), note)
    config = source.config.map(YarnScaling, lambda scaling: replace(scaling, truncate=True))
    if config == source.config:
        return None
    return Nearest(replace(source, config=config), "llama.cpp rounds the ends of YaRN's ramp to whole channels.")


def _usual_betas(source: DecoderModel, stored: Config) -> Nearest | None:
    config = source.config.map(YarnScaling, lambda scaling: replace(scaling, beta_fast=32.0, beta_slow=1.0))
    if config == source.config or not stored.find(LatentAttention):
        return None
    return Nearest(replace(source, config=config), "llama.cpp takes YaRN's beta_fast and beta_slow only as flags.")


def _one_epsilon(source: DecoderModel, stored: Config) -> Nearest | None:
    def with_usual_epsilon(latent: LatentAttention) -> LatentAttention:
        return replace(latent, norm=replace(latent.norm, eps=source.config.first(Norm).eps))

    config = source.config.map(LatentAttention, with_usual_epsilon)
    if config == source.config:
        return None
    return Nearest(replace(source, config=config), "llama.cpp has the model's one epsilon for attention's latents too.")


def _decays_as_stored(model: DecoderModel, stored: Config) -> DecoderModel:
    """The file has their exponentials, so that is where they are rounded."""
    decays = [spec for spec in model.config.tensors() if DECAYS.applies([spec])]
    rounded = {spec.name: DECAYS.read(DECAYS.write(model[spec.name], [spec]), [spec]) for spec in decays}
    return replace(model, tensors={**model.tensors, **rounded}) if rounded else model


def _fold_yarn_magnitude(model: DecoderModel, stored: Config) -> DecoderModel:
    has_qk_norms = any(attention.qk_norm for attention in stored.find_all(Attention))
    is_folded = any(math.isclose(scaling.magnitude, 1, rel_tol=1e-6) for scaling in stored.find_all(YarnScaling))
    return rewrite.fold_yarn_magnitude(model) if is_folded and has_qk_norms else model


def _check_tokens(export: Export, source: Model, theirs: Tokenizer) -> Step:
    """The file has no tokens beyond the embedding's rows, and for sentencepiece, scores instead of merges."""
    keys = ModelFile(model_file(export.location)).all_keys
    if export.manifest and export.manifest.job.options.get("engine") == "ollama" and not export.decoder.pooling:
        theirs = for_chats(theirs, may_add_bos=keys.raw("general.architecture") != "gemma4")
    has_scores = keys.raw("tokenizer.ggml.model") == "llama"
    if has_scores and (faults := list(_score_faults(Vocabulary(keys), theirs))):
        return judged("", faults)
    ours = export.model.tokenizer
    # Earlier releases wrote neither this key nor named templates, and said so.
    if ours and "tokenizer.ggml.add_eos_token" in keys and (faults := list(_setting_faults(ours, theirs))):
        return judged("", faults)
    rows = source.as_decoder().config.vocab_size
    return compare_tokenizers(export, source, theirs, rows=rows, has_merges=not has_scores)


def _setting_faults(ours: Tokenizer, theirs: Tokenizer) -> Iterator[str]:
    if ours.appended_ids != theirs.appended_ids:
        yield f"{ours.origin} appends the ids {list(ours.appended_ids)}, and the source {list(theirs.appended_ids)}."
    for name, template in theirs.named_templates.items():
        if ours.named_templates.get(re.sub(r"[^A-Za-z0-9]", "_", name)) != template:
            yield f"{ours.origin} lacks the source's chat template {name}."


def _score_faults(vocabulary: Vocabulary, theirs: Tokenizer) -> Iterator[str]:
    scores = vocabulary.for_each_token("scores", 0)
    ids = {token: id for id, token in enumerate(theirs.spellings[: len(scores)])}
    merged = [token for token in dict.fromkeys(map("".join, theirs.each_merge())) if token in ids]
    for at in np.flatnonzero(np.diff(scores[[ids[token] for token in merged]]) > 0)[:1]:
        first, second = merged[at : at + 2]
        yield f"{vocabulary.keys.origin}: its scores merge {second!r} before {first!r}, and the source does it after."


def _check_projector(export: Export, source: DecoderModel) -> Iterator[tuple[str, list[str]]]:
    """One that the manifest lists and that is gone has failed the first step."""
    file = export.location.parent / projector_name(stem_of(export.location.name))
    is_its_own = export.manifest is None or any(each.name == file.name for each in export.manifest.files)
    if is_its_own and file.is_file():
        yield "projector", list(_projector_faults(file, source))


def _projector_faults(file: Location, source: DecoderModel) -> Iterator[str]:
    """No reader has a model of a tower, so the file is held to the exporter's account of the source's."""
    wanted, contents = projector_of(source), read_gguf(file)
    if wanted is None:
        yield f"{file} is a projector, and the source has no tower."
        return
    for key, value in wanted.keys.items():
        found = contents.keys.get(key)
        if found is not None and not _is_same(found, value):
            yield f"{file}: {key} is {found}, but the source's is {value}."
        elif found is None and not key.endswith("scale_factor"):  # Other converters leave out the usual one.
            yield f"{file} lacks the key {key}."
    yield from tensor_faults(with_bounds_unchecked(contents.tensors), wanted.tensors, str(file))


def _is_same(found: object, wanted: object) -> bool:
    if isinstance(found, str) or isinstance(wanted, str):
        return found == wanted
    ours, theirs = np.asarray(found), np.asarray(wanted)
    return ours.shape == theirs.shape and np.allclose(ours, theirs, rtol=1e-6, atol=0)


RULES = TargetRules(
    open_as_stored=_open,
    takes_the_decoder=True,
    check_further_files=_check_projector,
    shortfalls=(
        context_cut_to_window,
        window_not_stored,  # Other converters' files, and those of earlier releases, state the whole context.
        other_activation("llama.cpp", "gelu-erf", "gelu-tanh"),
        _nearest_rope,
        _usual_betas,
        _one_epsilon,
    ),
    folds=(*USUAL_FOLDS, _decays_as_stored, _fold_yarn_magnitude),
    check_tokens=_check_tokens,
)
