"""Tiny models for TensorRT-LLM's PyTorch backend, and the judgement of what it computes from a quantised export."""

import copy
import functools
import shutil

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
)

import weightcast
from oracles import trtllm_source
from weightcast.exporters.hf.pytorch_assumptions import ASSUMED
from weightcast.quantization.schemes import SCHEMES

from .folders import edit_json, edit_tensors
from .models import CASES, IDS, MORE_CASES, ORIGINAL, Tiny, reference_logits, tiny, write_tokenizer
from .tools import lasting_folder

CLASSES = {case: MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(kind) for case, (kind, _) in (CASES | MORE_CASES).items()}
CLASSES |= {"exaone-moe": "ExaoneMoEForCausalLM", "internlm3": "InternLM3ForCausalLM"}  # As they are published.
_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
_TOWER |= {"image_size": 28, "patch_size": 14, "hidden_act": "silu"}
_LLAMA4_TOWER = _TOWER | {"intermediate_size": 128, "projector_input_dim": 32, "projector_output_dim": 32}
_QWEN_TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 32}
_QWEN_TOWER |= {"num_position_embeddings": 4, "deepstack_visual_indexes": [0]}
_WRAPPED = {
    "gemma3+vision": ("gemma3", {"vision_config": _TOWER | {"vision_use_head": False}, "mm_tokens_per_image": 4}),
    "llama4+vision": ("llama4", {"vision_config": _LLAMA4_TOWER | {"vision_output_dim": 32}}),
    "qwen3+vision": ("qwen3_vl", {"vision_config": _QWEN_TOWER}),
    "qwen3-moe+vision": ("qwen3_vl_moe", {"vision_config": _QWEN_TOWER}),
    "mistral+vision": ("mistral3", {"vision_config": _TOWER}),
    "ministral3+vision": ("mistral3", {"vision_config": _TOWER}),
}
"""A case within the model that also sees images. The backend has some families only so."""
CLASSES |= {case: MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES[kind] for case, (kind, _) in _WRAPPED.items()}
_DEEPSEEK = {"intermediate_size": 256, "moe_intermediate_size": 128, "rms_norm_eps": 1e-6}
"""Its dense layers are whole blocks, and transformers gives its latents' norms this epsilon whatever the config's."""
_AS_PUBLISHED = {
    "llama4_text": {"head_dim": 16, "num_experts_per_tok": 1},
    "deepseek_v3": _DEEPSEEK,
    "deepseek_v32": _DEEPSEEK,
    "exaone_moe": {"intermediate_size": 256},
    "hunyuan_v1_moe": {"head_dim": 16},
    "qwen3_next": {"linear_num_value_heads": 4},  # The backend's first prompt fails at 3 for each key head.
    "gpt_oss": {"rope_scaling": ORIGINAL | {"rope_type": "yarn", "factor": 8.0}},  # It always truncates YaRN's ramp.
}
_WHOLE_BLOCKS = {
    "hidden_size": 256,
    "intermediate_size_mlp": 256,
    "moe_latent_size": 128,
    **dict.fromkeys(("intermediate_size", "moe_intermediate_size", "kv_lora_rank", "q_lora_rank"), 256),
    **dict.fromkeys(("shared_expert_intermediate_size", "moe_shared_expert_intermediate_size"), 256),
    **dict.fromkeys(("head_dim", "qk_nope_head_dim", "v_head_dim", "index_head_dim", "query_pre_attn_scalar"), 128),
    **dict.fromkeys(("linear_key_head_dim", "linear_value_head_dim", "mamba_head_dim", "ssm_state_size"), 64),
    **dict.fromkeys(("num_attention_heads", "num_key_value_heads"), 2),
    "mamba_num_heads": 8,
    "qk_rope_head_dim": 64,
}
_UNRELATED = 0.9
_RANGE_USED = (1 / 8, 3)


def servable(case, **changes):
    """The tiny model of a case, with the values that the backend assumes for its class."""
    model_type, config = (CASES | MORE_CASES)[case.removesuffix("+vision")]
    assumed = {key: value for key, value in ASSUMED.get(CLASSES[case], {}).items() if key in config}
    model = tiny(case.removesuffix("+vision"), **assumed | _AS_PUBLISHED.get(model_type, {}) | changes)
    if model_type == "minimax_m2":
        return _with_config_class(model, model_type)
    return _with_vision(model, case, changes.get("dtype", "float32")) if case in _WRAPPED else model


def _with_config_class(model, model_type):
    """The backend's transformers lacks the type, so it takes the class that the published folder brings."""
    folder = shutil.copytree(model.path, lasting_folder() / model_type)
    code = f"import transformers\n\nclass Config(transformers.PretrainedConfig):\n    model_type = {model_type!r}\n"
    (folder / "configuration.py").write_text(code)
    edit_json(folder / "config.json", auto_map={"AutoConfig": "configuration.Config"})
    return Tiny(folder, model.module)


