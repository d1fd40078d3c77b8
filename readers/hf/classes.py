"""The class that a config names, which need not be the one that its model type stands for."""

from __future__ import annotations

import re
from collections.abc import Iterator

from ...common.errors import InputError, UnsupportedError
from ...common.fields import Fields
from ...families import Family, all_families, family_for
from ...families.base.wrapper import TEXT_CONFIG

_LOADERS = ("AutoModelForCausalLM", "AutoModelForImageTextToText", "AutoModelForVision2Seq", "AutoModel")
"""Keys of `auto_map`. The first that a config has names the class that generates its text."""


def refuse_own_class(config: Fields, family: Family) -> None:
    """Code that comes with a model is never run, so only the name of its class tells what it computes."""
    for section in (config, config.section(TEXT_CONFIG)):
        code = section.section("auto_map")
        stated = next(filter(None, map(code.raw, _LOADERS)), None)
        if stated and _stem(str(stated).rpartition(".")[2]) not in _stems(family):
            raise UnsupportedError(
                f"{config.origin} names a class of its own ({stated!s:.200}), and weightcast runs no model's code. "
                f"If it computes what {family.architecture} does, add --set {section.prefix}auto_map=null."
            )


def family_if_any(fields: Fields) -> Family | None:
    try:
        return family_for(fields)
    except InputError:
        return None


def other_class(config: Fields) -> str | None:
    """What a config of a known model type describes, if that is no family's class and so has tensors of its own."""
    if family_if_any(config) is None:
        return None
    if "draft_vocab_size" in config.values:  # Some of EAGLE-3's drafts state the class of the model that they serve.
        return "a draft model for speculative decoding"
    classes = config.values.get("architectures")
    if not isinstance(classes, list) or not classes:
        return None
    stated = str(classes[0])
    is_known = any(_stem(stated.removeprefix("FSDP")) in _stems(family) for family in all_families())
    return None if is_known else f"a model of the class {stated:.200}"


def _stems(family: Family) -> Iterator[str]:
    wrappers = [family.wrapper.architecture] if family.wrapper else []
    return map(_stem, (family.architecture, *family.aliases, *wrappers))


def _stem(class_name: str) -> str:
    """What LLaMAForCausalLM and LlamaModel have in common, and LlamaForCausalLMEagle3 has not."""
    return re.sub(r"(ForCausalLM|ForConditionalGeneration|(LMHead|DoubleHeads|Text)?Model)$", "", class_name).lower()
