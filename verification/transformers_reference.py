"""A source's logits from transformers, which shares neither a reader nor arithmetic with weightcast."""

from __future__ import annotations

import importlib.util
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from ..canonical.model import Model
from ..common.errors import InputError, import_extra
from ..tensors.dtypes import Array
from .sample import Prompt

_HUB_ADDRESS = re.compile(r"hf://(?P<repo>[^@]+)@(?P<revision>[^/]+)(/(?P<subfolder>.+))?")
_NEEDS = "--reference transformers needs a local Hugging Face folder or a hub id as the source. Leave it out."


class Reference(NamedTuple):
    model: Model
    """The source before any feature was dropped, which is how transformers sees it."""
    logits: Callable[[Prompt], Array]


def transformers_reference(source: Model) -> Reference:
    """Refuses at once what it cannot do. The model is loaded, whole and in fp32, when its logits are asked for."""
    origin = source.origin
    if source.layout != "hf" or origin.source is None:
        raise InputError(_NEEDS)
    base, adapter = _loading_arguments(origin.source), origin.lora and _loading_arguments(origin.lora)
    torch, transformers = import_extra("torch", "torch"), import_extra("transformers", "torch")
    if origin.lora and not importlib.util.find_spec("peft"):
        raise InputError("--reference transformers needs peft to apply the adapter: run pip install peft.")

    def logits(prompt: Prompt) -> Array:
        with _silenced(transformers), torch.no_grad():
            try:
                module = transformers.AutoModelForCausalLM.from_pretrained(
                    base[0], dtype=torch.float32, attn_implementation="eager", **base[1], **origin.overrides
                )
                if adapter:
                    module = importlib.import_module("peft").PeftModel.from_pretrained(module, adapter[0], **adapter[1])
            except Exception as error:  # transformers raises every kind
                raise InputError(f"transformers cannot load {origin.source}: {error}") from error
            ids, positions = torch.tensor([prompt.ids]), torch.tensor([prompt.positions])
            mask = _mask(torch, module.config.get_text_config(), positions)
            result: Array = module.eval()(input_ids=ids, position_ids=positions, attention_mask=mask).logits[0].numpy()
        return result

    return Reference(source, logits)


def _loading_arguments(address: str) -> tuple[str, dict[str, str]]:
    """The name and the keywords under which `from_pretrained` finds an address."""
    if hub := _HUB_ADDRESS.fullmatch(address):
        return hub["repo"], {key: hub[key] for key in ("revision", "subfolder") if hub[key]}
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


@contextmanager
def _silenced(transformers: Any) -> Iterator[None]:
    logging = transformers.utils.logging
    verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()
