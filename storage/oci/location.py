"""The model's folder in an image, or a file in it."""

from __future__ import annotations

import posixpath
from functools import cached_property

from ...common.errors import InputError
from ...tensors.stored import ByteSource
from ..location import Location
from .image import FOLDER, ImageManifest, files_of, find_image
from .reference import Reference, parse_reference
from .repository import Repository

_MANIFEST_OF_A_FILE = ".weightcast.json"


class Image:
    """Its tag is resolved once, when it is first needed, so a job sees one version of it."""

    def __init__(self, repository: Repository, reference: Reference) -> None:
        self.repository, self.reference = repository, reference

    @cached_property
    def found(self) -> tuple[ImageManifest, str] | None:
        """Its manifest and digest, if it exists."""
        return find_image(self.repository, self.reference.digest or self.reference.tag or "latest")

    @cached_property
    def files(self) -> dict[str, ByteSource]:
        return files_of(self.repository, self.found[0], str(self.reference)) if self.found else {}


class OciLocation(Location):
    def __init__(self, image: Image, path: str = "", opened: dict[str, str] | None = None) -> None:
        super().__init__(opened)
        self.image, self.path = image, path

    def __str__(self) -> str:
        return f"{self.image.reference}/{self.path}".rstrip("/")

    @property
    def name(self) -> str:
        return posixpath.basename(self.path or self.image.reference.name)

    @property
    def parent(self) -> Location:
        return OciLocation(self.image, posixpath.dirname(self.path), self.opened)

    def is_file(self) -> bool:
        return self.path in self.image.files

    def is_dir(self) -> bool:
        return bool(self.names())

    def names(self) -> list[str]:
        prefix = self.path and f"{self.path}/"
        return sorted({path[len(prefix) :].partition("/")[0] for path in self.image.files if path.startswith(prefix)})

    def _child(self, name: str) -> Location:
        return OciLocation(self.image, posixpath.normpath(posixpath.join(self.path, name)), self.opened)

    def _open(self) -> ByteSource:
        if not self.is_file():
            raise InputError(f"{self} is missing. Push the image again.")
        return self.image.files[self.path]


def locate_oci(address: str) -> Location:
    """It is pinned to the digest that its tag has now. An image of a single-file export stands for that file."""
    reference, path = parse_reference(address)
    repository = Repository(reference)
    found = Image(repository, reference).found
    if found is None:
        raise InputError(f"There is no image at {reference}. Check its name and its tag.")
    image = Image(repository, reference.pinned(found[1]))
    image.found = found
    location = OciLocation(image, path)
    if not location.is_file() and not location.is_dir():
        raise InputError(f"{reference} has nothing at /{posixpath.join(FOLDER, path)}. Check that it holds a model.")
    entries = [
        name.removesuffix(_MANIFEST_OF_A_FILE) for name in location.names() if name.endswith(_MANIFEST_OF_A_FILE)
    ]
    return location / entries[0] if len(entries) == 1 else location
