"""Writing an output to a container registry. Blobs show under no name until the tag is moved, which comes last."""

from __future__ import annotations

import math
import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial

import msgspec

from ....common.errors import InputError, UnsupportedError, WeightcastError
from ....runtime_formats.manifest import Manifest, manifest_name
from ....runtime_formats.plan import Plan
from ....storage.location import Location
from ....storage.oci.image import FOLDER, Descriptor
from ....storage.oci.location import Image, OciLocation
from ....storage.oci.reference import parse_reference
from ....storage.oci.repository import Repository, digest_of, parsed
from ....storage.ranged import Interrupted
from ...pieces import Piece, Receipt, Schedule, Sink, cut
from ..base import Destination, Patch
from ..image_options import ImageOptions
from ..overwrite import overlaps_source
from .base_image import BaseImage
from .layers import FORMS, Stack
from .sinks import Layer, Sending, Survey, Upload

LARGE_BYTES = 1 << 20
"""A larger file gets a layer of its own."""
LAYER_LIMITS = {
    r"ghcr\.io": 10 * 10**9,
    r"public\.ecr\.aws": 10_000 << 20,
    r"\d+\.dkr[.-]ecr[.-].*": 52_000 << 20,
}
"""By host, the largest layer that a registry documents."""
_FORM = "weightcast.image"
"""The annotation with the options that shape the image, by which `apply` sees that they have changed."""


