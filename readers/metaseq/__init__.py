"""OPT as metaseq saves it: raw FSDP shards, flat parts, named parts, or one consolidated file."""

from __future__ import annotations

import contextlib
import math

from ...canonical.model import Check, Model
from ...canonical.tokenizer import Tokenizer
from ...common.errors import InputError
from ...common.fields import Fields, boolean
from ...storage.location import Location
from ...tensors.tensor import Tensor
from ..base import Overrides, Reader
from ..common.checks import KEEP_BOTH, Same
from ..common.config_keys import described
from ..common.sharded import by_name, guess, matrix
from ..tokenizers import find_tokenizer
from .files import Checkpoint, FileSet, find_files, is_checkpoint_file
from .flat import Part, count_shards, described_layout, flat_lengths
from .settings import config_values, infer_layout
from .sizes import VOCABULARY
from .tensors import joined, unfused

_GPT2_END_OF_TEXT = 50256


def detect(source: Location) -> bool:
    return any(map(is_checkpoint_file, [source.name] if source.is_file() else source.names()))


def read(source: Location, overrides: Overrides) -> Model:
    files = find_files(source)
    if not files.file(0, 0).is_file():
        files.require(1, 1)
    first = Checkpoint(files.file(0, 0))
    parts, checks = _flat_parts(files, first, overrides) if flat_lengths(first) else (_named_parts(files, first), [])
    slices = by_name(parts)
    if slices.get("decoder.output_projection.weight") == slices.get("decoder.embed_tokens.weight"):
        slices.pop("decoder.output_projection.weight", None)
    tensors, replicas = joined(slices)
    settings = Fields(first.settings, first.name)
    values, guesses = config_values(settings, tensors, overrides)
    config, family, generation = described(values, first.name, overrides)
    if not settings.get("no_scale_embedding", boolean, True):
        config = config.with_embedding(scale=math.sqrt(config.hidden_size))
    if config.head.tied and "head.weight" in tensors:
        checks.append(Same(tensors["embed.weight"], tensors.pop("head.weight"), KEEP_BOTH))
    if flat_lengths(first) and not first.metadata and config.vocab_size != VOCABULARY:
        guesses += guess(overrides, "vocab_size", config.vocab_size, "its vocabulary size")
    tokenizer, warnings = _tokenizer(files.folder)
    warnings, checks = guesses + warnings, [*checks, replicas]
    return Model(config, tensors, "metaseq", family, tokenizer, generation, tuple(warnings), tuple(checks))


def _named_parts(files: FileSet, first: Checkpoint) -> dict[str, dict[str, Tensor]]:
    """Their shard_metadata and part count may be left over from before resharding, so only shapes count."""
    tensors = unfused(first.tensors)
    queries = matrix(tensors, "decoder.layers.0.self_attn.q_proj.weight", first.name)
    if files.shards > 1:
        raise InputError(f"{first.name} holds whole parameters, so it cannot be one of {files.shards} shards.")
    files.require(queries.columns // queries.rows, 1)
    others = (Checkpoint(files.file(index, 0)) for index in range(1, files.parts))
    return {first.name: tensors} | {other.name: unfused(other.tensors) for other in others}


def _flat_parts(
    files: FileSet, first: Checkpoint, overrides: Overrides
) -> tuple[dict[str, dict[str, Tensor]], list[Check]]:
    layout = described_layout(first)
    if layout is None:
        files.require(1, 1)
        layout = infer_layout(first, files, overrides)
    shapes = (shape for entries in layout.values() for name, shape in entries if name.endswith("out_proj.weight"))
    shape = next(shapes, ()) or (1,)
    files.require(shape[0] // shape[-1], count_shards(layout, first))
    firsts = [first, *(Checkpoint(files.file(index, 0)) for index in range(1, files.parts))]
    parts = {each.name: Part(files, index, each, layout) for index, each in enumerate(firsts)}
    return {name: unfused(part.tensors()) for name, part in parts.items()}, [part.check for part in parts.values()]


def _tokenizer(folder: Location) -> tuple[Tokenizer | None, list[str]]:
    """OPT has GPT-2's tokens under other ids, so GPT-2's files would turn every text into nonsense."""
    tokenizer = find_tokenizer(folder)
    with contextlib.suppress(InputError):  # A damaged tokenizer stops only the targets that need one.
        if tokenizer and tokenizer.id_of("<|endoftext|>") == _GPT2_END_OF_TEXT:
            return None, [
                f"{tokenizer.origin} has GPT-2's ids, which are not OPT's, so it is left out. "
                "Give metaseq's gpt2-vocab.json with --tokenizer PATH."
            ]
    return tokenizer, []


READER = Reader("metaseq", detect, read)
