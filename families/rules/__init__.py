"""The two-way rules from which a family's config is declared. Each ties keys of config.json to paths of a `Draft`."""

from .draft import Draft
from .experts import ExpertLayers, grouped_sigmoid_routing
from .keys import ACTIVATIONS, ALL_BIASES, Activation, Key, Requires, Rule, WholeHeads, epsilon, flag, sizes
from .rope import Rotary
from .window import FULL, SLIDING, Window

__all__ = [
    "ACTIVATIONS",
    "ALL_BIASES",
    "FULL",
    "SLIDING",
    "Activation",
    "Draft",
    "ExpertLayers",
    "Key",
    "Requires",
    "Rotary",
    "Rule",
    "WholeHeads",
    "Window",
    "epsilon",
    "flag",
    "grouped_sigmoid_routing",
    "sizes",
]
