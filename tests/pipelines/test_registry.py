"""Exports into container registries, judged by the programs that pull images."""

import io
import json
import random
import re
import subprocess
import sys
import tarfile

import numpy as np
import pytest

import weightcast
from support import registries
from support.cli import run
from support.models import tiny
from support.registries import output_of, sign_in
from support.servers import Proxy
from support.sources import files_of, payload
from weightcast.jobs.destinations import oci


@pytest.fixture(scope="module")
def docker():
    with registries.docker_registry() as host:
        yield host


@pytest.fixture(scope="module")
def crane():
    with registries.crane_registry() as host:
        yield host


@pytest.fixture(scope="module")
def tokens():
    with registries.TokenService() as service:
        yield service


@pytest.fixture(scope="module")
def guarded(tokens):
    with registries.docker_registry(tokens) as host:
        yield host


@pytest.fixture
def watched(docker):
    """A proxy before the registry. Its `image` is an address there."""
    with Proxy(int(docker.rpartition(":")[2])) as proxy:
        proxy.image = f"{proxy.endpoint.replace('http', 'oci')}/r{proxy.server_port}:v1"
        yield proxy


@pytest.fixture(autouse=True)
def anonymous(monkeypatch, tmp_path):
    sign_in(monkeypatch, tmp_path / "home", "nowhere.invalid", "none")


def bare(address):
    return address.partition("://")[2].removesuffix("/model.gguf")


def manifest_of(address):
    return json.loads(output_of("crane", "manifest", bare(address)))


def pulled(address):
    with tarfile.open(fileobj=io.BytesIO(output_of("crane", "export", bare(address), "-"))) as archive:
        return {each.name.removeprefix("models/"): archive.extractfile(each).read() for each in archive if each.isreg()}


def exists(address):
    return subprocess.run([registries.program("crane"), "digest", bare(address)], capture_output=True).returncode == 0


def large_uploads(proxy):
    return [request for request in proxy.requests if request.method == "PUT" and request.size > oci.LARGE_BYTES]


@pytest.mark.parametrize("registry", ["docker", "crane"])
@pytest.mark.parametrize(
    ("target", "name", "options"),
    [
        ("hf", "", {"max_shard_size": "2MB"}),
        ("trtllm", "", {"tp": 2}),
        ("onnx", "", {}),
        ("gguf", "model.gguf", {"quant": "q4_0"}),
        ("gguf", "model.gguf", {"max_shard_size": "2MB"}),
        ("yalm", "model.yalm", {}),
        ("opennmt", "model.pt", {}),
    ],
)
def test_an_image_has_the_files_of_a_local_export(registry, target, name, options, request, tmp_path, key):
    source, image = tiny().path, f"oci://{request.getfixturevalue(registry)}/models/{key}:v1"
    weightcast.export(source, tmp_path / "local" / name, target, **options)
    report = weightcast.export(source, image, target, verify=True, **options)
    assert payload(pulled(image)) == payload(files_of(tmp_path / "local"))
    assert output_of("crane", "digest", bare(image)).decode().strip() == report.digest
    output_of("crane", "validate", "--remote", bare(image), "--fast")
    assert weightcast.verify(image).ok


def test_skopeo_and_umoci_unpack_it_and_transformers_loads_it(docker, tmp_path, key):
    import torch
    from transformers import AutoModelForCausalLM

    image, labels = f"oci://{docker}/{key}:v1", {"team": 'a "b"', "org.opencontainers.image.source": "repository"}
    report = weightcast.export(tiny().path, image, "hf", dtype="bf16", max_kl=1, label=labels, sha256=True)
    copy = "copy", "--src-tls-verify=false", f"docker://{bare(image)}", f"oci:{tmp_path / 'layout'}:v1"
    output_of("skopeo", "--insecure-policy", *copy)
    output_of("umoci", "unpack", "--rootless", "--image", f"{tmp_path / 'layout'}:v1", tmp_path / "bundle")
    folder = tmp_path / "bundle" / "rootfs" / "models"
    assert {file.stat().st_mode & 0o777 for file in folder.iterdir()} == {0o644}
    assert folder.stat().st_mode & 0o777 == 0o755 and weightcast.verify(folder, source=tiny().path).ok
    ids = torch.arange(3, 20)[None]
    with torch.no_grad():
        found, wanted = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(ids), tiny().module(ids)
    assert np.linalg.norm(found.logits - wanted.logits) < 0.05 * np.linalg.norm(wanted.logits)
    described = manifest_of(image)
    assert {layer["mediaType"] for layer in described["layers"]} == {"application/vnd.oci.image.layer.v1.tar"}
    annotations = described["annotations"]
    assert float(annotations["weightcast.kl_divergence"]) == report.figures["kl_divergence"]
    assert annotations["weightcast.label.team"] == 'a "b"' and annotations["weightcast.source.identity"]
    assert annotations["org.opencontainers.image.source"] == "repository"


