"""The 1.17B model with Adam's state, as DCP and as ZeRO-3 on 8 ranks; and the metadata of 1,024 ranks.

No ranks are started. One process cuts the model, and writes each rank's files with torch's own classes and
`torch.save`. Adam's moments are zeros, which lie in the files as holes. The trainers' own converters read the result.
"""

from __future__ import annotations

import functools
import io
import json
import os
import pickle
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch.distributed.checkpoint import metadata as dcp
from torch.distributed.checkpoint.filesystem import _StorageInfo

from .harness import WEIGHTCAST, Bench, Command, Run, size_of, summary, timed
from .models import cached

ROOT = Path(__file__).parents[1]
RANKS = 8
MOMENTS = ("exp_avg", "exp_avg_sq")
Weights = Mapping[str, torch.Tensor]

_COUNT_READS = """
import sys, psutil, weightcast
from weightcast.exporters import trtllm
from weightcast.readers.trainers import model
before = psutil.Process().io_counters().read_chars
weightcast.export(sys.argv[1], sys.argv[2], "trtllm", config=sys.argv[3], tp=2)
print(psutil.Process().io_counters().read_chars - before)
"""


def run(bench: Bench) -> None:
    """WEIGHTCAST_BENCH_CONVERTERS=1 also times the trainers' converters, one of which needs 15 GB of memory."""
    torch.serialization.set_crc32_options(False)
    base = bench.model
    _compare(bench, "DCP", base, _write_dcp, _dcp_to_torch)
    _compare(bench, "ZeRO-3", base, _write_zero, _zero_to_fp32)
    for ranks in (64,) if bench.quick else (256, 1024):
        source = cached(bench.folder / f"dcp-metadata-{ranks}", functools.partial(_write_metadata, ranks=ranks))
        size = (source / ".metadata").stat().st_size / 1e6
        once = timed([WEIGHTCAST, "inspect", source])
        bench.report(f"inspect of 8B on {ranks} ranks ({size:.0f} MB)", seconds=once.seconds, megabytes=once.megabytes)


def _compare(
    bench: Bench, name: str, base: Path, write: Callable[[Path, Weights], None], theirs: Callable[[Path, Path], Command]
) -> None:
    """The master weights are fp32, so `cp` of their bytes copies the bf16 model twice."""
    file = base / "model.safetensors"
    source = bench.cached(f"run-{name}", lambda path: write(path, load_file(file)))
    copy = ["sh", "-c", 'cp --reflink=never "$0" "$1/a" && cp --reflink=never "$0" "$1/b"', file, bench.out]

    def once(command: Command, **popen: Any) -> Run:
        bench.clear()
        return timed(command, **popen)

    counting = [sys.executable, "-c", _COUNT_READS, source, bench.out / "counted", base]
    read = int(subprocess.check_output(list(map(str, counting))))  # This also brings the weights into the cache.
    export = bench.command("trtllm", source, "--config", base, "--tp", 2)
    ours, cp = map(summary, zip(*((once(export), once(copy)) for _ in range(bench.runs)), strict=True))
    figures = {"times_cp": ours.seconds / cp.seconds, "megabytes": ours.megabytes, "seconds": ours.seconds}
    figures |= {"cp_seconds": cp.seconds, "cpu_seconds": ours.cpu_seconds}
    figures |= {"times_weights_read": read / (2 * size_of(file))}
    bench.report(f"{name} on 8 ranks to trtllm --tp 2", "1.5x, 256 MB, 1.1x read", **figures)
    if os.environ.get("WEIGHTCAST_BENCH_CONVERTERS"):
        libraries = {"PYTHONPATH": str(ROOT / ".tools" / "trainers"), "DS_ACCELERATOR": "cpu"}
        other = once(theirs(source, bench.out), env=os.environ | libraries)
        figures = {"times_cp": other.seconds / cp.seconds, "megabytes": other.megabytes, "seconds": other.seconds}
        bench.report(theirs.__name__.lstrip("_"), **figures)
    bench.clear()
    shutil.rmtree(source)


