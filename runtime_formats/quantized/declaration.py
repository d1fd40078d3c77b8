"""What a checkpoint says about its quantisation, and the refusal of every kind that cannot be undone here."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from ...common.errors import InputError, UnsupportedError
from ...common.fields import Fields, boolean, count, integer, list_of, text
from ...storage.location import Location
from ..text import read_fields

SIDE_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}
"""These count where config.json says nothing."""
MX_BLOCK = (1, 32)
"""The rows and columns that share a power of two in MXFP8."""
_MODELOPT_ALGORITHMS = (
    *("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_BLOCK_SCALES", "FP8_PB_WO", "MXFP8"),
    *("NVFP4", "W4A16_NVFP4", "W4A16_AWQ", "MIXED_PRECISION"),
)
_COMPRESSED_FORMATS = (
    *("float-quantized", "naive-quantized", "int-quantized", "pack-quantized"),
    *("nvfp4-pack-quantized", "mxfp4-pack-quantized", "mixed-precision"),
)
_AUTO_ROUND = ("auto-round", "auto_round", "intel/auto-round")
_ONLY_OF_CODES = ("fp8", "fbgemm_fp8", "mxfp4", "bitsandbytes", "gptq", "awq", *_AUTO_ROUND)
"""Methods that are nothing without the codes that weightcast knows them by."""
_TELLTALES = {
    (".q_invperm", ".trellis"): "ExLlama's packing",
    (".biases",): "MLX's packing",
    (".W_q",): "HQQ",
}


@dataclass(frozen=True)
class Packing:
    name: Literal["GPTQ", "AWQ"]
    group: int | None
    """How many inputs share a scale. None for all."""
    zeros: Literal["plain", "less-one", "less-one-by-word"] = "plain"
    """GPTQ's first version stores each zero point less one. GPTQModel subtracts from whole words, with borrows."""
    reordered: bool = False


@dataclass(frozen=True)
class Declaration:
    """What the tensors alone do not tell."""

    blocks: tuple[tuple[int, int], ...] = ()
    """The rows and columns that one scale may cover, besides a whole row or matrix."""
    packing: Packing | None = None
    integer_bits: tuple[int, ...] = ()
    """The widths of compressed-tensors' integers."""
    symmetric: bool = True
    """False if all of those integers have zero points."""
    weight_only: bool = False
    pairs_rows: bool = False
    """Whether there is ModelOpt's int4, whose bytes each hold two rows."""


def stated_in(config: Fields) -> Fields:
    """The declaration in config.json, which is empty if there is none."""
    for section in (config, config.section("text_config")):
        for key in ("quantization_config", "compression_config"):
            if section.raw(key):
                return section.section(key)
    return config.section("quantization_config")


def effect_on_floats(stated: Fields) -> Literal["weights", "activations"] | None:
    """What a declaration makes its consumer round or transform, although the weights are stored as floats.

    None if it only tells of codes. It is then left over from a model that has since been dequantised.
    """
    method = stated.get("quant_method", text, "fp8").lower()
    if "quant_algo" in stated or method.startswith("modelopt"):
        has_cache = stated.raw("kv_cache_scheme") or stated.raw("kv_cache_quant_algo")
        return "activations" if has_cache and not stated.raw("quant_algo") else None
    if method != "compressed-tensors":
        return None if method in _ONLY_OF_CODES else "weights"
    if _is_transformed_or_sparse(stated):
        return "weights"
    listed = stated.section("config_groups")
    groups = [listed.section(name) for name in listed.values]
    if any(group.raw("weights") for group in groups):
        is_packed = stated.get("format", text, "dense") not in ("dense", "fakequant")
        return None if is_packed and stated.raw("quantization_status") != "frozen" else "weights"
    return "activations" if groups or stated.raw("kv_cache_scheme") else None


def refuse_rounding_at_run_time(stated: Fields) -> None:
    if effect_on_floats(stated) == "weights":
        raise UnsupportedError(
            f"{stated.origin} has a quantization_config of {stated.raw('quant_method')}, which changes what the stored "
            "weights compute, in a way that weightcast cannot undo. If they are plain weights and it is left over, "
            f"add --set {stated.prefix.removesuffix('.')}=null."
        )


def declares_kv_cache(config: Fields, folder: Location | None) -> bool:
    side = folder / "hf_quant_config.json" if folder else None
    beside = read_fields(side).section("quantization") if side and side.is_file() else None
    declarations = filter(None, (stated_in(config), beside))
    return any(each.raw(key) for each in declarations for key in ("kv_cache_scheme", "kv_cache_quant_algo"))


def read_declaration(config: Fields, folder: Location | None) -> Declaration:
    """An undeclared checkpoint counts as FP8, since its tensors tell all but the size of a block."""
    fields, method = stated_in(config), None
    if not fields.values and folder and (side := next((n for n in SIDE_FILES if (folder / n).is_file()), None)):
        fields, method = read_fields(folder / side), SIDE_FILES[side]
    if any(fields.get(f"load_in_{bits}bit", boolean, False) for bits in (4, 8)):
        method = "bitsandbytes"
    if "quant_algo" in fields or "quantization" in fields:
        method = "modelopt"
    match method := fields.get("quant_method", text, method or "fp8").lower():
        case "fp8" | "fbgemm_fp8":
            return Declaration(_blocks(fields, "weight_block_size"))
        case "bitsandbytes" | "mxfp4":
            return Declaration()
        case "compressed-tensors":
            return _compressed_tensors(fields)
        case "modelopt" | "modelopt_fp4":
            return _modelopt(fields.section("quantization") if "quantization" in fields else fields)
        case "gptq":
            return Declaration(packing=_gptq(fields))
        case "awq":
            return Declaration(packing=_awq(fields))
        case _ if method in _AUTO_ROUND:
            return Declaration(packing=_auto_round(fields))
    raise _refusal(fields.origin, method)


