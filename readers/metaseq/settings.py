"""The config of a metaseq model: from its training settings, its shapes, or the published sizes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ...canonical.config import Config
from ...common.errors import InputError, UnsupportedError
from ...common.fields import Fields, boolean, count, text
from ...families import family_for
from ..base import Overrides
from ..common.config_keys import guess, matrix
from ..common.tensor_parallel import Slices
from .files import Checkpoint, FileSet
from .flat import flat_lengths
from .names import NAMES, POSITION_OFFSET
from .sizes import CONTEXT, PUBLISHED, ROOT, VOCABULARY, FlatContents, fits, lengths_of, standard_contents

_SIZE_KEYS = {
    "num_hidden_layers": "decoder_layers",
    "hidden_size": "decoder_embed_dim",
    "ffn_dim": "decoder_ffn_embed_dim",
    "num_attention_heads": "decoder_attention_heads",
}
_PART_COUNTS = (1, 2, 4, 8, 16)


def stated_values(settings: Fields) -> dict[str, Any]:
    """What the training settings say, as the keys of a Hugging Face config."""
    if settings.get("alibi", boolean, False) or not settings.get("decoder_learned_pos", boolean, True):
        raise UnsupportedError(f"{settings.origin} has no learned positions, and weightcast reads only OPT's kind.")
    activation = settings.get("activation_fn", text, "relu")
    values = {key: settings.get(stated, count, None) for key, stated in _SIZE_KEYS.items()} | {
        "model_type": "opt",
        "max_position_embeddings": settings.get("max_target_positions", count, None)
        or settings.get("tokens_per_sample", count, None),
        "activation_function": {"gelu": "gelu_new", "relu_squared": "relu2"}.get(activation, activation),
        "bos_token_id": 2,
        "eos_token_id": 2,
        "pad_token_id": 1,
    }
    return {key: value for key, value in values.items() if value is not None}


def config_values(settings: Fields, slices: Slices, overrides: Overrides) -> tuple[dict[str, Any], list[str]]:
    """The config that the settings and shapes give, with the warnings for what had to be guessed."""
    first_rank = {name: each[0] for name, each in slices.items()}
    embedding = matrix(first_rank, NAMES.name_of("embed"), settings.origin)
    positions = matrix(first_rank, NAMES.name_of("positions"), settings.origin)
    up = matrix(first_rank, NAMES.name_of("mlp.up", layer=0), settings.origin)
    ranks = len(slices[NAMES.name_of("embed")])
    has_head = NAMES.name_of("head") in slices
    # Only 350m has projections. It is post-norm, which is why it has no final norm.
    before = NAMES.name_of("final_norm") in slices or (
        NAMES.name_of("project_in") not in slices and settings.get("decoder_normalize_before", boolean, True)
    )
    values = {
        "num_hidden_layers": NAMES.count_layers(slices),
        "hidden_size": positions.columns,
        "ffn_dim": up.rows * ranks,
        **stated_values(settings),
        "vocab_size": embedding.rows * ranks,
        "word_embed_proj_dim": embedding.columns,
        "max_position_embeddings": positions.rows - POSITION_OFFSET,
        "do_layer_norm_before": before,
        "enable_bias": not settings.get("disable_bias", boolean, False),
        "tie_word_embeddings": settings.get("share_decoder_input_output_embed", boolean, not has_head),
    }
    guesses = []
    if "activation_fn" not in settings:
        guesses += guess(overrides, "activation_function", "relu", "its activation")
    if "num_attention_heads" not in values and "num_attention_heads" not in overrides:
        shape = values["num_hidden_layers"], values["hidden_size"]
        size = next((size for size in PUBLISHED if (size.layers, size.hidden) == shape), None)
        if size is None:
            raise InputError(
                f"{settings.origin} does not store its number of heads, and is no published size of OPT. "
                "Give it with --set num_attention_heads=N."
            )
        values["num_attention_heads"] = size.heads
        guesses += guess(overrides, "num_attention_heads", size.heads, f"the number of heads of OPT-{size.name}")
    return values, guesses


def infer_contents(first: Checkpoint, files: FileSet, overrides: Overrides) -> FlatContents:
    """The contents of flat tensors that nothing describes: those that give their lengths."""
    settings, lengths = Fields(first.settings, first.name), flat_lengths(first)
    stated = {"vocab_size": VOCABULARY, "max_position_embeddings": CONTEXT} | stated_values(settings)
    known = all(key in stated or key in overrides for key in _SIZE_KEYS if key != "num_attention_heads")
    possible = [stated] if known else [size.values | stated for size in PUBLISHED]
    configs = [_config(values, overrides, first.name) for values in possible]
    parts = settings.get("model_parallel_size", count, files.parts)
    part_counts = [parts, *(more for more in _PART_COUNTS if more > parts and "model_parallel_size" not in settings)]
    candidates = [
        (total, standard_contents(config, total, len(lengths) > 1)) for total in part_counts for config in configs
    ]
    if known and "vocab_size" not in overrides:
        candidates.append((parts, _with_fitting_vocabulary(candidates[0][1], lengths.get(ROOT, 0) * files.shards)))
    for total, contents in candidates:
        if fits(contents, lengths, files.shards):
            _require_fused(settings, total)
            return contents
    raise InputError(
        f"The {sum(lengths.values()):,} flat parameters in {first.name} do not add up to one of {files.parts} parts "
        f"in {files.shards} shards, for its settings or for any published OPT. Check that no file is missing, or give "
        f"the sizes with --set: {', '.join(_SIZE_KEYS)}, vocab_size and max_position_embeddings."
    )


def _config(values: Mapping[str, Any], overrides: Overrides, origin: str) -> Config:
    sizes = {key: value for key, value in overrides.items() if key in values or key in _SIZE_KEYS}
    fields = Fields({**values, **sizes, "num_attention_heads": 1}, origin)  # Heads do not change the contents.
    return family_for(fields).read_config(fields)


def _with_fitting_vocabulary(contents: FlatContents, root_length: int) -> FlatContents:
    """The settings do not hold the vocabulary, so the embedding is what remains of the root."""
    (name, (rows, hidden)), *others = contents[ROOT]
    rows += (root_length - lengths_of(contents)[ROOT]) // hidden
    return contents | {ROOT: [(name, (max(rows, 1), hidden)), *others]}


def _require_fused(settings: Fields, parts: int) -> None:
    """Without tensor parallelism metaseq has another order, of the same length."""
    if parts == 1 and not any("megatron" in settings.get(key, text, "") for key in ("arch", "_name")):
        raise InputError(
            f"{settings.origin} holds flat parameters of a model without tensor parallelism, and no shard_metadata "
            "to give their order. Use the unflattened release of this model, or its raw training shards."
        )
