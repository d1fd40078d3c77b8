"""What torch, accelerate and transformers save of a model that FSDP has sharded."""

import torch
import torch.distributed.checkpoint as dcp
from accelerate import FullyShardedDataParallelPlugin, PartialState
from accelerate.utils import save_fsdp_model
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.checkpoint.state_dict import get_model_state_dict, get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard
from transformers import AutoModelForCausalLM
from transformers.distributed import DistributedConfig

from .common import adam_after_one_step, base, on_ranks, sharded, with_lora


def write(out):
    llama, tied = base(out, "llama"), base(out, "llama-tied")
    mixtral, even = base(out, "mixtral"), base(out, "even", "llama", vocab_size=334)
    with_lora(llama(), out / "base" / "adapter")

    def by_accelerate(model, folder, kind="SHARDED_STATE_DICT", **options):
        plugin = FullyShardedDataParallelPlugin(fsdp_version=2, state_dict_type=kind)
        state = PartialState(cpu=True)
        state.is_fsdp2 = True
        (out / folder).mkdir(parents=True, exist_ok=True)
        save_fsdp_model(plugin, state, model, out / folder, **options)

    def as_rank_file(state, folder, rank):
        (out / folder).mkdir(exist_ok=True)
        torch.save(state, out / folder / f"model_world_size_4_rank_{rank}.pt")

    def on_three(rank):
        mesh = init_device_mesh("cpu", (3,))
        model = sharded(llama(), mesh)
        weights, adam = get_state_dict(model, adam_after_one_step(model))
        dcp.save({"model": weights, "optimizer": adam, "step": 1}, checkpoint_id=out / "dcp")
        dcp.save({"app": {"model": weights, "optim": adam}}, checkpoint_id=out / "dcp-nested")
        dcp.save(weights, checkpoint_id=out / "dcp-rank-metadata", use_collectives=False)
        writer = dcp.FileSystemWriter(
            out / "dcp-safetensors-items", serialization_format=SerializationFormat.SAFETENSORS
        )
        dcp.save(weights, storage_writer=writer)
        dcp.save(weights, storage_writer=dcp.HuggingFaceStorageWriter(str(out / "safetensors"), save_distributed=True))
        by_accelerate(model, "trainer/checkpoint-20")
        by_accelerate(model, "accelerate-ranks", use_dcp=False)
        by_accelerate(model, "accelerate-full", "FULL_STATE_DICT")
        by_accelerate(sharded(tied(), mesh), "accelerate-tied")
        by_accelerate(sharded(mixtral(), mesh), "accelerate-experts")
        adapted = sharded(with_lora(llama()), mesh)
        by_accelerate(adapted, "accelerate-lora")
        by_accelerate(adapted, "accelerate-lora-only", adapter_only=True)

    def on_four(rank):
        hybrid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("ddp", "fsdp"))
        by_accelerate(sharded(llama(), hybrid), "accelerate-hybrid", use_dcp=False)
        two_axes = DistributedConfig(tp_size=2, fsdp_size=2)
        model = AutoModelForCausalLM.from_pretrained(out / "base" / "even", distributed_config=two_axes)
        model.save_pretrained(out / "transformers-tp", distributed_checkpoint=True)
        dcp.save({"model": get_model_state_dict(model)}, checkpoint_id=out / "dcp-tp")
        weights = llama().state_dict()
        on_two_axes = {
            name: distribute_tensor(each, hybrid, [Shard(0), Shard(each.ndim - 1)]) for name, each in weights.items()
        }
        as_rank_file(on_two_axes, "ranks-two-axes", rank)
        for kind, placement in (("strided", _StridedShard(0, split_factor=2)), ("partial", Partial())):
            norm = DTensor.from_local(torch.ones(8), hybrid, [placement, Shard(0)])
            as_rank_file({"model.norm.weight": norm}, f"ranks-{kind}", rank)

    on_ranks(3, on_three)
    on_ranks(4, on_four)
    transposed = {name: each.T.contiguous().T if each.ndim == 2 else each for name, each in even().state_dict().items()}
    dcp.save(transposed, checkpoint_id=out / "dcp-one-process", no_dist=True)
    torch.save({"state_dict": {f"model.{name}": each for name, each in transposed.items()}}, out / "plain.ckpt")
