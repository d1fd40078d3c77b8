"""What the writers share: models, ranks, and importing a part of a library."""

import copy
import functools
import importlib.util
import multiprocessing
import multiprocessing.connection
import os
import shutil
import sys
import tempfile
import types
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

from ..models import tiny

SMALL = {"hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 2, "intermediate_size": 44}
"""Three ranks cut every tensor unevenly."""


def base(out, name, case=None, **config):
    """Save a small model as `out/base/name`, and return a function that makes copies of its module."""
    model = tiny(case or name, **SMALL | config)
    shutil.copytree(model.path, out / "base" / name)
    return functools.partial(copy.deepcopy, model.module)


def with_lora(module, out=None):
    """The module with a random adapter, which peft also saves in `out`."""
    import peft

    torch.manual_seed(0)
    settings = peft.LoraConfig(r=4, lora_alpha=12, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    model = peft.get_peft_model(module, settings)
    if out:
        model.save_pretrained(out)
    return model


def sharded(model, mesh, **options):
    for module in model.modules():
        if type(module).__name__.endswith(("DecoderLayer", "TransformerBlock")):
            fully_shard(module, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def adam_after_one_step(model):
    """An optimiser with its state filled, which has moved no weight."""
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=0.0, foreach=False)
    for parameter in trained:
        parameter.grad = torch.ones_like(parameter)
    optimizer.step()
    return optimizer


def on_ranks(count, work):
    """Call `work(rank)` in forked processes. They meet through a file, and gloo listens on loopback only."""

    def start(rank, store):
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count))
        os.environ["MASTER_ADDR"] = "127.0.0.1"  # accelerate asks for it, and finds the ranks joined already.
        timeout = timedelta(minutes=5)
        dist.init_process_group("gloo", f"file://{store}/store", timeout, world_size=count, rank=rank)
        work(rank)
        dist.barrier()

    with tempfile.TemporaryDirectory() as store:
        fork = multiprocessing.get_context("fork")
        ranks = [fork.Process(target=start, args=(rank, store)) for rank in range(count)]
        for process in ranks:
            process.start()
        while running := [process.sentinel for process in ranks if process.exitcode is None]:
            multiprocessing.connection.wait(running)
            if any(process.exitcode for process in ranks):
                for process in ranks:
                    process.kill()
                    process.join()
    if any(process.exitcode for process in ranks):
        raise RuntimeError("A rank failed.")


def without_init(*packages):
    """Let the modules of these packages be imported without the `__init__`, which imports the whole trainer."""
    for name in packages:
        package = types.ModuleType(name)
        package.__spec__ = importlib.util.find_spec(name)
        package.__path__ = list(package.__spec__.submodule_search_locations)
        sys.modules[name] = package
