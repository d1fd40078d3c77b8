"""One .yalm file, in the upstream or the extended profile. docs/reference/yalm.md is the specification."""

from __future__ import annotations

import shlex

from ...canonical.model import DecoderModel
from ...common.errors import UnsupportedError
from ...runtime_formats.plan import Plan
from ...runtime_formats.safetensors import safetensors_file
from ..base import Exporter
from . import version2
from .metadata import model_metadata
from .profile import Profile, YalmOptions, choose_profile
from .tensors import model_tensors
from .tokenizer import pack_tokenizer

_PROMPT = "'The capital of France is'"


def _check(model: DecoderModel, options: YalmOptions) -> tuple[str, ...]:
    options.refuse_contradictions(model)
    if options.quant_exclude:
        raise UnsupportedError(
            "The .yalm format fixes the type of each matrix, and already keeps the delicate ones of an int4 file in "
            "int8. Leave out --quant-exclude. For less loss, use --quant int8."
        )
    return choose_profile(model.config, options).caveats


def _plan(model: DecoderModel, options: YalmOptions, name: str) -> Plan:
    profile = choose_profile(model.config, options)
    tokenizer = pack_tokenizer(model)
    tensors = model_tensors(model, profile, options) | tokenizer.tensors
    return Plan(
        [safetensors_file(name, tensors, model_metadata(model, profile) | tokenizer.metadata)],
        usage=lambda path: _usage(path, profile),
        warnings=tokenizer.warnings,
        notes=[f"Profile: {profile.name}, because {profile.reason}."],
        chosen={"profile": profile.name} | ({} if options.quant else {"dtype": profile.weights}),
    )


def _usage(path: str, profile: Profile) -> list[str]:
    commands = [f"weightcast run {shlex.quote(path)} --prompt {_PROMPT}"]
    if profile.runs_upstream:
        commands.append(f"./build/main {shlex.quote(path)} -d cpu -i {_PROMPT}  # or this, with upstream yalm")
    return commands


EXPORTER = Exporter(
    name="yalm",
    summary="One file with weights and tokenizer, for `weightcast run` and for yalm.",
    options=YalmOptions,
    features=version2.FEATURES,
    check=_check,
    plan=_plan,
    suffix=".yalm",
    examples=(
        "weightcast export yalm HuggingFaceTB/SmolLM2-135M-Instruct smol.yalm",
        "weightcast export yalm ./qwen3-0.6b qwen.yalm --quant int4",
        "weightcast export yalm ./llama-3.2-1b llama.yalm --profile upstream --drop rope-scaling",
    ),
    facts=lambda model: {"profile": choose_profile(model.config, YalmOptions()).name},
)
