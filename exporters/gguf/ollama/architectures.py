"""Where Ollama computes an architecture otherwise than llama.cpp, and what mends that.

Before release 0.30 it has code of its own for some architectures, which reads other keys and fixes more, and an older
llama.cpp for the rest. Every mend leaves the file right for llama.cpp too.
"""

from __future__ import annotations

import math
from dataclasses import replace

from ....canonical import rewrite
from ....canonical.config import Config
from ....canonical.model import DecoderModel
from ....canonical.parts.attention import Attention
from ....canonical.parts.rope import YarnScaling
from ..rope import MAGNITUDE
from ..rules import holds
from ..statement import Rule, Statement, require

RUNS_LLAMA_SERVER = "0.30.0"
OWN_TEMPLATES = {"gemma4": "<|turn>", "nemotron_h": "<|im_start|>", "nemotron_h_moe": "<|im_start|>"}
"""No Modelfile can switch these off. Each is given with what starts its turns."""
_QWEN = ("qwen3", "qwen3moe", "qwen3next", "qwen35", "qwen35moe")
TAKE_A_PROJECTOR = ("llama", "gemma3", "mistral3")
"""With a projector, earlier releases leave their own engine for an older llama.cpp, which fails with the others."""
OWN_SPLITTING = {
    **dict.fromkeys((*_QWEN, "nemotron_h", "nemotron_h_moe"), "qwen2"),
    "mistral3": "tekken",
    "gpt-oss": "gpt-4o",
}
"""The pattern by which it splits text into words, whichever the file names."""

WIDER_WINDOWS = ("gemma3", "gemma4", "gpt-oss")
"""It lets their sliding windows see one token more."""

_UNKNOWN = (
    *("cohere2moe", "deepseek32", "deepseek4", "exaone-moe", "glm-dsa", "jais2"),
    *("mellum", "mimo2", "minimax-m3", "qwen4exp", "step35"),
)
_CANCELS_YARN_MAGNITUDE = (*_QWEN, "lfm2")
_WITHOUT_THE_TOWER = {"qwen3vl": "qwen3", "qwen3vlmoe": "qwen3_moe"}
"""The family that computes the same for text."""
_SCALED_GEMMA3_LAYERS = (34, 48, 62)


def rewritten(model: DecoderModel, architecture: str) -> DecoderModel:
    """The same model, in a form that Ollama computes rightly."""
    if architecture in _WITHOUT_THE_TOWER:
        return rewrite.fold_yarn_magnitude(replace(model, family=_WITHOUT_THE_TOWER[architecture]))
    if architecture in _CANCELS_YARN_MAGNITUDE:
        return rewrite.fold_yarn_magnitude(model)
    if architecture == "glm4moe":
        return rewrite.with_zero_biases(model, qkv=True, out=False, mlp=False, head=False)
    return model


def state_for_ollama(architecture: str, config: Config, statement: Statement, splitting: object) -> None:
    """Adds the keys that Ollama reads, or raises Misfit. `splitting` is the name of the tokenizer's pattern."""
    require(architecture not in _UNKNOWN, "is missing")
    require("moe_latent_size" not in statement.keys, "has no latent experts")
    # With any other tokenizer it leaves this architecture to llama.cpp.
    require((architecture, splitting) != ("deepseek2", "deepseek-v3"), "takes another scale for latent attention")
    has_own_period = isinstance(statement.keys.get("attention.sliding_window_pattern"), int)
    require(not has_own_period, "has its sliding window in other layers")
    require(architecture not in _WITHOUT_THE_TOWER, "needs the tower in the model's own file")
    if rule := _RULES.get(architecture):
        rule(config, statement)


def _has_magnitude(config: Config) -> bool:
    return any(not math.isclose(scaling.magnitude, 1) for scaling in config.find_all(YarnScaling))


def _mistral3(config: Config, statement: Statement) -> None:
    keys = statement.keys
    require(not statement.tables, "has no table of rope frequencies")
    require(not (MAGNITUDE in keys and _has_magnitude(config)), "takes YaRN's usual magnitude or none")
    keys["rope.scaling_beta"] = keys["attention.temperature_scale"]
    if scaling := config.find(YarnScaling):
        keys["rope.scaling.beta_fast"] = float(scaling.beta_fast)
        keys["rope.scaling.beta_slow"] = float(scaling.beta_slow)
    if keys.pop(MAGNITUDE, None):  # Later releases would apply both this key and those that take its place.
        keys |= {f"rope.scaling.{name}": 1.0 for name in ("mscale", "mscale_all_dim", "yarn_log_multiplier")}


def _gemma3(config: Config, statement: Statement) -> None:
    keys, layers = statement.keys, len(config.layers)
    require(keys.get("rope.freq_base_swa") == 1e4, "needs layers with a sliding window and a rope base of 10,000")
    require(not config.find(YarnScaling), "takes another YaRN")
    is_scaled = keys.get("rope.scaling.factor") == 8
    require(is_scaled or layers not in _SCALED_GEMMA3_LAYERS, f"scales rope by 8 in a model of {layers} layers")
    require(layers != 26 or not keys.get("final_logit_softcapping"), "has no soft cap in a model of 26 layers")


def _deepseek2(config: Config, statement: Statement) -> None:
    is_lite = len(config.layers) in (26, 27)
    require(is_lite or statement.keys["attention.q_lora_rank"], "needs a latent for queries")
    require("expert_weights_scale" in statement.keys, "needs experts")


_RULES: dict[str, Rule] = {
    **dict.fromkeys(_CANCELS_YARN_MAGNITUDE, holds(lambda c: not _has_magnitude(c), "leaves out YaRN's magnitude")),
    "mistral3": _mistral3,
    "gemma3": _gemma3,
    "deepseek2": _deepseek2,
    "glm4moe": holds(lambda c: c.first(Attention).qkv_bias, "needs biases for q, k and v"),
}
