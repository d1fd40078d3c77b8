"""torchtune's names and orders, by its own converters, saved under "model" as its asynchronous saves are."""

import torch.distributed.checkpoint as dcp

from .common import base, without_init

without_init("torchtune", "torchtune.models", *(f"torchtune.models.{name}" for name in ("qwen2", "phi3", "gemma2")))


def write(out):
    from torchtune.models.convert_weights import hf_to_tune
    from torchtune.models.gemma2._convert_weights import gemma2_hf_to_tune
    from torchtune.models.phi3._convert_weights import phi3_hf_to_tune
    from torchtune.models.qwen2._convert_weights import qwen2_hf_to_tune

    converters = {"llama": hf_to_tune, "qwen2": qwen2_hf_to_tune, "phi3": phi3_hf_to_tune, "gemma2": gemma2_hf_to_tune}
    for case, convert in converters.items():
        original = base(out, case, head_dim=8)()
        state = convert(original.state_dict(), num_heads=4, num_kv_heads=2, dim=32)
        dcp.save({"model": state, "epochs_run": 1}, checkpoint_id=out / case / "dist_epoch_1", no_dist=True)
