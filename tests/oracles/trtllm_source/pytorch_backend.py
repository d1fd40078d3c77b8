"""TensorRT-LLM's PyTorch backend: its loaders, in the order of its own model loader, and its model classes."""

import inspect
from contextlib import contextmanager
from types import SimpleNamespace

import torch
from tensorrt_llm import _ipc_utils
from tensorrt_llm._torch.attention_backend.trtllm import TrtllmAttentionMetadata
from tensorrt_llm._torch.models import AutoModelForCausalLM
from tensorrt_llm._torch.models.checkpoints.hf.checkpoint_loader import HfCheckpointLoader
from tensorrt_llm._torch.models.modeling_utils import MODEL_CLASS_MAPPING
from tensorrt_llm._torch.modules.attention import MLA, Attention
from tensorrt_llm._torch.utils import model_extra_attrs
from tensorrt_llm.llmapi.llm_args import MoeConfig, MTPDecodingConfig
from tensorrt_llm.llmapi.llm_utils import ModelLoader
from tensorrt_llm.mapping import Mapping
from tensorrt_llm.models.modeling_utils import QuantConfig
from torch.overrides import TorchFunctionMode

from . import kernels, machine, ranges
from .kernels.collectives import on_each_rank

_EXPERTS = "CUTLASS"
"""The default backend for experts. Only gpt-oss would get another, on Hopper and on B200."""
_OPTIONAL = ("input_scale", "kv_scales")
"""Matrices hold these whether or not their scheme has them. A kernel that is given an unfilled one returns NaN."""


class _OnTheCpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        def moved(value):
            return "cpu" if isinstance(value, str | torch.device) and str(value).startswith("cuda") else value

        if function is torch.Tensor.cuda:
            return args[0]
        keywords = {key: moved(value) for key, value in (kwargs or {}).items()}
        keywords.pop("pin_memory", None)
        if isinstance(keywords.get("device"), int):
            keywords["device"] = "cpu"
        if function is torch.nn.functional.layer_norm:  # It keeps 16-bit gains for an input in fp32.
            keywords |= {key: keywords[key].float() for key in ("weight", "bias") if keywords.get(key) is not None}
        return function(*map(moved, args), **keywords)


@contextmanager
def _backend(folder):
    """A GPU that has the folder's scheme, with stand-ins for its kernels. `torch.empty` gives NaN there."""
    _ipc_utils.cudart.cudaDeviceCanAccessPeer = lambda *devices: (_ipc_utils.cudart.cudaError_t.cudaSuccess, 0)
    machine.use_gpu(90)
    if _declared(folder).quant_mode.has_nvfp4():
        machine.use_gpu(100)
    torch.use_deterministic_algorithms(True)
    try:
        with kernels.installed(), _OnTheCpu(), torch.no_grad():
            yield
    finally:
        torch.use_deterministic_algorithms(False)


def _declared(folder):
    """The server reads the scheme before the backend does, and refuses some that the backend would take."""
    arguments = SimpleNamespace(quant_config=QuantConfig(), model_kwargs=None, moe_config=MoeConfig(backend=_EXPERTS))
    ModelLoader._update_from_hf_quant_config(SimpleNamespace(llm_args=arguments, _model_dir=folder))
    return arguments.quant_config


def _built(loader, folder, mapping, **settings):
    config = loader.load_config(
        checkpoint_dir=folder, trust_remote_code=True, mapping=mapping, moe_backend=_EXPERTS, **settings
    )
    return config, AutoModelForCausalLM.from_config(config)


def _loaded(folder, mapping, **settings):
    """Every parameter and scale starts with all its bits set, which is NaN, so one that is left unfilled shows."""
    loader = HfCheckpointLoader()
    config, model = _built(loader, folder, mapping, **settings)
    for parameter in model.parameters():
        _bytes_of(parameter).fill_(255)
    stored = loader.load_weights(getattr(model, "llm_checkpoint_dir", folder), mapping=mapping)
    mapper = loader.get_initialized_weight_mapper(model, config)
    takes_mapper = "weight_mapper" in inspect.signature(model.load_weights).parameters
    model.load_weights(stored, **({"weight_mapper": mapper} if takes_mapper else {}))
    for module in model.modules():
        if hasattr(module, "post_load_weights"):
            module.post_load_weights()
    unfilled = [name for name, each in model.named_parameters() if not name.endswith(_OPTIONAL) and _is_unfilled(each)]
    assert not unfilled, f"The loader left {unfilled} unfilled."
    return model


