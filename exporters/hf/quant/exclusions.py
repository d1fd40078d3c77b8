"""The modules that stay in floats: which the user names, and how a declaration names them for each consumer."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ....common.errors import InputError, listing
from ....tensors.tensor import Tensor
from .linears import Linear, experts_module, unit_of

_OTHER_SPELLINGS = (
    # A wrapper's language model: as transformers 5 holds it, and alone, as TensorRT-LLM does.
    (r"^language_model\.model\.", "model.language_model."),
    (r"^(language_model\.model|model\.language_model)\.", "model."),
    # transformers 5 renames these as it loads them.
    (r"^backbone\.", "model."),
    (r"\.block_sparse_moe\.(experts|gate)$", r".mlp.\1"),
    (r"\.(block_sparse_moe|mlp)\.gate$", ".mlp.router"),
)
_GPT_OSS_IN_TRTLLM = ((".layers.", ".block."), (".self_attn.", ".attn."), (".router", ".gate"))
_LAYER = re.compile(r"model\.layers\.(\d+)(?=\.)")


def without_excluded(linears: Sequence[Linear], patterns: Sequence[str]) -> tuple[list[Linear], list[str]]:
    """The linears that --quant-exclude leaves, and the modules that it takes although no pattern names them."""
    named = set()
    for pattern in patterns:
        found = {each.name for each in linears if _matches(each.name, pattern)}
        if not found:
            raise InputError(
                f"--quant-exclude {pattern} matches none of the modules that are quantised, which have names such as "
                f"{listing([each.module for each in linears], 2)}. Correct it, or leave it out."
            )
        named |= found
    units = set(map(unit_of, named))
    along = [each.module for each in linears if unit_of(each.name) in units and each.name not in named]
    return [each for each in linears if unit_of(each.name) not in units], along


def _matches(name: str, pattern: str) -> bool:
    """A pattern may name a weight, its module, any module above that, or the experts that it belongs to."""
    names = (name, experts_module(name) or name)
    return any(fnmatch.fnmatchcase(each, form) for each in names for form in (pattern, f"{pattern}.*"))


class Exclusions(NamedTuple):
    """What consumers must be told not to quantise, under every name that one of them has for it."""

    modules: list[str]
    groups: list[str]
    """Modules that are excluded with all that is in them: a layer's experts, or a layer that drafts tokens."""
    towers: list[str]
    """Parts of the model that hold nothing quantised. Consumers have many paths to these, and within them."""

    def as_globs(self) -> list[str]:
        """Each is also right as a regular expression, which is how transformers reads them."""
        return sorted({*self.modules, *self.groups, *(f"{group}.*" for group in self.groups)})

    def for_compressed_tensors(self) -> list[str]:
        """TensorRT-LLM takes that list as globs, and all others take the marked entries as regular expressions."""
        groups = [rf"re:{re.escape(group)}\." for group in self.groups]
        towers = [rf"re:(.*\.)?{re.escape(tower)}\." for tower in self.towers]
        return [*self.as_globs(), *groups, *towers]


def exclusions(floats: Mapping[str, Tensor], quantised: Iterable[str], config: Mapping[str, Any]) -> Exclusions:
    """`floats` are the tensors that are not quantised, and `quantised` the names of the others."""
    layers = (config.get("text_config") or config).get("num_hidden_layers")
    modules, groups = {"lm_head"}, set()
    for name, tensor in floats.items():
        if len(tensor.shape) < 2:
            continue
        if experts := experts_module(name):
            groups.add(experts)
        elif name.endswith(".weight") and (len(tensor.shape) == 2 or name.endswith(".conv1d.weight")):
            modules.add(name.removesuffix(".weight"))  # TensorRT-LLM holds a recurrence's convolution in a Linear.
    quantised = list(quantised)
    drafting = _layers_from(layers, floats) - _layers_from(layers, quantised) if isinstance(layers, int) else set()
    parts = {_part_of(module) for module in modules if "." in module.removeprefix("model.")}
    towers = parts - set(map(_part_of, quantised))
    return Exclusions(_in_all_spellings(modules, config), _in_all_spellings(groups | drafting, config), sorted(towers))


def _layers_from(first: int, names: Iterable[str]) -> set[str]:
    return {match[0] for match in map(_LAYER.match, names) if match and int(match[1]) >= first}


def _part_of(name: str) -> str:
    return name.removeprefix("model.").partition(".")[0]


def _in_all_spellings(modules: Iterable[str], config: Mapping[str, Any]) -> list[str]:
    return sorted({name for module in modules for name in _spellings(module, config.get("model_type"))})


def _spellings(module: str, model_type: object) -> Iterator[str]:
    yield module
    for pattern, replacement in _OTHER_SPELLINGS:
        yield re.sub(pattern, replacement, module)
    if model_type == "gpt_oss":
        for ours, theirs in _GPT_OSS_IN_TRTLLM:
            module = module.replace(ours, theirs)
        yield module
