"""OLMo 3: OLMo 2 with windows in three layers of four, whose rope is not scaled."""

from __future__ import annotations

from ..common.fields import Fields, number
from . import llama, olmo2
from .base.family import Family
from .portable import OLMO3_THETA
from .rules import SLIDING, Draft, Rule, Window, all_but_every
from .rules.rope_by_layer import TwoRopes


class OneBase(Rule):
    """Given only the top-level `rope_theta`, transformers 4 takes it for all layers, and 5 for the full ones alone."""

    def read(self, fields: Fields, draft: Draft) -> None:
        local = fields.section("rope_parameters").section(SLIDING).raw("rope_theta")
        if local is None and (theta := fields.get("rope_theta", number)) != OLMO3_THETA:
            draft.warn_of_transformers(
                f"The rope_theta of {fields.origin}, {theta:g}, is used in all layers, as in transformers 4. "
                f"transformers 5 would take {OLMO3_THETA:g} in those with a window."
            )


OLMO3 = Family(
    "olmo3",
    "Olmo3ForCausalLM",
    {**olmo2.OLMO2.defaults, "rope_theta": OLMO3_THETA, "sliding_window": 4096},
    (
        *llama.ALL_BUT_ROPE,
        *llama.ATTENTION_BIAS,
        TwoRopes(Window(all_but_every(4)), "rope_theta"),
        OneBase(),
    ),
    [olmo2.NAMES],
    olmo2.NORMS,
)
