"""Outages, policies, and stores that differ from Amazon's plain buckets, each as its documents describe it."""

import hashlib
import itertools
import threading

import pytest

import weightcast
from support.cli import run
from support.sources import anywhere, files_of, plain_llama
from support.store import LikeR2, like_s3_express, s3_error
from weightcast.jobs.destinations import s3_lease
from weightcast.storage import ranged

DENIED = s3_error(403, "AccessDenied")


@pytest.fixture
def expected(small, tmp_path):
    weightcast.export(small, tmp_path / "local", "trtllm")
    return anywhere(files_of(tmp_path / "local"))


def is_completion(request):
    return request.method == "POST" and "uploadId" in request.query


def parts_sent(proxy):
    return [request for request in proxy.requests if "partNumber" in request.query and "rank" in request.path]


@pytest.mark.parametrize("outage", ["drop", "busy", s3_error(503, "SlowDown")], ids=["no reply", "503", "SlowDown"])
def test_an_outage_of_a_minute_is_ridden_out(store, proxy, small, key, expected, waits, outage):
    proxy.fault = lambda request: outage if "rank0" in request.path and sum(waits) < 60 else None
    weightcast.export(small, f"s3://models/{key}", "trtllm")
    assert anywhere(store.files(key)) == expected and 60 <= sum(waits) < 70


def test_the_heartbeat_outlives_its_errors(store, proxy, small, key, expected, monkeypatch):
    monkeypatch.setattr(s3_lease, "BEAT_SECONDS", 0.01)
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")

    def outage(done, total):
        failures, recovered = itertools.count(), threading.Event()
        if not done:
            proxy.fault = lambda request: "busy" if next(failures) < 3 else recovered.set()
            assert recovered.wait(20)

    weightcast.export(small, f"s3://models/{key}", "trtllm", progress=outage)
    assert anywhere(store.files(key)) == expected


@pytest.mark.parametrize("reply", [s3_error(409, "ConditionalRequestConflict"), s3_error(412, "PreconditionFailed")])
def test_one_conflict_leaves_conditional_writes_on(proxy, small, key, reply):
    replies = iter([reply])
    proxy.fault = lambda request: next(replies, None) if "If-Match" in request.headers else None
    weightcast.export(small, f"s3://models/{key}", "trtllm")
    writes = [request for request in proxy.requests if request.method == "PUT" and "lease" in request.path]
    assert len(writes) > 3 and all({"If-Match", "If-None-Match"} & set(request.headers) for request in writes)


def test_s3_express_gets_signed_bodies_in_place_of_md5(store, proxy, small, key, expected):
    proxy.fault = like_s3_express
    weightcast.export(small, f"s3://models/{key}", "trtllm", verify=True)
    assert anywhere(store.files(key)) == expected and not store.uploads(key)
    digest = hashlib.sha256(expected["rank0.safetensors"]).hexdigest()
    assert parts_sent(proxy)[0].headers["X-Amz-Content-SHA256"] == digest


def test_r2_takes_one_write_a_second_to_a_key(store, proxy, small, key, expected, monkeypatch):
    monkeypatch.setattr(ranged, "FIRST_WAIT", 0.25 * 0.2)
    proxy.fault = LikeR2(second=0.2)
    weightcast.export(small, f"s3://models/{key}", "trtllm")
    assert anywhere(store.files(key)) == expected and proxy.fault.refused


def test_verify_works_on_a_store_that_cannot_copy(store, proxy, large, key, tmp_path):
    proxy.fault = lambda request: s3_error(501, "NotImplemented") if "x-amz-copy-source" in request.headers else None
    assert weightcast.export(large, f"s3://models/{key}", "trtllm", verify=True).verified
    weightcast.export(large, tmp_path, "trtllm")
    assert anywhere(store.files(key)) == anywhere(files_of(tmp_path)) and not store.uploads(key)


@pytest.fixture(scope="module")
def versioned(store):
    store.client.create_bucket(Bucket="versioned")
    store.client.put_bucket_versioning(Bucket="versioned", VersioningConfiguration={"Status": "Enabled"})
    return "versioned"


def test_verify_leaves_no_second_copy_in_a_versioned_bucket(store, proxy, versioned, small, key, expected):
    weightcast.export(small, f"s3://{versioned}/{key}", "trtllm", verify=True)
    versions = store.client.list_object_versions(Bucket=versioned, Prefix=f"{key}/")["Versions"]
    kept = {item["Key"].removeprefix(f"{key}/"): item["Size"] for item in versions if "lease" not in item["Key"]}
    assert len(kept) == sum("lease" not in item["Key"] for item in versions) and kept.keys() == expected.keys()
    assert kept["rank0.safetensors"] == len(expected["rank0.safetensors"])


def test_verify_is_refused_before_uploading_if_its_copy_would_stay(proxy, versioned, small, key):
    proxy.fault = lambda request: DENIED if request.method == "DELETE" and "versionId" in request.query else None
    result = run("export", "trtllm", small, f"s3://{versioned}/{key}", "--verify")
    assert result.code == 2 and "s3:DeleteObjectVersion" in result.err and not parts_sent(proxy)
    assert run("export", "trtllm", small, f"s3://{versioned}/{key}").code == 0
    assert run("verify", f"s3://{versioned}/{key}").code == 0


def test_work_is_kept_once_publishing_has_begun(store, proxy, small, key, expected):
    command = "export", "trtllm", small, f"s3://models/{key}", "--force"
    run(*command, "--tp", 2)
    proxy.fault = lambda request: DENIED if is_completion(request) else None
    failed = run(*command)
    assert failed.code == 1 and "kms:Decrypt" in failed.err and "same command finishes it" in failed.err
    proxy.fault = lambda request: DENIED if "uploadId" in request.query and request.method == "GET" else None
    assert run(*command).code == 2  # Nor does the refusal of a later job discard it.
    proxy.reset()
    assert run(*command).code == 0
    assert anywhere(store.files(key)) == expected and not parts_sent(proxy)


def test_a_dry_run_tidies_nothing(store, proxy, small, key):
    proxy.fault = lambda request: DENIED if request.method == "DELETE" else None
    weightcast.export(small, f"s3://models/{key}", "trtllm")
    proxy.reset()
    assert any("lease" in name for name in store.names(key))
    weightcast.export(small, f"s3://models/{key}", "trtllm", force=True, dry_run=True)
    assert {request.method for request in proxy.requests} <= {"GET", "HEAD"}


def test_an_export_with_a_subfolder_is_replaced_but_for_the_users_file(store, proxy, key, tmp_path):
    source = plain_llama(tmp_path / "source")
    (source / "docs").mkdir()
    (source / "docs" / "card.md").write_text("card")
    command = "export", "hf", source, f"s3://models/{key}", "--force"
    assert run(*command, "--include", "docs/*").code == run(*command, "--include", "docs/*", "--verify").code == 0
    assert store.read(f"{key}/docs/card.md") == b"card"
    store.put(f"{key}/docs/mine.md", b"mine")
    assert "docs/mine.md" in run(*command).err


def test_sha256_of_an_upload(store, proxy, large, key):
    report = weightcast.export(large, f"s3://models/{key}/model.pt", "opennmt", sha256=True)
    assert all(file.sha256 == hashlib.sha256(store.read(f"{key}/{file.name}")).hexdigest() for file in report.files)
