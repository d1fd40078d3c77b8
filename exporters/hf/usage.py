"""The Python line that tries an exported folder."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from ..travel.kinds import is_tokenizer_file
from .pytorch_backend import class_of

_START = "import sys, transformers; "
_GENERATE = 'print(transformers.pipeline("text-generation", sys.argv[1]{})("Once upon a time", max_new_tokens=20))'
_LOAD = "print(transformers.{}.from_pretrained(sys.argv[1]{}))"
_EMBED = (
    "import sys, sentence_transformers; "
    'print(sentence_transformers.SentenceTransformer(sys.argv[1]{}).encode("Once upon a time"))'
)


def loading_code(config: Mapping[str, Any], files: Collection[str]) -> str:
    """One line of Python for the folder that has this config and these other files."""
    has_tokenizer = any(map(is_tokenizer_file, files))
    own = config.get("auto_map")
    name = class_of(config) or "AutoModelForCausalLM"
    own_classes = [key for key in own if key.startswith("AutoModel")] if isinstance(own, dict) else []
    own_classes = [key for key in own_classes if str(config["auto_map"][key]).endswith(f".{name}")] or own_classes
    trust = ", trust_remote_code=True" if any(name.endswith(".py") for name in files) or own_classes else ""
    if "modules.json" in files:
        return _EMBED.format(trust)
    if config.get("is_causal") is False or config.get("use_bidirectional_attention") is True:
        return _START + _LOAD.format("AutoModel", trust)
    if "AutoModelForCausalLM" in own_classes or (name.endswith(("ForCausalLM", "LMHeadModel")) and not own_classes):
        return _START + (_GENERATE.format(trust) if has_tokenizer else _LOAD.format("AutoModelForCausalLM", trust))
    loader = own_classes[0] if own_classes else name
    return _START + _LOAD.format(loader if loader.isidentifier() else "AutoModel", trust)
