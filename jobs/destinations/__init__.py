"""Where exports are written to. A client is imported only for the kind of storage that is used."""

from __future__ import annotations

import os

from ...common.errors import InputError
from ...storage.resolve import scheme_of
from .base import Destination


def destination_for(out: str | os.PathLike[str], single_file: bool, verify: bool = False) -> Destination:
    """`verify` says that the staged output will be read before it is published."""
    if scheme_of(out) == "s3":
        from .s3 import S3Destination

        return S3Destination(os.fspath(out), single_file, verify)
    if scheme_of(out):
        raise InputError(f"Cannot write to a {scheme_of(out)}:// address. Give a local path or s3://BUCKET/KEY.")
    from .local import LocalDestination

    return LocalDestination(os.path.expanduser(out), single_file)
