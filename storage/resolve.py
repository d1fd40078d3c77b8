"""From what a user typed to the storage that it names. Clients are imported only for the kind that is used."""

from __future__ import annotations

import difflib
import os
import re
from pathlib import Path
from urllib.parse import unquote, urlsplit

from ..common.errors import InputError
from .local import LocalLocation
from .location import Location

OCI_SCHEMES = ("oci", "oci+http")
_URL = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://")
_REPO = r"(?P<repo>\w[\w.-]*(/\w[\w.-]*)?)"
_HUB_ID = re.compile(rf"{_REPO}(@(?P<revision>\S+))?", re.ASCII)
_WITHOUT_OWNER = ("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl", "distilgpt2", "openai-gpt")
"""The decoders that are older than the hub's owners. Any other single word is a path."""
_HUB_URI = re.compile(rf"(models/)?{_REPO}(@(?P<revision>refs/\w+/[^/]+|[^/]+))?(/(?P<path>.*))?", re.ASCII)
_HUB_PAGE = re.compile(rf"{_REPO}(/(tree|blob|resolve|commit)/(?P<revision>[^/]+)(/(?P<path>.*))?)?", re.ASCII)
_NO_MODEL = re.compile(r"(dataset|space|bucket|kernel|collection)s/")
_HUB_HOSTS = ("huggingface.co", "www.huggingface.co", "hf.co")
_FILE_ENDINGS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".json", ".yalm", ".onnx", ".model", ".npy", ".gguf")


def scheme_of(place: str | os.PathLike[str]) -> str:
    """Empty for a path and for a hub id."""
    match = _URL.match(os.fspath(place))
    return match[1].lower() if match else ""


def is_hub_id(source: str, base: Path = Path()) -> bool:
    """`a/b` is a path if the folder `a` exists: a mistyped path must not fetch a stranger's model."""
    match = _HUB_ID.fullmatch(source)
    if not match or os.path.lexists(base / source):
        return False
    if "/" not in match["repo"]:
        return match["repo"] in _WITHOUT_OWNER
    return bool(match["revision"]) or not (source.endswith(_FILE_ENDINGS) or os.path.isdir((base / source).parent))


def locate(source: str | os.PathLike[str], stream: bool = False) -> Location:
    """An existing file or folder. With `stream`, hub files that are not in the cache are read by range."""
    text = os.fspath(source)
    if scheme_of(text) == "s3":
        from .s3 import locate_s3

        return locate_s3(text)
    if scheme_of(text) in OCI_SCHEMES:
        from .oci.location import locate_oci

        return locate_oci(text)
    if scheme_of(text):
        return _on_hub(_parse_hub_url(text), stream)
    if isinstance(source, str) and is_hub_id(source) and (match := _HUB_ID.fullmatch(source)):
        return _on_hub(match, stream)
    path = os.path.expanduser(text)
    if not os.path.lexists(path):
        raise _no_such_path(path)
    return LocalLocation(path)


def _parse_hub_url(url: str) -> re.Match[str]:
    """Messages quote neither the query nor the user part of a URL, where secrets travel."""
    address = re.split("[?#]", url)[0].rstrip("/")
    scheme, rest = scheme_of(url), address.partition("://")[2]
    if scheme == "hf":
        path, pattern = rest, _HUB_URI
    else:
        from huggingface_hub import constants

        host, _, path = rest.partition("/")
        host = host.rpartition("@")[2].lower()
        if scheme not in ("http", "https") or host not in (*_HUB_HOSTS, urlsplit(constants.ENDPOINT).netloc):
            raise InputError(
                f"Cannot read from {scheme}://{host.partition(':')[0]}. A source is a local path, a Hugging Face id "
                "or URL, oci://HOST/NAME:TAG, or s3://BUCKET/KEY (for any S3-compatible store, with AWS_ENDPOINT_URL)."
            )
        pattern = _HUB_PAGE
    if other := _NO_MODEL.match(path):
        raise InputError(
            f"That URL names a {other[1]} on the Hugging Face hub, and weightcast reads only its models. "
            "Download the checkpoint's files, and give their folder."
        )
    if not (match := pattern.fullmatch(path)):
        raise InputError("That URL names no model on the Hugging Face hub. Give ORG/NAME or ORG/NAME@REVISION.")
    return match


def _on_hub(match: re.Match[str], stream: bool) -> Location:
    from .hub import HubLocation
    from .hub_snapshot import find_snapshot

    path = unquote(match.groupdict().get("path") or "")
    snapshot = find_snapshot(match["repo"], unquote(match["revision"] or "main"), path)
    location = HubLocation(snapshot, path, stream)
    if not location.is_file() and not location.is_dir():
        raise InputError(f"{snapshot.repo} has no file or folder {location.path} at {snapshot.revision}.")
    return location


def _no_such_path(path: str) -> InputError:
    if not path:
        return InputError("The source is empty. Give a local path, a Hugging Face id or an s3:// address.")
    folder, name = os.path.split(path.rstrip("/\\"))
    if close := difflib.get_close_matches(name, LocalLocation(folder).names(), n=1):
        return InputError(f"{path} does not exist. Did you mean {os.path.join(folder, close[0])}?")
    if "/" in path and _HUB_ID.fullmatch(path) and not path.endswith(_FILE_ENDINGS):
        return InputError(f"{path} does not exist. For the Hugging Face model of that name, write hf://{path}.")
    return InputError(f"{path} does not exist.")
