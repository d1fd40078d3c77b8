"""What Megatron-Core saves, as `torch_dist` and as rank folders.

One process fills a model, which must give transformers' logits. Megatron itself then cuts it for each parallelism.
The training loop is not on PyPI, so `args` and the folders' names are written here.
"""

import argparse
import contextlib
import warnings

import torch

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # It names each GPU library that is missing.
    from megatron.core import dist_checkpointing, parallel_state, tensor_parallel
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec
    from megatron.core.transformer import TransformerConfig
    from megatron.core.transformer.moe import moe_utils

from ..sizes import IDS
from .common import base, on_ranks

PADDED = 512
CASES = {
    "llama": ({"num_hidden_layers": 4}, {}),
    "qwen2": ({"tie_word_embeddings": True}, {"add_qkv_bias": True}),
    "llama-tied": ({}, {"rotary_interleaved": True}),
    "mixtral": ({}, {"num_moe_experts": 4, "moe_router_topk": 2}),
    "qwen3-moe": (
        {"num_experts": 4, "moe_intermediate_size": 12, "mlp_only_layers": [0], "norm_topk_prob": False},
        {"num_moe_experts": 4, "moe_router_topk": 3, "moe_ffn_hidden_size": 12, "moe_layer_freq": [0, 1]}
        | {"qk_layernorm": True, "moe_router_pre_softmax": True},
    ),
}
FORMS = {
    "llama-tp2-pp2": ("llama", {"tensor": 2, "pipeline": 2}),
    "llama-virtual": ("llama", {"tensor": 2, "pipeline": 2, "virtual_pipeline": 2}),
    "qwen2-tp2-pp2": ("qwen2", {"tensor": 2, "pipeline": 2}),
    "mixtral-tp2-ep2": ("mixtral", {"tensor": 2, "expert": 2}),
    "qwen3-moe-pp2-ep2": ("qwen3-moe", {"pipeline": 2, "expert": 2}),
}


def write(out):
    warnings.simplefilter("ignore")
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda *_: None
    tensor_parallel.get_cuda_rng_tracker().fork = lambda *_: contextlib.nullcontext()
    GPTModel.setup_embeddings_and_output_layer = lambda _: None
    moe_utils.te_general_gemm = None
    originals = {case: base(out, case, **changes)() for case, (changes, _) in CASES.items()}

    def whole(rank):
        parallel_state.initialize_model_parallel()
        for case, original in originals.items():
            [model] = _chunks(case, original.config, {})
            _fill(model, original)
            _check_logits(model, original)
            _save(out / case, [model], {}, rank)

    def cut(rank):
        for form, (case, sizes) in FORMS.items():
            parallel_state.initialize_model_parallel(**_as_keywords(sizes))
            chunks = _chunks(case, originals[case].config, sizes)
            for chunk in chunks:
                state = dist_checkpointing.load(
                    chunk.sharded_state_dict(), str(out / case / "iter_0000007"), validate_access_integrity=False
                )
                assert not chunk.load_state_dict(state, strict=False).missing_keys
            _save(out / form, chunks, sizes, rank)
            parallel_state.destroy_model_parallel()

    on_ranks(1, whole)
    on_ranks(4, cut)


def _as_keywords(sizes):
    return {f"{kind}_model_parallel_size": size for kind, size in sizes.items()}


def _chunks(case, hf, sizes):
    """This rank's part of the model: one chunk for each virtual stage."""
    config = TransformerConfig(
        num_layers=hf.num_hidden_layers,
        hidden_size=hf.hidden_size,
        ffn_hidden_size=hf.intermediate_size,
        num_attention_heads=hf.num_attention_heads,
        num_query_groups=hf.num_key_value_heads,
        normalization="RMSNorm",
        layernorm_epsilon=hf.rms_norm_eps,
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        use_cpu_initialization=True,
        pipeline_dtype=torch.float32,
        **CASES[case][1],
        **_as_keywords(sizes),
    )
    stages = range(sizes["virtual_pipeline"]) if "virtual_pipeline" in sizes else [None]
    return [
        GPTModel(
            config,
            get_gpt_decoder_block_spec(config, False, normalization="RMSNorm", vp_stage=stage),
            PADDED,
            hf.max_position_embeddings,
            pre_process=parallel_state.is_pipeline_first_stage(False, stage),
            post_process=parallel_state.is_pipeline_last_stage(False, stage),
            share_embeddings_and_output_weights=hf.tie_word_embeddings,
            position_embedding_type="rope",
            rotary_base=hf.rope_parameters["rope_theta"],
            vp_stage=stage,
        )
        for stage in stages
    ]


