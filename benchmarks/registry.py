"""An export into a registry on loopback, against an export, `buildah build` and `buildah push`. It needs root."""

from __future__ import annotations

import shlex
import shutil
import sys
from pathlib import Path

from .harness import WEIGHTCAST, Bench, is_installed, timed, warm


def run(bench: Bench) -> None:
    if not all(is_installed(program, shutil.which(program)) for program in ("buildah", "docker-registry")):
        return
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    from support.registries import docker_registry

    source = bench.model
    bench.clear()
    warm(source)
    (bench.out / "Containerfile").write_text("FROM scratch\nCOPY model /models\n")
    (bench.out / "registry").mkdir()
    with docker_registry(folder=bench.out / "registry") as host:
        ours = timed([WEIGHTCAST, "export", "hf", source, f"oci://{host}/ours:v1", "--dtype", "fp16"])
        buildah = "buildah --root storage --runroot run --storage-driver vfs"
        steps = (
            shlex.join(map(str, bench.command("hf", source, "--dtype", "fp16"))),
            "mkdir context && mv model Containerfile context",
            f"{buildah} build --isolation chroot --pull-never --tag theirs context",
            f"{buildah} push --tls-verify=false --disable-compression theirs docker://{host}/theirs:v1",
        )
        theirs = timed(["sh", "-c", " && ".join(steps)], cwd=bench.out)
    bench.clear()
    figures = {"seconds": ours.seconds, "buildah_seconds": theirs.seconds, "megabytes": ours.megabytes}
    bench.report("hf into a registry", "0.5x buildah, 256 MB", times_buildah=ours.seconds / theirs.seconds, **figures)
