"""Bounds on what a checkpoint may declare. Each is well above any real model's."""

from __future__ import annotations

from .errors import InputError

HEADER_BYTES = 100_000_000
JSON_BYTES = 64 << 20
JSON_DEPTH = 64
JSON_VALUES = 1 << 22
SENTENCEPIECE_BYTES = 16 << 20
PICKLE_BYTES = 128 << 20
PICKLE_DEPTH = 200
PICKLE_GLOBALS = 500_000
"""How often a pickle spells out a class or function. A real one does so once for each, and then refers back."""
PICKLE_STEPS = 5_000_000
DCP_METADATA_BYTES = 512 << 20
"""It grows with tensors × ranks: 165 MB for Llama 3 8B with Adam on 1,024 ranks."""
DCP_METADATA_STEPS = 30_000_000
"""A run of boxes counts as one. Megatron also stores its plans, which take about sixty for each box."""
RANKS = 100_000
TENSORS = 500_000
LAYERS = 2048
VOCABULARY = 1 << 22


def within(what: str, value: int, limit: int) -> None:
    """Refuse `value` if it exceeds `limit`. `what` names the file and the quantity."""
    if value > limit:
        raise exceeded(f"{what} is {value:,}, above the limit of {limit:,}")


def exceeded(finding: str) -> InputError:
    return InputError(f"{finding}. No real model comes near that, so the file is probably damaged: fetch it again.")
