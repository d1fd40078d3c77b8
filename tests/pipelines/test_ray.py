"""Exports on a local Ray cluster equal local ones, also when a worker dies."""

import os
import signal

import pytest
import ray

import weightcast
from support.cli import run
from support.cluster import RAY_SETTINGS, ray_cluster
from support.models import tiny
from support.quantized import BLOCKS, calibration_file
from support.sources import files_of, payload, plain_adapter, plain_llama
from support.store import aws_settings
from support.tools import LOOPBACK, free_ports
from support.trained import run_in_store
from weightcast.jobs.pieces import Piece


@pytest.fixture(scope="module")
def cluster(running_proxy):
    with pytest.MonkeyPatch.context() as patch, ray_cluster(aws_settings(running_proxy.endpoint)) as address:
        for name, value in RAY_SETTINGS.items():
            patch.setenv(name, value)
        patch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)  # Ray has read its settings already.
        assert address.startswith(f"{LOOPBACK}:")
        yield address


def test_a_worker_killed_midway(cluster, store, proxy, large, large_in_store, key, tmp_path, monkeypatch):
    victim = tmp_path / "victim"

    class Fatal(Piece):
        def write(self, sink):
            """Kills its own worker between the parts of two ranks, the first time."""
            if self.offset == self.span and not victim.exists():
                Piece(self.files[:1], self.offset, self.span).write(sink)
                victim.write_text(str(os.getpid()))
                os.kill(os.getpid(), signal.SIGKILL)
            return Piece.write(self, sink)

    weightcast.export(large, tmp_path / "local", "trtllm", tp=2, dtype="bf16")
    monkeypatch.setattr("weightcast.jobs.pieces.Piece", Fatal)
    handler = signal.getsignal(signal.SIGTERM)
    weightcast.export(large_in_store, f"s3://models/{key}", "trtllm", tp=2, dtype="bf16", ray=cluster)
    assert int(victim.read_text()) != os.getpid()
    assert payload(store.files(key)) == payload(files_of(tmp_path / "local")) and not store.uploads(key)
    assert signal.getsignal(signal.SIGTERM) is handler and not ray.is_initialized()


@pytest.fixture(scope="module")
def connected(cluster):
    """A program's own connection, which also spares each export the start of new workers."""
    handler = signal.getsignal(signal.SIGTERM)
    ray.init(cluster, log_to_driver=False)
    yield cluster
    ray.shutdown()
    signal.signal(signal.SIGTERM, handler)


@pytest.mark.parametrize(
    ("target", "name", "options"),
    [
        ("trtllm", "", {"tp": 2, "pp": 2}),
        ("hf", "", {}),
        ("onnx", "", {}),
        ("yalm", "/model.yalm", {"quant": "int8"}),
        ("gguf", "/model.gguf", {"quant": "q4_0"}),
        ("opennmt", "/model.pt", {}),
    ],
)
def test_on_a_shared_filesystem(connected, large, tmp_path, target, name, options):
    weightcast.export(large, f"{tmp_path}/local{name}", target, **options)
    weightcast.export(large, f"{tmp_path}/ray{name}", target, ray=connected, **options)
    assert files_of(tmp_path / "ray") == files_of(tmp_path / "local") and ray.is_initialized()


def test_an_adapter_from_the_store(connected, store, proxy, large, key, tmp_path):
    adapter = plain_adapter(tmp_path / "adapter", hidden=512, layers=6)
    weightcast.export(large, tmp_path / "local", "trtllm", tp=2, lora=adapter)
    weightcast.export(large, tmp_path / "ray", "trtllm", tp=2, lora=store.upload(adapter, key), ray=connected)
    assert payload(files_of(tmp_path / "ray")) == payload(files_of(tmp_path / "local"))


def test_a_refusal_on_a_worker_reads_as_a_local_one(connected, tmp_path):
    weights = plain_llama(tmp_path / "source") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-2] + b"\xff\x7f")
    command = "export", "trtllm", weights.parent, tmp_path / "out", "--quiet"
    result = run(*command, "--ray", connected)
    assert result == run(*command) and "NaN" in result.err
    assert os.listdir(tmp_path) == ["source"]


@pytest.mark.parametrize(("address", "code", "message"), [("local", 2, "running cluster"), (None, 1, "Cannot join")])
def test_a_wrong_address(small, tmp_path, monkeypatch, address, code, message):
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    result = run("export", "trtllm", small, tmp_path / "out", "--ray", address or f"{LOOPBACK}:{free_ports(1)[0]}")
    assert result.code == code and message in result.err


def test_a_trainers_run(connected, store, proxy, large, key, tmp_path):
    run = run_in_store(large, tmp_path / "run", store, key)
    weightcast.export(large, tmp_path / "local", "trtllm", tp=2)
    weightcast.export(run, tmp_path / "ray", "trtllm", config=large, tp=2, ray=connected)
    assert payload(files_of(tmp_path / "ray")) == payload(files_of(tmp_path / "local"))


def test_gptq_shares_its_layers_out(connected, tmp_path, monkeypatch):
    source, options = tiny(**BLOCKS).path, {"quant": "q4_0", "calibrate": calibration_file()}
    weightcast.export(source, tmp_path / "local/model.gguf", "gguf", **options)
    monkeypatch.delattr("weightcast.quantization.algorithms.gptq.factor")  # Only the workers still have it.
    weightcast.export(source, tmp_path / "ray/model.gguf", "gguf", ray=connected, **options)
    assert files_of(tmp_path / "ray") == files_of(tmp_path / "local")
