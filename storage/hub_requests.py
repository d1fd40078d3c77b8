"""Requests to the Hugging Face hub: which failures are final, and how long to wait after the others."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urljoin, urlsplit

from huggingface_hub import constants, errors, utils

from ..common.errors import AccessError, InputError
from .ranged import CHUNK_BYTES, Interrupted

# huggingface_hub is built on requests before its 1.0, which transformers 4 needs, and on httpx since.
NETWORK_ERRORS = (OSError, errors.HTTPError)  # type: ignore[attr-defined]
READ_SECONDS = 60
MOST_REDIRECTS = 5
SIGN_IN = "sign in with `hf auth login` or set HF_TOKEN"


def failure(error: BaseException, repo: str, revision: str) -> InputError | Interrupted:
    """A refusal if the hub said no, and asking again would not help."""
    response = _response_of(error)
    if response is None:
        return Interrupted(getattr(error, "strerror", None) or type(error).__name__)
    # The client's own messages are never passed on: they quote URLs, which may be signed.
    status = f"HTTP {response.status_code}"
    if not is_hub(str(response.url)):  # No token goes there. Its 403 means that a signed URL has expired.
        return Interrupted(f"{status} from the hub's storage", _asked_wait(response))
    return _refusal(error, response.status_code, repo, revision) or Interrupted(status, _asked_wait(response))


def is_hub(url: str) -> bool:
    """False for the storage that the hub sends readers on to."""
    parts = urlsplit(url)
    return parts[:2] == urlsplit(constants.ENDPOINT)[:2] and ("/api/" in parts.path or "/resolve/" in parts.path)


def _response_of(error: BaseException) -> Any:
    """The client wraps some failures in an error about its cache."""
    response = getattr(error, "response", None)
    return _response_of(error.__cause__) if response is None and error.__cause__ else response


def _refusal(error: BaseException, status: int, repo: str, revision: str) -> InputError | None:
    if isinstance(error, errors.GatedRepoError):
        return AccessError(f"{repo} is gated. Accept its terms on its Hugging Face page, then {SIGN_IN}.")
    if isinstance(error, errors.RevisionNotFoundError):
        return InputError(f"{repo} has no branch, tag or commit {revision!r} on the Hugging Face hub.")
    if isinstance(error, errors.RepositoryNotFoundError) or status == 404:
        return AccessError(
            f"{repo} is neither a local path nor a model on the Hugging Face hub. "
            f"Check the spelling; for a private model, {SIGN_IN}."
        )
    if status in (401, 403):
        return AccessError(
            f"The Hugging Face hub refuses access to {repo} (HTTP {status}). "
            f"Check that your token is valid and may read it: {SIGN_IN}."
        )
    return None


def _asked_wait(response: Any) -> float:
    """The hub's `RateLimit: "api";r=0;t=55` says that no request remains for 55 seconds."""
    spent = re.search(r"\br\s*=\s*0\s*;\s*t\s*=\s*(\d+)", response.headers.get("RateLimit", ""))
    seconds = spent[1] if spent else response.headers.get("Retry-After", "")
    return int(seconds) if seconds.isdecimal() else 0


def resolve(url: str) -> str:
    """Where the hub keeps a file. It is asked without a range, since it signs the URL for the range that it sees."""
    session: Any = utils.get_session()
    stay = {"follow_redirects" if callable(session.stream) else "allow_redirects": False}
    for _ in range(MOST_REDIRECTS):
        if not is_hub(url):
            break
        response = session.head(url, headers=_headers(url), timeout=READ_SECONDS, **stay)
        if not 300 <= response.status_code < 400 or "Location" not in response.headers:
            utils.hf_raise_for_status(response)
            break
        url = urljoin(url, response.headers["Location"])
    return url


@contextmanager
def get(url: str, headers: dict[str, str]) -> Iterator[tuple[Any, Iterator[bytes]]]:
    """Through the hub's own session, which knows the user's proxies and certificates."""
    session: Any = utils.get_session()
    headers = _headers(url) | headers
    if callable(session.stream):
        with session.stream("GET", url, headers=headers, timeout=READ_SECONDS, follow_redirects=True) as response:
            utils.hf_raise_for_status(response)
            yield response, response.iter_bytes()
    else:
        with session.get(url, headers=headers, timeout=READ_SECONDS, stream=True) as response:
            utils.hf_raise_for_status(response)
            yield response, response.iter_content(CHUNK_BYTES)


def _headers(url: str) -> dict[str, str]:
    """The token is for the hub alone."""
    return {"Accept-Encoding": "identity", **(utils.build_hf_headers() if is_hub(url) else {})}
