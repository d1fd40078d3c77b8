"""Keys of a modelled source's config with which a consumer would not load the model that weightcast read."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from ...canonical.checkpoint import Checkpoint
from ...canonical.model import DecoderModel, Model
from ...common.errors import InputError
from ...common.fields import Fields, boolean, integer, number
from ...families import family_for

KINDS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("pretraining_tp", "chunk_size_feed_forward"), integer),
    **dict.fromkeys(("use_cache", "output_router_logits"), boolean),
    **dict.fromkeys(("initializer_range", "router_aux_loss_coef", "attention_dropout", "hidden_dropout"), number),
    **dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), number),
}
"""transformers refuses these keys if an editor has given them another type."""
_TIED = "tie_word_embeddings"


def repaired(config: dict[str, Any], model: Model, checkpoint: Checkpoint) -> dict[str, Any]:
    if not isinstance(model, DecoderModel):
        return config
    fields = Fields(config, "The config")
    family = family_for(fields)
    config = _with_types(config, _keys_of(model, fields), KINDS)
    if config.get("quantization_config") is None:  # Consumers ask whether the key is there.
        config.pop("quantization_config", None)
    # transformers 5 saves some keys under other spellings than those that every consumer reads.
    config |= {usual: config[key] for key, usual in family.synonyms.items() if config.get(key) is not None}
    is_tied = model.config.head.tied  # What is stored has decided, but some consumers go by the key alone.
    if is_tied != family.read_config(fields).head.tied:
        config[_TIED] = is_tied
        if isinstance(config.get("text_config"), Mapping):
            config["text_config"] = {**config["text_config"], _TIED: is_tied}
    pad_id = config.get("pad_token_id")
    if isinstance(pad_id, int) and pad_id >= model.config.vocab_size:
        config["pad_token_id"] = None  # transformers cannot build an embedding that lacks its padding row.
    if family.ships_code and config.get("model_type") == family.model_type and _lacks_its_code(config, model):
        del config["auto_map"]  # transformers has the same class, but would look for the files.
    if not checkpoint.is_wrapper and "auto_map" not in config:  # Servers pick their code by the class.
        config["architectures"] = [family.architecture]
    return config


def _lacks_its_code(config: Mapping[str, Any], model: Model) -> bool:
    classes = config.get("auto_map")
    if not isinstance(classes, Mapping):
        return False
    local = [each for each in classes.values() if isinstance(each, str) and "--" not in each]
    present = model.folder.names() if model.folder else []
    return any(f"{each.partition('.')[0]}.py" not in present for each in local)


def _keys_of(model: DecoderModel, fields: Fields) -> Mapping[str, Any]:
    with suppress(InputError):
        return family_for(fields).write_config(model.config)
    return {}


def _with_types(
    config: Mapping[str, Any], family_keys: Mapping[str, Any], known: Mapping[str, Callable[[Any], Any]]
) -> dict[str, Any]:
    """weightcast takes 64.0 and "64" for a count, and 1 for true. transformers does not."""
    by_type = {bool: boolean, int: integer, float: number}
    kinds = dict(known) | {key: by_type[type(value)] for key, value in family_keys.items() if type(value) in by_type}
    kinds |= dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), integer)
    typed = dict(config)
    for key in kinds.keys() & config.keys():
        with suppress(ValueError):
            typed[key] = None if config[key] is None else kinds[key](config[key])
    for key, section in config.items():
        if isinstance(section, Mapping) and isinstance(family_keys.get(key), Mapping):
            typed[key] = _with_types(section, family_keys[key], {})  # MPT's `attn_pdrop` there is an integer.
    return typed
