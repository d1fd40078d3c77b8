"""Every decision that follows from a model and the options, or the reason why there can be none."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ...canonical import rewrite
from ...canonical.config import Config
from ...canonical.features import features_of
from ...canonical.model import DecoderModel
from ...canonical.parts.attention import Attention
from ...common.errors import InputError, UnsupportedError, listing
from ...quantization.stage import Rounding
from ...runtime_formats.quantized import is_in_force
from ...tensors.dtypes import DType
from . import kept
from .architecture import Architecture
from .architectures import architectures_for
from .mapping import Mapping, divisors
from .options import TrtllmOptions
from .quantization import GROUP_SIZES, RankQuantization
from .units import excluded_by

_EMBEDDING_AXES = {None: None, "vocab": 0, "hidden": 1}


@dataclass(frozen=True)
class Choices:
    architecture: Architecture
    mapping: Mapping
    quantization: RankQuantization
    dtype: DType
    rounding: Rounding

    def adapt(self, model: DecoderModel) -> DecoderModel:
        """Under fp8 by rows, the attention class has no scale of its own."""
        model = self.architecture.adapt(model)
        return rewrite.fold_attention_scale(model) if self.quantization.is_fp8_by_row else model


def settled(model: DecoderModel, options: TrtllmOptions) -> TrtllmOptions:
    """The options with --quant keep, wherever TensorRT-LLM has a layer that takes every code as it is."""
    if options.quant or options.dtype == "fp32":
        return options
    keeping = replace(options, quant="keep")
    if model.layout == "trtllm":
        return options if kept.changed_matrices(model) else keeping
    if model.checkpoint is None or not is_in_force(model.checkpoint.tensors, model.checkpoint.fields):
        return options
    try:
        adapted = choose(model, keeping).adapt(model)
        kept.refuse_experts_zero_points(model)
    except UnsupportedError:
        return options
    return options if kept.changed_matrices(adapted) else keeping


def choose(model: DecoderModel, options: TrtllmOptions) -> Choices:
    options.refuse_contradictions(model)
    config, candidates = model.config, _quantizations(model, options)
    architecture = _architecture(model, options, candidates[0])
    if options.pp > len(config.layers):
        raise InputError(
            f"--pp {options.pp} is more stages than the model has layers ({len(config.layers)}). Lower it."
        )
    mapping = Mapping(options.tp, options.pp, _expert_groups(config, options), _embedding_axis(architecture, options))
    for quantization in candidates:
        fault = _fault(config, mapping, quantization)
        if fault is None:
            dtype = options.dtype_with(model, bool(quantization.scheme or quantization.kv_cache))
            return Choices(architecture, mapping, quantization, dtype, options.method)
    raise UnsupportedError(f"{fault}. {_way_out(config, mapping, quantization)}")


def _quantizations(model: DecoderModel, options: TrtllmOptions) -> list[RankQuantization]:
    if options.quant == "keep":
        return kept.kept_quantizations(model, options.kv_cache)
    excluded = excluded_by(options.quant_exclude, model)
    return [RankQuantization(options.rounds_to, options.kv_cache, group, excluded=excluded) for group in GROUP_SIZES]


def valid_tp(config: Config, quantization: RankQuantization, embedding_axis: int | None = None) -> list[int]:
    """The tp values that work, with some split of the experts if there are any."""
    mappings = (Mapping(tp, embedding_axis=embedding_axis) for tp in divisors(config.first(Attention).heads))
    return [mapping.tp for mapping in mappings if _valid_moe_ep(config, mapping, quantization)]


def _valid_moe_ep(config: Config, mapping: Mapping, quantization: RankQuantization) -> list[int]:
    experts = config.layers[-1].experts
    groups = [each for each in divisors(experts.count if experts else 1) if mapping.tp % each == 0]
    return [each for each in groups if not _fault(config, replace(mapping, moe_ep=each), quantization)]


def _fault(config: Config, mapping: Mapping, quantization: RankQuantization) -> str | None:
    return next(mapping.faults(config), None) or next(quantization.faults(config, mapping), None)


def _way_out(config: Config, mapping: Mapping, quantization: RankQuantization) -> str:
    if groups := _valid_moe_ep(config, mapping, quantization):
        return f"With --tp {mapping.tp}, these --moe-ep values work: {listing(groups, 20)}."
    if sizes := valid_tp(config, quantization, mapping.embedding_axis):
        return f"These --tp values work: {listing(sizes, 20)}."
    return "No --tp value works: use --quant none, or choose another scheme."


def _architecture(model: DecoderModel, options: TrtllmOptions, quantization: RankQuantization) -> Architecture:
    """The best class that takes the model in this scheme."""

    def refusal(reason: str, advice: str) -> UnsupportedError:
        if quantization.is_kept:
            return kept.refusal(reason)
        return UnsupportedError(f"--quant {scheme}: {reason}. {advice}")

    scheme = quantization.scheme
    experts = model.config.layers[-1].experts
    fitting = architectures_for(model)
    name = fitting[0].name
    if options.pp > 1 and not (fitting := [each for each in fitting if each.pipelines]):
        raise UnsupportedError(f"--pp {options.pp}: TensorRT-LLM's {name} has no pipeline stages. Use --tp alone.")
    if quantization.is_fp8_by_row:
        is_plain = not {"qk-norm", "qkv-clip", "scaled-alibi", "alibi-max-bias"}.intersection(features_of(model.config))
        fitting = [each for each in fitting if each.takes_rowwise_fp8 and is_plain]
    if not fitting:
        raise refusal(
            f"a scale for each row makes TensorRT-LLM use simpler layers, which cannot compute this model in {name}",
            "Use --quant int8-wo or --quant fp8-static.",
        )
    if quantization.is_fp4 and experts:
        raise refusal("the builder's loader takes no experts in NVFP4", "Use --quant fp8-static, or `export hf`.")
    if quantization.is_int4_in_groups and experts and experts.shared:
        raise refusal("the builder has no int4 in groups for a mixture with a shared expert", "Use --quant int4-wo.")
    if quantization.excluded and (quantization.is_fp8_by_row or not quantization.is_stored):
        raise refusal(f"in {scheme} the builder leaves no single module in floats", "Use --quant fp8-static.")
    if quantization.excluded and options.pp > 1:
        raise refusal("modules that stay in floats cannot be named across pipeline stages", "Use --pp 1.")
    return fitting[0]


def _expert_groups(config: Config, options: TrtllmOptions) -> int:
    tp, slices, groups = options.tp, options.moe_tp, options.moe_ep
    if (slices or groups) and not config.layers[-1].experts:
        raise InputError("--moe-tp and --moe-ep share out experts, and this model has none. Leave them out.")
    groups = groups or (tp // slices if slices else 1)
    if not groups or (slices or tp // groups) * groups != tp:
        raise InputError(f"--moe-tp times --moe-ep must equal --tp, which is {tp}. Give one that divides it.")
    return groups


def _embedding_axis(architecture: Architecture, options: TrtllmOptions) -> int | None:
    axis = _EMBEDDING_AXES[options.parallel_embedding]
    if not architecture.embedding_axes:
        return axis
    if options.tp > 1 and (axis or 0) not in architecture.embedding_axes:
        raise UnsupportedError(
            f"TensorRT-LLM's {architecture.name} always splits the embedding by vocab. Leave out --parallel-embedding."
        )
    return (axis or 0) if options.tp > 1 else None
