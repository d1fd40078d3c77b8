"""The rules of the architectures with an indexer: DeepSeek V3.2 and V4, GLM-5, and MiniMax M3."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ...canonical.config import Config
from ...canonical.parts.compressed_attention import CompressedAttention, Compressor
from ...canonical.parts.latent_attention import LatentAttention
from ...canonical.parts.rope import YarnScaling
from ...common.errors import damaged
from ...common.fields import count, integer, list_of, number
from ...families.naming import Naming
from ...families.rules import Draft
from .file import ModelFile
from .rope import read_rope

_TYPES = "attention.indexer.types"
_GLM_5_2_CONTEXT = 1048576


def indexer(file: ModelFile, draft: Draft) -> None:
    draft["indexer.heads"] = file.keys.get("attention.indexer.head_count", count)
    draft["indexer.head_dim"] = file.keys.get("attention.indexer.key_length", count)
    draft["indexer.picks"] = file.keys.get("attention.indexer.top_k", count)


def glm_layers(file: ModelFile, draft: Draft) -> None:
    """Without a list, llama.cpp knows GLM-5.2 by its context, and gives it an indexer in every fourth layer."""
    is_5_2 = draft["context"] >= _GLM_5_2_CONTEXT
    has_own = _indexed_layers(file, lambda layer: not is_5_2 or layer < 2 or layer % 4 == 2)
    draft["latent.indexer"] = has_own
    draft["latent.reuses_picks"] = lambda layer: not has_own(layer)


def without_unused_indexers(naming: Naming, config: Config) -> Naming:
    """Some files have an indexer in the layers that reuse another's picks too."""
    reusing = [str(index) for index, layer in enumerate(config.layers) if layer.first(LatentAttention).reuses_picks]
    return replace(naming, buffers=rf"blk\.({'|'.join(reusing)})\.indexer\..+")


def block_indexer(file: ModelFile, draft: Draft) -> None:
    keys, dense = file.keys, file.keys.get("leading_dense_block_count", integer, 0)
    if keys.get("attention.indexer.head_count", count) != file.largest("attention.head_count_kv"):
        raise damaged(file.origin, "its indexer does not have a head for each kv head")
    draft["block_indexer.head_dim"] = keys.get("attention.indexer.key_length", count)
    draft["block_indexer.picks"] = keys.get("attention.indexer.top_k", count)
    draft["block_indexer.block"] = keys.get("attention.indexer.block_size", count)
    draft["block_indexer.local_blocks"] = keys.get("attention.indexer.local_blocks", integer)
    draft["attention.indexer"] = _indexed_layers(file, lambda layer: layer >= dense)


def _indexed_layers(file: ModelFile, usual: Callable[[int], bool]) -> Callable[[int], bool]:
    if _TYPES not in file.keys:
        return usual
    listed = file.by_layer(_TYPES)
    return lambda layer: bool(listed(layer))


def compressed_attention(file: ModelFile, draft: Draft) -> None:
    keys = file.keys
    ratios = keys.get("attention.compress_ratios", list_of(integer))
    if len(ratios) < file.layers or not set(ratios) <= {0, 4, 128}:
        raise damaged(file.origin, "it does not give a compression ratio of 0, 4 or 128 for each layer")
    draft["mixer"] = CompressedAttention
    draft["compressed.heads"], draft["compressed.head_dim"] = draft["attention.heads"], draft.head_dim
    draft["compressed.q_rank"] = keys.get("attention.q_lora_rank", count)
    draft["compressed.window"] = keys.get("attention.sliding_window", count)
    draft["compressed.out_groups"] = keys.get("attention.output_group_count", count)
    draft["compressed.out_rank"] = keys.get("attention.output_lora_rank", count)
    draft["compressed.compressor"] = lambda layer: ratios[layer] and Compressor(ratios[layer], ratios[layer] == 4)
    draft["compressed.indexer"] = lambda layer: ratios[layer] == 4

    found = read_rope(file, draft.head_dim)
    scaling = replace(found.scaling, magnitude=1.0) if isinstance(found.scaling, YarnScaling) else found.scaling
    scaled = replace(found, theta=keys.get("attention.compress_rope_freq_base", number), scaling=scaling)
    draft["compressed.rope"] = lambda layer: scaled if ratios[layer] else replace(found, scaling=None)


def v4_layers(file: ModelFile, draft: Draft) -> None:
    """It follows `routing`."""
    keys, rows = file.keys, draft["embedding.vocab_size"]
    by_token = keys.get("hash_layer_count", integer)
    draft["experts.router.table_rows"] = lambda layer: rows if layer < by_token else None
    draft["experts.router.selection_bias"] = lambda layer: layer >= by_token
    draft["experts.shared.width"] = keys.get("expert_shared_count", count) * draft["experts.expert.width"]
    draft["streams.count"] = keys.get("hyper_connection.count", count)
    draft["streams.rounds"] = keys.get("hyper_connection.sinkhorn_iterations", count)
    draft["streams.eps"], draft["streams.norm_eps"] = keys.get("hyper_connection.epsilon", number), draft["norm.eps"]
    keys.raw("embedding_length_out")  # It is that of all streams, for the layer that drafts tokens.
    routed = file.clamps("swiglu_clamp_exp")
    draft["experts.expert.limit"] = routed
    draft["experts.shared.limit"] = file.clamps("swiglu_clamp_shexp") if "swiglu_clamp_shexp" in keys else routed
