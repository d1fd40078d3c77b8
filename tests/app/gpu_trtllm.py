"""Export, build, generate and compare, with the real TensorRT-LLM 1.2 on a GPU.

pytest collects this file only when it is named: `python -m pytest tests/app/gpu_trtllm.py`.
"""

import pytest
import torch
from tensorrt_llm.runtime import ModelRunner
from transformers import AutoModelForCausalLM, AutoTokenizer

from support.cli import run

NEW_TOKENS = 24


@pytest.mark.parametrize("hub_id", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_an_engine_generates_what_transformers_would(hub_id, tmp_path):
    checkpoint, engine = tmp_path / "checkpoint", tmp_path / "engine"
    for line in (("export", "trtllm", hub_id, checkpoint, "--dtype=fp16"), ("build", checkpoint, engine)):
        result = run(*line)
        assert result.code == 0, result.err
    tokenizer = AutoTokenizer.from_pretrained(engine)
    prompt, end = tokenizer("The capital of France is Paris, and").input_ids, tokenizer.eos_token_id
    output = ModelRunner.from_dir(str(engine)).generate(
        [torch.tensor(prompt, dtype=torch.int32)],
        max_new_tokens=NEW_TOKENS,
        end_id=end,
        pad_id=end,
        top_k=1,
        output_sequence_lengths=True,
        return_dict=True,
    )
    ids = output["output_ids"][0, 0, : output["sequence_lengths"][0, 0]].cpu().long()
    assert len(ids) > len(prompt) + 4
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(hub_id, dtype=torch.float32)(ids[None]).logits[0]
    # fp16 may break a near tie the other way, so each choice is held to be nearly the best, not the best.
    logits, chosen = logits[len(prompt) - 1 : -1], ids[len(prompt) :, None]
    assert (logits.amax(1, keepdim=True) - logits.gather(1, chosen)).max() < 0.25
