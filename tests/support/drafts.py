"""Random multi-token prediction layers for tiny models, as each family's makers publish them."""

import functools
import json
import re
import shutil
from typing import NamedTuple

import torch

import weightcast
from support.folders import edit_json, edit_tensors
from support.gguf_cases import for_llama_cpp
from support.tools import lasting_folder
from support.with_vision import with_vision

QWENS = ("qwen3.5", "qwen3.5-moe", "qwen3-next", "qwen4-exp")


class Form(NamedTuple):
    """In a name, `{index}` counts the draft layers, and `{number}` goes on from the model's layers."""

    stem: str
    like: dict
    """A draft layer has a tensor for each of the model's that a pattern matches, under that replacement."""
    projections: tuple = ("eh_proj",)
    norms: tuple = ("enorm", "hnorm", "shared_head.norm")
    copies: tuple = ()
    count: int = 1


_AFTER = "model.layers.{number}."
_LAST = r"model\.layers\.{last}\."
_QWEN = Form("mtp.", {_LAST: "layers.0."}, ("fc",), ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"))
_DEEPSEEK = Form(
    _AFTER,
    {_LAST: "", r"model\.layers\.0\.(?=self_attn\.indexer)": ""},
    copies=(("embed_tokens", "model.embed_tokens"), ("shared_head.head", "lm_head")),
)
_DENSE_AND_LOCAL = {r"model\.layers\.0\.(?=mlp|input_)": "", r"model\.layers\.1\.(?=self_attn)": ""}
FORMS = {
    **dict.fromkeys((*QWENS, "mellum"), _QWEN),
    **dict.fromkeys(("glm4-moe", "deepseek-v3", "deepseek-v3.2", "glm-5", "glm-4.7-flash"), _DEEPSEEK),
    "qwen4-exp": Form(
        "mtp.",
        {_LAST: "layers.0.", r"model\.(?=hyper_connection_mixer)": ""}
        | {r"model\.hyper_connection_mixer\.hc_norm": "pre_fc_norm_hidden"},
        ("fc_embedding", "fc_hidden"),
        ("pre_fc_norm_embedding",),
    ),
    "cohere2-moe": _DEEPSEEK._replace(copies=()),
    "exaone-moe": _QWEN._replace(like={r"model\.layers\.0\.": "layers.0."}),
    "mimo-v2": Form(
        "model.mtp.layers.{index}.",
        _DENSE_AND_LOCAL,
        norms=("enorm", "hnorm", "pre_mlp_layernorm", "final_layernorm"),
        count=3,
    ),
    "step-3.7": Form(
        _AFTER,
        _DENSE_AND_LOCAL | {"lm_head": "transformer.shared_head.output"},
        norms=("enorm", "hnorm", "post_attention_layernorm", "transformer.shared_head.norm"),
        count=3,
    ),
    "nemotron-h-experts": Form(
        "mtp.layers.",
        {r"backbone\.layers\.2\.": "0.", r"backbone\.layers\.3\.": "1."},
        ("0.eh_proj",),
        ("0.enorm", "0.hnorm", "1.final_layernorm"),
    ),
    "deepseek-v4": Form(
        "mtp.0.",
        {r"layers\.{last}\.(?!attn\.(compressor|indexer))": "", "(?=hc_head)": ""},
        ("e_proj", "h_proj"),
        ("enorm", "hnorm", "norm"),
    ),
}
LISTED = {
    "step-3.7": {"layer_types": "sliding_attention", "rope_theta": 300.0, "partial_rotary_factors": 1.0}
    | {"swiglu_limits": 0.0, "swiglu_limits_shared": 0.0},
    "deepseek-v4": {"compress_ratios": 0},
}
"""The lists of a config that go on through the draft layers."""


def add_draft(folder, case):
    """A copy of the case's folder with its draft layers."""
    source, form = shutil.copytree(folder, lasting_folder() / "drafting"), FORMS[case]
    config = json.loads((source / "config.json").read_text())
    hidden, layers, generator = config["hidden_size"], config["num_hidden_layers"], torch.Generator().manual_seed(5)

    def add(tensors):
        attending = [int(name.split(".")[2]) for name in tensors if "self_attn.o_proj" in name]
        last, dtype = max(attending, default=layers - 1), max(tensors.values(), key=torch.numel).dtype
        shapes = {f"{name}.weight": (hidden, 2 * hidden // len(form.projections)) for name in form.projections}
        shapes |= {f"{name}.weight": (hidden,) for name in form.norms}
        for pattern, replacement in form.like.items():
            start = re.compile(f"^{pattern.format(last=last)}")
            shapes |= {start.sub(replacement, name): each.shape for name, each in tensors.items() if start.match(name)}
        for index in range(form.count):
            stem = form.stem.format(index=index, number=layers + index)
            for name, shape in shapes.items():
                tensors[stem + name] = (torch.randn(shape, generator=generator) * 0.1).to(dtype)
            tensors |= {f"{stem}{name}.weight": tensors[f"{own}.weight"].clone() for name, own in form.copies}

    edit_tensors(source / "model.safetensors", add)
    lists = {key: config[key] + [entry] * form.count for key, entry in LISTED.get(case, {}).items()}
    edit_json(source / "config.json", **{count_key(case): form.count}, **lists)
    return source


@functools.cache
def without_draft(case):
    """transformers saves some families otherwise than their makers do, whose way `export hf` has for a GGUF file."""
    if case not in ("mimo-v2", "step-3.7", "nemotron-h-experts", "deepseek-v4", "qwen4-exp"):
        return for_llama_cpp(case).path
    folder, source = lasting_folder(), with_vision(case) if case == "step-3.7" else for_llama_cpp(case)
    weightcast.export(source.path, folder / "m.gguf", "gguf", modalities="text")
    weightcast.export(folder / "m.gguf", folder / "published", "hf")
    return folder / "published"


@functools.cache
def with_draft(case):
    return add_draft(without_draft(case), case)


def count_key(case):
    return "mtp_num_hidden_layers" if case in QWENS else "num_nextn_predict_layers"
