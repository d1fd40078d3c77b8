"""Hub sources, through the real huggingface_hub, against a hub on loopback."""

import itertools
import json
import os
import pickle
import shutil

import pytest
from huggingface_hub import constants

import weightcast
from support.cli import run
from support.hub import OLD_NAME, REPO, SIGNATURE, Hub, Storage, rate_limited
from support.sources import files_of, payload
from weightcast.storage.resolve import locate

TOKEN = "hf_dummytoken"


@pytest.fixture
def hub(small, tmp_path, monkeypatch):
    with Storage() as storage, Hub(storage) as hub:
        hub.commit(files_of(small) | {"pytorch_model.bin": b"unwanted", "original/params.json": b"{}"})
        settings = {
            "ENDPOINT": hub.endpoint,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.endpoint + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(tmp_path / "cache"),
            "HF_TOKEN_PATH": str(tmp_path / "no-token"),
            "HF_HUB_OFFLINE": False,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.chdir(tmp_path)
        yield hub


@pytest.fixture(scope="module")
def expected(small, tmp_path_factory):
    folder = tmp_path_factory.mktemp("expected")
    weightcast.export(small, folder, "trtllm", tp=2)
    return payload(files_of(folder))


def export(out="out", *flags, source=REPO):
    result = run("export", "trtllm", source, out, "--tp", 2, *flags)
    assert result.code == 0, result.err
    return payload(files_of(out))


def cached(tmp_path):
    return {path.name for path in tmp_path.glob("cache/*/snapshots/*/*")}


def test_only_needed_files_are_downloaded_and_only_once(hub, expected, tmp_path):
    assert export() == expected
    assert "model.safetensors" in cached(tmp_path) and not cached(tmp_path) & {"pytorch_model.bin", "original"}
    hub.storage.reset()
    assert export("again") == export("streamed", "--stream") == expected
    assert not hub.storage.requests


@pytest.mark.parametrize("lists_sizes", [True, False])
def test_streaming_keeps_no_copy(hub, expected, tmp_path, lists_sizes):
    hub.lists_sizes = lists_sizes
    assert export("out", "--stream") == expected
    assert not (tmp_path / "cache").exists()


def test_inspecting_and_refusing_fetch_headers_only(hub):
    assert run("inspect", REPO).code == run("export", "trtllm", REPO, "out", "--dry-run").code == 0
    assert run("export", "trtllm", REPO, "out", "--tp", 3).code == 2
    assert 0 < sum(request.sent for request in hub.storage.requests) < 8000


def test_a_job_stays_on_the_commit_that_it_started_with(hub, small, expected):
    first, model = hub.branches["main"], weightcast.load(REPO, stream=True)
    hub.commit(files_of(small) | {"model.safetensors": b"another"})
    weightcast.export(model, "out", "trtllm", tp=2)
    assert payload(files_of("out")) == expected == export("pinned", source=f"{REPO}@{first}")
    assert f"hf://{REPO}@{first}".encode() in files_of("out")["weightcast.json"]


@pytest.mark.parametrize(
    ("source", "branch", "path"),
    [
        (f"{REPO}@refs/pr/1", "refs/pr/1", ""),
        (f"hf://{REPO}/original", "main", "/original"),
        (f"hf://{REPO}@refs/pr/1/config.json", "refs/pr/1", "/config.json"),
        (f"HUB/{REPO}/", "main", ""),
        (f"HUB/{REPO}/tree/refs%2Fpr%2F1", "refs/pr/1", ""),
        (f"HUB/{REPO}/resolve/main/model.safetensors?download=true", "main", "/model.safetensors"),
    ],
)
def test_ids_and_urls(hub, source, branch, path):
    hub.commit({"config.json": b"{}"}, "refs/pr/1")
    assert str(locate(source.replace("HUB", hub.endpoint))) == f"hf://{REPO}@{hub.branches[branch]}{path}"


def test_streaming_survives_faults_and_expiring_urls(hub, expected):
    faults = itertools.cycle(["truncate", None, "drop", None, "busy", None, None, "expire", None])

    def fault(request):
        hub.storage.generation += (chosen := next(faults)) == "expire"
        return chosen

    hub.storage.fault = fault
    assert export("out", "--stream", "--threads", 1) == expected


def test_a_server_that_ignores_ranges_is_noticed(hub):
    hub.storage.ranges = False
    assert "does not serve ranges" in run("inspect", REPO).err


def test_the_token_goes_to_the_hub_alone_and_no_secret_is_shown(hub):
    hub.token = TOKEN
    file = (locate(REPO, stream=True) / "model.safetensors").open()
    shipped = pickle.dumps(file)
    assert pickle.loads(shipped).read(0, 99) == file.read(0, 99)
    export("out", "--stream")
    assert not any(request.headers["Authorization"] for request in hub.storage.requests)
    hub.storage.fault = lambda request: "busy"
    failed = run("inspect", REPO, "--json")
    assert failed.code == 1 and "HTTP 503" in failed.err
    seen = shipped + pickle.dumps(file) + files_of("out")["weightcast.json"] + (failed.out + failed.err).encode()
    assert TOKEN.encode() not in seen and SIGNATURE.encode() not in seen


@pytest.mark.parametrize("flags", [[], ["--stream"]])
@pytest.mark.parametrize(
    ("source", "message"),
    [
        (REPO, "is gated. Accept its terms"),
        ("some-org/absent", "neither a local path nor a model"),
        (f"{REPO}@v9", "no branch, tag or commit 'v9'"),
        (f"hf://{REPO}/absent", "no file or folder absent"),
    ],
)
def test_each_refusal_has_its_message(hub, source, message, flags):
    hub.token = "another"
    result = run("export", "trtllm", source, "out", *flags)
    assert result.code == 2 and message in result.err and len(result.err.splitlines()) == 1


@pytest.mark.parametrize(("cause", "code"), [("HF_HUB_OFFLINE", 2), ("cannot be reached", 1)])
def test_offline_uses_the_cache_or_says_so(hub, expected, monkeypatch, cause, code):
    export()
    hub.fault = lambda request: "drop"
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", cause == "HF_HUB_OFFLINE")
    assert export("again") == expected
    result = run("inspect", "some-org/uncached")
    assert result.code == code and cause in result.err


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("models/lama", "Did you mean models/llama?"),
        ("models/other", "write hf://models/other"),
        ("absent/model.safetensors", "does not exist."),
        ("./absent/llama", "does not exist."),
        ("llama", "does not exist."),
        ("ftp://me:secret@127.0.0.1/model?signature=secret", "Cannot read from ftp://127.0.0.1. A source is"),
    ],
)
def test_a_mistyped_path_is_not_looked_for_on_the_hub(hub, tmp_path, source, message):
    (tmp_path / "models" / "llama").mkdir(parents=True)
    result = run("inspect", source)
    assert result.code == 2 and message in result.err and not hub.requests


