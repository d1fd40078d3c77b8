"""YAML files, as plain data."""

from __future__ import annotations

from ..common.errors import InputError
from ..common.fields import Fields
from ..storage.location import Location
from .text import decode

_MOST_BYTES = 1 << 20


def read_yaml(file: Location, advice: str) -> Fields:
    """`advice` says what to do about a file that cannot be parsed."""
    import yaml

    try:
        return Fields(yaml.safe_load(decode(file.read_bytes(_MOST_BYTES), str(file))), str(file))
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        kind = "plain" if isinstance(error, yaml.constructor.ConstructorError) else "valid"
        cause = " ".join(str(error).split())[:200]
        raise InputError(f"{file} is not {kind} YAML ({cause}). {advice}") from None
