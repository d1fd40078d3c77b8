"""A tiny model for each kind in the table of engines, at sizes that every scheme takes."""

import weightcast
from weightcast.exporters.serving.cells import cell as look_up

from .models import tiny
from .quantized import BLOCKS, options_for

SIZES = BLOCKS | {"head_dim": 128, "num_attention_heads": 2, "num_key_value_heads": 2, "moe_intermediate_size": 128}
_LATENT = {"kv_lora_rank": 512, "q_lora_rank": 128, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
_DELTA = {"linear_key_head_dim": 64, "linear_value_head_dim": 64, "linear_num_value_heads": 4, "mlp_only_layers": []}
_YARN = {"rope_type": "yarn", "factor": 4.0, "beta_fast": 32.0, "beta_slow": 1.0}
_MORE = {
    "gpt-oss": {"rope_scaling": _YARN | {"original_max_position_embeddings": 16}, "swiglu_limit": 7.0},
    "nemotron-h-experts": {"num_hidden_layers": 4, "moe_shared_expert_intermediate_size": 128, "mlp_bias": False},
    "deepseek-v3": _LATENT | {"head_dim": 64, "moe_layer_freq": 1, "topk_method": "noaux_tc", "n_shared_experts": 1},
    "qwen3-next": _DELTA | {"layer_types": ["linear_attention", "full_attention"], "full_attention_interval": 2},
}
CASES = {
    "dense": "llama-tied",
    "fused": "phi3",
    "latent": "deepseek-v3",
    "recurrent": "qwen3-next",
    "experts": "mixtral",
    "ungated": "nemotron-h-experts",
    "stacks": "granitemoe",
    "llama4": "llama4",
    "gpt-oss": "gpt-oss",
    "other-stacks": "dbrx",
}


_WITHOUT_EXPERTS = {"latent": {"first_k_dense_replace": 2}, "recurrent": {"mlp_only_layers": [0, 1]}}


def model_of(case, **changes):
    return tiny(case, dtype="bfloat16", **({} if case == "dbrx" else SIZES | _MORE.get(case, {})) | changes)


def export_cell(cell, folder, config=None, **options):
    """Export the model of a cell of `column(engine)`. It raises where the cell has a refusal.

    `config` is laid over the model's.
    The latent and the recurrent model have experts too. Where the engine refuses those, they stay in floats or go.
    """
    (kind,), changes = cell.kinds, dict(config or {})
    if cell.scheme != "floats":
        options = options_for(cell.scheme) | options
    if kind in _WITHOUT_EXPERTS and look_up(cell.engine, cell.scheme, ["experts"]).refusal and not cell.refusal:
        if look_up(cell.engine, cell.scheme, ["experts"], ["floats"]).refusal:
            changes |= _WITHOUT_EXPERTS[kind]
        else:
            options["quant_exclude"] = "*.experts"
    return weightcast.export(model_of(CASES[kind], **changes).path, folder, "hf", engine=cell.engine, **options)
