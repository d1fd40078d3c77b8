"""What torchtitan's models save. Its own adapters fill them from Hugging Face's weights."""

import sys
from unittest.mock import MagicMock

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh

sys.modules["torchtitan.models.common.dist_moe.runtime"] = MagicMock()  # It wants a newer torch.

from torchtitan.components.checkpointer.base import ModelWrapper  # noqa: E402
from torchtitan.config.parallelism import ParallelismConfig  # noqa: E402
from torchtitan.distributed.fsdp import linear_param_shard_placements  # noqa: E402
from torchtitan.models.llama3 import flavors as llama3  # noqa: E402
from torchtitan.models.llama3.state_dict_adapter import Llama3StateDictAdapter  # noqa: E402
from torchtitan.models.qwen3 import flavors as qwen3  # noqa: E402
from torchtitan.models.qwen3.state_dict_adapter import Qwen3StateDictAdapter  # noqa: E402

from .common import adam_after_one_step, base, on_ranks, sharded  # noqa: E402


def write(out):
    models = {}
    for case, flavors, adapter in (("llama", llama3, Llama3StateDictAdapter), ("qwen3", qwen3, Qwen3StateDictAdapter)):
        config = flavors.build_model_config("debugmodel", parallelism=ParallelismConfig(), seq_len=128)
        config.layers = config.layers[:2]
        models[case] = model = config.build()
        original = base(out, case, **sizes_of(config, model.state_dict()))()
        model.load_state_dict(adapter(config, None).from_hf(original.state_dict()))

    def on_three(rank):
        for case, model in models.items():
            placements = linear_param_shard_placements(model)
            sharded(model, init_device_mesh("cpu", (3,)), shard_placement_fn=placements.get)
            _, adam = get_state_dict(model, adam_after_one_step(model))
            state = ModelWrapper(model).state_dict() | {"optimizer": adam}
            dcp.save(state, checkpoint_id=out / case / "step-10")

    on_ranks(3, on_three)


def sizes_of(config, state):
    attention = config.layers[0].attention
    return {
        "vocab_size": config.vocab_size,
        "hidden_size": config.dim,
        "intermediate_size": state["layers.0.feed_forward.w2.weight"].shape[1],
        "num_attention_heads": attention.n_heads,
        "num_key_value_heads": attention.n_kv_heads or attention.n_heads,
        "head_dim": attention.head_dim or config.dim // attention.n_heads,
        "tie_word_embeddings": config.enable_weight_tying,
    }
