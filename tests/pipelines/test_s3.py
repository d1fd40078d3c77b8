"""S3 as source and output: the bytes of a local export, whatever the network does."""

import collections
import itertools
import json
import zlib

import pytest

import weightcast
from support.cli import run
from support.servers import FAULTS
from support.sources import files_of, payload, plain_llama
from support.store import ACCESS_KEY, SECRET_KEY
from weightcast.jobs.destinations import s3_upload
from weightcast.storage.resolve import locate
from weightcast.storage.s3_client import Bucket


def bytes_read(proxy):
    return sum(request.sent for request in proxy.requests if request.path.startswith("/models/large/"))


@pytest.mark.parametrize(
    ("target", "name", "options"),
    [
        ("trtllm", "", {"tp": 4}),
        ("trtllm", "", {"tp": 2, "pp": 2, "dtype": "bf16"}),
        ("hf", "", {}),
        ("onnx", "", {}),
        ("yalm", "/model.yalm", {}),
        ("gguf", "/model.gguf", {"quant": "q8_0", "max_shard_size": "12MB"}),
        ("opennmt", "/model.pt", {}),
    ],
)
def test_s3_to_s3_gives_the_local_bytes(store, proxy, large, large_in_store, key, tmp_path, target, name, options):
    weightcast.export(large, f"{tmp_path}{name}", target, **options)
    report = weightcast.export(large_in_store, f"s3://models/{key}{name}", target, **options)
    files = store.files(key)
    assert payload(files) == payload(files_of(tmp_path))
    assert {file.name: file.crc32 for file in report.files} == {
        name: f"{zlib.crc32(data):08x}" for name, data in payload(files).items()
    }
    assert not store.uploads(key)
    passes = 2 if target == "opennmt" else 1  # A zip's checksums stand before its data.
    assert bytes_read(proxy) <= 1.1 * passes * sum(map(len, files_of(large).values()))


def test_parts_keep_to_the_limits_of_s3(proxy, large, key, monkeypatch):
    """SeaweedFS would accept any."""

    def parts_of(out):
        proxy.reset()
        weightcast.export(large, out, "trtllm", tp=2)
        parts = [part for part in proxy.requests if "partNumber" in part.query and "rank1" in part.path]
        assert all(part.headers["Content-MD5"] and "content-md5" in part.headers["Authorization"] for part in parts)
        return [part.size for part in sorted(parts, key=lambda part: int(part.query["partNumber"]))]

    sizes = parts_of(f"s3://models/{key}/a")
    assert len(sizes) == 4 and min(sizes[:-1]) >= 5 << 20
    assert all(size <= 10_000 * s3_upload.least_part(size) <= 10_000 * (5 << 30) for size in (10**11 + 1, 5 << 40))
    monkeypatch.setattr(s3_upload, "MOST_PARTS", 2)
    assert len(parts_of(f"s3://models/{key}/b")) == 2


@pytest.mark.parametrize("fault", FAULTS)
def test_every_request_may_fail_once(store, proxy, large, large_in_store, key, tmp_path, fault):
    attempts = collections.Counter()

    def every_other(request):
        same = request.method, request.target, request.headers.get("Range", "").partition("-")[2]
        attempts[same] += 1
        return fault if attempts[same] % 2 and (fault != "delay" or "partNumber" in request.query) else None

    proxy.fault = every_other
    weightcast.export(large_in_store, f"s3://models/{key}", "trtllm", tp=2)
    weightcast.export(large, tmp_path, "trtllm", tp=2)
    assert payload(store.files(key)) == payload(files_of(tmp_path))
    assert not store.uploads(key)


def test_a_truncated_read_continues_where_it_broke_off(proxy, large, large_in_store):
    file = locate(f"{large_in_store}/model.safetensors").open()
    faults = iter(["truncate", "truncate"])
    proxy.fault = lambda request: next(faults, None)
    assert file.read(1000, 4 << 20) == (large / "model.safetensors").read_bytes()[1000 : 1000 + (4 << 20)]
    assert bytes_read(proxy) < 4.6 * 2**20
    proxy.fault = lambda request: "truncate"
    with pytest.raises(weightcast.StorageError, match=r"model\.safetensors after 16 attempts"):
        file.read(0, 1000)


def test_inspect_and_dry_run_fetch_headers_and_write_nothing(proxy, large_in_store, key):
    assert run("inspect", large_in_store).code == 0
    assert run("export", "trtllm", large_in_store, f"s3://models/{key}", "--dry-run").code == 0
    assert bytes_read(proxy) < 100_000
    assert {request.method for request in proxy.requests} <= {"GET", "HEAD"}


def test_a_source_that_changes_midway_fails_the_export(store, proxy, small, key, tmp_path):
    model = weightcast.load(store.upload(small, key))
    store.upload(plain_llama(tmp_path / "other", seed=1), key)
    with pytest.raises(weightcast.StorageError, match="changed while it was being read"):
        weightcast.export(model, tmp_path / "out", "trtllm")


@pytest.mark.parametrize(("target", "name"), [("trtllm", ""), ("yalm", "/model.yalm")])
def test_verify_reads_hidden_copies_before_publishing(store, proxy, large, key, tmp_path, monkeypatch, target, name):
    monkeypatch.setattr(s3_upload, "COPY_PART", 16 << 20)
    visible = []

    def look(request):
        if "Range" in request.headers and not visible:
            visible.append([name for name in store.names(key) if not name.startswith(".")])

    proxy.fault = look
    assert weightcast.export(large, f"s3://models/{key}{name}", target, verify=True).verified
    weightcast.export(large, f"{tmp_path}{name}", target)
    assert visible == [[]] and payload(store.files(key)) == payload(files_of(tmp_path))
    assert store.files(key).keys() == files_of(tmp_path).keys() and not store.uploads(key)
    assert run("verify", f"s3://models/{key}{name}", "--checksums-only").code == 0


