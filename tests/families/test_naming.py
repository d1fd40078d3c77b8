import numpy as np
import pytest

import weightcast
from support.models import tiny
from weightcast.families import llama
from weightcast.families.naming import QKV
from weightcast.families.naming.steps import InterleaveHeads, InterleaveRope, Transpose


@pytest.fixture(scope="module")
def model():
    return weightcast.load(tiny("qwen3-moe").path)


def test_steps_compose_and_invert(model):
    steps = InterleaveRope(), InterleaveHeads(), Transpose()
    slots = llama.STACKED_EXPERTS.having(dict.fromkeys(QKV, "qkv"), *steps).slots(model.config)
    for slot in slots.values():
        stored = slot.write(model.tensors)
        assert stored.shape == slot.shape
        for name, tensor in slot.read(stored).items():
            np.testing.assert_array_equal(tensor.numpy(), model[name].numpy())

    q, k, v = (model[f"layers.1.{name}.weight"].numpy().reshape(2, -1, 16, 192) for name in QKV)
    q, k = (each.reshape(2, -1, 2, 8, 192).swapaxes(2, 3).reshape(each.shape) for each in (q, k))
    stored = slots["model.layers.1.qkv.weight"].write(model.tensors).numpy()
    np.testing.assert_array_equal(stored, np.concatenate([q, k, v], axis=1).reshape(-1, 192).T)
    stacked = slots["model.layers.1.mlp.experts.down_proj"].write(model.tensors).numpy()
    np.testing.assert_array_equal(stacked[4], model["layers.1.mlp.experts.4.down.weight"].numpy().T)


def test_a_naming_that_lacks_a_module_says_which(model):
    with pytest.raises(weightcast.UnsupportedError, match=r"no place for layers\.0\.mlp\.router\.weight"):
        llama.NAMES.slots(model.config)
