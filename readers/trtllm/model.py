"""A checkpoint folder as a model."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ...canonical.model import DecoderModel
from ...canonical.quantization import Quantization
from ...common.coded import Coded
from ...common.errors import InputError
from ...quantization.quantized_tensor import quantized_under
from ...quantization.schemes import SCHEMES
from ...runtime_formats.quantized import dequantised_warning, scales_warning
from ...runtime_formats.text import read_fields
from ...storage.location import Location
from ..base import Overrides
from ..common.generation import generation_file, read_generation
from ..common.overrides import apply_overrides
from ..tokenizers import find_tokenizer
from . import RANK_FILE
from .config import Checkpoint, read_checkpoint_config
from .families import as_its_family_stores_it
from .server import SERVER_FILE, with_windows
from .tensors import Assembly

CALIBRATED = Coded(
    "calibrated-source", "The checkpoint is calibrated: AWQ's input scales are multiplied into its weights."
)
_INT8_CACHE = Coded("int8-kv-cache-left-out", "The checkpoint's int8 kv cache is not carried over. Use --kv-cache fp8.")
_BY_BUILDER = {scheme.algorithm: scheme for scheme in SCHEMES.values() if scheme.by_builder}
_WINDOWED_FAMILIES = ("mistral", "phi3", "gemma2", "starcoder2", "phimoe")


def read_as_stored(location: Location) -> DecoderModel:
    """The model that an engine built from this checkpoint computes, in the values of its files."""
    model, checkpoint = _read_as_written(location)
    if checkpoint.scrambled_mlp:
        split = f"--tp {checkpoint.split.tp} --pp {checkpoint.split.pp}"
        raise InputError(
            f"{location.folder} is from one of NVIDIA's writers, which scramble this class's MLP when tp is above 1, "
            f"so its engine would compute another model. Mend it with `weightcast export trtllm SOURCE OUT {split}`, "
            "giving it as the source."
        )
    return model


def _read_as_written(location: Location) -> tuple[DecoderModel, Checkpoint]:
    """The model that the checkpoint's writer was given."""
    folder = location.folder
    names = folder.names()
    fields = read_fields(folder / "config.json")
    if "pretrained_config" in fields or "rank0.engine" in names:
        raise InputError(
            f"{folder} is a built TensorRT engine, whose weights are compiled for one GPU and cannot be read back. "
            "Give the checkpoint folder that it was built from."
        )
    checkpoint = read_checkpoint_config(fields)
    expected = {f"rank{rank}.safetensors" for rank in range(checkpoint.split.tp * checkpoint.split.pp)}
    if stray := [name for name in names if RANK_FILE.fullmatch(name) and name not in expected]:
        raise InputError(
            f"{folder / stray[0]} has no place among the {len(expected)} ranks that {fields.origin} declares. "
            "If it is left from another export, remove it."
        )
    assembly = Assembly(folder, checkpoint)
    tensors = assembly.tensors()
    generation = generation_file(folder)
    config, declared = checkpoint.graph.config, checkpoint.quantization
    model = DecoderModel(
        tensors,
        "trtllm",
        checkpoint.graph.family,
        find_tokenizer(folder),
        read_generation([generation] if generation else [], generation),
        (*checkpoint.warnings, *([CALIBRATED] if any(rank.is_calibrated for rank in assembly.ranks) else [])),
        tuple(assembly.checks),
        source_dtype=checkpoint.dtype,
        quantization=Quantization(
            {layer: (scale, scale) for layer, scale in enumerate(assembly.kv_scales) if declared.kv_cache == "FP8"},
            _BY_BUILDER.get(declared.scheme),
        ),
        config=with_windows(config, folder / SERVER_FILE) if SERVER_FILE in names else config,
    )
    return model, checkpoint


def read(location: Location, overrides: Overrides) -> DecoderModel:
    written, _ = _read_as_written(location)
    model = as_its_family_stores_it(written)
    model = replace(model, warnings=(*model.warnings, *_losses(model, location)))
    may_lack_window = model.family in _WINDOWED_FAMILIES and SERVER_FILE not in location.folder.names()
    return apply_overrides(model, overrides, "sliding_window" if may_lack_window else None)


def _losses(model: DecoderModel, location: Location) -> Iterator[str]:
    """What is lost to a target that takes floats."""
    if schemes := {each.scheme.name for each in quantized_under(model.tensors.values())}:
        yield dequantised_warning(schemes)
    if model.quantization.kv_scales:
        yield scales_warning(len(model.quantization.kv_scales))
    elif read_fields(location.folder / "config.json").section("quantization").raw("kv_cache_quant_algo"):
        yield _INT8_CACHE
