"""An export into a registry on loopback, against an export, `buildah build` and `buildah push`. It needs root."""

from __future__ import annotations

import shlex
import shutil
import sys
from pathlib import Path

from .harness import WEIGHTCAST, Bench, Run, is_installed, timed, warm


def run(bench: Bench) -> None:
    if not is_installed("docker-registry", shutil.which("docker-registry")):
        return
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    from support.registries import docker_registry

    source = bench.model
    bench.clear()
    warm(source)
    (bench.out / "registry").mkdir()
    with docker_registry(folder=bench.out / "registry") as host:
        ours = timed([WEIGHTCAST, "export", "hf", source, f"oci://{host}/ours:v1", "--dtype", "fp16"])
        figures = {"seconds": ours.seconds, "cpu_seconds": ours.cpu_seconds, "megabytes": ours.megabytes}
        if not bench.quick and is_installed("buildah", shutil.which("buildah")):
            theirs = _with_buildah(bench, host)
            figures |= {"buildah_seconds": theirs.seconds, "times_buildah": ours.seconds / theirs.seconds}
    bench.clear()
    bench.report("hf into a registry", "0.5x buildah, 256 MB", **figures)


def _with_buildah(bench: Bench, host: str) -> Run:
    (bench.out / "Containerfile").write_text("FROM scratch\nCOPY model /models\n")
    buildah = "buildah --root storage --runroot run --storage-driver vfs"
    steps = (
        shlex.join(map(str, bench.command("hf", bench.model, "--dtype", "fp16"))),
        "mkdir context && mv model Containerfile context",
        f"{buildah} build --isolation chroot --pull-never --tag theirs context",
        f"{buildah} push --tls-verify=false --disable-compression theirs docker://{host}/theirs:v1",
    )
    return timed(["sh", "-c", " && ".join(steps)], cwd=bench.out)
