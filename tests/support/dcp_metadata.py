"""The metadata of a large run, made of torch's own classes, without the run."""

import math

import torch
from torch.distributed.checkpoint.filesystem import _StorageInfo
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)

LLAMA_8B = {"model_type": "llama", "vocab_size": 128256, "intermediate_size": 14336, "num_key_value_heads": 8}
"""Over transformers' defaults."""


def _shapes(layers):
    layer = dict.fromkeys(("self_attn.q_proj", "self_attn.o_proj"), (4096, 4096))
    layer |= dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), (1024, 4096))
    layer |= dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (14336, 4096)) | {"mlp.down_proj": (4096, 14336)}
    layer |= dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (4096,))
    shapes = dict.fromkeys(("model.embed_tokens", "lm_head"), (128256, 4096)) | {"model.norm": (4096,)}
    return shapes | {f"model.layers.{index}.{name}": shape for index in range(layers) for name, shape in layer.items()}


def large_metadata(layers, ranks):
    """Of Llama 3 8B's layers in fp32 with Adam, cut by rows. As in a real save, each rank has its own strings."""
    paths = {}
    for module, shape in _shapes(layers).items():
        paths["model", f"{module}.weight"] = shape
        paths |= {("optimizer", "state", f"{module}.weight", moment): shape for moment in ("exp_avg", "exp_avg_sq")}
    properties = TensorProperties(torch.float32)
    tensors = {
        ".".join(path): TensorStorageMetadata(properties, torch.Size(shape), []) for path, shape in paths.items()
    }
    places = {}
    for rank in range(ranks):
        file, offset = f"__{rank}_0.distcp", 0
        for path, (rows, *rest) in paths.items():
            name, each = ".".join(path), -(-rows // ranks)
            start = min(rows, rank * each)
            corner, sizes = [start, *(0 for _ in rest)], [min(each, rows - start), *rest]
            tensors[name].chunks.append(ChunkStorageMetadata(torch.Size(corner), torch.Size(sizes)))
            length = 4 * math.prod(sizes) + 1577
            places[MetadataIndex(name, torch.Size(corner), rank)] = _StorageInfo(file, offset, length)
            offset += length
    return Metadata(tensors, {".".join(path): path for path in paths}, places)
