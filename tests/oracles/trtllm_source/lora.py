"""TensorRT-LLM's own LoRA loader, and the graphs of a build with what that holds."""

import json
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from tensorrt_llm import lora_manager
from tensorrt_llm.builder import EngineConfig
from tensorrt_llm.mapping import Mapping

from . import runtime

_SPLIT_BY_INPUTS = ("attn_dense", "mlp_4h_to_h")
"""As the compiled cache cuts them for tp. It cuts the other modules by their outputs."""


def _loaded(engine, index, dtype):
    config = EngineConfig.from_json_str((Path(engine) / "config.json").read_text())
    model, settings = config.pretrained_config, config.build_config.lora_config
    tp = model.mapping.tp_size
    sizes = SimpleNamespace(
        head_size=model.head_size,
        num_heads=model.num_attention_heads // tp,
        num_kv_heads=model.num_key_value_heads // tp,
    )
    manager = lora_manager.LoraManager(mapping=Mapping(tp, tp_size=tp), model_config=sizes)
    names = settings.trtllm_modules_to_hf_modules
    served = lora_manager.LoraModelConfig(settings.lora_target_modules, names, model.hidden_size, dtype)
    with mock.patch.object(torch.Tensor, "cuda", lambda tensor: tensor), mock.patch.object(lora_manager, "release_gc"):
        manager.load_from_hf([str(Path(engine) / "lora" / str(index))], served, ["adapter"])
    held = {tensor.data_ptr(): tensor for tensor in manager.lora_weights}
    pointers = manager.lora_weights_pointers_list["adapter"]
    factors = {(layer, name): (held[a], held[b]) for layer in pointers for name, (a, b, _) in pointers[layer].items()}
    return manager, factors


def factors(engine, index=0):
    """A and B, scaled, by layer and module."""
    return {place: (a.numpy(), b.numpy()) for place, (a, b) in _loaded(engine, index, "float32")[1].items()}


def save_arrays(engine, dtype, folder):
    """The arrays that TensorRT-LLM itself makes of the engine's first adapter, in FOLDER/adapter."""
    _loaded(engine, 0, dtype)[0].save_lora_weights_to_bin(Path(folder))


def logits(engine, ids, windows=(), index=0):
    """`index` is that of the adapter among those of the build."""
    held, shards = _loaded(engine, index, "float32")[1], []
    modules = json.loads((Path(engine) / "config.json").read_text())["build_config"]["lora_config"][
        "lora_target_modules"
    ]

    def inputs_of(config):
        mapping, inputs = config.pretrained_config.mapping, {}
        for layer in range(config.pretrained_config.num_hidden_layers):
            for module in modules:
                a, b = held.get((layer, module), (torch.zeros(0, 0), torch.zeros(0, 0)))
                if len(a) and module in _SPLIT_BY_INPUTS:
                    a = a.chunk(mapping.tp_size, 1)[mapping.tp_rank].contiguous()
                elif len(a) and not module.endswith("router"):
                    b = b.chunk(mapping.tp_size, 0)[mapping.tp_rank].contiguous()
                shards.extend((a, b))  # The graph has only their addresses.
                inputs[f"{module}_lora_ranks_{layer}"] = torch.tensor([len(a)])
                inputs[f"{module}_lora_weights_pointers_{layer}"] = torch.tensor([[a.data_ptr(), b.data_ptr(), 0]])
        return inputs

    return runtime.logits(engine, ids, windows, inputs_of)
