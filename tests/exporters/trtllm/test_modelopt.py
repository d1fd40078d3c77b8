"""Our tensors against those of NVIDIA's own writer."""

import json

import pytest
import torch
from safetensors.torch import load_file

import weightcast
from oracles.trtllm_modelopt import JOBS, modelopt_export

FAULTY = ("phi-tp2-unpadded-bias", "phi3-tp2", "phi3-tp4")
PLAIN = [name for name, job in JOBS.items() if not job.recipe and name not in FAULTY]


def both(name, out, **options):
    """(ours, theirs) for each rank. ModelOpt always splits the embedding."""
    job, theirs = JOBS[name], modelopt_export(name)
    weightcast.export(job.source().path, out, "trtllm", tp=job.tp, pp=job.pp, parallel_embedding="vocab", **options)
    files = sorted(path.name for path in theirs.glob("rank*"))
    assert files == sorted(path.name for path in out.glob("rank*"))
    return [(load_file(out / file), load_file(theirs / file)) for file in files]


def layout(tensors):
    return {name: (tensor.dtype, tensor.shape) for name, tensor in tensors.items()}


def nibbles(packed):
    return torch.stack([(packed << 4) >> 4, packed >> 4]).int()


@pytest.mark.parametrize("name", PLAIN)
def test_tensors_are_identical(name, tmp_path):
    for ours, theirs in both(name, tmp_path):
        if JOBS[name].case == "gemma":  # It leaves out the tied head, which the loader would fill with noise.
            theirs["lm_head.weight"] = theirs["transformer.vocab_embedding.weight"]
        assert layout(ours) == layout(theirs)
        assert [key for key in ours if not torch.equal(ours[key], theirs[key])] == []


def test_the_head_bias_is_padded_where_modelopt_forgets_to(tmp_path):
    ours, theirs = (
        torch.cat([rank["lm_head.bias"] for rank in side])
        for side in zip(*both("phi-tp2-unpadded-bias", tmp_path), strict=True)
    )
    assert ours.tolist() == [*theirs.tolist(), 0]


def test_fp8(tmp_path):
    for ours, theirs in both("llama-fp8-tp2", tmp_path, quant="fp8"):
        assert layout(ours) == layout(theirs)
        for key, tensor in ours.items():
            if tensor.dtype == torch.float8_e4m3fn:  # It divides in fp16, so values near a tie fall the other way.
                steps = (tensor.view(torch.uint8).int() - theirs[key].view(torch.uint8).int()).abs()
                assert steps.max() <= 1 and steps.float().mean() < 0.01
            else:
                torch.testing.assert_close(tensor, theirs[key], rtol=1e-6, atol=0)


def test_int4_group(tmp_path):
    for ours, theirs in both("llama-int4-tp2", tmp_path, quant="int4-group", rounding="nearest"):
        # It declares the factors on the inputs, but omits them.
        factors = [ours.pop(key) for key in list(ours) if key.endswith("prequant_scaling_factor")]
        assert len(factors) == 5 and all((factor == 1).all() for factor in factors)
        assert layout(ours) == layout(theirs)
        for key, tensor in ours.items():
            if tensor.dtype == torch.int8:
                steps = (nibbles(tensor) - nibbles(theirs[key])).abs()
                assert steps.max() <= 1 and steps.float().mean() < 0.01
            else:
                torch.testing.assert_close(tensor, theirs[key], rtol=1e-6, atol=0)
    ours, theirs = (
        json.loads((folder / "config.json").read_text())["quantization"]
        for folder in (tmp_path, modelopt_export("llama-int4-tp2"))
    )
    assert ours.items() <= theirs.items()
