"""What LitGPT and Lightning save. Each LitGPT model must give transformers' logits."""

import lightning
import torch
from lightning.fabric.strategies.fsdp import _distributed_checkpoint_save
from safetensors.torch import load_file

from ..sizes import IDS, LLAMA3
from .common import base, without_init

without_init("litgpt")

from litgpt.config import Config  # noqa: E402
from litgpt.model import GPT  # noqa: E402
from litgpt.scripts import convert_hf_checkpoint as convert  # noqa: E402
from litgpt.utils import save_config  # noqa: E402

SIZES = {"n_layer": 2, "n_embd": 32, "n_head": 4, "n_query_groups": 2, "intermediate_size": 44, "block_size": 128}
LLAMA = SIZES | {"vocab_size": 331, "padded_vocab_size": 331, "rope_base": 5000, "rotary_percentage": 1.0}
LLAMA |= {"parallel_residual": False, "bias": False, "norm_class_name": "RMSNorm", "mlp_class_name": "LLaMAMLP"}
SCALING = {key: LLAMA3[key] for key in ("factor", "low_freq_factor", "high_freq_factor")} | {"original_max_seq_len": 16}
CASES = {
    "llama-llama3": (convert.copy_weights_hf_llama, {"rope_adjustments": SCALING}),
    "mistral-window": (convert.copy_weights_hf_llama, {"sliding_window_size": 11}),
    "mixtral": (convert.copy_weights_hf_llama, {"mlp_class_name": "LLaMAMoE", "n_expert": 4, "n_expert_per_token": 2}),
    "qwen2": (convert.copy_weights_qwen_2_5, {"attn_bias": True}),
    "qwen3": (convert.copy_weights_qwen_3, {"norm_qk": True, "head_size": 24}),
}


def write(out):
    for case, (copy_weights, changes) in CASES.items():
        original, config, state = base(out, case)(), Config(name=case, **LLAMA | changes), {}
        copy_weights(config, {}, state, load_file(out / "base" / case / "model.safetensors"))
        _save(out / case, config, state, original)
    _older_order(out)
    _lightning(out)


def _save(folder, config, state, original):
    model, ids = GPT(config).eval(), torch.tensor([IDS])
    model.load_state_dict(dict(state))
    with torch.no_grad():
        torch.testing.assert_close(model(ids), original(ids).logits, atol=1e-4, rtol=0)
    folder.mkdir()
    torch.save({"model": state, "iter_num": 3}, folder / "lit_model.pth")
    save_config(config, folder)


def _older_order(out):
    """LitGPT no longer writes `attn.attn`, but still loads it, so the logits show that this order is the one meant."""
    original, config = base(out, "llama")(), Config(name="older", **LLAMA)
    state = {}
    convert.copy_weights_hf_llama(config, {}, state, original.state_dict())
    for name in [name for name in state if ".qkv." in name]:
        parts = [part.chunk(2) for part in state.pop(name).split([32, 16, 16])]
        state[name.replace(".qkv.", ".attn.")] = torch.cat(
            [part for group in zip(*parts, strict=True) for part in group]
        )
    _save(out / "older", config, state, original)


class Holder(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model


def _lightning(out):
    holder = Holder(base(out, "held", "llama")())
    trainer = lightning.Trainer(accelerator="cpu", logger=False, enable_checkpointing=False)
    trainer.strategy.connect(holder)
    trainer.save_checkpoint(out / "epoch=0-step=3.ckpt")
    _distributed_checkpoint_save({"model": holder.state_dict()}, out / "sharded.ckpt")
    torch.save({"global_step": 3}, out / "sharded.ckpt" / "meta.pt")
