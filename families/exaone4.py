"""EXAONE 4: norms after each sublayer, and, if it has windows at all, rope only in the layers with one."""

from __future__ import annotations

from ..common.fields import Fields
from . import llama, olmo2
from .base.family import Family
from .rules import Window, all_but_every
from .rules.rope_by_layer import RopeInWindowsOnly


def pattern(fields: Fields, layer: int) -> bool:
    """`sliding_window_pattern` is a period, or a letter for each layer of one: L for local and G for global."""
    letters = fields.raw("sliding_window_pattern")
    if isinstance(letters, str) and set(letters) == {"L", "G"}:
        return letters[layer % len(letters)] == "L"
    return all_but_every(4, "sliding_window_pattern")(fields, layer)


EXAONE4 = Family(
    "exaone4",
    "Exaone4ForCausalLM",
    llama.DEFAULTS
    | {"vocab_size": 102400, "intermediate_size": 16384, "num_key_value_heads": 32}
    | {"rms_norm_eps": 1e-5, "sliding_window": 4096},
    (*llama.DECODER, RopeInWindowsOnly(Window(pattern), everywhere_without_window=True)),
    [olmo2.NAMES],
    olmo2.NORMS | {"attention.qk_norm_span": "head"},
)
