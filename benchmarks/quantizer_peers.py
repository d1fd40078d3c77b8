"""Round a model to symmetric int4 with another tool: `quantizer_peers.py TOOL MODEL OUT GROUP SEQUENCES.json`.

It runs in the environment of `scripts/install-environment quantizer-peers`. What is not set here is the tool's default.
"""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

AUTO_ROUND = {"iters": 200, "seqlen": 512, "batch_size": 1, "enable_torch_compile": False}
"""Its defaults are 200 steps of 8 × 2,048 tokens, which is more than the whole sample in each step."""


def llm_compressor(model, tokenizer, out, group, sequences):
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier

    weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": group}
    head = next(name for name, module in model.named_modules() if module is model.get_output_embeddings())
    recipe = GPTQModifier(config_groups={"group_0": {"targets": ["Linear"], "weights": weights}}, ignore=[head])
    samples = [{"input_ids": torch.tensor(ids), "attention_mask": torch.ones(len(ids)).long()} for ids in sequences]
    oneshot(model, processor=tokenizer, recipe=recipe, dataset=torch.utils.data.DataLoader(samples), output_dir=out)


def auto_round(model, tokenizer, out, group, sequences):
    """It takes only sequences of one length, so the tokens are joined and cut again."""
    from auto_round import AutoRound

    length = AUTO_ROUND["seqlen"]
    tokens = torch.tensor([[token for ids in sequences for token in ids]])
    samples = [each for each in tokens.split(length, dim=1) if each.shape[1] == length]
    data = {"dataset": samples, "nsamples": len(samples)}
    tuner = AutoRound(model, tokenizer=tokenizer, group_size=group, device_map="cpu", **data, **AUTO_ROUND)
    tuner.quantize_and_save(out, format="auto_round")


if __name__ == "__main__":
    tool, source, out, group, sequences = sys.argv[1:]
    is_bf16 = AutoConfig.from_pretrained(source).dtype == torch.bfloat16  # A CPU is very slow in fp16.
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16 if is_bf16 else torch.float32)
    quantize = {"llm-compressor": llm_compressor, "AutoRound": auto_round}[tool]
    quantize(model, AutoTokenizer.from_pretrained(source), out, int(group), json.loads(Path(sequences).read_text()))