def _bytes_of(parameter):
    return parameter.data.view(-1).view(torch.uint8)


def _is_unfilled(parameter):
    if parameter.is_floating_point():
        return bool(parameter.float().isnan().any())
    return bool((_bytes_of(parameter) == 255).all())


def _ranks(folder, tp):
    return [_loaded(folder, Mapping(world_size=tp, tp_size=tp, rank=rank)) for rank in range(tp)]


class _Prompt(SimpleNamespace):
    """What the executor tells a model of a batch that is one whole prompt."""

    __class__ = TrtllmAttentionMetadata

    def __init__(self, length, windows):
        state, lengths = torch.zeros(1), torch.tensor([length], dtype=torch.int32)
        cache = SimpleNamespace(
            quant_block_size=128,
            get_state_indices=lambda: torch.tensor([0]),
            get_conv_states=lambda layer: state,
            get_ssm_states=lambda layer: state,
            mamba_layer_cache=lambda layer: SimpleNamespace(conv=state, temporal=state),
        )
        super().__init__(
            num_tokens=length,
            num_ctx_tokens=length,
            seq_lens=lengths,
            seq_lens_cuda=lengths,
            num_contexts=1,
            num_generations=0,
            max_num_requests=1,
            all_rank_num_tokens=None,
            padded_num_tokens=None,
            enable_context_mla_with_cached_kv=False,
            kv_cache_manager=cache,
            kv_cache_params=SimpleNamespace(num_cached_tokens_per_seq=[0]),
            windows=windows,
        )


def _forward(model, ids, windows):
    for module in model.modules():
        if isinstance(module, MLA):
            module.register_to_config = False  # It would call itself through an operator, for torch.compile.
    with _OnTheCpu(), torch.no_grad(), model_extra_attrs(model.extra_attrs):
        logits = model.forward(
            attn_metadata=_Prompt(len(ids), windows),
            input_ids=torch.tensor(ids, dtype=torch.int32),
            position_ids=torch.arange(len(ids), dtype=torch.int32)[None],
            return_context_logits=True,
        )
    _record_kv_ranges(model)
    return logits


def _record_kv_ranges(model):
    """This release loads an FP8 cache's scales, but gives its kernel a scale of 1. So they are judged as loaded."""
    for module in model.modules():
        if isinstance(module, Attention) and hasattr(module.qkv_proj, "kv_scales") and module.attn.has_fp8_kv_cache:
            for values, scale in zip(module.attn.cached, module.qkv_proj.kv_scales[1:], strict=True):
                ranges.record("kv cache", values, scale)


def coded(folder):
    """The parameters that it expects to be codes."""
    with _backend(folder):
        _, model = _built(HfCheckpointLoader(), folder, Mapping())
    return [name for name, each in model.named_parameters() if name.endswith("weight") and each.element_size() == 1]


def load(folder, tp):
    with _backend(folder):
        return type(_ranks(folder, tp)[0]).__name__


def draft_parameters(folder, prefix):
    """By name, the bytes for each value of the draft layer at `prefix`, as loaded for drafting."""
    drafting = MTPDecodingConfig(num_nextn_predict_layers=1)
    with _backend(folder):
        model = _loaded(folder, Mapping(), spec_config=drafting)
    weights = ((name, each) for name, each in model.named_parameters() if name.endswith("weight"))
    return {name: each.element_size() for name, each in weights if name.startswith(prefix)}


def logits(folder, ids, tp, windows):
    ranges.USED.clear()
    with _backend(folder):
        first, *others = on_each_rank(lambda model: _forward(model, ids, windows), _ranks(folder, tp))
    assert all(torch.allclose(first, each, equal_nan=True) for each in others), "The ranks disagree."
    return first.numpy()


def classes():
    """The names of the model classes that it has."""
    return sorted(MODEL_CLASS_MAPPING)
