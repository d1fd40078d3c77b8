"""The type in which each large matrix is stored: that of a named mix, of `--quant auto`, or of the source's codes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ...canonical.model import DecoderModel
from ...common.arithmetic import ceil_div
from ...common.coded import Coded
from ...common.errors import UnsupportedError, listing
from ...quantization.budget import Unit
from ...quantization.packing.ggml import BLOCK_TYPES, BY_GRID, Blocks, Decoded
from ...quantization.policy import Linear, excluded_units
from ...quantization.quantized_tensor import quantized_under
from ...quantization.schemes import SCHEMES, Scheme
from ...quantization.stage import quantize
from ...quantization.views import comes_from_codes, is_view_of_quantized
from ...runtime_formats.gguf.layout import ALIGNMENT
from ...tensors import dtypes
from ...tensors.dtypes import F16, DType
from ...tensors.reading import ancestry
from ...tensors.tensor import Tensor
from ..schemes import AUTO, RoundingOptions
from .fit import Fit
from .kept import Kept, kept_codes
from .mixes import MIXES, fits, traits_of, types_in_mix
from .tensors import Matrix

_WRITTEN = {kind.name: kind.scheme for kind in BLOCK_TYPES}
_FOR_AUTO = ("q2_k", "q3_k", "iq4_xs", "q4_k", "q5_k", "q6_k", "q8_0")
_FOR_AUTO_IN_ODD_ROWS = ("iq4_nl", "q4_1", "q5_0", "q5_1", "q8_0")
_SLOW = (SCHEMES["iq4_xs"], SCHEMES["q5_k"])
"""On x86, llama.cpp decodes these more slowly than Q6_K, which is larger."""
_ONLY_EXACT_WHEN_KEPT = ("MXFP4", "NVFP4")
"""A model that is published in these was often trained in them. More bits on another grid would only lose."""


@dataclass
class Matrices:
    tensors: dict[str, Tensor] = field(default_factory=dict)
    types: dict[str, str] = field(default_factory=dict)
    """The name of each matrix's block type or dtype."""
    units: list[Unit] = field(default_factory=list)
    """What `--quant auto` chooses from."""
    kept: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    is_dequantised: bool = False
    """Whether any of the source's codes are lost."""

    def sizes_in_layers(self) -> Counter[str]:
        """The bytes in each type."""
        sizes: Counter[str] = Counter()
        for name, kind in self.types.items():
            if name.startswith("blk."):
                sizes[kind] += self.tensors[name].nbytes
        return sizes


def stored_matrices(matrices: Sequence[Matrix], found: Fit, options: RoundingOptions) -> Matrices:
    model, stored = found.model, Matrices()
    linears = [matrix.linear for matrix in matrices]
    excluded = set(excluded_units(linears, options.quant_exclude))
    coded = {each.name: each for each in linears if comes_from_codes([each.weight])}
    kept = _keepable([each for each in coded.values() if each.name not in excluded], found, options)
    if options.quant in MIXES:
        schemes = _in_mix(options.quant, linears, found)
        if odd := [name for name, scheme in schemes.items() if scheme is None and name not in excluded]:
            stored.notes.append(f"These stay in floats, as their rows are not whole blocks: {listing(odd, 3)}.")
        kept = {name: each for name, each in kept.items() if _serves_for(each, schemes[name])}
    elif options.quant == AUTO:
        dtype = options.dtype_for(model)
        stored.units = [_unit(each, kept, dtype) for each in matrices if each.linear.name not in excluded]
        choice = model.quantization.choice
        schemes = {unit.name: choice.get(unit.name, unit.smallest) for unit in stored.units}
        kept = {unit.name: kept[unit.name] for unit in stored.units if unit.exact and unit.exact == schemes[unit.name]}
    elif options.quant == "keep":
        schemes = {name: _former_type(each, found) for name, each in coded.items() if name not in kept}
        stored.warnings += _requantised(schemes)
    else:
        schemes = {}
    to_round = [each for each in linears if each.name not in kept and each.name not in excluded]
    rounded = quantize(to_round, lambda each: schemes.get(each.name), model.quantization.measurements, options.method)
    for name, weight, *_ in linears:
        if name in kept:
            _store_kept(stored, name, kept[name])
        elif name in rounded:
            stored.tensors[name] = blocks = Blocks(rounded[name])
            stored.types[name] = blocks.kind.name
        else:
            is_odd = options.quant in MIXES and name not in excluded
            dtype = _float_type(weight, model, options, is_odd, keeps=bool(kept))
            stored.tensors[name] = weight.astype(dtype)
            stored.types[name] = dtypes.name_of(dtype)
    if kept:
        types = sorted({each.blocks.name for each in kept.values()})
        stored.notes.append(f"{len(kept)} matrices keep the source's codes, as {listing(types, 9)}.")
    stored.is_dequantised = len(kept) < len(coded)
    return stored