def test_a_streamed_file_is_resolved_once_and_without_a_range(hub, expected):
    assert export("out", "--stream") == expected
    (resolved,) = (request for request in hub.requests if request.path.endswith(".safetensors"))
    assert "Range" not in resolved.headers and len(hub.storage.requests) > 2


@pytest.mark.parametrize("flags", [[], ["--stream"]])
def test_a_403_from_the_storage_is_not_blamed_on_the_token(hub, expected, tmp_path, flags):
    def refuse_weights(times):
        """The header is let through."""
        count = itertools.count()
        hub.storage.fault = lambda request: (
            (403, {}, b"")
            if not request.headers.get("Range", "").startswith(("bytes=0-", "bytes=8-")) and next(count) < times
            else None
        )

    refuse_weights(10**6)
    failed = run("export", "trtllm", REPO, "out", "--tp", 2, *flags)
    assert failed.code == 1 and "HTTP 403 from the hub's storage" in failed.err and "token" not in failed.err
    assert (tmp_path / ".out.weightcast-partial").is_dir()
    refuse_weights(3)
    assert export("out", *flags) == expected


@pytest.mark.parametrize("limited", ["/api/", "/resolve/"])
def test_a_rate_limit_is_waited_out_though_an_older_commit_is_cached(hub, small, waits, limited):
    export()
    newer = hub.commit(files_of(small) | {"chat_template.jinja": b"{{ messages }}"})
    replies = iter([rate_limited(55)])
    hub.fault = lambda request: next(replies, None) if limited in request.path else None
    assert export("again", "--stream")["chat_template.jinja"] == b"{{ messages }}"
    assert len(waits) == 1 and 55 <= waits[0] < 56
    assert json.loads(files_of("again")["weightcast.json"])["job"]["source"]["commit"] == newer


def test_falling_back_to_the_cache_is_a_warning(hub):
    export()
    hub.fault = lambda request: "busy"
    assert weightcast.export(REPO, "again", "onnx").warning_codes == ("hub-fallback",)
    assert "--allow hub-fallback" in run("export", "trtllm", REPO, "strict", "--strict").err
    assert not weightcast.export(f"{REPO}@{hub.branches['main']}", "pinned", "onnx").warnings


def test_an_uncached_file_is_not_an_absent_one(hub, small, tmp_path, monkeypatch):
    commit = hub.commit(files_of(small) | {"chat_template.jinja": b"{{ messages }}"})
    export()
    (folder,) = (tmp_path / "cache").glob("models--*")
    os.remove(folder / "snapshots" / commit / "chat_template.jinja")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    refused = run("export", "trtllm", REPO, "again")
    assert refused.code == 2 and "chat_template.jinja is not in the Hugging Face cache" in refused.err
    for listings in ("weightcast", "trees"):  # As another program leaves the cache.
        shutil.rmtree(folder / listings, ignore_errors=True)
    report = weightcast.export(REPO, "again", "onnx")
    assert report.warning_codes == ("hub-partial-cache",) and "chat_template.jinja" in report.warnings[0]


