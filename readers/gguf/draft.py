"""The blocks after a model's last, with which llama.cpp drafts tokens."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from ...canonical.draft import draft_config
from ...canonical.model import DecoderModel, DraftLayer
from ...common.fields import boolean, list_of
from ...families.naming import QKV, Naming
from ...families.naming.draft import DraftNaming
from ...runtime_formats.gguf.layout import draft_name, stem_of
from ...tensors.tensor import Tensor
from .file import ModelFile
from .names import in_slot_shapes

_FINAL_NORM = {"final_norm": "nextn.shared_head_norm"}
_FINAL_STREAMS = {f"final_streams.{end}": f"nextn.hc_head_{end}" for end in ("norm", "down", "up")}
_HEAD = "nextn.shared_head_head"
_USUAL = DraftNaming("blk.{number}.", _FINAL_NORM, projections=["nextn.eh_proj"], norms=("nextn.enorm", "nextn.hnorm"))
_NAMINGS = {
    **dict.fromkeys(("qwen35", "qwen35moe", "qwen3next", "glm4moe", "mellum", "cohere2moe"), _USUAL),
    **dict.fromkeys(("deepseek2", "deepseek32", "deepseek4", "glm-dsa"), _USUAL),
    "qwen4exp": replace(_USUAL, modules=_FINAL_STREAMS),
    "exaone-moe": replace(_USUAL, is_dense=True),
    "mimo2": replace(_USUAL, is_dense=True, most=3),
    "step35": replace(_USUAL, modules=_FINAL_NORM | {"head": _HEAD}, is_dense=True, most=3),
    "nemotron_h_moe": replace(_USUAL, modules=_FINAL_NORM | {"mlp_norm": "post_attention_norm"}),
}
_STAND_INS = {
    "nextn.shared_head_norm.weight": ("{stem}layer_output_norm.weight", "output_norm.weight"),
    f"{_HEAD}.weight": ("output.weight",),
    **{f"output_hc_{part}.weight": (f"output_hc_{part}.weight",) for part in ("fn", "base", "scale")},
}
"""What llama.cpp takes for a tensor that a block lacks."""


def read_drafts(
    file: ModelFile, tensors: Mapping[str, Tensor], model: DecoderModel, naming: Naming
) -> tuple[DraftLayer, ...]:
    """From `tensors`, which are all of the file's, or else from a file beside it. Empty unless their form is known."""
    form = _NAMINGS.get(file.architecture)
    beside = file.location.parent / draft_name(stem_of(file.location.name))
    if form and file.blocks == file.layers and beside.is_file():
        file = ModelFile(beside)
        tensors = file.tensors
    if form is None or file.blocks - file.layers > form.most:
        return ()
    drafts = []
    for index, block in enumerate(range(file.layers, file.blocks)):
        is_local, theta = _has_window(file, block), file.switch("rope.freq_base")
        config = draft_config(model.config, is_local=is_local, is_dense=form.is_dense, theta=theta)
        if config is None:
            return ()
        own = form.numbered(index, model)
        is_fused = f"{own.stem}attn_qkv.weight" in tensors
        slots = own.slots(naming.having(dict.fromkeys(QKV, "attn_qkv")) if is_fused else naming, config)
        stored = in_slot_shapes(_with_stand_ins(tensors, own.stem), slots, [block])
        if not (draft := own.read(stored, slots, config, model)):
            return ()
        drafts.append(draft)
    return tuple(drafts)


def _has_window(file: ModelFile, block: int) -> bool:
    key = "attention.sliding_window_pattern"
    return isinstance(file.keys.raw(key), list) and any(file.keys.get(key, list_of(boolean))[block : block + 1])


def _with_stand_ins(tensors: Mapping[str, Tensor], stem: str) -> dict[str, Tensor]:
    """Those of the block that starts with `stem`."""
    block = {name: each for name, each in tensors.items() if name.startswith(stem)}
    for wanted, others in _STAND_INS.items():
        for other in others:
            if tensor := tensors.get(other.format(stem=stem)):
                block.setdefault(stem + wanted, tensor)
    return block