def refuse_by_tensor_names(names: Collection[str], where: str) -> None:
    for suffixes, kind in _TELLTALES.items():
        if found := next((name for name in names if name.endswith(suffixes)), None):
            raise _refusal(f"{where}, by its tensor {found},", kind)


def _refusal(origin: str, kind: str) -> UnsupportedError:
    return UnsupportedError(
        f"{origin} describes a model quantised with {kind}, which weightcast cannot undo. "
        "To change its weights, export from the unquantised model."
    )


def _blocks(fields: Fields, key: str) -> tuple[tuple[int, int], ...]:
    match fields.get(key, list_of(count), ()):
        case ():
            return ()
        case (rows, columns):
            return ((rows, columns),)
    raise InputError(f"{fields.origin}: {fields.prefix}{key} must be two sizes. Correct that file.")


def _is_transformed_or_sparse(fields: Fields) -> bool:
    is_sparse = fields.section("sparsity_config").get("format", text, "dense") != "dense"
    return is_sparse or bool(fields.raw("transform_config"))


def _compressed_tensors(fields: Fields) -> Declaration:
    listed = fields.section("config_groups")
    groups = [listed.section(name) for name in listed.values]
    for stored_as in (fields.get("format", text, "dense"), *(group.get("format", text, None) for group in groups)):
        if stored_as not in (*_COMPRESSED_FORMATS, None):
            raise _refusal(fields.origin, f"compressed-tensors in the format {stored_as}")
    if _is_transformed_or_sparse(fields):
        raise _refusal(fields.origin, "compressed-tensors' transforms or sparse storage")
    blocks, integers = list[tuple[int, int]](), []
    for weights in (group.section("weights") for group in groups):
        blocks += _blocks(weights, "block_structure")
        if (size := weights.get("group_size", integer, 0)) > 0:
            blocks.append((1, size))
        if weights.values and weights.get("type", text, "int") == "int":
            integers.append(weights)
    return Declaration(
        tuple(dict.fromkeys(blocks)),
        integer_bits=tuple({min(weights.get("num_bits", count, 8), 8) for weights in integers}),
        symmetric=any(weights.get("symmetric", boolean, True) for weights in integers),
        weight_only=not any(group.raw("input_activations") for group in groups),
    )


def _modelopt(fields: Fields) -> Declaration:
    """With mixed precision each layer has settings of its own."""
    layers = fields.section("quantized_layers")
    sizes, pairs_rows = {128}, False
    for settings in (fields, *map(layers.section, layers.values)):
        algorithm = settings.get("quant_algo", text, "FP8").upper()
        if algorithm not in _MODELOPT_ALGORITHMS:
            raise _refusal(fields.origin, f"ModelOpt's {algorithm}")
        if settings.get("has_zero_point", boolean, False):
            raise _refusal(fields.origin, "ModelOpt's zero points")
        pairs_rows |= algorithm == "W4A16_AWQ"
        if algorithm.startswith("FP8"):
            sizes.add(settings.get("group_size", count, 128))
    squares = ((size, size) for size in sorted(sizes - {128}) or [128])
    return Declaration((*squares, MX_BLOCK), pairs_rows=pairs_rows)


def _gptq(fields: Fields) -> Packing:
    stored_as = fields.get("checkpoint_format", text, None) or fields.get("format", text, "gptq")
    stored_as = "marlin" if fields.get("is_marlin_format", boolean, False) else stored_as.lower()
    if stored_as not in ("gptq", "gptq_v2"):
        raise _refusal(fields.origin, f"GPTQ in the format {stored_as}")
    if extra := next((key for key in ("rotation", "adapter") if fields.raw(key)), None):
        raise _refusal(fields.origin, f"GPTQ and a run-time {extra}")
    by_word = "gptqmodel" in str(fields.section("meta").raw("quantizer"))
    zeros: Literal["less-one", "less-one-by-word"] = "less-one-by-word" if by_word else "less-one"
    group, reordered = fields.get("group_size", integer, -1), fields.get("desc_act", boolean, False)
    return Packing("GPTQ", group if group > 0 else None, "plain" if stored_as == "gptq_v2" else zeros, reordered)


def _awq(fields: Fields) -> Packing:
    formats = [fields.get(key, text, "gemm").lower() for key in ("version", "format", "checkpoint_format")]
    formats += ["llm-awq"] if fields.raw("backend") == "llm-awq" else []
    bits = fields.get("bits", count, None) or fields.get("w_bit", count, 4)
    if other := next((each for each in formats if each != "gemm"), None if bits == 4 else f"of {bits} bits"):
        raise _refusal(fields.origin, f"AWQ in the format {other}")
    group = fields.get("group_size", integer, None) or fields.get("q_group_size", integer, 128)
    return Packing("AWQ", group if group > 0 else None)


def _auto_round(fields: Fields) -> Packing:
    """AutoRound only chooses the codes, and stores them as another tool does. Earlier releases name that `backend`."""
    stored_as = fields.get("packing_format", text, None) or fields.get("backend", text, "auto_round:auto_gptq")
    group = fields.get("group_size", integer, 128)
    match stored_as.removeprefix("auto_round:"):
        case "auto_gptq":
            return Packing("GPTQ", group if group > 0 else None, "less-one")
        case "auto_awq" if fields.get("bits", count, 4) == 4:
            return Packing("AWQ", group if group > 0 else None)
    raise _refusal(fields.origin, f"AutoRound in the format {stored_as}")