class OciDestination(Destination):
    """A blob goes up in order, so it cannot be patched, or written by several machines."""

    can_patch = False
    is_ordered = True

    def __init__(self, address: str, suffix: str | None, options: ImageOptions) -> None:
        self._reference, path = parse_reference(address)
        if self._reference.digest or not self._reference.tag:
            example = self._reference._replace(tag="TAG", digest=None)
            raise InputError(f"An export needs a tag, and makes its own digest. Write {example}.")
        if "/" in path or path in (".", "..") or (path and suffix is None):
            raise InputError(f"An image has the export directly in /{FOLDER}. Write {self._reference}.")
        self.single_file = suffix is not None
        self._path = path or (f"model{suffix}" if suffix else "")
        self.name = self._path or self._reference.name.rpartition("/")[2]
        self._options, self._form = options, FORMS[options.format or "image"]
        self._platform = options.platform or "linux/amd64"
        self._repository = Repository(self._reference, pushes=True)
        self._current = Image(self._repository, self._reference)
        self._uploads: dict[str, Upload] = {}
        self._staged: str | None = None

    def __str__(self) -> str:
        return str(self.location())

    @property
    def digest(self) -> str | None:
        return self._current.found and self._current.found[1]

    def usage(self, plan: Plan) -> Sequence[str]:
        """Consumers read local files, so the first command fetches them."""
        if self.digest is None:
            return []
        image = shlex.quote(self._reference.pinned(self.digest).for_tools)
        is_http = self._repository.scheme == "http"
        if self._form.artifact_type:
            fetch = f"oras pull {'--plain-http ' * is_http}{image} --output {FOLDER}"
        else:
            fetch = f"crane export {'--insecure ' * is_http}{image} - | tar -x {FOLDER}"
        return [fetch, *plan.usage(f"./{FOLDER}/{self._path}".rstrip("/"))]

    def location(self) -> Location:
        return OciLocation(self._current, self._path)

    def recover(self) -> None:
        """A killed job leaves only blobs that no tag leads to."""

    def earlier(self) -> Manifest | None:
        found = self._current.found
        if found is None or not self._annotations.items() <= found[0].annotations.items():
            return None
        return super().earlier()

    def holds_whole_export(self) -> bool:
        return self._current.found is not None and _FORM in self._current.found[0].annotations

    @cached_property
    def _base(self) -> BaseImage | None:
        return BaseImage(self._options.base, self._platform) if self._options.base else None

    @property
    def _annotations(self) -> dict[str, str]:
        form = "modelpack" if self._form.artifact_type else f"{self._platform}{' on a base' if self._base else ''}"
        return {_FORM: form, **(self._base.annotations if self._base else {})}

    def check(self, plan: Plan, force: bool, sources: Collection[str]) -> None:
        self._force = force
        large = (file for file in plan.files if file.size > LARGE_BYTES)
        self._layers = [Layer(file, *self._form.wrapping(file.name, file.size)) for file in large]
        self._refuse_beyond_limits()
        if self.digest and any(source.startswith(str(self._reference.pinned(self.digest))) for source in sources):
            raise overlaps_source(self._reference, "is")
        self._refuse_existing(self._current)

    def _refuse_beyond_limits(self) -> None:
        host, sizes = self._reference.host, [layer.size for layer in self._layers]
        limit = next((size for pattern, size in LAYER_LIMITS.items() if re.fullmatch(pattern, host)), math.inf)
        if max(sizes, default=0) > limit:
            largest = max(self._layers, key=lambda layer: layer.size).file
            raise UnsupportedError(
                f"{largest.name} has {largest.size:,} bytes, and {host} takes layers of up to {limit:,}. With hf or "
                f"gguf, add --max-shard-size {int(limit * 0.95) // 10**6}MB. Otherwise quantise, or use more ranks."
            )
        room = self._form.most_layers - 2 - (len(self._base.stack.layers) if self._base else 0)
        if len(sizes) > room:
            raise UnsupportedError(
                f"This export has {len(sizes)} large files, and container runtimes mount no more than {room}. Add "
                f"--max-shard-size {math.ceil(sum(sizes) * 1.25 / max(room, 1) / 10**6)}MB, or --oci-format modelpack."
            )

    def _refuse_existing(self, image: Image) -> None:
        if not self._force and image.found:
            raise InputError(f"{self._reference} already exists. Add --force to move the tag, or choose another.")

    def survey(self, plan: Plan, pieces: Sequence[Piece], schedule: Schedule) -> None:
        """Make every byte once without sending it, since a registry is asked for a blob by its digest."""
        self._schedule, files = schedule, {file.name: file for file in plan.files}
        self._repository.put_blob(b"{}")  # So that a missing right to push shows at once.
        for layer in self._layers:
            layer.file = files.pop(layer.file.name)  # It may have got its late bytes since.
        survey = Survey(self._layers, files.values())
        self._receipts = dict(schedule(dict(enumerate(pieces)), survey))
        self._small = {name: bytes(data) for name, data in survey.small.items()}

    def begin(self, plan: Plan, pieces: Sequence[Piece], key: str | None) -> tuple[Sink, dict[int, Receipt]]:
        by_digest = {layer.digest: layer for layer in self._layers}
        missing = (layer for digest, layer in by_digest.items() if not self._repository.has_blob(digest))
        self._uploads = {layer.file.name: Upload(self._repository, layer) for layer in missing}
        done = (at for at, piece in enumerate(pieces) if not any(file.name in self._uploads for file in piece.files))
        return Sending(self._uploads), {index: self._receipts[index] for index in done}

    def record(self, index: int, receipt: Receipt) -> None:
        """The registry's blobs are the record."""

    def complete(self, receipts: Mapping[int, Receipt], patches: Sequence[Patch], manifest: bytes) -> None:
        for layer in (layer for layer in self._layers if layer.file.name in self._uploads):
            try:
                self._uploads[layer.file.name].finish()
            except Interrupted:
                self._repository.retrying(partial(self._send_again, layer))
        if self._base:
            self._base.copy_to(self._repository)
        stack = self._base.stack if self._base else Stack(self._form, (), self._form.empty_config(self._platform))
        large = (self._form.descriptor(layer.file.name, layer.digest, layer.size) for layer in self._layers)
        self._stack = stack.keeping(len(stack.layers), *large, *self._put_small(self._small))
        self._manifest = manifest

    def _send_again(self, layer: Layer) -> None:
        if self._repository.has_blob(layer.digest):  # Only the answer was lost.
            return
        upload = self._uploads[layer.file.name] = Upload(self._repository, layer)
        for _ in self._schedule(dict(enumerate(cut([layer.file]))), Sending({layer.file.name: upload})):
            if upload.error:
                break
        upload.finish()

    def _put_small(self, files: Mapping[str, bytes]) -> list[Descriptor]:
        layers = self._form.small_layers(files)
        for data in layers.values():
            self._repository.put_blob(data)
        return [self._form.descriptor(name, digest_of(data), len(data)) for name, data in layers.items()]

    def _put_image(self, tag: str | None) -> Image:
        """The export's manifest is the last layer. Without a tag, the image is marked, so no other has its digest."""
        last = self._put_small({manifest_name(self.name, self.single_file): self._manifest})
        stack = self._stack.keeping(len(self._stack.layers), *last)
        annotations = self._annotations | ({} if tag else {"weightcast.staged": "true"})
        config, described = stack.documents(msgspec.json.decode(self._manifest, type=Manifest), annotations)
        self._repository.put_blob(config)
        self._repository.put_manifest(tag or digest_of(described), described)
        return Image(self._repository, self._reference._replace(digest=digest_of(described)))

    def staged(self) -> Location:
        """Some registries serve a blob only once an image names it, so one is put there by its digest alone."""
        image = self._put_image(tag=None)
        self._staged = image.reference.digest
        return OciLocation(image, self._path)

    def amend(self, manifest: bytes) -> None:
        self._manifest = manifest

    def restate(self, manifest: bytes) -> None:
        assert self._current.found
        described = self._current.found[0]
        assert described.config
        config = parsed(self._repository.blob(described.config.digest, described.config.size), "The image's config")
        self._stack = Stack(self._form, tuple(described.layers), config).keeping(len(described.layers) - 1)
        self._manifest, self._force = manifest, True
        self.publish()

    def publish(self) -> None:
        self._refuse_existing(Image(self._repository, self._reference))  # Another job may have taken the tag meanwhile.
        self._current.found = self._put_image(self._reference.tag).found
        vars(self._current).pop("files", None)

    def close(self, keep: bool) -> None:
        for upload in self._uploads.values():
            upload.cancel()
        if self._staged:  # Many registries delete nothing. Their own clean-up then takes the untagged image.
            with suppress(WeightcastError, Interrupted), self._repository.call("DELETE", f"manifests/{self._staged}"):
                pass