@torch.no_grad()
def _fill(model, original):
    vocabulary, groups = original.config.vocab_size, original.config.num_key_value_heads
    model.embedding.word_embeddings.weight[:vocabulary] = original.model.embed_tokens.weight
    if not original.config.tie_word_embeddings:
        model.output_layer.weight[:vocabulary] = original.lm_head.weight
    model.decoder.final_layernorm.weight[:] = original.model.norm.weight
    for ours, theirs in zip(model.decoder.layers, original.model.layers, strict=True):
        ours.input_layernorm.weight[:] = theirs.input_layernorm.weight
        ours.pre_mlp_layernorm.weight[:] = theirs.post_attention_layernorm.weight
        attention, source = ours.self_attention, theirs.self_attn
        for kind, fused in attention.linear_qkv.named_parameters():
            q, k, v = (getattr(each, kind) for each in (source.q_proj, source.k_proj, source.v_proj))
            if model.config.rotary_interleaved:
                q, k = (
                    each.unflatten(0, (-1, 2, source.head_dim // 2)).transpose(1, 2).flatten(0, 2) for each in (q, k)
                )
            parts = [each.chunk(groups) for each in (q, k, v)]
            fused[:] = torch.cat([part for group in zip(*parts, strict=True) for part in group])
        attention.linear_proj.weight[:] = source.o_proj.weight
        if hasattr(source, "q_norm"):
            attention.q_layernorm.weight[:] = source.q_norm.weight
            attention.k_layernorm.weight[:] = source.k_norm.weight
        if hasattr(theirs.mlp, "experts"):
            ours.mlp.router.weight[:] = theirs.mlp.gate.weight
            for index, expert in enumerate(ours.mlp.experts.local_experts):
                expert.linear_fc1.weight[:] = theirs.mlp.experts.gate_up_proj[index]
                expert.linear_fc2.weight[:] = theirs.mlp.experts.down_proj[index]
        else:
            ours.mlp.linear_fc1.weight[:] = torch.cat([theirs.mlp.gate_proj.weight, theirs.mlp.up_proj.weight])
            ours.mlp.linear_fc2.weight[:] = theirs.mlp.down_proj.weight


@torch.no_grad()
def _check_logits(model, original):
    ids = torch.tensor([IDS])
    hidden = torch.ones(1, 1, len(IDS), len(IDS), dtype=torch.bool).triu(1)
    logits = model.eval()(ids, torch.arange(len(IDS))[None], hidden)[..., : original.config.vocab_size]
    torch.testing.assert_close(logits, original(ids).logits, atol=1e-4, rtol=0)


def _save(run, chunks, sizes, rank):
    """`run` gets the `torch_dist` form, and a folder beside it the legacy form."""
    common = {"args": _args(chunks[0], sizes), "iteration": 7, "checkpoint_version": 3.0}
    keys = ["model"] if len(chunks) == 1 else [f"model{stage}" for stage in range(len(chunks))]
    step = run / "iter_0000007"
    step.mkdir(parents=True, exist_ok=True)
    torch.distributed.barrier()
    sharded = {key: chunk.sharded_state_dict() for key, chunk in zip(keys, chunks, strict=True)}
    dist_checkpointing.save(common | sharded, str(step))

    legacy = run.with_name(f"{run.name}-legacy")
    name = f"mp_rank_{parallel_state.get_tensor_model_parallel_rank():02}"
    name += f"_{parallel_state.get_pipeline_model_parallel_rank():03}" if "pipeline" in sizes else ""
    name += f"_{parallel_state.get_expert_model_parallel_rank():03}" if "expert" in sizes else ""
    folder = legacy / step.name / name
    folder.mkdir(parents=True)
    local = {key: chunk.state_dict_for_save_checkpoint() for key, chunk in zip(keys, chunks, strict=True)}
    torch.save(common | local, folder / "model_optim_rng.pt")
    if rank == 0:
        for each in (run, legacy):
            (each / "latest_checkpointed_iteration.txt").write_text("7")


def _args(model, sizes):
    """Megatron-LM makes its config from the arguments of the same names. The rest are its own."""
    shared = {key: value for key, value in vars(model.config).items() if isinstance(value, int | float | str | list)}
    renamed = ("num_moe_experts", "gated_linear_unit")
    return argparse.Namespace(
        **{key: value for key, value in shared.items() if key not in renamed},
        num_experts=model.config.num_moe_experts,
        swiglu=True,
        group_query_attention=True,
        position_embedding_type="rope",
        rotary_base=model.rotary_base,
        rotary_percent=1.0,
        use_rope_scaling=False,
        max_position_embeddings=model.max_sequence_length,
        untie_embeddings_and_output_weights=not model.share_embeddings_and_output_weights,
        padded_vocab_size=PADDED,
        params_dtype=torch.float32,
    )
