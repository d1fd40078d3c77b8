"""How a declaration names the modules that stay in floats, for each consumer."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ....families.drafts import is_draft
from ....runtime_formats.quantized.layouts import Exclusions
from ....tensors.tensor import Tensor
from .linears import experts_module

_OTHER_SPELLINGS = (
    # A wrapper's language model: as transformers 5 holds it, and alone, as TensorRT-LLM does.
    (r"^language_model\.model\.", "model.language_model."),
    (r"^(language_model\.model|model\.language_model)\.", "model."),
    # transformers 5 renames these as it loads them.
    (r"^backbone\.", "model."),
    (r"\.block_sparse_moe\.(experts|gate)$", r".mlp.\1"),
    (r"\.(block_sparse_moe|mlp)\.gate$", ".mlp.router"),
    (r"\.shard_\d+$", ""),  # Engines join the shards of a table.
)
_GPT_OSS_IN_TRTLLM = ((".layers.", ".block."), (".self_attn.", ".attn."), (".router", ".gate"))
_LAYER = re.compile(r"model\.layers\.(\d+)(?=\.)")


def exclusions(floats: Mapping[str, Tensor], quantised: Iterable[str], config: Mapping[str, Any]) -> Exclusions:
    """`floats` are the tensors that are not quantised, and `quantised` the names of the others."""
    modules, groups = {"lm_head"}, set()
    for name, tensor in floats.items():
        if len(tensor.shape) < 2 or name.endswith("_bias"):  # A stack of experts has a matrix of biases.
            continue
        if experts := experts_module(name):
            groups.add(experts)
        elif name.endswith(".weight") and (len(tensor.shape) == 2 or name.endswith(".conv1d.weight")):
            modules.add(name.removesuffix(".weight"))  # TensorRT-LLM holds a recurrence's convolution in a Linear.
    quantised = list(quantised)
    drafting = _draft_layers(floats, config) - _draft_layers(quantised, config)
    parts = {_part_of(module) for module in modules if "." in module.removeprefix("model.")}
    towers = parts - set(map(_part_of, quantised))
    return Exclusions(_in_all_spellings(modules, config), _in_all_spellings(groups | drafting, config), sorted(towers))


def _draft_layers(names: Iterable[str], config: Mapping[str, Any]) -> set[str]:
    layers = {match[0] for name in names if (match := _LAYER.match(name))}
    return {layer for layer in layers if is_draft(f"{layer}.", config)}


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
