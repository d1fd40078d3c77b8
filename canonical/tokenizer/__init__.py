"""The canonical tokenizer. Whatever it was read from, it is held as a lazy tokenizer.json."""

from .settings import Settings
from .spec import Spec
from .spelling import Spelling, Token
from .tokenizer import Tokenizer

__all__ = ["Settings", "Spec", "Spelling", "Token", "Tokenizer"]
