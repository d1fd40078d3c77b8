"""The language model of a model with vision."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

import weightcast
from support.folders import assert_computes, edit_json
from support.models import CASES, HIDDEN, IDS, MORE_CASES, reference_logits, tiny

TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
PIXTRAL = TOWER | {"model_type": "pixtral", "head_dim": 16, "image_size": 28, "patch_size": 14}
LLAMA4 = TOWER | {"image_size": 28, "vision_output_dim": 32, "projector_input_dim": 32, "projector_output_dim": 32}
QWEN = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": HIDDEN}
WRAPPERS = {
    "mistral": ("mistral3", PIXTRAL),
    "ministral3": ("mistral3", PIXTRAL),
    "llama4": ("llama4", LLAMA4),
    "gemma4": ("gemma4", TOWER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 16}),
    "qwen3.5": ("qwen3_5", QWEN),
    "qwen3.5-moe": ("qwen3_5_moe", QWEN),
}


def wrapped(case):
    (model_type, vision), text = WRAPPERS[case], tiny(case).module
    keys = text.config.to_dict() | {"pad_token_id": 0}
    tied = text.config.tie_word_embeddings
    config = AutoConfig.for_model(model_type, text_config=keys, vision_config=dict(vision), tie_word_embeddings=tied)
    module = AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    decoder = module.get_decoder()
    getattr(decoder, "model", decoder).load_state_dict(text.model.state_dict())
    module.get_output_embeddings().load_state_dict(text.lm_head.state_dict())
    return module


@pytest.mark.parametrize("case", WRAPPERS)
def test_it_gives_the_logits_of_the_whole_on_text_and_says_what_is_left_out(case, tmp_path):
    module = wrapped(case)
    module.save_pretrained(tmp_path)
    expected = reference_logits(module, IDS)
    model = assert_computes(tmp_path, expected)
    assert model.family == (CASES | MORE_CASES)[case][0]
    assert [warning.code for warning in model.warnings] == ["text-model-only"]
    assert_computes(module, expected)


def test_a_language_model_that_is_not_modelled_is_not_taken_for_the_usual_one(tmp_path):
    module = wrapped("mistral")
    module.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", text_config=module.config.text_config.to_dict() | {"model_type": "mistral4"})
    with pytest.raises(weightcast.UnsupportedError, match="mistral4"):
        weightcast.load(tmp_path).as_decoder()


def test_gemma_4_may_store_the_keys_and_values_that_its_last_layers_never_use(tmp_path):
    module = tiny("gemma4").module
    unused = {f"model.layers.3.self_attn.{name}.weight": torch.ones(4, 4) for name in ("k_proj", "v_proj", "k_norm")}
    module.save_pretrained(tmp_path, state_dict=module.state_dict() | unused)
    assert_computes(tmp_path, tiny("gemma4").logits())
