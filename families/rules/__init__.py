"""The two-way rules from which a family's config is declared. Each ties keys of config.json to paths of a `Draft`."""

from .draft import Draft
from .experts import (
    DenseLayersFirst,
    ExpertLayers,
    MlpLayerTypes,
    SharedExperts,
    SparseLayers,
    dense_first,
    grouped_sigmoid_routing,
)
from .groups import OnlyWith, Section
from .keys import (
    ACTIVATIONS,
    ALL_BIASES,
    LAYER_NORM_AND_NO_GATE,
    SILU,
    Activation,
    Key,
    Requires,
    Rule,
    Switch,
    WholeHeads,
    Written,
    epsilon,
    flag,
    positive,
    sizes,
)
from .rope import Rotary
from .stated import changed
from .window import FULL, LINEAR, SLIDING, Window, all_but_every, layer_types

__all__ = [
    "ACTIVATIONS",
    "ALL_BIASES",
    "FULL",
    "LAYER_NORM_AND_NO_GATE",
    "LINEAR",
    "SILU",
    "SLIDING",
    "Activation",
    "DenseLayersFirst",
    "Draft",
    "ExpertLayers",
    "Key",
    "MlpLayerTypes",
    "OnlyWith",
    "Requires",
    "Rotary",
    "Rule",
    "Section",
    "SharedExperts",
    "SparseLayers",
    "Switch",
    "WholeHeads",
    "Window",
    "Written",
    "all_but_every",
    "changed",
    "dense_first",
    "epsilon",
    "flag",
    "grouped_sigmoid_routing",
    "layer_types",
    "positive",
    "sizes",
]
