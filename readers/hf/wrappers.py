"""The models with vision that can be built around a language model of any family."""

from __future__ import annotations

from ...common.fields import Fields, text
from ...families import Family, family_named
from ...families.base.wrapper import BESIDE, TEXT_CONFIG, WITHIN, Place, Wrapper

_TOWER = r"(model\.)?(vision_tower|vision_model|multi_modal_projector|connector|image_newline)\b"
_TEXT_MODEL = Place("model.text_model.", "lm_head")
AROUND_ANY_FAMILY = (
    Wrapper("llava", "LlavaForConditionalGeneration", (BESIDE, WITHIN), _TOWER),
    Wrapper("llava_next", "LlavaNextForConditionalGeneration", (BESIDE, WITHIN), _TOWER),
    Wrapper("llava_onevision", "LlavaOnevisionForConditionalGeneration", (BESIDE, WITHIN), _TOWER),
    Wrapper("idefics3", "Idefics3ForConditionalGeneration", (_TEXT_MODEL,), _TOWER),
    Wrapper("smolvlm", "SmolVLMForConditionalGeneration", (_TEXT_MODEL,), _TOWER),
)
"""Their `text_config` names its own model type, and Llama's if it names none. The others are declared by a family."""


def wrapped_family(config: Fields) -> tuple[Wrapper, Family] | None:
    """None unless the config is that of such a wrapper, around a family that weightcast knows."""
    wrapper = next((each for each in AROUND_ANY_FAMILY if each.model_type == config.raw("model_type")), None)
    family = wrapper and family_named(config.section(TEXT_CONFIG).get("model_type", text, "llama"))
    return (wrapper, family) if wrapper and family else None
