"""OPT's published sizes, and the order of the parameters in a flat tensor that comes without a description."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from ...canonical.config import Config
from ...common.arithmetic import ceil_div
from .names import POSITION_OFFSET

VOCABULARY, CONTEXT = 50272, 2048
ROOT = "flat_param_0"

Entries = list[tuple[str, tuple[int, ...]]]
FlatContents = dict[str, Entries]
"""For each flat tensor, the names and shapes of what it holds, in order."""


class Size(NamedTuple):
    name: str
    layers: int
    hidden: int
    heads: int

    @property
    def values(self) -> dict[str, Any]:
        return {"num_hidden_layers": self.layers, "hidden_size": self.hidden, "ffn_dim": 4 * self.hidden}


PUBLISHED = (
    Size("125m", 12, 768, 12),
    Size("350m", 24, 1024, 16),
    Size("1.3b", 24, 2048, 32),
    Size("2.7b", 32, 2560, 32),
    Size("6.7b", 32, 4096, 32),
    Size("13b", 40, 5120, 40),
    Size("30b", 48, 7168, 56),
    Size("66b", 64, 9216, 72),
    Size("175b", 96, 12288, 96),
)


def standard_contents(config: Config, parts: int, per_layer: bool) -> FlatContents:
    """What one of `parts` tensor-parallel parts holds, in the order in which metaseq builds the model."""
    hidden, width = config.hidden_size, config.layers[0].mlp.width
    modules: Entries = [
        ("self_attn.qkv_proj", (3 * hidden // parts, hidden)),
        ("self_attn.out_proj", (hidden, hidden // parts)),
        ("self_attn_layer_norm", (hidden,)),
        ("fc1", (width // parts, hidden)),
        ("fc2", (hidden, width // parts)),
        ("final_layer_norm", (hidden,)),
    ]
    contents: FlatContents = {
        ROOT: [
            ("decoder.embed_tokens.weight", (config.vocab_size // parts, hidden)),
            ("decoder.embed_positions.weight", (config.context + POSITION_OFFSET, hidden)),
        ]
    }
    for index in range(len(config.layers)):
        prefix = f"decoder.layers.{index}."
        contents.setdefault(prefix + ROOT if per_layer else ROOT, []).extend(_with_biases(prefix, modules))
    contents[ROOT] += _with_biases("decoder.", [("layer_norm", (hidden,))])
    return contents


def _with_biases(prefix: str, modules: Entries) -> Entries:
    return [
        entry
        for name, shape in modules
        for entry in ((f"{prefix}{name}.weight", shape), (f"{prefix}{name}.bias", shape[:1]))
    ]


def lengths_of(contents: FlatContents) -> dict[str, int]:
    return {key: sum(math.prod(shape) for _, shape in entries) for key, entries in contents.items()}


def fits(contents: FlatContents, lengths: Mapping[str, int], shards: int) -> bool:
    """Whether the first of `shards` shards of these contents would have flat tensors of these lengths."""
    return lengths == {key: ceil_div(length, shards) for key, length in lengths_of(contents).items()}
