"""Finding a family: among the modules of `families`, and then among other packages' entry points."""

from __future__ import annotations

import functools
import importlib
import itertools
import math
import os
import pkgutil
import re
from collections.abc import Iterator
from typing import Any

from ...canonical.config import Config
from ...common.errors import InputError, UnsupportedError, listing
from ...common.fields import Fields, list_of, text
from .family import Family, MismatchError
from .wrapper import TEXT_CONFIG

_PREFERRED = {
    "llama": ("llama",),
    "mistral": ("mistral", "ministral", "mixtral"),
    "qwen": ("qwen2", "qwen3", "qwen3_moe"),
    "phi": ("phi",),
    "phi3": ("phi3",),
    "gemma": ("gemma", "gemma2", "gemma3_text"),
    "gpt": ("gpt2",),
    "opt": ("opt",),
}
"""By module, the most widely served families. Of several that compute a model, the first is taken, then by name."""


@functools.cache
def _modules() -> list[str]:
    folder = os.path.dirname(os.path.dirname(__file__))
    return [module.name for module in pkgutil.iter_modules([folder]) if not module.ispkg]


def _declared_in(module: str) -> list[Family]:
    values = vars(importlib.import_module(f"..{module}", __package__)).values()
    return [value for value in values if isinstance(value, Family)]


def _preferred() -> Iterator[Family]:
    for module, model_types in _PREFERRED.items():
        declared = {family.model_type: family for family in _declared_in(module)}
        yield from (declared[model_type] for model_type in model_types)


@functools.cache
def built_in_families() -> tuple[Family, ...]:
    found = {family.model_type: family for module in _modules() for family in _declared_in(module)}
    preferred = [family.model_type for family in _preferred()]
    return tuple(found[name] for name in dict.fromkeys([*preferred, *sorted(found)]))


def all_families() -> Iterator[Family]:
    """Ours, then those of other packages. Modules are only imported as the caller reads on."""
    yield from _preferred()
    yield from built_in_families()[sum(map(len, _PREFERRED.values())) :]
    from importlib.metadata import entry_points

    for entry in entry_points(group="weightcast.families"):
        try:
            family = entry.load()
        except Exception as error:
            raise InputError(f"The family {entry.value} does not load: {error}. Repair or uninstall it.") from error
        yield family


def family_named(model_type: str | None) -> Family | None:
    """Modules that are named like the model type are tried first, which spares importing all the others."""
    if not model_type:
        return None
    modules = (module for module in _modules() if model_type.startswith(module))
    families = itertools.chain((family for module in modules for family in _declared_in(module)), all_families())
    return next((family for family in families if model_type in _names(family)), None)


def _names(family: Family) -> tuple[str, ...]:
    wrapper = (family.wrapper.model_type, family.wrapper.architecture) if family.wrapper else ()
    return family.model_type, *family.aliases, *wrapper


def family_for(config: Fields) -> Family:
    """The family of a config.json, by its model type, or by its class if it states none.

    Of a model with vision or audio it is that of the language model.
    """
    model_type = config.get("model_type", text, None)
    classes = () if model_type else config.get("architectures", list_of(text), ())
    stems = set(map(_stem, classes))
    by_class = (each for each in all_families() if stems & set(map(_stem, (each.architecture, *_names(each)[1:]))))
    if family := family_named(model_type) or next(by_class, None):
        return _language_model(family, config)
    known = listing((family.model_type for family in all_families()), 100)
    if not model_type and not classes:
        raise InputError(f"{config.origin} gives no model_type. Name one with --set model_type=NAME. Known: {known}.")
    raise UnsupportedError(
        f"{config.origin} describes a model of the family {model_type or classes[0]!r}, which weightcast does not "
        f"know. Known: {known}. To add one, see docs/internals/adding-a-family.md."
    )


def _language_model(family: Family, config: Fields) -> Family:
    """A wrapper's `text_config` may name another of the families that it wraps."""
    stated = config.section(TEXT_CONFIG).get("model_type", text, None) if family.wrapper else None
    if stated is None or stated in _names(family):
        return family
    inner = family_named(stated)
    if inner is None or inner.wrapper != family.wrapper:
        raise UnsupportedError(f"{config.origin} wraps a language model of the family {stated!r}, which does not fit.")
    return inner


def families_expressing(config: Config, hint: str | None = None) -> Iterator[tuple[Family, dict[str, Any]]]:
    """Each family that computes exactly `config`, the hinted one first, with the config.json keys that say so.

    Raises UnsupportedError if there is none.
    """
    hinted, found, misses = family_named(hint), False, []
    for family in itertools.chain([hinted] if hinted else [], all_families()):
        try:
            keys = family.write_config(config)
        except UnsupportedError as miss:
            misses.append(miss)
        else:
            found = True
            yield family, keys
    if not found:
        nearest = min(misses, key=lambda miss: len(miss.paths) if isinstance(miss, MismatchError) else math.inf)
        raise UnsupportedError(f"No Hugging Face family has this model's mix of features. The nearest: {nearest}")


def family_expressing(config: Config, hint: str | None = None) -> tuple[Family, dict[str, Any]]:
    """The first of `families_expressing`."""
    return next(families_expressing(config, hint))


def is_widely_served(family: Family) -> bool:
    """Whether a model is worth rewriting to fit this family, though a rarer one would take it as it is."""
    return any(family.model_type in model_types for model_types in _PREFERRED.values())


def _stem(class_name: str) -> str:
    """What LLaMAForCausalLM, LlamaModel and LlamaForSequenceClassification have in common."""
    return re.sub(r"(For[A-Z]\w*|(LMHead|DoubleHeads|Text)?Model)$", "", class_name).lower()
