"""What verl's FSDP checkpoint manager saves."""

import sys
from unittest.mock import MagicMock

from torch.distributed.device_mesh import init_device_mesh
from transformers import AutoTokenizer

from .common import adam_after_one_step, base, on_ranks, sharded, with_lora, without_init


def write(out):
    without_init("verl", "verl.utils", "verl.trainer")
    sys.modules["verl.trainer.config"] = sys.modules["verl.workers.engine"] = MagicMock()  # for annotations
    from verl.utils.checkpoint.fsdp_checkpoint_manager import FSDPCheckpointManager

    llama = base(out, "llama")
    with_lora(llama(), out / "base" / "adapter")
    tokenizer = AutoTokenizer.from_pretrained(out / "base" / "llama")

    def save(model, run, **settings):
        manager = FSDPCheckpointManager(model, adam_after_one_step(model), None, tokenizer, settings or None)
        manager.save_checkpoint(str(out / run / "global_step_5" / "actor"), global_step=5)
        (out / run / "latest_checkpointed_iteration.txt").write_text("5")

    def on_three(rank):
        mesh = init_device_mesh("cpu", (3,), mesh_dim_names=("fsdp",))
        save(sharded(llama(), mesh), "fsdp")
        adapted = sharded(with_lora(llama()), mesh)
        save(adapted, "lora")
        save(adapted, "lora-only", save_lora_only=True)

    def on_four(rank):
        save(sharded(llama(), init_device_mesh("cpu", (2, 2), mesh_dim_names=("ddp", "fsdp"))), "hybrid")

    on_ranks(3, on_three)
    on_ranks(4, on_four)
