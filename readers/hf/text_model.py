"""`--modalities text`: the language model of a wrapper, as a checkpoint of its own."""

from __future__ import annotations

import re
from dataclasses import replace

from ...canonical.model import Model
from ...common.errors import UnsupportedError, listing
from ...common.fields import Fields
from ...families import Family, all_families, family_for
from ...families.base.wrapper import TEXT_CONFIG, Wrapper
from ...runtime_formats.quantized import is_quantized
from ...runtime_formats.quantized.declaration import SIDE_FILES
from ...runtime_formats.quantized.module_names import without_holder
from .misplaced import moved
from .model import read_again
from .wrappers import AROUND_ANY_FAMILY, wrapped_family

_OF_THE_OTHER_PARTS = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
_INHERITED = ("dtype", "torch_dtype", "bos_token_id", "eos_token_id", "pad_token_id", "quantization_config")


def text_model_of(model: Model) -> Model:
    """The tensors keep their bytes, and are renamed as the language model's own class has them."""
    checkpoint = model.as_stored
    if checkpoint is None or not checkpoint.is_wrapper:
        return model
    fields = checkpoint.fields
    wrapper, family = _declaration(fields)
    inner = fields.section(TEXT_CONFIG).values
    config = {key: checkpoint.config[key] for key in _INHERITED if checkpoint.config.get(key) is not None}
    config = {**inner, **{key: value for key, value in config.items() if inner.get(key) is None}}
    if family.written_as:
        return model.as_decoder()  # No class loads it alone under its own keys.
    if not inner or (is_quantized(checkpoint.tensors) and not config.get("quantization_config")):
        return model.as_decoder()  # A side file names its modules, so only its family can write it anew.
    place = max(wrapper.places, key=lambda each: sum(name.startswith(each.base) for name in checkpoint.tensors))
    own = {moved(name, place): each for name, each in checkpoint.tensors.items() if not re.match(wrapper.others, name)}
    config |= {"model_type": inner.get("model_type") or family.model_type, "architectures": [family.architecture]}
    config["tie_word_embeddings"] = not any(name.startswith("lm_head.") for name in own) and _is_tied(fields, wrapper)
    if config.get("quantization_config"):
        holder = next(part for part in place.base.split(".") if part != "model")
        config["quantization_config"] = without_holder(config["quantization_config"], holder, own)
    left_behind = (*checkpoint.weight_files, *SIDE_FILES, *_OF_THE_OTHER_PARTS)
    alone = replace(checkpoint, config=config, tensors=own, reading=None, weight_files=left_behind)
    return replace(read_again(model, alone), quantization=model.quantization)


def lacks_other_parts(model: Model) -> bool:
    """Whether the config describes vision or audio of which no tensor is stored. A consumer would make them up."""
    checkpoint = model.as_stored
    if checkpoint is None or not checkpoint.is_wrapper or checkpoint.reading is None:
        return False
    wrapper = family_for(checkpoint.fields).wrapper
    return wrapper is not None and not any(re.match(wrapper.others, name) for name in checkpoint.reading.left_out)


def _declaration(fields: Fields) -> tuple[Wrapper, Family]:
    model_type = fields.raw("model_type")
    if found := wrapped_family(fields):
        return found
    declared = {family.wrapper.model_type: family.wrapper for family in all_families() if family.wrapper}
    if model_type in declared:
        return declared[model_type], family_for(fields)
    known = sorted([*declared, *(each.model_type for each in AROUND_ANY_FAMILY)])
    raise UnsupportedError(
        f"--modalities text needs to know where the language model lies in this {model_type} model, and that is "
        f"declared only for {listing(known, 40)}. `export hf` without that flag keeps the whole model."
    )


def _is_tied(fields: Fields, wrapper: Wrapper) -> bool:
    return wrapper.text_config(fields).raw("tie_word_embeddings") is not False
