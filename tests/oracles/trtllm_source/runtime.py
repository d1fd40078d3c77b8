"""Runs the networks of a build on one prompt: the ranks of a stage in step, and the stages in turn."""

import json
from pathlib import Path

import torch
from tensorrt_llm.builder import EngineConfig

from . import ranges
from .network import ENGINES


def logits(engine, ids, windows=(), inputs_of=lambda config: {}):
    """Windows repeat over the layers, as the server's do. `inputs_of` gives further inputs of a rank, by name."""
    ranges.USED.clear()
    text = (Path(engine) / "config.json").read_text()
    mapping = json.loads(text)["pretrained_config"]["mapping"]
    positions = torch.arange(len(ids), dtype=torch.int32)
    prompt = {"input_ids": torch.tensor(ids).int(), "position_ids": positions, "last_token_ids": positions + 1}
    outputs = [{}] * mapping["tp_size"]
    for first in range(0, mapping["world_size"], mapping["tp_size"]):
        runs = []
        for rank, earlier in enumerate(outputs, first):
            config = EngineConfig.from_json_str(text)
            model = config.pretrained_config
            model.set_rank(rank)
            sizes = windows or [config.build_config.max_seq_len]
            layers = model.mapping.pp_layers(model.num_hidden_layers)
            inputs = prompt | inputs_of(config)
            inputs["host_max_attention_window_sizes"] = torch.tensor([sizes[layer % len(sizes)] for layer in layers])
            inputs["hidden_states_input"] = earlier.get("hidden_states_output")
            runs.append(_run(ENGINES[(Path(engine) / f"rank{rank}.engine").read_bytes()], inputs))
        outputs = _in_step(runs)
    assert all(torch.equal(each["logits"], outputs[0]["logits"]) for each in outputs), "The ranks disagree."
    return outputs[0]["logits"][:, : model.vocab_size].numpy()


def _run(network, inputs):
    """Yields (function, share) at each collective and is sent the result. It ends by yielding (None, outputs)."""
    values = {tensor: inputs[tensor.name] for tensor in network.inputs if inputs.get(tensor.name) is not None}

    def value_of(tensor):
        """A layer may be given an input that was added after it."""
        if tensor not in values:
            values.update(zip(tensor.layer.outputs, tensor.layer.run(value_of), strict=True))
        return values[tensor]

    for layer in network.layers:
        if layer.collective:
            values[layer.outputs[0]] = yield layer.collective, values[layer.inputs[0]]
        else:
            value_of(layer.outputs[0])
    yield None, {tensor.name: values[tensor] for tensor in network.outputs}


def _in_step(runs):
    result = None
    while True:
        functions, shares = zip(*(run.send(result) for run in runs), strict=True)
        assert len(set(functions)) == 1, "The ranks wait for different collectives."
        if functions[0] is None:
            return shares
        result = functions[0](shares)
