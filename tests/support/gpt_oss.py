"""gpt-oss's experts in MXFP4, as it is published."""

import torch
from safetensors.torch import load_file, save_file

from .folders import edit_json


def with_random_mxfp4_experts(folder):
    """Rewrites the folder. Returns its tensors, and by name each stack of experts as transformers reads it."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    tensors, expected = load_file(folder / "model.safetensors"), {}
    generator = torch.Generator().manual_seed(0)
    for name in [name for name, tensor in tensors.items() if tensor.ndim == 3]:
        count, inputs, outputs = tensors.pop(name).shape
        blocks = torch.randint(256, (count, outputs, inputs // 32, 16), generator=generator, dtype=torch.uint8)
        scales = torch.randint(119, 123, blocks.shape[:3], generator=generator, dtype=torch.uint8)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        expected[name] = convert_moe_packed_tensors(blocks, scales)
    save_file(tensors, folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    return tensors, expected