@pytest.mark.parametrize("flags", [[], ["--oci-format", "modelpack"]], ids=["image", "modelpack"])
def test_the_printed_command_fetches_the_model(docker, small, tmp_path, key, flags):
    result = run("export", "hf", small, f"oci://{docker}/{key}:v1", *flags, "--json")
    subprocess.run(result.json["usage"][0], shell=True, cwd=tmp_path, check=True, capture_output=True)
    assert result.json["digest"] in result.json["usage"][0] and "./models" in result.json["usage"][-1]
    assert weightcast.verify(tmp_path / "models", source=small).ok


def test_a_modelpack_has_raw_layers_by_kind(docker, large, key):
    image = f"oci://{docker}/{key}:v1"
    weightcast.export(large, image, "hf", oci_format="modelpack", quant="fp8")
    described, config = manifest_of(image), json.loads(output_of("crane", "config", bare(image)))
    kinds = {each["annotations"]["org.cncf.model.filepath"]: each["mediaType"] for each in described["layers"]}
    assert described["artifactType"] == "application/vnd.cncf.model.manifest.v1+json"
    assert kinds["model.safetensors"] == "application/vnd.cncf.model.weight.v1.raw"
    assert kinds["config.json"] == "application/vnd.cncf.model.weight.config.v1.raw"
    assert config["modelfs"]["diffIds"] == [each["digest"] for each in described["layers"]]
    assert config["config"] == {"format": "safetensors", "precision": "fp16", "quantization": "fp8"}
    assert weightcast.verify(image).ok


def push_layer(address, tmp_path, members, *flags):
    """By crane, which compresses it. A member is bytes, or the target of a link."""
    with tarfile.open(tmp_path / "layer.tar", "w") as archive:
        for name, content in members.items():
            entry = tarfile.TarInfo(name)
            if isinstance(content, str):
                entry.type, entry.linkname, content = tarfile.SYMTYPE, content, b""
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    output_of("crane", "append", "--new_layer", tmp_path / "layer.tar", "--new_tag", bare(address), *flags)


@pytest.mark.parametrize("elsewhere", ["docker", "crane"])
def test_a_modelcar_has_its_base_below_the_model(docker, small, tmp_path, key, request, elsewhere):
    base, image = f"{request.getfixturevalue(elsewhere)}/base-{key}:v1", f"oci://{docker}/{key}:v1"
    push_layer(f"oci://{base}", tmp_path, {"bin/sh": b"a shell", "bin/ls": "sh"})
    weightcast.export(small, image, "hf", oci_base=base)
    assert pulled(image)["bin/sh"] == b"a shell" and "model.safetensors" in pulled(image)
    config = json.loads(output_of("crane", "config", bare(image)))
    assert len(config["history"]) == len(config["rootfs"]["diff_ids"]) == len(manifest_of(image)["layers"])
    copy = "copy", "--src-tls-verify=false", f"docker://{bare(image)}", f"oci:{tmp_path / 'layout'}:v1"
    output_of("skopeo", "--insecure-policy", *copy)
    output_of("umoci", "unpack", "--rootless", "--image", f"{tmp_path / 'layout'}:v1", tmp_path / "bundle")
    assert weightcast.verify(image).ok
    other = run("export", "hf", small, image, "--force", "--oci-base", bare(image), "--oci-platform", "linux/arm64")
    assert other.code == 2 and "Add --oci-platform linux/amd64" in other.err


