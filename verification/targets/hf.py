"""A Hugging Face folder holds the model as it is, and is read as any source is."""

from ..rules import TargetRules

RULES = TargetRules()
