"""Writing transformers modules as their makers' own code saves them, with real torch and numpy."""

import argparse
import json

import numpy as np
import torch


def weights(module, dtype=torch.float32):
    return {name: tensor.to(dtype) for name, tensor in module.state_dict().items()}


def native_llama_weights(module, dtype=torch.float32):
    """Under Meta's names, with each rotary pair in adjacent rows."""
    config, state = module.config, weights(module, dtype)
    head_dim = config.head_dim or config.hidden_size // config.num_attention_heads
    native = {
        "tok_embeddings.weight": state["model.embed_tokens.weight"],
        "norm.weight": state["model.norm.weight"],
        "output.weight": state["lm_head.weight"],
    }
    for index in range(config.num_hidden_layers):
        layer = {key.split(".", 3)[3]: value for key, value in state.items() if f"layers.{index}." in key}
        own = {f"attention.w{letter}": layer[f"self_attn.{letter}_proj.weight"] for letter in "qkvo"}
        for name in ("attention.wq", "attention.wk"):
            own[name] = own[name].unflatten(0, (-1, 2, head_dim // 2)).transpose(1, 2).flatten(0, 2)
        own |= {"attention_norm": layer["input_layernorm.weight"], "ffn_norm": layer["post_attention_layernorm.weight"]}
        if "mlp.gate.weight" in layer:
            own["feed_forward.gate"] = layer["mlp.gate.weight"]
            for expert, (gate_up, down) in enumerate(
                zip(layer["mlp.experts.gate_up_proj"], layer["mlp.experts.down_proj"], strict=True)
            ):
                matrices = zip(("w1", "w3", "w2"), (*gate_up.chunk(2), down), strict=True)
                own |= {f"feed_forward.experts.{expert}.{name}": matrix.clone() for name, matrix in matrices}
        else:
            roles = {"w1": "gate", "w2": "down", "w3": "up"}
            own |= {f"feed_forward.{name}": layer[f"mlp.{role}_proj.weight"] for name, role in roles.items()}
        native |= {f"layers.{index}.{name}.weight": tensor for name, tensor in own.items()}
    return native


def write_meta(module, folder, parts=1, embedding_axis=0, dtype=torch.float32, **params):
    """Each part's tensors are views into one storage, as in Meta's 13B."""
    config = module.config
    folder.mkdir(parents=True, exist_ok=True)
    kv_heads = config.num_key_value_heads
    for part in range(parts):
        slices = {}
        for name, tensor in native_llama_weights(module, dtype).items():
            kind = name.split(".")[-2]
            axis = {"tok_embeddings": embedding_axis, "wo": 1, "w2": 1}.get(kind, 0)
            if kind in ("wk", "wv") and parts > kv_heads:
                slices[name] = tensor.chunk(kv_heads)[part * kv_heads // parts]
            else:
                slices[name] = tensor if tensor.ndim == 1 else tensor.chunk(parts, axis)[part]
        runs = torch.cat([tensor.flatten() for tensor in slices.values()]).split([t.numel() for t in slices.values()])
        state = {name: run.view(tensor.shape) for (name, tensor), run in zip(slices.items(), runs, strict=True)}
        torch.save(state | {"rope.freqs": torch.ones(8)}, folder / f"consolidated.{part:02}.pth")
    (folder / "params.json").write_text(json.dumps(_params(config) | {"vocab_size": -1, "multiple_of": 16} | params))
    return folder


def write_mistral(module, folder, form="safetensors", **params):
    from safetensors.torch import save_file

    config, state = module.config, native_llama_weights(module)
    folder.mkdir(parents=True, exist_ok=True)
    values = _params(config) | {
        "head_dim": config.head_dim or config.hidden_size // config.num_attention_heads,
        "hidden_dim": config.intermediate_size,
        "vocab_size": config.vocab_size,
        "sliding_window": config.sliding_window,
    }
    if config.model_type == "mixtral":
        values["moe"] = {"num_experts": config.num_local_experts, "num_experts_per_tok": config.num_experts_per_tok}
    (folder / "params.json").write_text(json.dumps(values | params))
    if form == "safetensors":
        save_file({name: tensor.contiguous() for name, tensor in state.items()}, folder / "consolidated.safetensors")
    elif form == "pth":
        torch.save(state, folder / "consolidated.00.pth")
    else:
        items = list(_stack_experts(state, config).items())
        for index in range(2):
            torch.save(dict(items[index::2]), folder / f"consolidated.{index:02}.pt")
    return folder


def _stack_experts(state, config):
    stacked = {name: tensor for name, tensor in state.items() if "feed_forward" not in name}
    for layer in range(config.num_hidden_layers):
        old, new = f"layers.{layer}.feed_forward", f"layers.{layer}.block_sparse_moe"
        stacked[f"{new}.gate.weight"] = state[f"{old}.gate.weight"]
        for name in ("w1", "w2", "w3"):
            experts = [state[f"{old}.experts.{index}.{name}.weight"] for index in range(config.num_local_experts)]
            stacked[f"{new}.{name}"] = torch.cat([each.T if name == "w2" else each for each in experts])
    return stacked


def _params(config):
    return {
        "dim": config.hidden_size,
        "n_layers": config.num_hidden_layers,
        "n_heads": config.num_attention_heads,
        "n_kv_heads": config.num_key_value_heads,
        "norm_eps": config.rms_norm_eps,
        "rope_theta": config.rope_parameters["rope_theta"],
    }


def metaseq_part(module, part=0, parts=1, fused=True):
    """One tensor-parallel part's parameters, in the order in which metaseq makes them."""
    state = {name.removeprefix("model.decoder."): tensor for name, tensor in weights(module).items()}

    def cut(name, axis=0):
        return state[name].chunk(parts, axis)[part]

    own = {"embed_tokens.weight": cut("embed_tokens.weight")}
    own |= {"project_in_dim.weight": state["project_in.weight"]} if "project_in.weight" in state else {}
    own["embed_positions.weight"] = state["embed_positions.weight"]
    for index in range(module.config.num_hidden_layers):
        at = f"layers.{index}."
        for group in ["kvq"] if fused else "kvq":
            for kind in ("weight", "bias"):
                thirds = [cut(f"{at}self_attn.{letter}_proj.{kind}") for letter in group]
                own[f"{at}self_attn.{'qkv' if fused else group}_proj.{kind}"] = torch.cat(thirds)
        for name in ("self_attn.out_proj", "self_attn_layer_norm", "fc1", "fc2", "final_layer_norm"):
            weight, bias = f"{at}{name}.weight", f"{at}{name}.bias"
            own[weight] = state[weight] if "norm" in name else cut(weight, 0 if name == "fc1" else 1)
            own[bias] = cut(bias) if name == "fc1" else state[bias]
    if "final_layer_norm.weight" in state:
        own |= {f"layer_norm.{kind}": state[f"final_layer_norm.{kind}"] for kind in ("weight", "bias")}
    own |= {"project_out_dim.weight": state["project_out.weight"]} if "project_out.weight" in state else {}
    return {f"decoder.{name}": tensor.clone() for name, tensor in own.items()}


def metaseq_cfg(config, parts, **changes):
    settings = {
        "arch": "transformer_lm_megatron",
        "decoder_layers": config.num_hidden_layers,
        "decoder_embed_dim": config.hidden_size,
        "decoder_ffn_embed_dim": config.ffn_dim,
        "decoder_attention_heads": config.num_attention_heads,
        "max_target_positions": config.max_position_embeddings,
        "activation_fn": "relu",
        "decoder_learned_pos": True,
        "share_decoder_input_output_embed": True,
        "no_scale_embedding": True,
        "model_parallel_size": parts,
    }
    return {"model": argparse.Namespace(**settings | changes), "common": {"model_parallel_size": parts}}


def fsdp_shards(named, shards, per_layer):
    """Yield each shard's `model` and `shard_metadata`."""
    groups = {}
    for name, tensor in named.items():
        path = ".".join(name.split(".")[:3]) if per_layer and ".layers." in name else ""
        groups.setdefault(path, {})[name.removeprefix(f"{path}.")] = tensor
    flats = {path: torch.cat([tensor.flatten() for tensor in group.values()]) for path, group in groups.items()}
    for shard in range(shards):
        model, described = {"decoder.version": torch.tensor([3.0])}, []
        for path, group in groups.items():
            share = -(-len(flats[path]) // shards)
            run = flats[path][shard * share : (shard + 1) * share]
            model[f"{path}.flat_param_0".lstrip(".")] = torch.cat([run, torch.zeros(share - len(run))])
            flat = {
                "names": list(group),
                "shapes": [tensor.shape for tensor in group.values()],
                "numels": [tensor.numel() for tensor in group.values()],
                "padding": share - len(run),
            }
            described.append({"fsdp_path": path, "params": {"flat_param_0": flat}, "shared_param_info": []})
        yield model, {"param_metadata": described, "buffer_names": ["decoder.version"]}


def write_flat_metaseq(module, folder, parts=2, shards=1, per_layer=False, described=True, cfg=True, fused=True):
    """Raw training shards, or with one shard the release of 2022."""
    folder.mkdir(parents=True, exist_ok=True)
    for part in range(parts):
        named = metaseq_part(module, part, parts, fused)
        for shard, (model, metadata) in enumerate(fsdp_shards(named, shards, per_layer)):
            saved = {"model": model, "args": None, "last_optimizer_state": {"state": {0: {"exp_avg": torch.ones(3)}}}}
            saved |= {"shard_metadata": metadata} if described else {}
            saved |= {"cfg": metaseq_cfg(module.config, parts)} if cfg else {}
            raw = f"checkpoint_last-model_part-{part}-shard{shard}.pt"
            torch.save(saved, folder / (raw if shards > 1 else f"reshard-model_part-{part}.pt"))
    return folder


def write_named_metaseq(module, folder, parts=2, **settings):
    """The release of 2023, with the part count and the metadata of the files that it was resharded from."""
    folder.mkdir(parents=True, exist_ok=True)
    _, stale = next(fsdp_shards(metaseq_part(module, 0, 4), 3, False))
    for part in range(parts):
        model = metaseq_part(module, part, parts) | {"decoder.version": torch.tensor([3.0])}
        saved = {"model": model, "cfg": metaseq_cfg(module.config, 4, **settings), "shard_metadata": stale}
        torch.save(saved, folder / f"reshard-model_part-{part}.pt")
    return folder


def write_restored_metaseq(module, folder):
    """A bare state dict, which says nothing about heads."""
    folder.mkdir(parents=True, exist_ok=True)
    state = metaseq_part(module, fused=False)
    state["decoder.output_projection.weight"] = state["decoder.embed_tokens.weight"].clone()
    torch.save(state, folder / "restored.pt")
    return folder


def write_gpt1(module, folder, pieces=10):
    folder.mkdir(parents=True, exist_ok=True)
    model = module.transformer
    arrays = [model.positions_embed.weight, model.tokens_embed.weight]
    for block in model.h:
        for layer in (block.attn.c_attn, block.attn.c_proj, block.ln_1, block.mlp.c_fc, block.mlp.c_proj, block.ln_2):
            arrays += [layer.weight[None] if layer.weight.ndim == 2 else layer.weight, layer.bias]
    (folder / "params_shapes.json").write_text(json.dumps([list(array.shape) for array in arrays]))
    vector = np.concatenate([array.detach().numpy().ravel() for array in arrays])
    for index, piece in enumerate(np.array_split(vector, pieces)):
        np.save(folder / f"params_{index}.npy", piece)
    return folder
