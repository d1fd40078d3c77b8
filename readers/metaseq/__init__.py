"""OPT as metaseq saves it: raw FSDP shards, flat parts, named parts, or one consolidated file."""

from __future__ import annotations

import contextlib
import math
from dataclasses import replace

from ...canonical.model import Check, DecoderModel
from ...canonical.tokenizer import Tokenizer
from ...common.coded import Coded
from ...common.errors import InputError
from ...common.fields import Fields, boolean
from ...storage.location import Location
from ...tensors.tensor import Tensor
from ..base import Overrides, Reader
from ..common.assemble import assemble, best_naming
from ..common.config_keys import config_from_keys, guess, matrix
from ..common.tensor_parallel import slices_by_name
from ..tokenizers import find_tokenizer
from .files import Checkpoint, FileSet, find_files, is_checkpoint_file
from .flat import Part, count_shards, flat_lengths, stated_contents
from .names import FUSED, NAMES
from .settings import config_values, infer_contents
from .sizes import VOCABULARY

_GPT2_END_OF_TEXT = 50256
_ATTENTION_OUTPUT = NAMES.name_of("attn.o", layer=0)
"""Its whole is square, so the shape of a slice tells how many ranks there are."""


def detect(source: Location) -> bool:
    return any(map(is_checkpoint_file, [source.name] if source.is_file() else source.names()))


def read(source: Location, overrides: Overrides) -> DecoderModel:
    files = find_files(source)
    if not files.file(0, 0).is_file():
        files.require(1, 1)
    first = Checkpoint(files.file(0, 0))
    ranks, checks = _flat_parts(files, first, overrides) if flat_lengths(first) else (_named_parts(files, first), [])
    slices = slices_by_name({file: _without_buffers(tensors) for file, tensors in ranks.items()})
    if slices.get(NAMES.name_of("head")) == slices.get(NAMES.name_of("embed")):
        slices.pop(NAMES.name_of("head"), None)
    settings = Fields(first.settings, first.name)
    values, guesses = config_values(settings, slices, overrides)
    config, family, generation = config_from_keys(values, first.name, overrides)
    if not settings.get("no_scale_embedding", boolean, True):
        config = config.with_embedding(scale=math.sqrt(config.hidden_size))
    expected = best_naming([FUSED, NAMES], config, slices)
    model = assemble(config, expected, slices, where=first.name, layout="metaseq", family=family)
    if flat_lengths(first) and not first.metadata and config.vocab_size != VOCABULARY:
        guesses += guess(overrides, "vocab_size", config.vocab_size, "its vocabulary size")
    tokenizer, warnings = _tokenizer(files.folder)
    return replace(
        model,
        tokenizer=tokenizer,
        generation=generation,
        warnings=(*guesses, *warnings, *model.warnings),
        checks=(*checks, *model.checks),
    )


def _without_buffers(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in tensors.items() if not NAMES.is_buffer(name)}


def _named_parts(files: FileSet, first: Checkpoint) -> dict[str, dict[str, Tensor]]:
    """Their shard_metadata and part count may be left over from before resharding, so only shapes count."""
    output = matrix(first.tensors, _ATTENTION_OUTPUT, first.name)
    if files.shards > 1:
        raise InputError(f"{first.name} holds whole parameters, so it cannot be one of {files.shards} shards.")
    files.require(output.rows // output.columns, 1)
    others = (Checkpoint(files.file(index, 0)) for index in range(1, files.parts))
    return {each.name: each.tensors for each in (first, *others)}


def _flat_parts(
    files: FileSet, first: Checkpoint, overrides: Overrides
) -> tuple[dict[str, dict[str, Tensor]], list[Check]]:
    contents = stated_contents(first)
    if contents is None:
        files.require(1, 1)
        contents = infer_contents(first, files, overrides)
    shapes = (shape for entries in contents.values() for name, shape in entries if name == _ATTENTION_OUTPUT)
    shape = next(shapes, ()) or (1,)
    files.require(shape[0] // shape[-1], count_shards(contents, first))
    firsts = [first, *(Checkpoint(files.file(index, 0)) for index in range(1, files.parts))]
    parts = {each.name: Part(files, index, each, contents) for index, each in enumerate(firsts)}
    return {name: part.tensors() for name, part in parts.items()}, [part.check for part in parts.values()]


def _tokenizer(folder: Location) -> tuple[Tokenizer | None, list[str]]:
    """OPT has GPT-2's tokens under other ids, so GPT-2's files would turn every text into nonsense."""
    tokenizer = find_tokenizer(folder)
    with contextlib.suppress(InputError):  # A damaged tokenizer stops only the targets that need one.
        if tokenizer and tokenizer.id_of("<|endoftext|>") == _GPT2_END_OF_TEXT:
            return None, [
                Coded(
                    "tokenizer-left-out",
                    f"{tokenizer.origin} has GPT-2's ids, which are not OPT's, so it is left out. "
                    "Give metaseq's gpt2-vocab.json with --tokenizer PATH.",
                )
            ]
    return tokenizer, []


READER = Reader("metaseq", detect, read)