def test_a_gguf_file_names_its_repository_and_needs_no_card_offline(hub, small, monkeypatch):
    hub.commit(files_of(small) | {"README.md": b"---\nlicense: mit\n---\n"})
    export()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert weightcast.export(REPO, "offline.gguf", "gguf").warning_codes == ("card-unread",)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    card = weightcast.load(weightcast.export(REPO, "m.gguf", "gguf").output).card
    assert (card.name, card.base_models, card.licence) == (REPO.partition("/")[2], (REPO,), "mit")


def forget_listings(tmp_path):
    """Leave the cache as another program does."""
    for name in ("weightcast", "trees"):
        for folder in tmp_path.glob(f"cache/*/{name}"):
            shutil.rmtree(folder)


@pytest.mark.parametrize(("fault", "code"), [("busy", 1), ((401, {}, b""), 2)])
def test_an_outage_never_changes_an_export(hub, expected, tmp_path, monkeypatch, fault, code):
    export()
    forget_listings(tmp_path)
    hub.fault = lambda request: fault
    failed = run("export", "trtllm", REPO, "again")
    assert failed.code == code and "chat_template.jinja" in failed.err and not os.path.exists("again")
    assert "HF_HUB_OFFLINE=1" in failed.err
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert export("again") == expected


def test_a_cached_file_that_needs_no_other_is_used_in_an_outage(hub, small, tmp_path):
    weightcast.export(small, "m.gguf", "gguf")
    hub.commit({"m.gguf": (tmp_path / "m.gguf").read_bytes()})
    weightcast.export(f"hf://{REPO}/m.gguf", "first", "hf")
    forget_listings(tmp_path)
    hub.fault = lambda request: "busy"
    assert "hub-fallback" in weightcast.export(f"hf://{REPO}/m.gguf", "again", "hf").warning_codes


@pytest.mark.parametrize(("status", "code"), [(401, "RepoNotFound"), (404, "RepoNotFound"), (403, "GatedRepo")])
def test_a_cached_private_model_needs_no_token(hub, expected, tmp_path, status, code):
    export()
    hub.fault = lambda request: (status, {"X-Error-Code": code}, b"")
    assert export("again") == expected
    next(tmp_path.glob("cache/*/snapshots/*/model.safetensors")).unlink()
    refused = run("export", "trtllm", REPO, "third")
    assert refused.code == 2 and "HF_TOKEN" in refused.err
    hub.fault = lambda request: None
    assert export("third") == expected


@pytest.mark.parametrize("kind", ["dataset", "bucket", "space"])
def test_what_is_no_model_is_not_taken_for_one(hub, kind):
    for url in (f"hf://{kind}s/a/b", f"hf://{kind}s/a", f"{hub.endpoint}/{kind}s/a/b/tree/main"):
        assert f"names a {kind}" in run("inspect", url).err
    assert not hub.requests


@pytest.mark.parametrize("flags", [[], ["--stream"]])
def test_a_model_without_an_owner(hub, expected, flags):
    assert export("out", *flags, source=OLD_NAME) == expected
    assert weightcast.verify("out").steps["values"].status == "passed"


def test_a_token_that_expires_midway_keeps_the_work(hub, large, tmp_path):
    hub.commit(files_of(large))

    def expire(done, total):
        if done:
            hub.token, hub.storage.generation = "another", 1

    with pytest.raises(weightcast.InputError, match="gated"):
        weightcast.export(REPO, "out", "trtllm", stream=True, threads=1, progress=expire)
    hub.token, seen = None, []
    weightcast.export(REPO, "out", "trtllm", stream=True, progress=lambda done, total: seen.append(done))
    assert seen[0] > 0


def test_one_of_a_repository_s_gguf_files_is_chosen_and_read_by_ranges(hub, large, tmp_path):
    for quant in ("q8_0", "q4_0"):
        weightcast.export(large, tmp_path / "local" / f"{quant}.gguf", "gguf", quant=quant)
    files = payload(files_of(tmp_path / "local"))
    commit = hub.commit(files | {"config.json": b"{}"}) or hub.branches["main"]
    refusal = run("export", "hf", REPO, "out")
    assert refusal.code == 2 and "q4_0.gguf, q8_0.gguf" in refusal.err
    assert f"hf://{REPO}@{commit}/q4_0.gguf" in refusal.err
    assert run("inspect", f"hf://{REPO}/q8_0.gguf").code == 0
    assert sum(request.sent for request in hub.storage.requests) < len(files["q8_0.gguf"]) / 4
    assert export("out", "--stream", source=f"hf://{REPO}/q8_0.gguf") == export("local-out", source="local/q8_0.gguf")
    assert cached(tmp_path) <= {"config.json"}