def test_the_same_export_has_the_same_digest_and_sends_nothing_again(watched, crane, large):
    first = weightcast.export(large, watched.image, "trtllm", tp=2)
    assert len(large_uploads(watched)) == 2
    watched.reset()
    refused = run("export", "trtllm", large, watched.image, "--tp", 2)
    assert refused.code == 2 and "--force" in refused.err
    assert weightcast.export(large, watched.image, "trtllm", tp=2, threads=1, force=True).digest == first.digest
    assert weightcast.export(large, watched.image + "b", "trtllm", tp=2, label={"a": 1}).digest != first.digest
    assert not large_uploads(watched)
    assert weightcast.export(large, f"oci://{crane}/other:name", "trtllm", tp=2).digest == first.digest


def test_a_failed_gate_and_a_dry_run_move_no_tag(watched, small):
    assert run("export", "hf", small, watched.image, "--dry-run").code == 0
    assert {request.method for request in watched.requests} == {"GET"}
    assert run("export", "hf", small, watched.image, "--quant", "fp8", "--max-kl", 1e-12).code == 3
    assert not exists(watched.image)
    old = weightcast.export(small, watched.image, "hf").digest
    assert run("export", "hf", small, watched.image, "--quant", "fp8", "--max-kl", 1e-12, "--force").code == 3
    assert output_of("crane", "digest", bare(watched.image)).decode().strip() == old


def test_a_tag_that_another_job_takes_meanwhile_is_left_alone(docker, small, large, key):
    image, theirs = f"oci://{docker}/{key}:v1", []

    def other_job(done, total):
        theirs.extend([] if theirs else [weightcast.export(small, image, "hf").digest])

    with pytest.raises(weightcast.InputError, match="already exists"):
        weightcast.export(large, image, "hf", progress=other_job)
    assert output_of("crane", "digest", bare(image)).decode().strip() == theirs[0]


@pytest.mark.parametrize("fault", ["drop", "lose", "busy"])
def test_a_failing_network_is_ridden_out(watched, large, tmp_path, fault):
    chance = random.Random(0)
    watched.fault = lambda request: fault if chance.random() < (0.5 if request.size > 1 << 20 else 0.15) else None
    weightcast.export(large, watched.image, "hf", max_shard_size="12MB")
    watched.reset()
    weightcast.export(large, tmp_path / "local", "hf", max_shard_size="12MB")
    assert payload(pulled(watched.image)) == payload(files_of(tmp_path / "local"))


def test_kills_at_random_moments_leave_the_old_tag_and_resume_by_file(watched, small, large):
    old, sent = weightcast.export(small, watched.image, "hf").digest, []
    flags = "--force", "--max-shard-size", "9MB"
    command = [sys.executable, "-m", "weightcast", "export", "hf", large, watched.image, *flags]
    for survived in [*random.Random(0).sample(range(6, 18), 4), None]:
        watched.reset()
        job = subprocess.Popen(command, stdout=subprocess.DEVNULL)

        def kill(request, survived=survived, job=job):
            if survived and len(watched.requests) > survived:
                job.kill()
                return "drop"
            sent.extend([request.query["digest"]] if request.size > 1 << 20 else [])

        watched.fault = kill
        job.wait()
        watched.reset()
        digest = output_of("crane", "digest", bare(watched.image)).decode().strip()
        assert digest == old or weightcast.verify(watched.image).ok
    assert job.returncode == 0 and digest != old and len(set(sent)) == 5
    assert len(sent) <= 5 + 4  # A kill may cut off a file that the registry had not yet stored.


def test_a_recipe_skips_an_image_that_is_up_to_date(docker, small, tmp_path, key):
    def apply(*lines):
        exports = f'[[export]]\ntarget = "yalm"\nout = "oci://{docker}/{key}:v1"\n' + "\n".join(lines)
        (tmp_path / "recipe.toml").write_text(f"source = '{small}'\n{exports}")
        (report,) = weightcast.apply(tmp_path / "recipe.toml")
        assert report.digest == output_of("crane", "digest", f"{docker}/{key}:v1").decode().strip()
        return report.status

    assert [apply(), apply(), apply("max_kl = 1")] == ["written", "skipped", "skipped"]
    assert "weightcast.kl_divergence" in manifest_of(f"oci://{docker}/{key}:v1")["annotations"]
    assert weightcast.verify(f"oci://{docker}/{key}:v1").ok
    assert [apply('oci_format = "modelpack"'), apply('oci_platform = "linux/arm64"')] == ["written", "written"]
    assert json.loads(output_of("crane", "config", f"{docker}/{key}:v1"))["architecture"] == "arm64"


