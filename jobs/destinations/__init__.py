"""Where exports are written to. A client is imported only for the kind of storage that is used."""

from __future__ import annotations

import os

from ...common.errors import InputError
from ...storage.resolve import scheme_of
from .base import Destination


def destination_for(out: str | os.PathLike[str], single_file: bool, verify: bool = False) -> Destination:
    """`verify` says that the staged output will be read before it is published."""
    if not os.fspath(out) or "\0" in os.fspath(out):
        raise InputError(f"The output {os.fspath(out)!r} is no path. For the working directory, write a dot.")
    if single_file and os.path.basename(out) in ("", ".", ".."):
        raise InputError(f"{os.fspath(out)} is a folder, but this target writes a file: give its name.")
    if scheme_of(out) == "s3":
        from .s3 import S3Destination

        return S3Destination(os.fspath(out), single_file, verify)
    if scheme_of(out):
        raise InputError(f"Cannot write to a {scheme_of(out)}:// address. Give a local path or s3://BUCKET/KEY.")
    from .local import LocalDestination

    return LocalDestination(os.path.expanduser(out), single_file)