def _with_vision(model, case, dtype):
    model_type, settings = _WRAPPED[case]
    text = model.module.config.to_dict()
    if model_type.startswith("qwen3_vl"):
        sections = {"mrope_section": [text.get("head_dim", 16) // 2 - 4, 2, 2], "mrope_interleaved": True}
        text |= {"model_type": f"{model_type}_text", "rope_parameters": text["rope_parameters"] | sections}
    config = AutoConfig.for_model(
        model_type,
        text_config=text,
        tie_word_embeddings=text["tie_word_embeddings"],
        image_token_index=3,
        **copy.deepcopy(settings),
    )
    torch.manual_seed(0)
    whole = AutoModelForImageTextToText.from_config(config, dtype=getattr(torch, dtype))
    decoder = whole.get_decoder()
    getattr(decoder, "model", decoder).load_state_dict(model.module.model.state_dict())
    whole.get_output_embeddings().load_state_dict(model.module.lm_head.state_dict())
    whole.save_pretrained(folder := lasting_folder() / case)
    write_tokenizer(folder)
    edit_tensors(folder / "model.safetensors", lambda tensors: dict(_as_published(model_type, tensors)))
    return Tiny(folder, model.module)


def _as_published(model_type, tensors):
    """transformers 5 saves a model that it has made itself otherwise than one that it has loaded."""
    for name, tensor in tensors.items():
        if model_type == "gemma3":
            name = name.replace("vision_tower.", "vision_tower.vision_model.")
        if model_type == "qwen3_vl_moe" and ".experts." in name:
            tensor = tensor.mT
        yield name, tensor


@functools.cache
def in_blocks(case, dtype="bfloat16"):
    """The folder of a servable model that suits every scheme at tp 2.

    Its matrices' tiles differ in magnitude. Otherwise all scales would be alike, and a misplaced one would not show.
    """
    _, config = (CASES | MORE_CASES)[case.removesuffix("+vision")]
    sizes = {key: size for key, size in _WHOLE_BLOCKS.items() if config.get(key)}
    if "head_dim" in config and not case.startswith("llama4"):  # Its norm of q and k takes heads of hidden / heads.
        sizes["num_attention_heads"] = 4
    if case.startswith("hunyuan"):  # Its loader counts half the kv heads in int4.
        sizes |= {"hidden_size": 512, "num_key_value_heads": 4}
    if "kv_lora_rank" in config:
        sizes |= {"num_attention_heads": 4, "num_key_value_heads": 4}
    folder = shutil.copytree(servable(case, dtype=dtype, **sizes).path, lasting_folder() / case)
    generator = torch.Generator().manual_seed(0)

    def vary(tensors):
        for name, tensor in tensors.items():
            if tensor.ndim > 1 and ".layers." in name and tensor.shape[-1] % 128 == tensor.shape[-2] % 64 == 0:
                tiles = tensor.view(-1, 64, tensor.shape[-1] // 128, 128)
                tiles *= 0.3 + 0.7 * torch.rand(len(tiles), 1, tiles.shape[2], 1, generator=generator)

    edit_tensors(folder / "model.safetensors", vary)
    return folder


def errors(logits, expected):
    """The relative error at each position."""
    return np.linalg.norm(logits - expected, axis=1) / np.linalg.norm(expected, axis=1)


class Expected:
    """What transformers computes from an export's weights as floats, and how far its own bf16 is from that."""

    def __init__(self, export, scratch):
        weightcast.export(export, scratch, "hf", quant="none", modalities="text", dtype="fp32")
        self.logits, halved = (
            reference_logits(AutoModelForCausalLM.from_pretrained(scratch, dtype=dtype), IDS)
            for dtype in (torch.float32, torch.bfloat16)
        )
        self.noise, self.worst = np.quantile(errors(halved, self.logits), [0.5, 1])

    def assert_met(self, logits, scheme=None, kv_cache=False):
        """The last logits are right to within bf16, and met just the calibrated scales that they should.

        bf16 sends a few tokens of a mixture to other experts, and later positions attend to those. So the closest
        quarter of the positions is held to the noise, and the others only to being related.
        """
        found, used = errors(logits, self.logits), trtllm_source.ranges_used()
        error = np.quantile(found, 0.25)
        assert error < 2.5 * self.noise, f"Off by {error}, and bf16 by {self.noise}."
        assert found.max() < max(_UNRELATED, 2 * self.worst), f"A position is off by {found.max()}."
        calibrated = set()
        if scheme and SCHEMES[scheme].needs_data:
            calibrated.add("activations")
        if kv_cache:
            calibrated.add("kv cache")
        assert {kind for kind, _ in used} == calibrated, f"The scales of {calibrated} were to be used: {used}"
        misfits = [(kind, share) for kind, share in used if not _RANGE_USED[0] < share < _RANGE_USED[1]]
        assert not misfits, f"These shares of a scale's range were used: {misfits}"