def test_an_image_is_a_source_that_is_read_by_ranges(watched, large, tmp_path):
    digest = weightcast.export(large, watched.image, "hf").digest
    watched.reset()
    assert run("inspect", watched.image).code == 0 and sum(each.sent for each in watched.requests) < 1 << 20
    by_digest = f"{watched.image.rpartition(':')[0]}@{digest}"
    for name, source in (("local", large), ("tag", watched.image), ("digest", by_digest)):
        weightcast.export(source, tmp_path / name / "model.yalm", "yalm")
        assert payload(files_of(tmp_path / name)) == payload(files_of(tmp_path / "local"))
    assert (
        json.loads((tmp_path / "tag" / "model.yalm.weightcast.json").read_text())["job"]["source"]["path"] == by_digest
    )
    weightcast.export(watched.image, watched.image + "y", "yalm")
    prompt = "--prompt", "a", "--max-tokens", 4, "--temperature", 0
    local, remote = run("run", tmp_path / "tag" / "model.yalm", *prompt), run("run", watched.image + "y", *prompt)
    assert remote.code == 0 and remote.out == local.out
    assert weightcast.verify(watched.image + "y").ok
    assert "never written to" in run("export", "hf", watched.image, watched.image, "--force").err


def test_a_blob_with_other_bytes_is_refused(watched, small):
    weightcast.export(small, watched.image, "hf")
    layer = manifest_of(watched.image)["layers"][0]
    watched.fault = lambda request: (200, {}, bytes(layer["size"])) if layer["digest"] in request.path else None
    result = run("inspect", watched.image)
    assert result.code == 2 and "another digest" in result.err


def test_images_of_other_tools_are_read_or_refused_by_name(docker, small, tmp_path, key, monkeypatch):
    image, files = f"oci://{docker}/{key}", {f"models/{name}": data for name, data in files_of(small).items()}
    push_layer(f"{image}:whole", tmp_path, files | {"etc/link": "/etc/hosts"})
    assert weightcast.export(f"{image}:whole", tmp_path / "out", "hf", verify=True).verified
    for tag, members, words in (
        ("out", {"models/../../escaped": b"x"}, "leads out of the image"),
        ("link", {"models/config.json": "/etc/hosts"}, "as a link"),
        ("deleted", {".wh.ignored": b"", "models/.wh..wh..opq": b""}, "has nothing at /models"),
    ):
        push_layer(f"{image}:{tag}", tmp_path, members, "--base", f"{bare(image)}:whole")
        result = run("inspect", f"{image}:{tag}")
        assert result.code == 2 and words in result.err
    monkeypatch.setattr("weightcast.storage.oci.image._MOST_COMPRESSED_BYTES", 1000)
    result = run("inspect", f"{image}:whole")
    assert result.code == 2 and "is compressed (application/vnd.docker.image.rootfs.diff.tar.gzip)" in result.err
    subprocess.run(f"crane export {bare(image)}:whole - | tar -x", shell=True, cwd=tmp_path, check=True)
    assert run("inspect", tmp_path / "models").code == 0
    assert run("export", "hf", small, f"{image}:whole").code == 2
    assert run("export", "hf", small, f"{image}:whole", "--force").code == 0


@pytest.mark.parametrize("way", ["password", "identity", "helper", "store", "podman"])
def test_credentials_come_from_docker_and_podman(guarded, tokens, small, tmp_path, monkeypatch, way):
    sign_in(monkeypatch, tmp_path / "home", guarded, way)
    result = run("export", "hf", small, f"oci://{guarded}/team/{way}:v1", "--verify", "--json")
    assert result.code == 0 and result.json["verified"]
    assert not any(secret in result.out + result.err for secret in (registries.PASSWORD, *tokens.issued))


