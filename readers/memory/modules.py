"""The tensors of a torch module under the names of the plain transformers model, with PEFT's changes made lazily."""

from __future__ import annotations

from typing import Any

from ...common.errors import UnsupportedError
from ...tensors.lowrank import Replacement
from ...tensors.tensor import Tensor
from ..lora.settings import MERGE_WITH_PEFT
from ..lora.update import LowRank, merged_stack, with_rows
from .tensors import GATHER, Holder

_WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "module")
"""Where torch.compile, activation checkpointing and DDP keep the real module."""

_PLAIN_LAYERS = ("Linear", "Embedding", "Conv1d", "Conv2d", "Conv3d")


def unwrapped(module: Any) -> Any:
    children = dict(module.named_children())
    if "_fsdp_wrapped_module" in children:
        raise UnsupportedError(f"The model is sharded with FSDP. {GATHER}")
    if inner := [children[name] for name in _WRAPPED if name in children]:
        return unwrapped(inner[0])
    if hasattr(type(module), "get_base_model"):
        if module.active_peft_config.is_prompt_learning:
            raise UnsupportedError("The adapter is a learned prompt, which cannot be merged into the weights.")
        return unwrapped(module.get_base_model())
    return module


class Walk:
    """peft's classes are told by what they hold, so that it need not be installed."""

    def __init__(self, hold: Holder) -> None:
        self.hold = hold
        self._tables: dict[tuple[Tensor, Tensor], Tensor] = {}

    def tensors(self, module: Any, prefix: str = "") -> dict[str, Tensor]:
        module = unwrapped(module)
        children = {name: child for name, child in module._modules.items() if child is not None}
        if "token_adapter" in children:
            return self.tensors(module.token_adapter, prefix)
        if "modules_to_save" in children:
            copies = [module.modules_to_save[name] for name in _active(module) if name in module.modules_to_save]
            if not copies:
                return self.tensors(module.original_module, prefix)
            saved = self.tensors(copies[0], prefix).items()  # Marked as the adapter's, and still one tensor if tied.
            return {name: self._tables.setdefault((each, each), Replacement(each, each)) for name, each in saved}
        if "base_layer" in children:
            return self._adapted(module, prefix)
        buffers = {
            name: each for name, each in module._buffers.items() if name not in module._non_persistent_buffers_set
        }
        own = {prefix + name: each for name, each in (module._parameters | buffers).items() if each is not None}
        tensors = {name: self.hold(name, values) for name, values in own.items()}
        for name, child in children.items():
            tensors |= self.tensors(child, f"{prefix}{name}.")
        return tensors

    def _adapted(self, layer: Any, prefix: str) -> dict[str, Tensor]:
        tensors, weight, bias = self.tensors(layer.base_layer, prefix), f"{prefix}weight", f"{prefix}bias"
        for adapter in () if layer.merged else _active(layer):  # As in the layer's own forward pass.
            if hasattr(layer, "trainable_tokens_delta"):
                tensors[weight] = self._with_tokens(layer, adapter, tensors[weight], prefix)
            elif hasattr(layer, "parameter_name"):
                name = prefix + layer.parameter_name
                tensors[name] = self._with_stacked(layer, adapter, tensors[name], name)
            elif update := self._low_rank(layer, adapter, prefix):
                transposed = type(layer.get_base_layer()).__name__ == "Conv1D"
                tensors[weight] = update.merged(tensors[weight], transposed)
                if update.bias and bias not in tensors:
                    raise UnsupportedError(
                        f"lora_bias gives {prefix[:-1]} a bias that its config does not have. "
                        "Save the adapter, and export the base with lora=ADAPTER."
                    )
                if update.bias:
                    tensors[bias] = update.merged_bias(tensors[bias])
        return tensors

    def _with_tokens(self, layer: Any, adapter: str, table: Tensor, prefix: str) -> Tensor:
        if adapter not in layer.trainable_tokens_delta:
            return table
        rows = self.hold(f"{prefix}trainable_tokens_delta", layer.trainable_tokens_delta[adapter])
        return self._tables.setdefault((table, rows), with_rows(table, layer.token_indices[adapter], rows))

    def _with_stacked(self, layer: Any, adapter: str, weights: Tensor, name: str) -> Tensor:
        """peft's `target_parameters`."""
        if adapter not in layer.lora_A:
            return weights
        a = self.hold(f"{name}.lora_A", layer.lora_A[adapter].weight)
        b = self.hold(f"{name}.lora_B", layer.lora_B[adapter].weight)
        transposed = len(weights.shape) == 3 and not getattr(layer, "_did_swap_in_out_features", False)
        return merged_stack(weights, a, b, float(layer.scaling[adapter]), transposed)

    def _low_rank(self, layer: Any, adapter: str, prefix: str) -> LowRank | None:
        variant = getattr(layer, "lora_variant", {}).get(adapter)
        plain = type(layer).__name__ in _PLAIN_LAYERS and hasattr(layer, "lora_A")
        dora = plain and adapter in (layer.lora_magnitude_vector or ())
        known = variant is None or type(variant).__name__.startswith(("Dora", "MiCA", "Velora"))
        if not plain or not known or (dora and len(_active(layer)) > 1):
            raise UnsupportedError(
                f"{prefix[:-1]} has an adapter ({type(variant or layer).__name__}) that is not plain LoRA or a single "
                f"DoRA. {MERGE_WITH_PEFT}"
            )
        embedding = adapter in layer.lora_embedding_A
        if embedding:
            factors = {"a": layer.lora_embedding_A[adapter], "b": layer.lora_embedding_B[adapter]}
        elif adapter in layer.lora_A:
            factors = {"a": layer.lora_A[adapter].weight, "b": layer.lora_B[adapter].weight}
            factors["bias"] = layer.lora_B[adapter].bias
        else:
            return None
        factors["magnitude"] = layer.lora_magnitude_vector[adapter].weight if dora else None
        held = {role: self.hold(f"{prefix}lora_{role}", each) for role, each in factors.items() if each is not None}
        return LowRank(scale=float(layer.scaling[adapter]), embedding=embedding, **held)


def _active(layer: Any) -> list[str]:
    return [] if layer.disable_adapters else list(layer.active_adapters)
