"""Imports TensorRT-LLM from a source tree, on a machine that has no GPU and may open no connection."""

import ctypes
import gc
import os
import sys
import warnings
from types import SimpleNamespace
from unittest import mock

import torch
import transformers

from . import absent, network, plugins

GPU = SimpleNamespace(major=9, minor=0, name="stand-in", total_memory=80 << 30, multi_processor_count=132)
LOG = []
"""The warnings and errors that TensorRT-LLM has logged."""


def _refuse_connections(event, arguments):
    if event in ("socket.connect", "socket.bind", "socket.sendto", "socket.getaddrinfo", "socket.gethostbyname"):
        raise PermissionError(f"The oracle opens no connection, and refuses {event}.")


def start(source):
    sys.addaudithook(_refuse_connections)
    os.environ.update(TRT_LLM_NO_LIB_INIT="1", TRT_LLM_DISABLE_LOAD_WEIGHTS_IN_PARALLEL="True")
    assert transformers.LlamaForCausalLM  # Loaded first, so that it takes no placeholder for a real package.
    warnings.simplefilter("ignore")
    absent.install()
    network.install()
    _pretend_gpu()
    sys.path.insert(0, source)
    with mock.patch.object(ctypes.cdll, "LoadLibrary"):
        import tensorrt_llm
    _replace_compiled_parts(tensorrt_llm)
    gc.freeze()  # It collects garbage after every rank.


def use_gpu(sm):
    """Pretend to have GPUs of that generation, such as 90 for Hopper."""
    from tensorrt_llm._utils import get_sm_version, is_sm_100f

    GPU.major, GPU.minor = divmod(sm, 10)
    get_sm_version.cache_clear()
    is_sm_100f.cache_clear()


def _pretend_gpu():
    torch.cuda.device_count = lambda: 8
    torch.cuda.current_device = lambda: 0
    torch.cuda.set_device = lambda device: None
    torch.cuda.get_device_properties = lambda device=0: GPU
    torch.cuda.get_device_capability = lambda device=0: (GPU.major, GPU.minor)
    torch.cuda.Event = torch.cuda.Stream = absent.Nothing
    torch.compile = lambda function=None, **options: function or (lambda function: function)
    torch.ops.trtllm = torch.classes.trtllm = absent.EmptyModule("trtllm")
    torch.library.custom_op = lambda *arguments, **options: lambda function: absent.Nothing()
    torch.library.register_fake = absent.Nothing


def _replace_compiled_parts(package):
    from tensorrt_llm.layers.moe import activation_str_to_int_map
    from tensorrt_llm.models import modeling_utils

    package._utils.ENABLE_MULTI_DEVICE = False
    package.logger.info = lambda *words: None
    package.logger.warning = package.logger.error = lambda *words: LOG.append(" ".join(map(str, words)))
    plugins.EXPERT_ACTIVATIONS.update({number: name for name, number in activation_str_to_int_map.items()})
    torch.ops.trtllm.symmetric_quantize_last_axis_of_batched_matrix = plugins.quantize_columns
    torch.cuda.synchronize = lambda *device: None
    torch.ops.trtllm.block_scale_interleave = plugins.padded_block_scales
    # This pass only moves the bias of qkv into the attention plugin.
    sys.modules["tensorrt_llm.builder"].optimize = lambda network: None
    interleave = modeling_utils.preprocess_weights_for_mixed_gemm
    modeling_utils.preprocess_weights_for_mixed_gemm = plugins.in_plain_order(interleave)