def test_a_refusal_midway_keeps_the_old_export_and_leaves_nothing(store, proxy, small, key, tmp_path):
    weightcast.export(small, f"s3://models/{key}", "trtllm")
    before = store.files(key)
    weights = plain_llama(tmp_path) / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-2] + b"\xff\x7f")
    result = run("export", "trtllm", tmp_path, f"s3://models/{key}", "--force")
    assert result.code == 2 and "NaN" in result.err
    assert store.files(key) == before and not store.uploads(key)


def test_force_replaces_an_export_and_nothing_else(store, proxy, small, key):
    out = f"s3://models/{key}"
    weightcast.export(small, out, "trtllm", tp=2)
    assert weightcast.export(small, out, "trtllm", tp=2, skip_unchanged=True).status == "skipped"
    assert "--force" in run("export", "trtllm", small, out).err
    weightcast.export(small, out, "trtllm", force=True)
    assert "rank1.safetensors" not in store.names(key)
    store.put(f"{key}/notes.txt", b"mine")
    assert "notes.txt" in run("export", "trtllm", small, out, "--force").err
    source = store.upload(small, f"{key}-source/model")
    assert "holds the source" in run("export", "trtllm", source, f"{out}-source", "--force").err


def test_a_store_without_conditional_writes_serves(store, proxy, small, key):
    refusal = 501, {}, b"<Error><Code>NotImplemented</Code></Error>"
    proxy.fault = lambda request: refusal if {"If-Match", "If-None-Match"} & set(request.headers) else None
    report = weightcast.export(small, f"s3://models/{key}", "trtllm")
    assert set(store.names(key)) == {"weightcast.json", *(file.name for file in report.files)}


def test_long_listings_are_followed_to_the_end(store, proxy, key):
    names = [f"a b+{index}%ü" for index in range(5)]
    for name in names:
        store.put(f"{key}/{name}", name.encode())
    markers = {"ContinuationToken": "NextContinuationToken"}
    pages = list(Bucket("models").pages("list_objects_v2", markers, Prefix=f"{key}/", MaxKeys=2))
    assert [len(page["Contents"]) for page in pages] == [2, 2, 1]
    assert [(locate(f"s3://models/{key}/") / name).read_bytes().decode() for name in names] == names


@pytest.mark.parametrize(
    ("source", "settings", "code", "message"),
    [
        ("s3://models/larg", {}, 2, "There is nothing at s3://models/larg. Did you mean large?"),
        ("s3://no-such-bucket/x", {}, 2, "does not exist"),
        ("s3://models/large", {"AWS_SECRET_ACCESS_KEY": "wrong-secret"}, 2, "rejects the credentials"),
        ("s3://models/large", {"AWS_SECRET_ACCESS_KEY": ""}, 2, "no AWS credentials"),
        ("s3://models/large", {"AWS_PROFILE": "absent"}, 2, "AWS_PROFILE"),
        ("s3://models/large", {"AWS_ENDPOINT_URL_S3": "wrong-secret"}, 2, "malformed"),
        ("s3://me:wrong-secret@models/large", {}, 2, "takes no credentials"),
        ("s3://models/large?X-Amz-Signature=wrong-secret", {}, 2, "takes no credentials"),
        ("s3://", {}, 2, "s3://BUCKET/KEY"),
    ],
)
def test_each_mistake_has_its_message(proxy, large_in_store, monkeypatch, source, settings, code, message):
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    result = run("inspect", source, "--json")
    assert result.code == code and message in result.json["error"]["message"]
    assert "wrong-secret" not in result.out + result.err


def test_secrets_reach_no_message_and_no_object(store, proxy, small, key):
    source, calls = store.upload(small, f"{key}/source"), itertools.count()
    talkative = 500, {}, f"<Error><Code>InternalError</Code><Message>{ACCESS_KEY}</Message></Error>".encode()
    proxy.fault = lambda request: talkative if "partNumber" in request.query and next(calls) > 1 else None
    failed = run("export", "trtllm", source, f"s3://models/{key}/out", "--json")
    assert failed.code == 1 and "InternalError" in failed.err
    written = list(store.files(key).values())
    proxy.reset()
    done = run("export", "trtllm", source, f"s3://models/{key}/out", "--json")
    manifest = store.read(f"{key}/out/weightcast.json")
    assert json.loads(manifest)["job"]["source"]["path"] == source
    seen = b"".join([*written, manifest, (failed.out + failed.err + done.out + done.err).encode()])
    assert ACCESS_KEY.encode() not in seen and SECRET_KEY.encode() not in seen


def test_a_manifest_in_the_store_has_its_verification_and_no_local_path(store, proxy, small, key, monkeypatch):
    def stored():
        return json.loads(store.read(f"{key}/weightcast.json"))

    monkeypatch.chdir(small.parent)
    out = f"s3://models/{key}"
    report = weightcast.export(small, out, "hf", dtype="bf16", verify=True)
    assert stored()["verification"]["figures"] == report.figures != {}
    assert str(small) not in json.dumps(stored()) and weightcast.verify(out).steps["values"].status == "passed"
    monkeypatch.chdir(small.parent.parent)
    names = store.names(key)
    assert weightcast.export(small, out, "hf", dtype="bf16", max_kl=1, skip_unchanged=True).status == "skipped"
    assert stored()["verification"]["max_kl"] == 1 and store.names(key) == names and not store.uploads(key)
