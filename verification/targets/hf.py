"""A Hugging Face folder holds the model as it is, and is read as any source is."""

from ..rules import TargetRules
from ..tokens import require_tokenizer

RULES = TargetRules(
    check_tokens=require_tokenizer,
)
