"""The config and weight loaders of TensorRT-LLM's PyTorch backend, in the order of its own model loader."""

import inspect
from contextlib import contextmanager
from unittest import mock

import torch
from tensorrt_llm import _ipc_utils
from tensorrt_llm._torch.distributed import AllReduce
from tensorrt_llm._torch.models import AutoModelForCausalLM
from tensorrt_llm._torch.models.checkpoints.hf.checkpoint_loader import HfCheckpointLoader
from tensorrt_llm.mapping import Mapping
from torch.overrides import TorchFunctionMode

_LOADED = ("weight", "bias", "weight_scale")


class _OnTheCpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        def moved(value):
            return "cpu" if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value

        if function is torch.Tensor.cuda:
            return args[0]
        return function(*map(moved, args), **{key: moved(value) for key, value in (kwargs or {}).items()})


@contextmanager
def _built(folder, mapping):
    _ipc_utils.cudart.cudaDeviceCanAccessPeer = lambda *devices: (_ipc_utils.cudart.cudaError_t.cudaSuccess, 0)
    alone = mock.patch.object(AllReduce, "__init__", lambda self, **_: torch.nn.Module.__init__(self))
    with _OnTheCpu(), alone:
        loader = HfCheckpointLoader()
        config = loader.load_config(checkpoint_dir=folder, mapping=mapping)
        yield loader, config, AutoModelForCausalLM.from_config(config)


def coded(folder):
    """The parameters that it expects to be codes."""
    with _built(folder, Mapping()) as (_, _, model):
        return [name for name, each in model.named_parameters() if name.endswith("weight") and each.element_size() == 1]


def load(folder, tp):
    """Every float parameter and weight scale starts as NaN, so one that the loader leaves unfilled shows."""
    for rank in range(tp):
        mapping = Mapping(world_size=tp, tp_size=tp, rank=rank)
        with _built(folder, mapping) as (loader, config, model):
            weights = {name: each for name, each in model.named_parameters() if name.endswith(_LOADED)}
            weights = {name: each for name, each in weights.items() if each.is_floating_point()}
            for parameter in weights.values():
                parameter.data.fill_(torch.nan)
            mapper = loader.get_initialized_weight_mapper(model, config)
            takes_mapper = "weight_mapper" in inspect.signature(model.load_weights).parameters
            stored = loader.load_weights(folder, mapping=mapping)
            model.load_weights(stored, **({"weight_mapper": mapper} if takes_mapper else {}))
        unfilled = [name for name, each in weights.items() if each.data.float().isnan().any()]
        assert not unfilled, f"The loader left {unfilled} unfilled."
    return type(model).__name__
