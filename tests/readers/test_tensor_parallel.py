from dataclasses import replace

import numpy as np
import pytest

import weightcast
from support.models import tiny
from weightcast.families import llama
from weightcast.families.naming import QKV
from weightcast.readers.common.tensor_parallel import Joiner
from weightcast.tensors.compose import from_array

FUSED = replace(llama.SEPARATE_EXPERTS.having(dict.fromkeys(QKV, "qkv")), fused_order=("attn.k", "attn.v", "attn.q"))


@pytest.fixture(scope="module")
def model():
    return weightcast.load(tiny("qwen3-moe").path)


def slot_of(model, name):
    return FUSED.slots(model.config)[name]


@pytest.mark.parametrize("ranks", [1, 2, 4], ids=["whole", "a kv head each", "repeated kv heads"])
def test_each_rank_fuses_its_own_share_in_the_order_of_the_naming(model, ranks):
    q, k, v = (model[f"layers.0.{module}.weight"].numpy() for module in QKV)
    k, v = (np.repeat(each.reshape(2, -1), max(1, ranks // 2), axis=0).reshape(-1, q.shape[1]) for each in (k, v))
    slices = [from_array(np.vstack(share)) for share in zip(*(np.split(x, ranks) for x in (k, v, q)), strict=True)]
    joiner = Joiner(model.config, kv_heads_may_repeat=True)
    joined = joiner.join(slot_of(model, "model.layers.0.qkv.weight"), slices)
    assert len(joined) == 3
    for name, tensor in joined.items():
        np.testing.assert_array_equal(tensor.numpy(), model[name].numpy())
    assert [check() for check in joiner.checks] == [()] * (4 if ranks == 4 else 0)


def test_slices_of_a_wider_model_are_not_taken_for_copies(model):
    slot = slot_of(model, "model.layers.0.self_attn.o_proj.weight")
    with pytest.raises(weightcast.InputError, match="in each of 2 ranks"):
        Joiner(model.config, kv_heads_may_repeat=False).join(slot, [model["layers.0.attn.o.weight"]] * 2)
