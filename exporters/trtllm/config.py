"""config.json. The loader accepts any key and acts on some, so nothing of the source's config is passed through."""

from __future__ import annotations

from typing import Any

from ...canonical.config import Config
from ...canonical.parts.attention import Attention
from .choices import Choices
from .rotary import position_keys

_ACTIVATIONS = {"silu": "silu", "gelu-tanh": "gelu", "gelu-erf": "gelu", "relu": "relu", "relu2": "squared-relu"}


def checkpoint_config(config: Config, choices: Choices) -> dict[str, Any]:
    """`config` is that of a model which the chosen class has adapted."""
    attention, mlp = config.first(Attention), config.layers[0].mlp
    architecture, mapping = choices.architecture, choices.mapping
    ranks = {"world_size": mapping.tp * mapping.pp, "tp_size": mapping.tp, "pp_size": mapping.pp}
    if config.layers[-1].experts:
        ranks |= {"moe_tp_size": mapping.moe_tp, "moe_ep_size": mapping.moe_ep}
    return {
        "architecture": architecture.name,
        "dtype": choices.dtype.name,
        "logits_dtype": "float32",
        "vocab_size": config.vocab_size,
        "hidden_size": config.hidden_size,
        "intermediate_size": mlp.width,
        "num_hidden_layers": len(config.layers),
        "num_attention_heads": attention.heads,
        "num_key_value_heads": attention.kv_heads,
        "head_size": attention.head_dim,
        "hidden_act": "swiglu" if architecture.fuses_gate else _ACTIVATIONS[mlp.activation],
        "norm_epsilon": config.wiring.norm.eps,
        **position_keys(config, architecture.rotates_neighbours),
        **{key: value for keys in architecture.keys for key, value in keys(config).items()},
        "use_parallel_embedding": mapping.embedding_axis is not None,
        "embedding_sharding_dim": mapping.embedding_axis or 0,
        "mapping": ranks,
        "quantization": choices.quantization.keys(),
    }
