"""Every kind of tokenizer, read into the canonical one."""

from .find import find_tokenizer
from .objects import from_object

__all__ = ["find_tokenizer", "from_object"]
