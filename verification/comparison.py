"""What `compare` found: how close one model's predictions are to another's."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

from ..canonical.model import DecoderModel
from ..canonical.tokenizer import Tokenizer
from ..common.errors import InputError
from .sample import TEXTS


@dataclass(frozen=True)
class Comparison:
    a: str | None
    b: str | None
    """Where each model is. None for one in memory."""
    text: str | None
    """The file that was scored. None for the built-in text, and for a list."""
    tokens: int
    kl_divergence: float
    """Of B from A: the mean over the tokens, in nats."""
    top1_agreement: float
    """The share of the tokens at which both expect the same next one."""
    max_error: float
    """The largest difference between two logits."""
    perplexity_a: float
    perplexity_b: float
    warnings: tuple[str, ...]
    seconds: float

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def shared_tokenizer(a: DecoderModel, b: DecoderModel) -> Tokenizer:
    """A's, or else B's. Predictions can be compared only if an id means the same to both models."""
    tokenizer = a.tokenizer or b.tokenizer
    if tokenizer is None:
        raise InputError("Neither model has a tokenizer. Give one with --tokenizer PATH.")
    if a.tokenizer and b.tokenizer and not _read_alike(a.tokenizer, b.tokenizer):
        raise InputError(
            f"{a.tokenizer.origin} and {b.tokenizer.origin} give their ids to different tokens, so the models' "
            "predictions cannot be compared. Give two models with the same vocabulary."
        )
    return tokenizer


def _read_alike(first: Tokenizer, second: Tokenizer) -> bool:
    """A fine-tune may have added or renamed special tokens, so only those of ordinary text count."""
    lean = first.for_texts(TEXTS)
    ids = {id for text in TEXTS for id in lean.encode(text, add_bos=False)}
    return all(id < second.size and first.spellings[id] == second.spellings[id] for id in ids)
