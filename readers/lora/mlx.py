"""mlx-lm's adapters, in peft's terms."""

from __future__ import annotations

from collections.abc import Mapping

from ...common.errors import UnsupportedError
from ...common.fields import Fields, count, number, text
from ...tensors.tensor import Tensor

MLX_WEIGHTS = ("adapters.safetensors",)
_FACTORS = {"lora_a": "lora_A", "lora_b": "lora_B"}
_FUSE = "Merge it with `mlx_lm.fuse`, and export the result."


def is_mlx(config: Fields) -> bool:
    return "lora_parameters" in config and "peft_type" not in config


def from_mlx(config: Fields, tensors: Mapping[str, Tensor]) -> tuple[Fields, dict[str, Tensor]]:
    """mlx-lm states the scale itself, and stores both factors transposed."""
    if (kind := config.get("fine_tune_type", text, "lora")) != "lora" or config.raw("use_dora"):
        raise UnsupportedError(f"{config.origin} is an mlx-lm adapter that is not plain LoRA ({kind}). {_FUSE}")
    stated = config.section("lora_parameters")
    rank = stated.get("rank", count)
    converted = {}
    for name, tensor in tensors.items():
        module, _, factor = name.rpartition(".")
        if factor not in _FACTORS or len(tensor.shape) != 2 or module.endswith("embed_tokens"):
            raise UnsupportedError(f"{tensor.label} is of an mlx-lm adapter, and not for a linear layer. {_FUSE}")
        converted[f"{module}.{_FACTORS[factor]}.weight"] = tensor.T
    values = {"peft_type": "LORA", "r": rank, "lora_alpha": stated.get("scale", number) * rank}
    return Fields(values, config.origin), converted
