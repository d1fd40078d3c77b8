"""torchtitan's names, which changed with each release."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace

from ...canonical.config import Config
from ...canonical.parts.rope import Llama3Scaling
from ...canonical.parts.tensor_spec import Shape
from ...common.errors import InputError
from ...families import Family
from ...families.naming import QKV
from ...families.naming.steps import InterleaveHeads, Specs, Step
from ...tensors.tensor import Tensor
from ..meta.names import NAMES as META
from .dialect import Dialect


@dataclass(frozen=True)
class StackGateAndUp(Step):
    """The two matrices lie along an axis of their own, and not one below the other."""

    def applies(self, specs: Specs) -> bool:
        return [spec.module for spec in specs] == ["mlp.gate", "mlp.up"]

    def shape(self, shape: Shape, specs: Specs) -> Shape:
        return (2, *specs[0].shape)

    def write(self, tensor: Tensor, specs: Specs) -> Tensor:
        return tensor.reshape(*self.shape(tensor.shape, specs))

    def read(self, tensor: Tensor, specs: Specs) -> Tensor:
        return tensor.reshape(2 * tensor.shape[1], *tensor.shape[2:])


RELEASE_0_2 = replace(META, steps=(), buffers="freqs_cis|rope_cache").having(
    {"attn.q_norm": "attention.q_norm", "attn.k_norm": "attention.k_norm"}
)
RELEASE_0_3 = RELEASE_0_2.having(
    {"head": "lm_head", **{f"attn.{part}": f"attention.qkv_linear.w{part}" for part in "qkv"}}
)
RELEASE_0_4 = RELEASE_0_3.having(
    dict.fromkeys(QKV, "attention.qkv_linear.wqkv") | dict.fromkeys(("mlp.gate", "mlp.up"), "feed_forward.w13"),
    InterleaveHeads(),
    StackGateAndUp(),
)


def _refuse_other_rope(family: Family, config: Config, settled: Collection[str]) -> None:
    """The config of Llama 3.0 has the right shapes, and the wrong rope."""
    if family.model_type != "llama" or any(key.startswith("rope_") for key in settled):
        return
    rope = config.layers[0].attention.rope
    if rope and not (rope.theta == 5e5 and isinstance(rope.scaling, Llama3Scaling)):
        raise InputError(
            "torchtitan trains its Llamas with a rope base of 500000 and Llama 3.1's scaling, and this config has "
            "another rope. Give the --config of Llama 3.1 or 3.2; or, if the run did train with this config's rope, "
            f"say so with --set rope_theta={rope.theta:.10g}."
        )


DIALECT = Dialect(
    "torchtitan",
    r"^layers\.\d+\.attention_norm\.weight$",
    [RELEASE_0_4, RELEASE_0_3, RELEASE_0_2],
    adjacent_pairs={"llama": True, "qwen3": False},
    check_config=_refuse_other_rope,
)
