"""Where exports are written to. A client is imported only for the kind of storage that is used."""

from __future__ import annotations

import os

from ...common.errors import InputError
from ...storage.resolve import OCI_SCHEMES, scheme_of
from .base import Destination
from .image_options import ImageOptions


def destination_for(
    out: str | os.PathLike[str], suffix: str | None, verify: bool = False, image: ImageOptions | None = None
) -> Destination:
    """`suffix` is that of a single file, or None for a folder. `verify` says that the staged output will be read."""
    if scheme_of(out) in OCI_SCHEMES:
        from .oci import OciDestination

        return OciDestination(os.fspath(out), suffix, image or ImageOptions())
    if image not in (None, ImageOptions()):
        raise InputError("--oci-format, --oci-base and --oci-platform go with an output like oci://HOST/NAME:TAG.")
    single_file = suffix is not None
    if not os.fspath(out) or "\0" in os.fspath(out):
        raise InputError(f"The output {os.fspath(out)!r} is no path. For the working directory, write a dot.")
    if single_file and os.path.basename(out) in ("", ".", ".."):
        raise InputError(f"{os.fspath(out)} is a folder, but this target writes a file: give its name.")
    if scheme_of(out) == "s3":
        from .s3 import S3Destination

        return S3Destination(os.fspath(out), single_file, verify)
    if scheme_of(out):
        raise InputError(
            f"Cannot write to a {scheme_of(out)}:// address. Give a local path, s3://BUCKET/KEY or oci://HOST/NAME:TAG."
        )
    from .local import LocalDestination

    return LocalDestination(os.path.expanduser(out), single_file)
