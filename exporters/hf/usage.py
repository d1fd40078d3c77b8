"""The Python line that tries an exported folder."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

_START = "import sys, transformers; "
_GENERATE = 'print(transformers.pipeline("text-generation", sys.argv[1]{})("Once upon a time", max_new_tokens=20))'
_LOAD = "print(transformers.{}.from_pretrained(sys.argv[1]{}))"


def loading_code(config: Mapping[str, Any], has_tokenizer: bool) -> str:
    classes, own = config.get("architectures"), config.get("auto_map")
    name = str(classes[0]) if isinstance(classes, list) and classes else "AutoModelForCausalLM"
    own_classes = [key for key in own if key.startswith("AutoModel")] if isinstance(own, dict) else []
    trust = ", trust_remote_code=True" if own_classes else ""
    if "AutoModelForCausalLM" in own_classes or (name.endswith(("ForCausalLM", "LMHeadModel")) and not own_classes):
        return _START + (_GENERATE.format(trust) if has_tokenizer else _LOAD.format("AutoModelForCausalLM", trust))
    loader = own_classes[0] if own_classes else name
    return _START + _LOAD.format(loader if loader.isidentifier() else "AutoModel", trust)
