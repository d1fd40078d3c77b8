"""Short names for values, by which a later run knows them again."""

from __future__ import annotations

import hashlib
import json


def json_digest(value: object) -> str:
    """Manifests store these, so it must never change."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]
