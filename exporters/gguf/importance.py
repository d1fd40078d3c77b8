"""Between a model's matrices and the entries of llama.cpp's importance matrix, which has its own names and orders."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ...canonical.model import DecoderModel, Model
from ...common.errors import InputError, UnsupportedError
from ...quantization.policy import Linear
from ...quantization.statistics import HEAD, Importance
from ...runtime_formats.gguf.imatrix import Entry
from ...tensors.dtypes import Array
from .fit import fit
from .tensors import named_tensors

_SAME_INPUT = (
    ("attn_q", "attn_k", "attn_v", "attn_qkv"),
    ("ffn_gate", "ffn_up"),
    ("ffn_gate_exps", "ffn_up_exps", "ffn_gate_up_exps"),
    ("output", "token_embd"),
)
"""Converters differ in which of these they fuse or tie."""
_STORED_NAME = re.compile(r"(?P<before>.*?\.)(?P<layer>\d+)\.(?P<module>.*?)(\.weight)?")
_EXPERT = re.compile(r"(?<=experts)\.(\d+)")
_OTHER_TOWERS = re.compile(r"vision|visual|audio|speech|image|mtp")


class Matched(NamedTuple):
    importance: dict[str, Importance]
    """By the names that `Linear.inputs` has."""
    missing: list[str]
    """The layers' matrices that the file says nothing of."""


class _Reader(NamedTuple):
    """A matrix, or a stack of them, that takes its importance from one entry."""

    entry_names: Sequence[str]
    """Those that the entry may have."""
    columns: int
    inputs: Sequence[Sequence[str]]
    """For each expert, or just once, the names that get the importance."""
    column_order: Array | None = None
    expert: int | None = None
    """Set if it is only this one of the entry's experts."""
    stacked: int = 1
    """How many matrices it is stored as: one for each expert, or for each head of latent attention."""


def match_entries(entries: Mapping[str, Entry], model: Model, origin: str) -> Matched:
    """Refuses a file that was made for a model of another shape."""
    matched = Matched({}, [])
    readers = _modelled(model) if isinstance(model, DecoderModel) else _by_name(model)
    for reader in readers:
        name = next((name for name in reader.entry_names if name in entries), None)
        if name:
            matched.importance.update(_importance_in(entries[name], reader, f"{name} in {origin}"))
        elif HEAD not in reader.inputs[0]:  # llama-imatrix measures the head only on request.
            matched.missing.append(reader.entry_names[0])
    if not matched.importance:
        raise InputError(f"{origin} has none of this model's matrices. Give one that was made for this model.")
    return matched


def _importance_in(entry: Entry, reader: _Reader, where: str) -> Iterator[tuple[str, Importance]]:
    count, rest = divmod(entry.sums.size, reader.columns)
    fits = count in (len(reader.inputs), reader.stacked) if reader.expert is None else count > reader.expert
    if rest or not fits:
        raise InputError(
            f"{where} has {entry.sums.size:,} inputs, which do not fit this model's {reader.columns:,}. "
            "Give a file that was made for this model."
        )
    sums = entry.sums.reshape(count, reader.columns)
    counts = np.resize(entry.counts, count)
    if reader.expert is not None:
        sums, counts = sums[reader.expert, None], counts[reader.expert, None]
    elif count > len(reader.inputs):  # Latent attention's expansion has a row for each head.
        sums, counts = sums.sum(axis=0, keepdims=True), counts.sum(keepdims=True)
    if reader.column_order is not None:
        sums = sums[:, np.argsort(reader.column_order)]
    for names, row, tokens in zip(reader.inputs, sums, counts, strict=True):
        if tokens and row.any():
            yield from dict.fromkeys(names, Importance(row / tokens, int(tokens))).items()


def entries_for(model: DecoderModel, importance: Callable[[str], Importance | None]) -> dict[str, Entry]:
    """An expert that no token chose has a count of 0."""
    entries = {}
    for linear in _measured_linears(model, "--save-imatrix"):
        names = linear.distinct_inputs
        sums, counts = np.zeros((len(names), linear.weight.columns)), np.zeros(len(names))
        for index, name in enumerate(names):
            if found := importance(name):
                sums[index] = found.mean_squares * found.tokens
                counts[index] = found.tokens
        if linear.column_order is not None:
            sums = sums[:, linear.column_order]
        repeats = linear.weight.rows // linear.weight.shape[-2] // len(names)
        entries[linear.name] = Entry(np.repeat(sums, repeats, axis=0), np.repeat(counts, repeats))
    return entries


def _measured_linears(model: DecoderModel, flag: str) -> list[Linear]:
    """The matrices of the model's GGUF file whose inputs calibration sees."""
    try:
        found = fit(model)
    except UnsupportedError as error:
        raise UnsupportedError(f"{flag} goes by llama.cpp's names. {error} Use --calibrate alone.") from None
    _, matrices = named_tensors(found.model, found.architecture.names)
    return [matrix.linear for matrix in matrices if matrix.linear.inputs]


def _modelled(model: DecoderModel) -> Iterator[_Reader]:
    for linear in _measured_linears(model, "--imatrix"):
        each = len(linear.inputs) // len(linear.distinct_inputs)
        inputs = [linear.inputs[start : start + each] for start in range(0, len(linear.inputs), each)]
        names, weight = _with_same_input(linear.name), linear.weight
        yield _Reader(names, weight.columns, inputs, linear.column_order, stacked=weight.rows // weight.shape[-2])


def _with_same_input(name: str) -> list[str]:
    kind = name.split(".")[-2]
    others = next((kinds for kinds in _SAME_INPUT if kind in kinds), ())
    return [name, *(name.replace(kind, other) for other in others)]


def _by_name(model: Model) -> Iterator[_Reader]:
    """By the table with which llama.cpp's converter names tensors. Stacked experts are rounded under new names."""
    kinds = _kinds_by_module()
    for name, tensor in model.tensors.items():
        parts = _STORED_NAME.fullmatch(name)
        if not parts or len(tensor.shape) < 2 or _OTHER_TOWERS.search(parts["before"]):
            continue
        expert = _EXPERT.search(parts["module"])
        known = kinds.get(_EXPERT.sub("", parts["module"]), ())
        entry_names = [each for kind in known for each in _with_same_input(f"blk.{parts['layer']}.{kind}.weight")]
        if not entry_names:
            continue
        if len(tensor.shape) == 2:
            yield _Reader(entry_names, tensor.columns, [[name]], expert=int(expert[1]) if expert else None)
        elif ".experts." in name:
            parent, _, last = name.rpartition(".")
            matrices = ("gate_proj", "up_proj") if last == "gate_up_proj" else (last,)
            inputs = [[f"{parent}.{index}.{each}.weight" for each in matrices] for index in range(tensor.shape[0])]
            yield _Reader(entry_names, tensor.columns, inputs)


def _kinds_by_module() -> dict[str, list[str]]:
    """llama.cpp's names for the matrices of a text model's layer, by what checkpoints call them there."""
    import gguf

    kinds = defaultdict(list)
    for tensor, names in gguf.TensorNameMap.block_mappings_cfg.items():
        if kind := re.fullmatch(r"blk\.\{bid\}\.(\w+)", gguf.TENSOR_NAMES[tensor]):
            for module in dict.fromkeys(name.partition("{bid}.")[2] for name in names):
                kinds[module].append(kind[1])
    return kinds
