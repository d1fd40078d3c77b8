"""Pinning a model on the Hugging Face hub to one commit, and listing its files."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from huggingface_hub import HfApi, errors

from ..common.coded import Coded
from ..common.errors import AccessError, InputError, StorageError, WeightcastError, listing
from .hub_cache import HubCache
from .hub_requests import NETWORK_ERRORS, SIGN_IN, failure
from .ranged import FEW_ATTEMPTS, Attempts

LOOKUP_SECONDS = 20
OFFLINE_MODE = "HF_HUB_OFFLINE is set"
NO_ACCESS = "the hub denies access to it"


@dataclass(frozen=True)
class Snapshot:
    repo: str
    revision: str
    commit: str
    sizes: Mapping[str, int | None]
    """Of every file, by path. Mirrors of the hub may list names alone."""
    offline: str | None = None
    """Why only the cache can be read, if so."""
    warnings: tuple[str, ...] = ()


def find_snapshot(repo: str, revision: str, path: str = "") -> Snapshot:
    """Ask the hub, or the cache when the hub cannot be reached or denies access. `path` is the part that is wanted."""
    attempts = Attempts()
    while True:
        try:
            info = HfApi().model_info(repo, revision=revision, files_metadata=True, timeout=LOOKUP_SECONDS)
            return Snapshot(repo, revision, str(info.sha), {file.rfilename: file.size for file in info.siblings or ()})
        except errors.HFValidationError:
            raise InputError(f"{repo} is neither a local path nor a valid Hugging Face id.") from None
        except errors.OfflineModeIsEnabled:
            return _from_cache(repo, revision, path, OFFLINE_MODE)
        except NETWORK_ERRORS as error:
            found = failure(error, repo, revision)
            cache = HubCache(repo)
            if isinstance(found, AccessError) and cache.sizes(cache.commit_of(revision)):
                return _from_cache(repo, revision, path, NO_ACCESS)
            if isinstance(found, InputError):
                raise found from None
            answered = getattr(error, "response", None) is not None  # A machine with no network should not wait.
            if not attempts.retry(found.wait, most=None if answered else FEW_ATTEMPTS):
                return _from_cache(repo, revision, path, f"the hub cannot be reached ({found})")


def not_cached(what: str, offline: str) -> WeightcastError:
    message = f"{what} in the Hugging Face cache, and {offline}. Check the path,"
    if offline == OFFLINE_MODE:
        return InputError(f"{message} or unset that variable.")
    if offline == NO_ACCESS:
        return AccessError(f"{message} then {SIGN_IN}.")
    return StorageError(f"{message} then the network and HF_ENDPOINT.")


def _from_cache(repo: str, revision: str, path: str, offline: str) -> Snapshot:
    cache = HubCache(repo)
    commit = cache.commit_of(revision)
    if not (cached := cache.sizes(commit)):
        raise not_cached(f"{repo} is not a local path, nor", offline)
    listed, warnings = cache.listing(commit), []
    if offline != OFFLINE_MODE and revision != commit:
        message = f"Using the cached commit {commit} of {repo}, since {offline}. Its {revision} may have moved on."
        warnings.append(Coded("hub-fallback", message))
    if listed is None and (unknown := cache.unknown(commit, path)):
        warnings.append(_taken_as_absent(unknown, repo, offline))
    return Snapshot(repo, revision, commit, listed or cached, offline, tuple(warnings))


def _taken_as_absent(unknown: list[str], repo: str, offline: str) -> Coded:
    """Only the user may decide that the cache is the whole model. An outage must not change an export."""
    doubt = (
        f"The cache lacks {listing(unknown)} of {repo}, and cannot tell whether the model has them, since {offline}."
    )
    way_out = "set HF_HUB_OFFLINE=1 to use the cached files alone"
    if offline == NO_ACCESS:
        raise AccessError(f"{doubt} Either {SIGN_IN}, or {way_out}.")
    if offline != OFFLINE_MODE:
        raise StorageError(f"{doubt} Run again when it answers, or {way_out}.")
    return Coded("hub-partial-cache", f"{doubt} They are taken to be absent: run again online to be sure.")
