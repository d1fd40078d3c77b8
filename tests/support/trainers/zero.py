"""What DeepSpeed saves in each ZeRO stage."""

import logging

import deepspeed
import torch

from .common import base, on_ranks, with_lora

FROZEN = ("embed_tokens", "layers.0.mlp")


def write(out):
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It would be compiled.
    deepspeed.utils.logger.setLevel(logging.ERROR)
    llama, tied = base(out, "llama"), base(out, "llama-tied")
    bf16 = base(out, "bf16", "llama", dtype="bfloat16")
    with_lora(llama(), out / "base" / "adapter")

    def frozen(model):
        for name, parameter in model.named_parameters():
            parameter.requires_grad = not any(part in name for part in FROZEN)
        return model

    def on_three(rank):
        for stage in range(3):
            _trained(llama(), stage).save_checkpoint(out / f"stage-{stage}")
        engine = _trained(llama(), 3)
        engine.save_checkpoint(out / "stage-3")
        _step(engine)
        engine.save_checkpoint(out / "stage-3")
        _trained(llama(), 2, parameter_alignment=True).save_checkpoint(out / "stage-2-padded")
        for stage in (2, 3):
            _trained(tied(), stage).save_checkpoint(out / f"stage-{stage}-tied")
            engine = _trained(frozen(bf16()), stage, bf16=True)
            engine.save_checkpoint(out / f"stage-{stage}-frozen")
            engine.save_checkpoint(out / f"stage-{stage}-without-frozen", exclude_frozen_parameters=True)
        engine = _trained(with_lora(llama()), 3)
        engine.save_checkpoint(out / "stage-3-lora")
        engine.save_checkpoint(out / "stage-3-lora-only", exclude_frozen_parameters=True)

    on_ranks(3, on_three)


def _trained(model, stage, bf16=False, **zero):
    """Matrices and norms are two groups, as with weight decay, so the optimiser's order is not the model's."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [[parameter for parameter in trained if parameter.ndim == ndim] for ndim in (2, 1)]
    optimizer = torch.optim.AdamW([{"params": group} for group in groups if group], lr=0.0)
    buckets = {"reduce_bucket_size": 100_000, "allgather_bucket_size": 100_000}
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "zero_optimization": {"stage": stage, **buckets, **zero},
        "bf16": {"enabled": bf16},
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config, dist_init_required=False)
    _step(engine)
    return engine


def _step(engine):
    ids = torch.tensor([[5, 6, 7]])
    engine.backward(engine(input_ids=ids, labels=ids, use_cache=False).loss)
    engine.step()
