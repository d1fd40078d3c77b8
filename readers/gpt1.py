"""OpenAI's own GPT-1 files: one vector in pieces, params_N.npy, and the shapes to cut it into."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..canonical.model import DecoderModel
from ..common.errors import InputError
from ..common.fields import count
from ..families.gpt import GPT1
from ..runtime_formats.file_sets import count_numbered, require_files
from ..runtime_formats.npy import read_npy
from ..runtime_formats.text import read_json
from ..storage.location import Location
from ..tensors.compose import concat
from ..tensors.tensor import Tensor
from .base import Overrides, Reader
from .common.assemble import as_one_rank, assemble, best_naming
from .common.config_keys import config_from_keys, guess
from .tokenizers import find_tokenizer

SHAPES = "params_shapes.json"
_PIECE = re.compile(r"params_(\d{1,4})\.npy")
_MODULES = ("attn.q", "attn.o", "attn_norm", "mlp.up", "mlp.down", "mlp_norm")
"""In a layer's order. Each has a weight and then a bias. k and v are fused with q."""
_NAMES = GPT1.namings[0]
_HEADS = 12


def detect(source: Location) -> bool:
    names = [source.name] if source.is_file() else source.names()
    return any(name == SHAPES or _PIECE.fullmatch(name) for name in names)


def read(source: Location, overrides: Overrides) -> DecoderModel:
    folder = source.folder
    shapes = _read_shapes(folder / SHAPES)
    tensors = list(_cut(_read_pieces(folder, sum(map(math.prod, shapes))), shapes))
    positions, embedding, *in_layers = tensors
    layers = len(in_layers) // (2 * len(_MODULES))
    values = {
        "model_type": "openai-gpt",
        "n_positions": positions.rows,
        "vocab_size": embedding.rows,
        "n_embd": embedding.columns,
        "n_layer": layers,
        "n_head": _HEADS,
    }
    config, family, generation = config_from_keys(values, str(folder), overrides)
    warnings = guess(overrides, "n_head", _HEADS, "the number of heads")
    stored = as_one_rank(dict(zip(_names(layers), tensors, strict=True)))
    expected = best_naming([_NAMES], config, stored)
    model = assemble(config, expected, stored, where=str(folder), layout="gpt1", family=family)
    return replace(model, tokenizer=find_tokenizer(folder), generation=generation, warnings=tuple(warnings))


def _read_shapes(file: Location) -> list[tuple[int, ...]]:
    listed = read_json(file, tensor_level=1)
    try:
        shapes = [tuple(map(count, shape)) for shape in listed if isinstance(shape, list) and len(shape) <= 3]
    except (TypeError, ValueError):
        shapes = []
    if not shapes or len(shapes) != len(listed) or len(shapes) % (2 * len(_MODULES)) != 2:
        raise InputError(f"{file} is not a list of shapes, two and then twelve for each layer. Download it again.")
    return shapes


def _read_pieces(folder: Location, total: int) -> list[Tensor]:
    names = (f"params_{index}.npy" for index in range(count_numbered(folder, _PIECE) or 10))
    pieces = [read_npy(file) for file in require_files(folder, names)]
    if (found := sum(piece.size for piece in pieces)) != total:
        hint = f"Is params_{len(pieces)}.npy missing? " if found < total else ""
        raise InputError(
            f"The {len(pieces)} params_N.npy files in {folder} hold {found:,} values, but {SHAPES} calls for "
            f"{total:,}. {hint}Download them again."
        )
    return [piece.reshape(piece.size) for piece in pieces]


def _cut(pieces: Sequence[Tensor], shapes: Sequence[tuple[int, ...]]) -> Iterator[Tensor]:
    """Joining only the pieces that a tensor straddles leaves all the others plain ranges of a file."""
    starts = list(itertools.accumulate((piece.size for piece in pieces), initial=0))
    bounds = itertools.pairwise(itertools.accumulate(map(math.prod, shapes), initial=0))
    for index, (shape, (begin, end)) in enumerate(zip(shapes, bounds, strict=True)):
        runs = [
            piece[max(begin - start, 0) : end - start]
            for piece, start in zip(pieces, starts, strict=False)
            if start < end and begin < start + piece.size
        ]
        tensor = concat(runs).reshape(*(shape[1:] if len(shape) == 3 and shape[0] == 1 else shape))
        tensor.label = f"Entry {index} of {SHAPES} ({runs[0].label.partition(' in ')[2]})"
        yield tensor


def _names(layers: int) -> Iterator[str]:
    """The files name nothing. These are Hugging Face's names, whose tensors have the same form, in the files' order."""
    yield _NAMES.name_of("positions")
    yield _NAMES.name_of("embed")
    for layer in range(layers):
        for module in _MODULES:
            yield _NAMES.name_of(module, layer, "weight")
            yield _NAMES.name_of(module, layer, "bias")


READER = Reader("gpt1", detect, read)