def _dcp_to_torch(source: Path, out: Path) -> Command:
    return [sys.executable, "-m", "torch.distributed.checkpoint.format_utils", "dcp_to_torch", source, out / "all.pt"]


def _zero_to_fp32(source: Path, out: Path) -> Command:
    return [sys.executable, "-m", "deepspeed.utils.zero_to_fp32", source, out, "--safe_serialization"]


class _SparseFile(io.FileIO):
    def write(self, data: Any) -> int:
        values = np.frombuffer(data, np.uint8)
        if values.size < 4096 or values[:4096].any() or values.any():
            return super().write(data)
        self.seek(values.size, io.SEEK_CUR)
        return values.size


def _zeros(*shape: int) -> torch.Tensor:
    """Of pages that are never touched."""
    return torch.from_numpy(np.zeros(shape, np.float32))


def _write_dcp(path: Path, weights: Weights) -> None:
    paths = {("model", name): whole for name, whole in weights.items()}
    paths |= {("optimizer", "state", name, moment): whole for name, whole in weights.items() for moment in MOMENTS}
    described: dict[str, Any] = {
        ".".join(keys): dcp.TensorStorageMetadata(dcp.TensorProperties(torch.float32), whole.shape, [])
        for keys, whole in paths.items()
    }
    places = {}
    for rank in range(RANKS):
        with _SparseFile(path / (file_name := f"__{rank}_0.distcp"), "w") as file:
            for keys in sorted(paths, key=lambda keys: paths[keys].numel()):  # torch orders the items by size.
                name, shard, start = ".".join(keys), paths[keys].chunk(RANKS)[rank], file.tell()
                torch.save(shard.float() if keys[0] == "model" else _zeros(*shard.shape), _Stream(file))
                corner = torch.Size([rank * len(shard), *(0 for _ in shard.shape[1:])])
                described[name].chunks.append(dcp.ChunkStorageMetadata(corner, shard.shape))
                places[dcp.MetadataIndex(name, corner, rank)] = _StorageInfo(file_name, start, file.tell() - start)
    metadata = dcp.Metadata(described, {".".join(keys): keys for keys in paths}, places)
    (path / ".metadata").write_bytes(pickle.dumps(metadata))


class _Stream:
    """Hides the file's descriptor, to which torch would write directly."""

    def __init__(self, file: _SparseFile) -> None:
        self.write, self.flush = file.write, file.flush


def _write_zero(path: Path, weights: Weights) -> None:
    step = path / "global_step1"
    step.mkdir()
    (path / "latest").write_text(step.name)
    model = {
        "module": {name: torch.empty(0, dtype=torch.bfloat16) for name in weights},
        "param_shapes": [{name: whole.shape for name, whole in weights.items()}],
        "buffer_names": [],
        "shared_params": {},
        "frozen_param_shapes": {},
        "dp_world_size": RANKS,
    }
    for rank in range(RANKS):
        flat = torch.cat([whole.flatten().chunk(RANKS)[rank] for whole in weights.values()]).float()
        adam = {"state": {0: {"step": torch.tensor(1.0), **{moment: _zeros(len(flat)) for moment in MOMENTS}}}}
        state = {"zero_stage": 3, "partition_count": RANKS, "fp32_flat_groups": [flat], "optimizer_state_dict": adam}
        torch.save(model, step / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt")
        with _SparseFile(step / f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt", "w") as file:
            torch.save({"optimizer_state_dict": state}, _Stream(file))


def _write_metadata(path: Path, ranks: int) -> None:
    """Llama 3 8B with Adam. The ranks' files are holes of the right size, as `inspect` opens no item."""
    sys.path.append(str(ROOT / "tests"))
    from support.dcp_metadata import LLAMA_8B, large_metadata  # type: ignore[import-not-found]

    metadata = large_metadata(layers=32, ranks=ranks)
    with (path / ".metadata").open("wb") as file:
        pickle.dump(metadata, file)
    sizes = {place.relative_path: place.offset + place.length for place in metadata.storage_data.values()}
    for name, size in sizes.items():
        with (path / name).open("wb") as file:
            file.truncate(size)
    (path / "config.json").write_text(json.dumps(LLAMA_8B))
