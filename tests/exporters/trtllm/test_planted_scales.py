"""The tests of logits on both routes fail at a scale that is inverted, misnamed or missing."""

import pytest

from oracles import trtllm_source
from support.models import IDS
from support.planted import FAULTS, plant, sound_export
from support.pytorch_backend import Expected
from support.trtllm import builder_line

pytestmark = trtllm_source.needs_source()


@pytest.mark.parametrize(("target", "case", "scheme", "module", "scale", "fault"), FAULTS)
def test_a_fault_in_one_scale_fails(target, case, scheme, module, scale, fault, tmp_path):
    out = tmp_path / "out"
    _, report = sound_export(target, case, scheme, out)
    expected = Expected(out, tmp_path / "floats")

    def judge():
        if target == "hf":
            logits = trtllm_source.pytorch_logits(out, IDS)
        else:
            engine = trtllm_source.build(builder_line(report), sm=100 if scheme == "nvfp4" else 90)
            logits = trtllm_source.logits(engine, IDS)
        expected.assert_met(logits, scheme, kv_cache=scheme == "fp8-static")

    judge()
    plant(out, module, scale, fault)
    with pytest.raises((AssertionError, trtllm_source.RejectedError)):
        judge()
