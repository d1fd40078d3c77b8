"""What a file says about the model's name, licence and base models."""

from __future__ import annotations

import re

from ...canonical.card import Card
from ...common.fields import Fields


def read_card(keys: Fields) -> Card:
    def stated(key: str) -> str:
        value = keys.raw(f"general.{key}")
        return value if isinstance(value, str) else ""

    bases = (found[1] for key in keys.values if (found := re.fullmatch(r"general\.(base_model\.\d+)\.name", key)))
    ids = (f"{stated(f'{base}.organization')}/{stated(f'{base}.name')}".strip("/") for base in bases)
    return Card(stated("name"), stated("license"), stated("license.name"), stated("license.link"), tuple(ids))
