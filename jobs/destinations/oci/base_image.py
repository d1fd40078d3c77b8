"""The image that a model's layers are put on, such as the busybox that a KServe modelcar needs."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import msgspec

from ....common.errors import InputError
from ....storage.oci.http import MOST_JSON_BYTES
from ....storage.oci.image import BASE_LAYERS, Descriptor, find_image
from ....storage.oci.reference import parse_reference
from ....storage.oci.repository import Repository, parsed
from .layers import FORMS, Stack

_DOCKERS_LAYER = "application/vnd.docker.image.rootfs.diff.tar"


class BaseImage:
    def __init__(self, address: str, platform: str) -> None:
        reference, _ = parse_reference(address if "://" in address else f"oci://{address}")
        self._repository = Repository(reference)
        found = find_image(self._repository, reference.digest or reference.tag or "latest", platform)
        if found is None or found[0].config is None:
            raise InputError(f"There is no image at {reference}. Correct --oci-base.")
        (manifest, digest), described = found, found[0].config
        config = parsed(
            self._repository.blob(described.digest, min(described.size, MOST_JSON_BYTES)), "A base's config"
        )
        diff_ids = config["rootfs"].get("diff_ids") if isinstance(config.get("rootfs"), dict) else None
        if not isinstance(diff_ids, list) or len(diff_ids) != len(manifest.layers):
            raise InputError(f"{reference} is no container image. Correct --oci-base.")
        system, _, architecture = platform.partition("/")
        config |= {"os": config.get("os") or system, "architecture": config.get("architecture") or architecture}
        if (actual := f"{config['os']}/{config['architecture']}") != platform:
            raise InputError(f"{reference} is for {actual}. Add --oci-platform {actual}, or take another base.")
        self.stack = Stack(FORMS["image"], tuple(map(_in_oci_terms, manifest.layers)), config)
        self.annotations = {
            "org.opencontainers.image.base.name": reference.for_tools,
            "org.opencontainers.image.base.digest": digest,
            BASE_LAYERS: str(len(manifest.layers)),
        }

    def copy_to(self, target: Repository) -> None:
        def copy(layer: Descriptor) -> None:
            with self._repository.call("GET", f"blobs/{layer.digest}") as reply:
                target.upload(layer.digest, layer.size, _Sized(reply.chunks, layer.size))

        for layer in self.stack.layers:
            if not target.has_blob(layer.digest) and not target.mount(layer.digest, self._repository):
                target.retrying(partial(copy, layer))


class _Sized:
    """requests sends a body of unknown length in chunks, whatever the headers say."""

    def __init__(self, chunks: Iterator[bytes], size: int) -> None:
        self._chunks, self._size = chunks, size

    def __len__(self) -> int:
        return self._size

    def __iter__(self) -> Iterator[bytes]:
        return self._chunks


def _in_oci_terms(layer: Descriptor) -> Descriptor:
    kind = layer.media_type.replace(_DOCKERS_LAYER, "application/vnd.oci.image.layer.v1.tar").replace("tar.", "tar+")
    return msgspec.structs.replace(layer, media_type=kind)
