"""The keys that no rule of an architecture has read. One that may be in force is refused, whatever the tensors are."""

from __future__ import annotations

import math
import re
import shlex
from collections.abc import Iterator
from typing import Any

from ...canonical.config import Config
from ...canonical.parts.attention import Attention
from ...canonical.parts.rope import yarn_magnitude
from ...common.coded import Coded
from ...common.errors import UnsupportedError, listing
from ...common.fields import boolean, number
from .file import ModelFile

_INERT = re.compile(
    r"""
    # Converters write these for every model, and llama.cpp passes them by wherever no rule reads them.
    vocab_size(_unpadded)? | tensor_data_layout | use_parallel_residual | leading_dense_block_count
    | expert_(count|used_count|group_count|group_used_count|shared_count|gating_func|weights_norm|weights_scale)
    | expert_(shared_)?feed_forward_length
    | attention\.(value_length(_swa)? | sliding_window | layer_norm(_rms)?_epsilon | max_alibi_bias)
    | rope\.(freq_base | dimension_count)
    | rope\.scaling\.(type | factor | finetuned | original_context_length | mscale | yarn_log_multiplier)
    | rope\.scaling\.yarn_(beta_fast | beta_slow | truncate)
    | ssm\.(conv_kernel | inner_size | state_size | time_step_rank | group_count)
    # These concern images and sound. A text has the same position on each of rope's axes.
    | (vision|audio|mm)\..+ | (image|video|audio|vision_start|vision_end)_token_(id|index) | spatial_merge_size
    | deepstack_mapping | n_deepstack_layers
    | mrope_sections | rope\.(dimension_sections | section_order | mrope_section | mrope_interleaved)
    # weightcast's own, which `original` reads.
    | windowed_context_length
    """,
    re.VERBOSE,
)
_OF_ARITHMETIC = re.compile(
    r"(attention|rope|ssm|decision)\.|expert_|classifier|embedding_length_out|realtime_delay_tokens|norm_top_k_prob"
)
"""Starts the keys that llama.cpp or Ollama computes by, and those that later builds may add beside them."""


def refuse_encoders(file: ModelFile) -> None:
    if not file.keys.get("attention.causal", boolean, True):
        raise UnsupportedError(f"{file.origin} attends in both directions, so it is an encoder. Give a language model.")


def judge_unread_keys(file: ModelFile, config: Config) -> Iterator[str]:
    """Raises for a key that may change what is computed, and yields a warning about the others."""
    keys, neutral = file.keys, _neutral_values(file)
    unread = [
        key
        for key, value in keys.values.items()
        if keys.prefix + key not in keys.asked and not _INERT.fullmatch(key) and not _is(value, neutral.get(key))
    ]
    if not any(each.window or each.chunk for each in config.find_all(Attention)):
        unread = [key for key in unread if not key.endswith(("_swa", ".sliding_window_pattern"))]
    if in_force := [key for key in unread if _OF_ARITHMETIC.match(key)][:8]:
        raise UnsupportedError(
            f"{file.origin} has {listing(keys.prefix + key for key in in_force)}, which weightcast does not apply, so "
            f"it could compute another model. Use the checkpoint that the file was made from. "
            f"To read the file without that, add {_removing(file, in_force)}."
        )
    if unread:
        names = listing(keys.prefix + key for key in unread)
        yield Coded(
            "gguf-keys-unread", f"{file.origin} has keys that weightcast passes by, as llama.cpp does: {names}."
        )


def _neutral_values(file: ModelFile) -> dict[str, Any]:
    """The value at which a key says what is computed without it."""
    stated = file.keys.values
    factor = file.keys.get("rope.scaling.factor", number, 1.0)
    return {
        "embedding_length_out": stated.get("embedding_length"),
        "attention.key_length_swa": stated.get("attention.key_length"),
        "attention.clamp_kqv": 0,
        "attention.sliding_window_pattern": 4 if file.architecture == "llama4" else None,
        "attention.temperature_scale": 0,
        "rope.freq_base_swa": stated.get("rope.freq_base"),
        "rope.dimension_count_swa": stated.get("rope.dimension_count"),
        "rope.scaling.attn_factor": 1,
        "rope.scaling.yarn_ext_factor": 1,
        "rope.scaling.yarn_attn_factor": yarn_magnitude(max(factor, 1)),
        "ssm.dt_b_c_rms": False,
        "norm_top_k_prob": True,
    }


def _is(value: Any, neutral: Any) -> bool:
    are_numbers = isinstance(value, int | float) and isinstance(neutral, int | float)
    return are_numbers and math.isclose(value, neutral, rel_tol=1e-4)


def _removing(file: ModelFile, keys: list[str]) -> str:
    return " ".join(f"--set {shlex.quote(f'{file.keys.prefix}{key:.80}=null')}" for key in keys)
