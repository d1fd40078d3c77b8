"""The few sizes of a model that decide how it is split, and what it needs beside its weights."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from ...canonical.config import Config
from ...canonical.model import DecoderModel, Model
from ...canonical.parts.attention import Attention
from ...canonical.parts.compressed_attention import CompressedAttention
from ...canonical.parts.experts import Experts
from ...canonical.parts.latent_attention import LatentAttention
from ...canonical.parts.mlp import Mlp
from ...common.errors import UnsupportedError
from ...common.fields import Fields, count, integer
from ...exporters.hf.pytorch_backend import language_model_keys

RUNTIME_BYTES = 1_500_000_000
"""An estimate of what CUDA, NCCL and the runtime take on each GPU."""
_WIDTH_KEYS = ("intermediate_size", "moe_intermediate_size", "shared_expert_intermediate_size")


def stored_keys(model: Model) -> Fields:
    """Those of the language model, from the config of a model that is known by name only."""
    return language_model_keys(model.checkpoint.config if model.checkpoint else {})


@dataclass(frozen=True)
class Sizes:
    layers: int
    hidden: int
    widest_mlp: int
    """The channels that one token passes through in an MLP, or in all of its active experts."""
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    context: int
    split_widths: frozenset[int]
    """Of the sides of matrices that tensor parallelism cuts: each MLP's and expert's, and all heads' together."""
    matrices: tuple[int, ...] = ()
    """For each layer of a modelled family, the parameters that a quantiser rounds."""

    @classmethod
    def of(cls, model: Model) -> Sizes:
        return cls._modelled(model) if isinstance(model, DecoderModel) else cls._by_name(model)

    @classmethod
    def _modelled(cls, model: DecoderModel) -> Sizes:
        config = model.config
        widths = [mlp.width for mlp in config.find_all(Mlp)]
        widths += [experts.active * experts.expert.width for experts in config.find_all(Experts)]
        attention, latent = config.find(Attention), config.find(LatentAttention)
        heads, kv_heads, head_dim = 1, 1, 1
        if attention:
            heads, kv_heads, head_dim = attention.heads, attention.kv_heads, attention.head_dim
        elif latent:
            heads, kv_heads, head_dim = latent.heads, latent.heads, latent.value_dim
        elif compressed := config.find(CompressedAttention):  # It is split by its groups of heads.
            heads, kv_heads, head_dim = compressed.heads, compressed.out_groups, compressed.head_dim
        matrices = {
            layer: sum(
                spec.shape[0] * spec.shape[1]
                for spec in layer.tensors(config.hidden_size)
                if spec._replace(layer=0).is_layer_matrix
            )
            for layer in set(config.layers)
        }
        return cls(
            len(config.layers),
            config.hidden_size,
            max(widths, default=0),
            heads,
            kv_heads,
            head_dim,
            config.vocab_size,
            config.context,
            frozenset(_split_widths(config)),
            tuple(matrices[layer] for layer in config.layers),
        )

    @classmethod
    def _by_name(cls, model: Model) -> Sizes:
        keys = stored_keys(model)
        hidden, heads = keys.get("hidden_size", count), keys.get("num_attention_heads", count)
        in_experts = keys.get("moe_intermediate_size", integer, 0) * keys.get("num_experts_per_tok", integer, 0)
        head_dim = keys.get("v_head_dim", integer, 0) or keys.get("head_dim", integer, 0) or hidden // heads
        widths = [heads * head_dim, *(keys.get(key, integer, 0) for key in _WIDTH_KEYS)]
        return cls(
            keys.get("num_hidden_layers", count),
            hidden,
            max(keys.get("intermediate_size", integer, 4 * hidden), in_experts),
            heads,
            keys.get("num_key_value_heads", count, heads),
            head_dim,
            keys.get("vocab_size", count),
            keys.get("max_position_embeddings", count),
            frozenset(filter(None, widths)),
        )

    def matrix_parameters(self, layers: range) -> int:
        return sum(self.matrices[index] for index in layers)

    def activation_bytes(self, tokens: int, batch: int, tp: int) -> int:
        """An estimate: the buffers of one layer for the tokens of one step in 16 bits, and the logits in 32."""
        return (
            2 * tokens * (4 * self.hidden + (3 * self.widest_mlp + 4 * self.hidden) // tp) + 4 * batch * self.vocabulary
        )

    def refuse_split(self, tp: int, pp: int, whole_kv_heads: bool, block: int) -> None:
        """What the PyTorch backend asks of a split.

        With `whole_kv_heads` it cannot copy a kv head to several GPUs. `block` channels share a scale: where a cut
        falls among them, a dense layer fails to load, and experts load with the wrong scales.
        """
        shares_kv_heads = self.kv_heads % tp == 0 or (tp % self.kv_heads == 0 and not whole_kv_heads)
        if self.heads % tp or not shares_kv_heads or pp > self.layers:
            raise UnsupportedError(
                f"{self.layers} layers of {self.heads} heads cannot be split by tp {tp} and pp {pp}."
            )
        widths = (*self.split_widths, max(self.kv_heads, tp) * self.head_dim)
        if tp > 1 and (cut := [width for width in widths if width % (block * tp)]):
            raise UnsupportedError(f"At tp {tp}, a width must be a multiple of {block * tp}, and {min(cut)} is not.")


def _split_widths(config: Config) -> Iterator[int]:
    yield from (mlp.width for mlp in config.find_all(Mlp))
    yield from (attention.heads * attention.head_dim for attention in config.find_all(Attention))
    for latent in config.find_all(LatentAttention):
        yield from (latent.heads * latent.head_dim, latent.heads * latent.value_dim)
