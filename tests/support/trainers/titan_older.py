"""The names and orders of torchtitan 0.2.2 and 0.3.0, by the adapter of each. Their models are not built."""

import runpy
import sys
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import torch.distributed.checkpoint as dcp

from . import LIBRARIES
from .common import base

ADAPTERS = {"0.2.2": "llama3/model/state_dict_adapter.py", "0.3.0": "llama3/state_dict_adapter.py"}
HEADS = {"n_heads": 4, "n_kv_heads": 2, "head_dim": 8}


class AdapterBase:
    def __init__(self, *_):
        pass

    def _validate_hf_rope_config(self, _):
        pass


def write(out):
    original = base(out, "llama")()
    layer = SimpleNamespace(attention=SimpleNamespace(**HEADS))
    config = SimpleNamespace(dim=32, layers=[layer], enable_weight_tying=False, **HEADS)
    stand_ins = dict.fromkeys(("old", "old.args", "old.model", "torchtitan.models.common.rope"), MagicMock())
    stand_ins["torchtitan.protocols.state_dict_adapter"] = SimpleNamespace(StateDictAdapter=AdapterBase)
    for release, file in ADAPTERS.items():
        with patch.dict(sys.modules, stand_ins):
            path = LIBRARIES / f"titan-{release}" / "torchtitan" / "models" / file
            adapter = runpy.run_path(str(path), run_name="old.adapter")["Llama3StateDictAdapter"](config, None)
        dcp.save(adapter.from_hf(original.state_dict()), checkpoint_id=out / release / "step-10", no_dist=True)
