from dataclasses import replace

import pytest

import weightcast
from support.models import tiny
from weightcast.canonical.parts.attention import Attention
from weightcast.canonical.parts.base import Part
from weightcast.canonical.parts.mlp import Mlp
from weightcast.canonical.parts.rope import LinearScaling, Rope


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        (Attention, {"kv_heads": 0}, "attention.kv_heads is 0"),
        (Mlp, {"limit": float("inf")}, "mlp.limit is inf"),
        (Rope, {"scaling": LinearScaling(-1.0)}, "LinearScaling.factor is -1.0"),
    ],
)
def test_a_size_that_is_not_positive_is_refused_by_its_path(kind, changes, message):
    config = weightcast.load(tiny().path).config
    with pytest.raises(weightcast.InputError, match=message):
        config.map(kind, lambda part: replace(part, **changes))


def test_every_part_has_the_fields_that_it_lists_as_positive():
    kinds = [Part]
    for kind in kinds:
        kinds += kind.__subclasses__()
        assert all(hasattr(kind, name) or name in kind.__dataclass_fields__ for name in kind.POSITIVE), kind
