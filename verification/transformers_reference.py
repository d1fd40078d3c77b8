"""A source's logits from transformers, which shares neither a reader nor arithmetic with weightcast."""

from __future__ import annotations

import importlib.util
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ..canonical.model import DecoderModel, Model
from ..common.errors import InputError, import_extra
from ..engines.transformers_classes import class_of, silenced
from ..tensors.dtypes import Array
from .sample import Prompt

_HUB_ADDRESS = re.compile(r"hf://(?P<repo>[^@]+)@(?P<revision>[^/]+)(/(?P<subfolder>.+))?")
_PLACE = ("revision", "subfolder")
_NEEDS = "--reference transformers needs a local Hugging Face folder or a hub id as the source. Leave it out."


class Reference(NamedTuple):
    model: Model
    """The source before any feature was dropped, which is how transformers sees it."""
    logits: Callable[[Prompt], Array]
    logits_of: Callable[[str, Prompt], Array]
    """Those of another local folder, such as the export."""


def transformers_reference(source: Model) -> Reference:
    """Refuses at once what it cannot do. The model is loaded, whole and in fp32, when its logits are asked for."""
    origin = source.origin
    if source.layout != "hf" or origin.source is None:
        raise InputError(_NEEDS)
    base_name, base_place = _loading_arguments(origin.source)
    adapters = [_loading_arguments(lora) for lora in origin.loras]
    torch, transformers = import_extra("torch", "torch"), import_extra("transformers", "torch")
    if adapters and not importlib.util.find_spec("peft"):
        raise InputError("--reference transformers needs peft to apply the adapter: run pip install peft.")

    is_generator = isinstance(source, DecoderModel) and not (source.checkpoint and source.checkpoint.is_wrapper)

    def load(name: str, keywords: Mapping[str, Any], adapters: Sequence[tuple[str, dict[str, str]]] = ()) -> Any:
        stated, _ = transformers.PretrainedConfig.get_config_dict(
            name, **{k: keywords[k] for k in _PLACE if k in keywords}
        )
        module = class_of(transformers, {} if is_generator else stated).from_pretrained(
            name, dtype=torch.float32, attn_implementation="eager", trust_remote_code=False, **keywords
        )
        for number, (adapter, place) in enumerate(adapters):
            module = module.merge_and_unload() if number else module
            module = importlib.import_module("peft").PeftModel.from_pretrained(module, adapter, **place)
        return module.eval()

    def run(address: str, loaded: Callable[[], Any], prompt: Prompt) -> Array:
        with silenced(transformers), torch.no_grad():
            try:
                module = loaded()
                outputs = module(**_inputs(torch, module, prompt), use_cache=False)
            except Exception as error:  # transformers raises every kind
                raise InputError(
                    f"transformers cannot load or run {address}: {' '.join(str(error).split())}"
                ) from error
        values = outputs.logits if "logits" in outputs else outputs[0]  # An embedding model has only hidden states.
        result: Array = values.reshape(-1, values.shape[-1]).numpy()
        return result

    return Reference(
        source,
        lambda prompt: run(base_name, lambda: load(base_name, {**base_place, **origin.overrides}, adapters), prompt),
        lambda folder, prompt: run(folder, lambda: load(folder, {}), prompt),
    )


def _inputs(torch: Any, module: Any, prompt: Prompt) -> dict[str, Any]:
    """Far positions, at which only a modelled source is tried, take a mask of our own."""
    config = module.config.get_text_config()
    ids, positions = torch.tensor([prompt.ids]), torch.tensor([prompt.positions])
    if prompt.positions != list(range(len(prompt.ids))):
        return {"input_ids": ids, "position_ids": positions, "attention_mask": _mask(torch, config, positions)}
    ids %= module.get_input_embeddings().weight.shape[0]
    return {"input_ids": ids} | ({"decoder_input_ids": ids} if module.config.is_encoder_decoder else {})


def _loading_arguments(address: str) -> tuple[str, dict[str, str]]:
    """The name and the keywords under which `from_pretrained` finds an address."""
    if hub := _HUB_ADDRESS.fullmatch(address):
        return hub["repo"], {key: hub[key] for key in _PLACE if hub[key]}
    if "://" in address:
        raise InputError(_NEEDS)
    return address, {}


def _mask(torch: Any, config: Any, positions: Any) -> Any:
    """transformers' own masks count tokens and not positions, and take a jump in position for a new sequence."""
    window = getattr(config, "sliding_window", None)
    if not window:
        return torch.ones_like(positions)
    distance = (positions.T - positions)[None, None]
    full, sliding = (
        torch.where(hidden, -torch.inf, 0.0) for hidden in (distance < 0, (distance < 0) | (distance >= window))
    )
    return {"full_attention": full, "sliding_attention": sliding} if getattr(config, "layer_types", None) else sliding
