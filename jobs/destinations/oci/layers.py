"""How an export's files lie in an image: as tar layers under /models, or as the raw layers of a CNCF ModelPack."""

from __future__ import annotations

import json
import posixpath
import re
import tarfile
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from ....runtime_formats.manifest import Manifest
from ....storage.oci.image import FILE_PATH, FOLDER, Descriptor
from ....storage.oci.repository import MANIFEST, digest_of

_TAR_LAYER = "application/vnd.oci.image.layer.v1.tar"
_TAR_END = bytes(2 * tarfile.BLOCKSIZE)
_KINDS = {
    "weight": r".*\.(safetensors|gguf|yalm|pt|bin|npy|onnx|onnx[._]data)",
    "doc": r"(.*/)?((licen[cs]e|notice|copying|use_policy|terms).*|.*\.md)",
    "code": r".*\.py",
    "weight.config": r".*",
}


class PlainImage:
    """Image volumes and KServe mount it. All times and owners are 0, so equal files give equal layers."""

    config_type = "application/vnd.oci.image.config.v1+json"
    artifact_type: str | None = None
    most_layers = 120
    """Container runtimes stop at about 127."""

    def empty_config(self, platform: str) -> dict[str, Any]:
        system, _, architecture = platform.partition("/")
        return {"architecture": architecture, "os": system, "config": {}, "rootfs": {"type": "layers", "diff_ids": []}}

    def diff_ids(self, config: dict[str, Any]) -> list[str]:
        found: list[str] = config["rootfs"]["diff_ids"]
        return found

    def wrapping(self, name: str, size: int) -> tuple[bytes, bytes]:
        """What comes before and after a file in a layer of its own."""
        return _tar_headers(name, size), bytes(-size % tarfile.BLOCKSIZE) + _TAR_END

    def descriptor(self, name: str, digest: str, size: int) -> Descriptor:
        return Descriptor(_TAR_LAYER, digest, size)

    def small_layers(self, files: Mapping[str, bytes]) -> dict[str, bytes]:
        """By the name of a file in each."""
        members = (
            _tar_headers(name, len(data)) + data + bytes(-len(data) % tarfile.BLOCKSIZE) for name, data in files.items()
        )
        return {next(iter(files)): b"".join([*members, _TAR_END])} if files else {}


def _tar_headers(name: str, size: int) -> bytes:
    """Those of a file and of the folders above it, which anyone may read."""
    entry = tarfile.TarInfo(f"{FOLDER}/{name}")
    entry.size, entry.mode = size, 0o644
    headers = [entry.tobuf(tarfile.PAX_FORMAT)]
    while folder := posixpath.dirname(entry.name):
        entry = tarfile.TarInfo(folder)
        entry.type, entry.mode = tarfile.DIRTYPE, 0o755
        headers.append(entry.tobuf(tarfile.PAX_FORMAT))
    return b"".join(reversed(headers))


class ModelPack(PlainImage):
    config_type = "application/vnd.cncf.model.config.v1+json"
    artifact_type = "application/vnd.cncf.model.manifest.v1+json"
    most_layers = 10_000
    """A manifest of 4 MB has room for these."""

    def empty_config(self, platform: str) -> dict[str, Any]:
        return {"descriptor": {}, "config": {}, "modelfs": {"type": "layers", "diffIds": []}}

    def diff_ids(self, config: dict[str, Any]) -> list[str]:
        found: list[str] = config["modelfs"]["diffIds"]
        return found

    def wrapping(self, name: str, size: int) -> tuple[bytes, bytes]:
        return b"", b""

    def descriptor(self, name: str, digest: str, size: int) -> Descriptor:
        kind = next(kind for kind, pattern in _KINDS.items() if re.fullmatch(pattern, name.lower(), re.DOTALL))
        paths = {FILE_PATH: name, "org.opencontainers.image.title": name}
        return Descriptor(f"application/vnd.cncf.model.{kind}.v1.raw", digest, size, paths)

    def small_layers(self, files: Mapping[str, bytes]) -> dict[str, bytes]:
        return dict(files)


FORMS = {"image": PlainImage(), "modelpack": ModelPack()}


@dataclass(frozen=True)
class Stack:
    """Layers, and the config that lists them."""

    form: PlainImage
    layers: tuple[Descriptor, ...]
    config: dict[str, Any]

    def keeping(self, count: int, *added: Descriptor) -> Stack:
        """The first `count` layers, and uncompressed ones on top."""
        config, dropped = json.loads(json.dumps(self.config)), len(self.layers) - count
        self.form.diff_ids(config)[count:] = [layer.digest for layer in added]
        if history := config.get("history"):  # A base image has an entry for each layer, so ours need one too.
            history[len(history) - dropped :] = [{"created_by": "weightcast export"}] * len(added)
        return Stack(self.form, (*self.layers[:count], *added), config)

    def documents(self, manifest: Manifest, annotations: Mapping[str, str]) -> tuple[bytes, bytes]:
        """The image's config and manifest."""
        config = _json(self.config | (_model_facts(manifest) if self.form.artifact_type else {}))
        described = {
            "schemaVersion": 2,
            "mediaType": MANIFEST,
            **({"artifactType": self.form.artifact_type} if self.form.artifact_type else {}),
            "config": Descriptor(self.form.config_type, digest_of(config), len(config)),
            "layers": self.layers,
            "annotations": {**_provenance(manifest), **annotations},
        }
        return config, _json(described)


def _json(value: object) -> bytes:
    return msgspec.json.encode(value, order="sorted")


def _model_facts(manifest: Manifest) -> dict[str, Any]:
    names, options = [file.name for file in manifest.files], manifest.job.options
    weights = [name.rpartition(".")[2] for name in names if re.fullmatch(_KINDS["weight"], name)]
    facts = {"format": weights[0] if weights else None, "precision": options.get("dtype")}
    if options.get("quant") not in ("keep", "none"):
        facts["quantization"] = options.get("quant")
    return {"config": {key: value for key, value in facts.items() if value}}


def _provenance(manifest: Manifest) -> dict[str, str]:
    """The annotations that say what the export was made from, and what it was measured to lose."""
    job = manifest.job
    facts = {
        "version": manifest.tool_version,
        "target": job.target,
        "source": job.source.path,
        "source.identity": job.source.identity,
        "source.commit": job.source.commit,
        "lora": ", ".join(each.path for each in (job.lora, *job.more_loras) if each and each.path),
        "quant": job.options.get("quant"),
        **(manifest.verification.figures if manifest.verification else {}),
    }
    annotations = {f"weightcast.{key}": str(value) for key, value in facts.items() if value not in (None, "")}
    for key, value in manifest.labels.items():
        annotations[key if key.startswith("org.opencontainers.") else f"weightcast.label.{key}"] = value
    return annotations
