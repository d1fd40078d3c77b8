"""The scheme and the layout that a folder declares, which is all that an engine goes by."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from ...common.errors import InputError
from ...common.fields import Fields, count, text
from ...quantization.schemes import SCHEMES
from .declaration import stated_in

MODELOPT_FILE = "hf_quant_config.json"

FLOATS = "floats"
"""The scheme and the layout of a folder that declares nothing."""
OTHER = "other"
"""A scheme or a layout that weightcast has no name for."""
BLOCKS = "fp8"
COMPRESSED = "compressed-tensors"
MODELOPT = "ModelOpt"
BOTH = "compressed-tensors and ModelOpt"
GPT_OSS = "mxfp4"

_OTHER_LAYOUTS = ("gptq", "awq", "auto-round", "bitsandbytes", "fbgemm_fp8")
_BY_ALGORITHM = {scheme.algorithm: name for name, scheme in SCHEMES.items() if "hf" in scheme.targets}
_BY_ALGORITHM |= {None: FLOATS, "FP8_BLOCK_SCALES": "fp8-block", "fp8_pb_wo": "fp8-block"}
_COMPRESSED_SCHEMES = {
    (8, "float", "channel", "token"): "fp8",
    (8, "float", "tensor", "tensor"): "fp8-static",
    (8, "float", "block", "group"): "fp8-block",
    (4, "float", "tensor_group", "tensor_group"): "nvfp4",
    (4, "float", "tensor_group", None): "nvfp4-wo",
    (4, "float", "group", None): "mxfp4",
    (4, "int", "group", None): "int4-group",
    (8, "int", "group", None): "int8",
}
"""By the bits, the type and the strategy of the weights, and the strategy of the inputs."""


class Form(NamedTuple):
    scheme: str
    """A name of `SCHEMES`, one of ModelOpt's further algorithms, `FLOATS` or `OTHER`."""
    layout: str
    group: int | None = None
    """How many inputs share a scale, where it is stated."""


def declared_form(config: Mapping[str, Any], side: Mapping[str, Any] | None) -> Form:
    """From config.json, and hf_quant_config.json if there is one."""
    try:
        stated = stated_in(Fields(config, "The config"))
        form = _stated_form(stated)
        if side is None:
            return form
        beside = _modelopt(Fields(side, MODELOPT_FILE).section("quantization"))
        return beside._replace(layout=BOTH) if form.layout == COMPRESSED else beside
    except InputError:  # A declaration that is only copied may be of any form.
        return Form(OTHER, OTHER)


def _stated_form(stated: Fields) -> Form:
    if not stated.values:
        return Form(FLOATS, FLOATS)
    if "quant_algo" in stated:
        return _modelopt(stated)
    method = stated.get("quant_method", text, OTHER).lower()
    if method == COMPRESSED:
        return _compressed(stated.section("config_groups"))
    if method == GPT_OSS:
        return Form("mxfp4", GPT_OSS)
    if method == BLOCKS and stated.raw("weight_block_size") == [128, 128]:
        return Form("fp8-block", BLOCKS, 128)
    if method == BLOCKS:
        return Form(OTHER if stated.raw("weight_block_size") else "fp8-static", BLOCKS)
    return Form(OTHER, method if method in _OTHER_LAYOUTS else OTHER)


def _modelopt(stated: Fields) -> Form:
    algorithm = stated.get("quant_algo", text, None)
    scheme = _BY_ALGORITHM.get(algorithm, str(algorithm))
    usual = SCHEMES[scheme].weights.columns if scheme in SCHEMES else None
    return Form(scheme, MODELOPT, stated.get("group_size", count, usual))


def _compressed(groups: Fields) -> Form:
    if len(groups.values) != 1:
        return Form(OTHER, COMPRESSED)
    (group,) = map(groups.section, groups.values)
    weights = group.section("weights")
    key = (
        weights.get("num_bits", count, 8),
        weights.get("type", text, "int"),
        weights.get("strategy", text, ""),
        group.section("input_activations").get("strategy", text, None),
    )
    scheme = _COMPRESSED_SCHEMES.get(key, OTHER)
    if scheme in SCHEMES and SCHEMES[scheme].weights.is_in_squares:
        return Form(scheme if weights.raw("block_structure") == [128, 128] else OTHER, COMPRESSED, 128)
    size = weights.raw("group_size")
    return Form(scheme, COMPRESSED, size if isinstance(size, int) and size > 0 else None)
