"""The small text files of a run, which need no trainer: its YAML, its pointer to a step, and --config."""

import pytest
import yaml

import weightcast
from support.models import tiny
from weightcast.readers.trainers import litgpt, megatron
from weightcast.readers.trainers.steps import choose_step
from weightcast.storage.resolve import locate

LITGPT = """\
attention_logit_softcapping: null
bias: false
block_size: 128
intermediate_size: 44
mlp_class_name: LLaMAMLP
n_embd: 32
n_head: 4
n_layer: 4
n_query_groups: 2
norm_class_name: RMSNorm
norm_eps: 1.0e-05
padded_vocab_size: 384
parallel_residual: false
rope_adjustments:
  factor: 8.0
  high_freq_factor: 4.0
  low_freq_factor: 1.0
  original_max_seq_len: 16
rope_base: 500000
rope_condense_ratio: 1
rotary_percentage: 1.0
routed_scaling_factor: 1.0
sliding_window_size: 11
vocab_size: 331
"""
BRIDGE = """\
model:
  _target_: megatron.bridge.models.gpt_provider.GPTModelProvider
  activation_func:
    _call_: false
    _target_: torch.nn.functional.silu
  add_bias_linear: false
  bf16: true
  ffn_hidden_size: 44
  gated_linear_unit: true
  glu_linear_offset: 0.0
  hidden_size: 32
  layernorm_epsilon: 1.0e-05
  multi_latent_attention: false
  no_rope_freq: null
  normalization: RMSNorm
  num_attention_heads: 4
  num_layers: 4
  position_embedding_type: rope
  rotary_base: 500000.0
  seq_length: 128
  share_embeddings_and_output_weights: false
  vocab_size: 331
"""


def of_litgpt(folder, without=None, **changes):
    values = {key: value for key, value in yaml.safe_load(LITGPT).items() if key != without}
    (folder / "model_config.yaml").write_text(yaml.safe_dump(values | changes))
    return litgpt.find_settings([locate(folder)])


def of_bridge(folder, **changes):
    (folder / "run_config.yaml").write_text(yaml.safe_dump({"model": yaml.safe_load(BRIDGE)["model"] | changes}))
    return megatron.from_yaml([locate(folder)])


@pytest.mark.parametrize(
    ("keys", "windows"),
    [
        ({}, [11, 11, 11, 11]),
        ({"sliding_window_indices": [1, 1, 0, 1]}, [11, 11, None, 11]),
        *(({"sliding_window_layer_placing": word}, [11, 11, 11, 11]) for word in (None, "all", 1)),
        *(({"sliding_window_layer_placing": word}, [11, None, 11, None]) for word in ("interleaved", 2)),
    ],
)
def test_litgpts_windows_in_the_words_of_each_release(keys, windows, tmp_path):
    assert [layer.attention.window for layer in of_litgpt(tmp_path, **keys).config.layers] == windows


@pytest.mark.parametrize("key", ["parallel_residual", "bias", "norm_class_name"])
def test_a_key_that_is_left_out_has_litgpts_default_which_is_not_llamas(key, tmp_path):
    with pytest.raises(weightcast.UnsupportedError, match=key):
        of_litgpt(tmp_path, without=key)


@pytest.mark.parametrize(
    "change",
    [
        {"attn_logit_softcapping": 50.0},
        {"activation_func_tanh_clamp_scale": 4.0},
        {"activation_func_tanh_clamp_scale_linear": 4.0},
        {"moe_shortcut_connection": True},
        {"normalization": "rmsnorm"},
    ],
)
def test_megatron_settings_that_are_not_read_are_refused(change, tmp_path):
    assert len(of_bridge(tmp_path).config.layers) == 4
    with pytest.raises(weightcast.UnsupportedError, match=next(iter(change))):
        of_bridge(tmp_path, **change)


def test_the_layer_count_has_the_usual_limit(tmp_path):
    with pytest.raises(weightcast.InputError, match="above the limit"):
        of_litgpt(tmp_path, n_layer=5000)
    assert "above the limit" in of_bridge(tmp_path, num_layers=5000).doubt


@pytest.mark.parametrize("text", ["7", "7\r\n", "0000007\n", "iter_0000007"])
def test_megatrons_pointer(text, tmp_path):
    for step in ("iter_0000007", "iter_0000070"):
        (tmp_path / step).mkdir()
    (tmp_path / "latest_checkpointed_iteration.txt").write_bytes(text.encode())
    assert choose_step(locate(tmp_path)).folder.name == "iter_0000007"


def test_a_trainers_own_settings_are_no_config(tmp_path):
    (tmp_path / "8B_full.yaml").write_text(LITGPT)
    with pytest.raises(weightcast.InputError, match="a trainer's own settings"):
        weightcast.load(tiny("llama").path / "model.safetensors", config=tmp_path / "8B_full.yaml")
