"""Jobs on S3 that die, stall or meet another."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import weightcast
from support.sources import anywhere, files_of, plain_llama
from support.store import BUCKET
from weightcast.jobs.destinations import s3_lease


def local(source, folder, target="trtllm", name="", **options):
    weightcast.export(source, f"{folder}{name}", target, **options)
    return anywhere(files_of(folder))


def visible(store, key):
    return anywhere({name: store.read(f"{key}/{name}") for name in store.names(key) if not name.startswith(".")})


def cut_off(proxy, changes, counts=lambda request: True):
    """Let so many requests through, and then none: to the store, that is a job killed at that moment."""
    seen, dead = itertools.count(1), threading.Event()

    def fault(request):
        if counts(request) and next(seen) > changes:
            dead.set()
        return "drop" if dead.is_set() else None

    proxy.fault = fault
    return dead


def is_part(request):
    return "partNumber" in request.query and "rank" in request.path


def interrupt(proxy, source, key):
    """Fail the third of four pieces, and let the job end in good order."""
    parts = itertools.count()
    proxy.fault = lambda request: "drop" if is_part(request) and next(parts) >= 4 else None
    with pytest.raises(weightcast.StorageError):
        weightcast.export(source, f"s3://models/{key}", "trtllm", tp=2, threads=1)
    proxy.reset()


@pytest.mark.parametrize(
    ("target", "name", "entry", "earlier", "options"),
    [
        ("trtllm", "", "config.json", {"tp": 2}, {"force": True}),
        ("yalm", "/model.yalm", "model.yalm", None, {"verify": True}),
    ],
)
def test_a_kill_at_any_step_leaves_old_new_or_absent(
    store, proxy, small, key, tmp_path, monkeypatch, target, name, entry, earlier, options
):
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    old = local(small, tmp_path / "old", target, name, **earlier) if earlier else {}
    new = local(small, tmp_path / "new", target, name)
    manifest = next(name for name in new if name.endswith("weightcast.json"))
    states = set()

    def is_step(request):
        """Each change to the entry file or the manifest, and each deletion. The other files fall in between."""
        name = request.path.rpartition("/")[2]
        watched = (
            name in (entry, manifest) and request.method not in ("GET", "HEAD") and "partNumber" not in request.query
        )
        return watched or (request.method == "DELETE" and not request.query)

    for moment in itertools.count():
        folder = f"{key}/{moment}"
        for file, data in old.items():
            store.put(f"{folder}/{file}", data)
        arguments = small, f"s3://models/{folder}{name}", target
        dead = cut_off(proxy, moment, is_step)
        try:
            weightcast.export(*arguments, **options)
        except weightcast.StorageError:
            assert dead.is_set()
        seen = visible(store, folder)
        states.add("old" if seen == old else "new" if seen == new else "between")
        assert entry not in seen or seen == old or seen | {manifest: new[manifest]} == new
        assert manifest not in seen or seen == new or seen[manifest] == old.get(manifest)
        proxy.reset()
        weightcast.export(*arguments, **options, skip_unchanged=True)
        assert anywhere(store.files(folder)) == new and not store.uploads(folder), moment
        if not dead.is_set():
            break
    assert states == {"old", "between", "new"}


def test_a_resumed_job_sends_only_what_is_missing(store, proxy, large, key, tmp_path):
    interrupt(proxy, large, key)
    assert not visible(store, key)
    weightcast.export(large, f"s3://models/{key}", "trtllm", tp=2)
    assert sorted(request.query["partNumber"] for request in proxy.requests if is_part(request)) == list("3344")
    assert anywhere(store.files(key)) == local(large, tmp_path, tp=2) and not store.uploads(key)


def test_receipts_are_saved_while_the_job_runs(store, proxy, large, key, monkeypatch):
    monkeypatch.setattr(s3_lease, "BEAT_SECONDS", 0.02)

    def die_once_saved(done, total):
        if done > 10 << 20:
            pause = threading.Event()
            assert any(pause.wait(0.05) or "receipts" in "".join(store.names(key)) for _ in range(200))
            cut_off(proxy, 0)

    with pytest.raises(weightcast.StorageError):
        weightcast.export(large, f"s3://models/{key}", "trtllm", tp=2, threads=1, progress=die_once_saved)
    proxy.reset()
    progress = []
    weightcast.export(large, f"s3://models/{key}", "trtllm", tp=2, progress=lambda done, total: progress.append(done))
    assert progress[0] > 0


@pytest.mark.parametrize("change", ["source", "aborted upload", "damaged part"])
def test_work_that_no_longer_holds_is_done_again(store, proxy, key, tmp_path, change):
    source = plain_llama(tmp_path / "source", hidden=512, layers=4)
    interrupt(proxy, source, key)
    upload = next(upload for upload in store.uploads(key) if "rank1" in upload["Key"])
    which = {"Bucket": BUCKET, "Key": upload["Key"], "UploadId": upload["UploadId"]}
    if change == "source":
        plain_llama(source, hidden=512, layers=4, seed=1)
    elif change == "aborted upload":
        store.client.abort_multipart_upload(**which)
    else:
        store.client.upload_part(**which, PartNumber=1, Body=bytes(5 << 20))
    weightcast.export(source, f"s3://models/{key}", "trtllm", tp=2)
    assert anywhere(store.files(key)) == local(source, tmp_path / "local", tp=2) and not store.uploads(key)


def test_a_second_job_is_refused_while_the_first_lives(store, proxy, small, key, tmp_path, monkeypatch):
    monkeypatch.setattr(s3_lease, "BEAT_SECONDS", 0.05)
    monkeypatch.setattr(s3_lease, "LAPSE_SECONDS", 30)
    refusals = []

    def second_job(done, total):
        if not done:
            with pytest.raises(weightcast.StorageError, match="Another job is writing") as refusal:
                weightcast.export(small, f"s3://models/{key}", "trtllm", tp=2, force=True)
            refusals.append(refusal)

    weightcast.export(small, f"s3://models/{key}", "trtllm", progress=second_job)
    assert refusals and anywhere(store.files(key)) == local(small, tmp_path)


@pytest.mark.parametrize("tp", [1, 2], ids=["same job", "another job"])
@pytest.mark.parametrize("stalls_at", ["start", "end"])
def test_a_stalled_job_cannot_harm_the_one_that_took_over(store, proxy, small, key, tmp_path, tp, stalls_at):
    def stall(done, total):
        if done == (total if stalls_at == "end" else 0):
            weightcast.export(small, f"s3://models/{key}", "trtllm", tp=tp)

    with pytest.raises(weightcast.StorageError, match=r"[Aa]nother job"):
        weightcast.export(small, f"s3://models/{key}", "trtllm", force=True, progress=stall)
    assert anywhere(store.files(key)) == local(small, tmp_path, tp=tp) and not store.uploads(key)


def test_of_jobs_that_start_together_one_wins(store, proxy, small, key, tmp_path, monkeypatch):
    monkeypatch.setattr(s3_lease, "LAPSE_SECONDS", 30)
    together, claims = threading.Barrier(3), itertools.count()

    def line_up(request):
        if request.method == "PUT" and next(claims) < 3:
            together.wait(30)

    proxy.fault = line_up
    with ThreadPoolExecutor(3) as pool:
        jobs = {tp: pool.submit(weightcast.export, small, f"s3://models/{key}", "trtllm", tp=tp) for tp in (1, 2, 4)}
    (winner,) = (tp for tp, job in jobs.items() if not job.exception())
    assert anywhere(store.files(key)) == local(small, tmp_path, tp=winner) and not store.uploads(key)