def test_tokens_are_renewed_and_strangers_are_told_to_sign_in(guarded, tokens, small, tmp_path, monkeypatch):
    image = f"oci://{guarded}/public/model:v1"
    for way in ("none", "wrong"):
        sign_in(monkeypatch, tmp_path / "home", guarded, way)
        result = run("export", "hf", small, image)
        assert result.code == 2 and f"docker login {guarded}" in result.err and "wrong-password" not in result.err
    sign_in(monkeypatch, tmp_path / "home", guarded)
    monkeypatch.setattr(tokens, "lifetime", 0)
    before = len(tokens.issued)
    assert run("export", "hf", small, image).code == 0 and len(tokens.issued) > before + 5
    sign_in(monkeypatch, tmp_path / "home", guarded, "none")
    assert run("verify", image).code == 0


@pytest.mark.parametrize(("like", "way"), [("ghcr", "password"), ("ecr", "helper"), ("google", "identity")])
def test_the_documented_ways_of_hosted_registries(like, way, tokens, large, tmp_path, monkeypatch):
    with registries.BlobStore() as store, registries.Hosted(like, store, tokens) as registry:
        sign_in(monkeypatch, tmp_path / "home", registry.host, way)
        image = f"oci://{registry.host}/created:v1"
        assert weightcast.export(large, image, "hf", max_shard_size="20MB", verify=True, threads=1).verified
        assert store.requests and not any(request.headers.get("Authorization") for request in store.requests)
        if like == "ecr":
            result = run("export", "hf", large, f"oci://{registry.host}/absent:v1")
            assert result.code == 2 and "created first" in result.err


def test_plain_http_is_only_for_loopback_or_by_the_scheme(watched, small):
    from weightcast.storage.oci.reference import parse_reference

    def allows(address, url):
        return parse_reference(address)[0].allows_http(url)

    assert allows("oci://localhost:5000/a:b", "http://127.0.0.1:1/") and allows(
        "oci+http://registry/a:b", "http://registry"
    )
    assert not allows("oci://registry.example/a:b", "http://registry.example")
    assert not allows("oci://registry.example/a:b", "http://localhost") and not allows(
        "oci://localhost/a:b", "http://other"
    )
    assert run("export", "hf", small, watched.image.replace("oci:", "oci+http:")).code == 0


def test_a_layer_above_a_known_limit_is_refused_before_any_request(watched, large, monkeypatch):
    hosts = "ghcr.io", "public.ecr.aws", "123456789012.dkr.ecr.eu-west-1.amazonaws.com"
    assert all(any(re.fullmatch(pattern, host) for pattern in oci.LAYER_LIMITS) for host in hosts)
    monkeypatch.setitem(oci.LAYER_LIMITS, r"127\..*", 20 * 10**6)
    result = run("export", "hf", large, watched.image)
    assert result.code == 2 and "--max-shard-size 19MB" in result.err and not watched.requests
    assert run("export", "hf", large, watched.image, "--max-shard-size", "19MB").code == 0


def test_too_many_layers_are_refused_with_a_size_that_fits(watched, large, monkeypatch):
    monkeypatch.setattr(oci.FORMS["image"], "most_layers", 6)
    result = run("export", "hf", large, watched.image, "--max-shard-size", "4MB")
    size = result.err.partition("--max-shard-size ")[2].partition(",")[0]
    assert result.code == 2 and run("export", "hf", large, watched.image, "--max-shard-size", size).code == 0


@pytest.mark.parametrize(
    ("out", "flags", "words"),
    [
        ("oci://user:hunter2@127.0.0.1:1/a:b", [], "docker login"),
        ("oci://127.0.0.1:1/Upper:b?key=hunter2", [], "lower case"),
        ("oci://127.0.0.1:1/a", [], "oci://127.0.0.1:1/a:TAG"),
        ("oci://127.0.0.1:1/a:b/folder", [], "directly in /models"),
        ("oci://127.0.0.1:1/a:b", ["--oci-format", "modelpack", "--oci-base", "a/b"], "no base image"),
        ("out", ["--oci-platform", "linux/arm64"], "go with an output like"),
    ],
)
def test_a_bad_address_is_one_message(small, out, flags, words):
    result = run("export", "hf", small, out, *flags)
    assert result.code == 2 and words in result.err and "hunter2" not in result.err
