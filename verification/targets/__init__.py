"""Each target's verification rules.

A module or package here has the name of its target, and declares `RULES`. Adding one needs no other change.
"""

from __future__ import annotations

import importlib
import pkgutil

from ...storage.location import Location
from ..rules import TargetRules
from ..shortfalls import context_cut_to_window

DEFAULT_RULES = TargetRules(shortfalls=(context_cut_to_window,))
"""For the targets and layouts of other packages."""


def names() -> list[str]:
    return [module.name.replace("_", "-") for module in pkgutil.iter_modules(__path__)]


def rules_of(target: str | None) -> TargetRules | None:
    if target not in names():  # The name may come from a manifest, so it is not imported unseen.
        return None
    rules: TargetRules = importlib.import_module(f".{str(target).replace('-', '_')}", __name__).RULES
    return rules


def recognised_target(location: Location) -> str | None:
    """The target whose rules claim this export."""
    for name in names():
        rules = rules_of(name)
        if rules and rules.recognises and rules.recognises(location):
            return name
    return None
