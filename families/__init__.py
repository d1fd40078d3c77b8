"""The Hugging Face families. Each module here declares some, and is found without being listed.

The subpackages are what declarations are made of: `rules` for the config, `naming` for the tensors, and `base`.
"""

from .base.family import Family
from .base.lookup import (
    all_families,
    families_expressing,
    family_expressing,
    family_for,
    family_named,
    is_widely_served,
)
from .base.wrapper import Wrapper
from .naming import Naming
from .portable import portable_config

__all__ = [
    "Family",
    "Naming",
    "Wrapper",
    "all_families",
    "families_expressing",
    "family_expressing",
    "family_for",
    "family_named",
    "is_widely_served",
    "portable_config",
]
