"""S3 to S3 against a plain download and upload, and exports that are killed at random moments."""

from __future__ import annotations

import multiprocessing
import os
import random
import sys
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import weightcast
from tests.support.servers import Proxy
from tests.support.sources import files_of
from tests.support.store import BUCKET, Store, aws_settings, seaweed
from weightcast.jobs.destinations import s3_lease

from .harness import WEIGHTCAST, Bench, Run, size_of, summary, timed
from .models import llama

KILLS, QUICK_KILLS = 50, 3
TRANSFERS = ("hf", "trtllm --tp 4 --parallel-embedding vocab", "trtllm --tp 4")
"""The first two write as many bytes as they read. The last writes the embedding four times."""
Files = dict[str, bytes]

# boto3's own transfers, with their default of ten threads. Each file is deleted before it need reach the disk.
PLAIN_COPY = """
import boto3, os, sys
bucket, prefix, target, temporary = sys.argv[1:]
s3 = boto3.client("s3")
for item in s3.list_objects_v2(Bucket=bucket, Prefix=prefix)["Contents"]:
    s3.download_file(bucket, item["Key"], temporary)
    s3.upload_file(temporary, target, item["Key"])
    os.remove(temporary)
"""


def run(bench: Bench) -> None:
    small = llama(bench.folder, "llama-kills", hidden_size=128, intermediate_size=352, num_attention_heads=8)
    kills(bench, "kills, local", small, lambda name: str(bench.out / name), files_of)
    with seaweed(bench.out) as store, mock.patch.dict(os.environ, aws_settings(store.endpoint)):
        layers = bench.layers(4)
        transfer(bench, store, llama(bench.folder, f"llama-{layers}-layers", num_hidden_layers=layers))

        def read(out: str) -> Files:
            return store.files(key := out.rpartition("/")[2]) | {
                f".upload-{up['Key']}": b"" for up in store.uploads(key)
            }

        # These jobs take a second, so the lease keeps time to match.
        with mock.patch.multiple(s3_lease, BEAT_SECONDS=0.1, LAPSE_SECONDS=0.3):
            kills(bench, "kills, S3", small, lambda name: f"s3://{BUCKET}/{name}", read)


def transfer(bench: Bench, store: Store, model: Path) -> None:
    source, size = store.upload(model, "source"), size_of(model)
    plain = [sys.executable, "-c", PLAIN_COPY, BUCKET, "source/", "outputs", bench.out / "copy"]
    exports = {
        name: [WEIGHTCAST, "export", *name.split(), source, "s3://outputs/model", "--dtype", "fp16"]
        for name in (TRANSFERS[:1] if bench.quick else TRANSFERS)
    }

    def once(command: list[object], **popen: object) -> Run:
        store.client.create_bucket(Bucket="outputs")
        result = timed(command, **popen)
        store.client.delete_bucket(Bucket="outputs")  # Only this makes SeaweedFS free the room at once.
        return result

    turns = [[once(command) for command in (plain, *exports.values())] for _ in range(bench.runs)]
    copies, *runs = map(summary, zip(*turns, strict=True))
    for name, ours in zip(exports, runs, strict=True):
        figures = {"times_plain": ours.seconds / copies.seconds, "megabytes": ours.megabytes, "seconds": ours.seconds}
        figures |= {"plain_seconds": copies.seconds, "megabytes_per_cpu_second": size / 1e6 / ours.cpu_seconds}
        bench.report(f"S3 to S3, {size / 1e9:.2f} GB, {name}", "1.1x a download and upload, 512 MB", **figures)
    if not bench.quick:
        with Proxy(store.port) as proxy:
            once(exports[TRANSFERS[-1]], env=os.environ | aws_settings(proxy.endpoint))
        read = sum(request.sent for request in proxy.requests if request.path.startswith(f"/{BUCKET}/source/"))
        bench.report(f"bytes read for {TRANSFERS[-1]}", "1.1x", times_source_read=read / size)


def kills(bench: Bench, name: str, source: Path, place: Callable[[str], str], read: Callable[[str], Files]) -> None:
    """Replace an export by one of another tp, kill -9 that job, look at the output, and run the job again."""

    def job(out: str, tp: int, seconds: float | None = None) -> bool:
        """Whether it ran to its end. It is forked, so that the moments fall in the work and not in the imports."""
        arguments = {"tp": tp, "force": True, "skip_unchanged": True}
        process = multiprocessing.get_context("fork").Process(
            target=weightcast.export, args=(source, out, "trtllm"), kwargs=arguments
        )
        process.start()
        process.join(seconds)
        process.kill()
        process.join()
        return process.exitcode == 0

    weightcast.export(source, place("old"), "trtllm")
    started = time.perf_counter()
    job(place("new"), 2)
    duration = time.perf_counter() - started
    exports = {tp: read(place(label)) for tp, label in ((1, "old"), (2, "new"))}
    moments, found, out, tp = random.Random(0), Counter[str](), place("old"), 1
    while found["kills"] < (QUICK_KILLS if bench.quick else KILLS):
        old, new, tp = exports[tp], exports[3 - tp], 3 - tp
        if job(out, tp, moments.uniform(0, duration)):
            continue
        found["kills"] += 1
        found[_state(read(out), old, new)] += 1
        found["lost"] += not job(out, tp) or read(out) != new or any(bench.out.glob(".*"))
    counts = {key: found[key] for key in ("kills", "old", "new", "absent", "half_visible", "lost")}
    bench.report(name, "none half visible or lost", **counts)


def _state(files: Files, old: Files, new: Files) -> str:
    """As a consumer finds it, which opens config.json first and never the manifest."""
    visible = {name: data for name, data in files.items() if not name.startswith(".")}
    if "config.json" not in visible:
        return "absent"
    if visible == old:
        return "old"
    return "new" if {"weightcast.json": new["weightcast.json"]} | visible == new else "half_visible"
