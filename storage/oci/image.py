"""An image's manifest, and the model's files in its layers."""

from __future__ import annotations

import io
import posixpath
import re
import tarfile
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from ...common import limits
from ...common.errors import InputError, UnsupportedError, damaged, listing
from ...tensors.stored import ByteSource, HeldFile, Stream
from ..ranged import RangedFile
from .reference import DIGEST
from .repository import Repository

FOLDER = "models"
"""Where a plain image has the model."""
FILE_PATH = "org.cncf.model.filepath"
BASE_LAYERS = "weightcast.base.layers"
"""The annotation that counts the layers of a base image, which hold no part of the model."""
_READ_WHOLE_BYTES = 4 << 20
_MOST_COMPRESSED_BYTES = 64 << 20
"""Of a compressed layer, and of the model's files in it. It has no ranges, so those are held in memory."""
_MOST_MEMBERS = 100_000


class Descriptor(msgspec.Struct, rename="camel", omit_defaults=True):
    media_type: str
    digest: str
    size: int
    annotations: dict[str, str] = {}
    platform: dict[str, Any] = {}

    def __post_init__(self) -> None:
        if not re.fullmatch(DIGEST, self.digest) or self.size < 0:
            raise ValueError("a blob has no SHA-256 digest, or no size")


class ImageManifest(msgspec.Struct, rename="camel"):
    """Or an index, which has `manifests` instead."""

    config: Descriptor | None = None
    layers: list[Descriptor] = []
    manifests: list[Descriptor] = []
    annotations: dict[str, str] = {}
    artifact_type: str | None = None


def find_image(repository: Repository, version: str, platform: str | None = None) -> tuple[ImageManifest, str] | None:
    """The manifest under a tag or digest, and that digest. From an index it is the platform's, or else the first."""
    found = repository.manifest(version)
    if found is None:
        return None
    try:
        manifest = msgspec.convert(found[0], ImageManifest)
    except msgspec.ValidationError as error:
        raise damaged(f"The manifest of {repository}", str(error)) from None
    if not manifest.manifests:
        return manifest, found[1]
    platforms = {
        f"{each.platform.get('os')}/{each.platform.get('architecture')}": each for each in manifest.manifests[::-1]
    }
    if platform and platform not in platforms:
        raise InputError(f"{repository} has no image for {platform}. Give --oci-platform one of {listing(platforms)}.")
    inner = find_image(repository, (platforms[platform] if platform else manifest.manifests[0]).digest)
    return inner and (inner[0], found[1])


class BlobFile(RangedFile):
    """A run of a blob's bytes."""

    def __init__(self, repository: Repository, blob: Descriptor, start: int, size: int, name: str) -> None:
        self.repository, self.blob, self.start = repository, blob, start
        self.name, self.size, self.identity = name, size, f"{size}:{blob.digest}"

    def read(self, offset: int, size: int) -> bytes:
        """A small blob that is read nearly whole is checked against its digest."""
        if offset == 0 and size >= self.size and self.blob.size - self.size < _READ_WHOLE_BYTES:
            return self.repository.blob(self.blob.digest, self.blob.size)[self.start : self.start + self.size]
        return super().read(offset, size)

    def fetch(self, start: int, stop: int) -> Iterator[bytes]:
        start, stop = self.start + start, self.start + stop
        wanted = {"Range": f"bytes={start}-{stop - 1}"}
        with self.repository.call("GET", f"blobs/{self.blob.digest}", wanted) as reply:
            self.check_range(reply.headers.get("Content-Range"), start, stop, self.blob.size)
            yield from reply.chunks


class _TarStream(Stream):
    """tarfile reads a header in one call and trusts its size, so this is where the limit applies."""

    def read(self, size: int = -1) -> bytes:
        limits.within(f"A header in {self.source.name}", size, _READ_WHOLE_BYTES)
        return super().read(max(size, 0)) or b""


class _Member(NamedTuple):
    path: str
    """Within the model's folder."""
    source: ByteSource | None
    """None if the layer deletes it."""


def files_of(repository: Repository, manifest: ImageManifest, where: str) -> dict[str, ByteSource]:
    """By their paths within the model's folder. `where` names the image in messages."""
    of_base = manifest.annotations.get(BASE_LAYERS, "")
    is_artifact = not manifest.config or not re.search(r"(oci|container)\.image\.", manifest.config.media_type)
    files: dict[str, ByteSource] = {}
    for layer in manifest.layers[int(of_base) if of_base.isdecimal() else 0 :]:
        members = list(_members(repository, layer, "" if is_artifact else f"{FOLDER}/", where))
        for path in (each.path for each in members if each.source is None):
            files = {name: file for name, file in files.items() if not f"{name}/".startswith(path and f"{path}/")}
        files |= {path: source for path, source in members if source}
    return files


def _members(repository: Repository, layer: Descriptor, folder: str, where: str) -> Iterator[_Member]:
    kind, described = layer.media_type, f"The layer {layer.digest[:19]} of {where}"
    if "tar" not in re.split(r"[.+]", kind):
        if name := layer.annotations.get(FILE_PATH) or layer.annotations.get("org.opencontainers.image.title"):
            path = _checked(name, described)
            yield _Member(path, BlobFile(repository, layer, 0, layer.size, f"{where}/{path}"))
        return
    is_compressed = not kind.endswith("tar")
    if is_compressed and (not kind.endswith("gzip") or layer.size > _MOST_COMPRESSED_BYTES):
        raise _compressed(described, kind)
    is_held, held = is_compressed or layer.size <= _READ_WHOLE_BYTES, 0
    if is_held:
        file: Any = io.BytesIO(repository.blob(layer.digest, layer.size))
    else:
        file = _TarStream(BlobFile(repository, layer, 0, layer.size, described))
    try:
        archive = tarfile.open(fileobj=file, mode="r:gz" if is_compressed else "r:")  # noqa: SIM115
        for number, entry in enumerate(archive):
            limits.within(f"The number of files in {where}", number, _MOST_MEMBERS)
            path = _checked(entry.name.lstrip("/"), described)
            if entry.isdir() or not path.startswith(folder):
                continue
            path = path.removeprefix(folder)
            parent, name = posixpath.split(path)
            if name.startswith(".wh."):  # A whiteout deletes one name, or all that lower layers have in a folder.
                yield _Member(parent if name == ".wh..wh..opq" else posixpath.join(parent, name[4:]), None)
            elif not entry.isreg() or entry.issparse():
                raise InputError(f"{described} has {path!r} as a link or a special file. Put the file itself there.")
            elif not is_held:
                yield _Member(path, BlobFile(repository, layer, entry.offset_data, entry.size, f"{where}/{path}"))
            elif (held := held + entry.size) > _MOST_COMPRESSED_BYTES:
                raise _compressed(described, kind)
            elif content := archive.extractfile(entry):
                data = content.read()
                yield _Member(path, HeldFile(data, f"{where}/{path}", f"{len(data)}:{layer.digest}"))
    except (tarfile.TarError, EOFError, OSError, zlib.error) as error:
        raise damaged(described, str(error)) from None


def _compressed(described: str, kind: str) -> UnsupportedError:
    return UnsupportedError(
        f"{described} is compressed ({kind}), so it cannot be read by ranges. Unpack the image with "
        "`crane export IMAGE - | tar -x`, and give the model's folder."
    )


def _checked(name: str, described: str) -> str:
    if name.startswith("/") or ".." in re.split(r"[/\\]", name) or "\0" in name:
        raise InputError(
            f"{described} has the path {name!r:.200}, which leads out of the image. Do not use this image."
        )
    return posixpath.normpath(name)