def _keepable(coded: Sequence[Linear], found: Fit, options: RoundingOptions) -> dict[str, Kept]:
    """By default codes are kept, unless --dtype asks for floats or an adapter has changed some of them."""
    if options.quant == "none" or (not options.quant and options.dtype):
        return {}
    kept = {each.name: codes for each in coded if (codes := kept_codes(each, found))}
    if not options.quant and found.model.origin.loras:
        changed = (each for each in coded if each.name not in kept and not is_view_of_quantized(each.weight))
        return {} if any(changed) else kept
    return kept


def _in_mix(name: str, linears: Sequence[Linear], found: Fit) -> dict[str, Scheme | None]:
    has_importance = found.model.quantization.measurements.importance is not None
    traits = traits_of(found.architecture.name, found.statement.keys, has_importance)
    return types_in_mix(name, {each.name: each.weight.columns for each in linears}, traits)


def _serves_for(kept: Kept, wanted: Scheme | None) -> bool:
    """Whether a matrix keeps its codes where a mix asks for `wanted`."""
    blocks = kept.blocks
    if wanted is None:
        return False
    is_no_larger = blocks.nbytes <= _size_in(wanted, blocks.weight)
    return _WRITTEN.get(blocks.name) == wanted or (blocks.name in _ONLY_EXACT_WHEN_KEPT and is_no_larger)


def _unit(matrix: Matrix, kept: Mapping[str, Kept], dtype: DType) -> Unit:
    name, weight, *_ = matrix.linear
    names = _FOR_AUTO if fits(SCHEMES["q4_k"], weight.columns) else _FOR_AUTO_IN_ODD_ROWS
    schemes = [SCHEMES[each] for each in names if fits(SCHEMES[each], weight.columns)]
    exact = _WRITTEN.get(kept[name].blocks.name) if name in kept else None
    sizes: dict[Scheme | None, int] = {each: _size_in(each, weight) for each in (*schemes, exact) if each}
    sizes[None] = _aligned(weight.size * dtype.itemsize)
    return Unit(name, [matrix.linear], matrix.holds, sizes, exact, _SLOW)


def _size_in(scheme: Scheme, weight: Tensor) -> int:
    kind = BY_GRID[scheme.weights]
    return _aligned(weight.size // kind.values * kind.nbytes)


def _aligned(size: int) -> int:
    return ceil_div(size, ALIGNMENT) * ALIGNMENT


def _former_type(linear: Linear, found: Fit) -> Scheme:
    """The type to which `--quant keep` rounds a changed matrix: its own, or Q8_0 if weightcast only copies that."""
    names = {each.name for each in ancestry([linear.weight]) if isinstance(each, Decoded)}
    if not names:
        source = next(quantized_under([linear.weight]))
        kept = kept_codes(linear._replace(weight=source), found)
        if kept is None or is_view_of_quantized(linear.weight):
            raise UnsupportedError(
                f"No type of GGUF holds the {source.scheme} codes of {linear.name} so that llama.cpp computes the same "
                "values. Use --quant none for floats, or --quant q8_0 to round them again."
            )
        names = {kept.blocks.name}
    written = (_WRITTEN[name] for name in sorted(names) if name in _WRITTEN and name != "NVFP4")
    fitting = [each for each in written if fits(each, linear.weight.columns)]
    return max(fitting, key=lambda each: _size_in(each, linear.weight), default=SCHEMES["q8_0"])


def _requantised(schemes: Mapping[str, Scheme | None]) -> list[str]:
    message = (
        f"{len(schemes)} matrices were changed, and are rounded again, which blurs a small change. "
        "--quant none keeps all of it."
    )
    return [Coded("requantised", message)] if schemes else []


def _store_kept(stored: Matrices, name: str, kept: Kept) -> None:
    stored.tensors[name] = kept.blocks
    stored.types[name] = kept.blocks.name
    stored.kept.append(name)
    if kept.scales:
        stored.tensors[name.removesuffix("weight") + "scale"] = kept.scales


def _float_type(weight: Tensor, model: DecoderModel, options: RoundingOptions, is_odd: bool, keeps: bool) -> DType:
    """Without --dtype, a mix has fp16 for rows that are not whole blocks, and a kept file's floats keep their type."""
    if not options.dtype and is_odd:
        return F16
    if not options.dtype and keeps and model.layout == "gguf" and not comes_from_codes([weight]):
        return weight.dtype
    return options.dtype_for(model)
