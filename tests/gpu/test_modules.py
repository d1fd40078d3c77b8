"""A model that lies on a GPU is exported from there."""

import copy
from pathlib import Path

import weightcast
from support.models import tiny
from support.quantized import assert_same_bits, tensors_in


def test_it_gives_the_saved_weights_and_stays_where_it_is():
    model = tiny()
    module = copy.deepcopy(model.module).cuda()
    weightcast.export(module, "out", "hf", tokenizer=model.path, verify=True)
    assert_same_bits(tensors_in(Path("out")), tensors_in(model.path))
    assert all(parameter.is_cuda for parameter in module.parameters())
