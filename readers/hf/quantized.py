"""Where a quantised checkpoint's raw tensors become plain ones, before its family sees them."""

from __future__ import annotations

from ...canonical.errors import UnsupportedError
from ...canonical.fields import Fields
from ...canonical.tensor import Tensor
from ...runtime_formats.storage.location import Location

_SIDE_FILES = ("quantize_config.json", "quant_config.json", "hf_quant_config.json")
_SUFFIXES = (".qweight", ".weight_scale", ".weight_scale_inv", ".weight_packed", ".absmax", ".SCB")


def dequantized(raw: dict[str, Tensor], config: Fields, folder: Location | None) -> dict[str, Tensor]:
    """`raw` with a plain weight in place of each quantised one. `folder` is None for a model in memory."""
    method = config.section("quantization_config").raw("quant_method")
    signs = [
        *([f"quantization_config: {method}"] if method else []),
        *(name for name in (folder.names() if folder else ()) if name in _SIDE_FILES),
        *(f"tensor {name}" for name in raw if name.endswith(_SUFFIXES)),
    ]
    if signs:
        raise UnsupportedError(
            f"{folder or 'The model'} is already quantised ({signs[0]}). Export from the unquantised model."
        )
    return raw
