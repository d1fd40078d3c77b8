"""Faults that converters really make, and that the targets' loaders accept. None has a manifest to give it away."""

# ruff: noqa: E501  (one fault a line)

import json
import re
import shutil

import pytest
import torch

import weightcast
from support.exports import edit_json, edit_safetensors, edit_torch, foreign_copy, source_of

HEAD = 16
TRT, ONMT, YALM, HF = "transformer.layers.1.", "decoder.transformer_layers.1.", "model.layers.1.", "model.layers.1."


def swap(first, second):
    def change(tensors):
        tensors[first], tensors[second] = tensors[second], tensors[first]

    return change


def alter(name, function):
    return lambda tensors: tensors.update({name: function(tensors[name])})


def setting(**values):
    return lambda config: config.update(values)


def rename(old, new):
    return lambda mapping: mapping.update({new: mapping.pop(old)})


def remove(key):
    return lambda mapping: mapping.pop(key)


def poke(index, function):
    def change(tensor):
        tensor[index] = function(tensor[index])
        return tensor

    return change


def next_but_one(values):
    """Two steps of a 16-bit float away, which no rounding explains."""
    return (values.view(torch.int16) + 2).view(values.dtype)


def rolled_heads(tensor):
    return tensor.roll(HEAD, 0)


def adjacent_pairs(tensor):
    return tensor.view(-1, 2, HEAD // 2, tensor.shape[1]).transpose(1, 2).reshape(tensor.shape)


def in_files(pattern, change, part=0):
    def mutate(out):
        files = [out] if out.is_file() else list(out.glob(pattern))
        assert files
        for file in files:
            with edit_safetensors(file) as parts:
                change(parts[part])

    return mutate


def rank(number, change):
    return in_files(f"rank{number}.safetensors", change)


def tensors(change):
    return in_files("*.safetensors", change)


def metadata(change):
    return in_files("", change, part=1)


def in_json(name, change):
    def mutate(out):
        with edit_json(out / name) as values:
            change(values)

    return mutate


def config(change):
    return in_json("config.json", change)


def embedded(key, change):
    def mutate(values):
        parsed = json.loads(values[key])
        change(parsed)
        values[key] = json.dumps(parsed)

    return metadata(mutate)


def saved(key, change):
    def mutate(out):
        with edit_torch(out) as checkpoint:
            change(vars(checkpoint[key]) if key == "opt" else checkpoint[key])

    return mutate


def vocabulary(change):
    def mutate(vocab):
        vocab["src"] = vocab["tgt"] = change(list(vocab["src"]))

    return saved("vocab", mutate)


def exchanged(first, second):
    return lambda tokens: [{first: second, second: first}.get(token, token) for token in tokens]


def swap_ranks(first, second):
    def mutate(out):
        a, b, spare = (out / f"rank{number}.safetensors" for number in (first, second, "x"))
        a.rename(spare), b.rename(a), spare.rename(b)

    return mutate


def phi3_cut_into_row_blocks(out):
    """As NVIDIA's writers do: rank 0 gets all of up, and rank 1 all of gate."""
    name = TRT + "mlp.fc.weight"
    with edit_safetensors(out / "rank0.safetensors") as (a, _), edit_safetensors(out / "rank1.safetensors") as (b, _):
        a[name], b[name] = (torch.cat(halves) for halves in zip(a[name].chunk(2), b[name].chunk(2), strict=True))


def coarse_int8(stored):
    stored[YALM + "mlp.down.weight"].zero_()
    stored[YALM + "mlp.down.scale"].mul_(1000)


def stale_shard(out):
    shutil.copy(out.with_name("model.00.safetensors"), out.with_name("model.old.safetensors"))


def swap_merges(out):
    file = out.with_name("model.bpe.model")
    header, first, second, *rest = file.read_text(encoding="utf-8").split("\n")
    file.write_bytes("\n".join([header, second, first, *rest]).encode())


def swap_ids(spec):
    vocab = spec["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]


def trt(case="llama", **options):
    return case, "trtllm", {"tp": 2} | options


def onmt(case="llama", **options):
    return case, "opennmt", options


def yalm(case="llama", **options):
    return case, "yalm", options


def hf(case="llama", **options):
    return case, "hf", options


QKV, FIRST = TRT + "attention.qkv.weight", "transformer.layers.0."
EMBEDDING = "decoder.embeddings.make_embedding."
# fmt: off
FAULTS = {
    "trtllm: gate and up swapped": (trt(), tensors(swap(TRT + "mlp.fc.weight", TRT + "mlp.gate.weight")), "values", r"layers\.1\.mlp\.fc\.weight in .*rank0"),
    "trtllm: heads rolled on one rank": (trt(), rank(1, alter(QKV, rolled_heads)), "values", r"layers\.1\.attention\.qkv\.weight in .*rank1\.safetensors"),
    "trtllm: Meta's rope pairs": (trt(), tensors(alter(QKV, adjacent_pairs)), "values", r"attn\.q\.weight\[1, 0\]"),
    "trtllm: one value two steps off": (trt(dtype="bf16"), rank(1, alter(TRT + "mlp.proj.weight", poke((slice(5, 6), slice(7, 8)), next_but_one))), "values", r"rank1.*down\.weight\[5, 143\]"),
    "trtllm: NaN": (trt(), rank(1, alter(QKV, poke((0, 0), lambda _: torch.nan))), "values", "rank1.* holds NaN"),
    "trtllm: the default rope base": (trt(), config(remove("rotary_base")), "values", r"rope\.theta of layer 0 is 10000"),
    "trtllm: Hugging Face's name for the base": (trt(), config(rename("rotary_base", "rope_theta")), "structure", "Did you mean rotary_base"),
    "trtllm: a misspelt key": (trt(), config(rename("norm_epsilon", "norm_epsilion")), "structure", "Did you mean norm_epsilon"),
    "trtllm: GPT-J's rope pairs": (trt(), config(setting(position_embedding_type="rope_gptj")), "structure", "rope_gptj"),
    "trtllm: scaling dropped": (trt("llama-llama3"), config(setting(rotary_scaling=None)), "values", r"rope\.scaling of layer 0 is None"),
    "trtllm: yarn's default length": (trt("llama-yarn"), config(lambda c: c["rotary_scaling"].pop("original_max_position_embeddings")), "values", "original_context of layer 0 is 4096"),
    "trtllm: short factors for long": (trt("phi3-longrope"), config(swap("longrope_scaling_short_factors", "longrope_scaling_long_factors")), "values", r"scaling\.short"),
    "trtllm: another epsilon": (trt(), config(setting(norm_epsilon=1e-6)), "values", r"norm\.eps is 1e-06"),
    "trtllm: a bias divided by tp": (trt("gpt2"), tensors(alter(TRT + "mlp.proj.bias", lambda bias: bias / 2)), "values", r"mlp\.proj\.bias"),
    "trtllm: a bias on rank 0 alone": (trt("gpt2"), rank(1, alter(TRT + "attention.dense.bias", torch.zeros_like)), "structure", r"dense\.bias in .*rank1.* must be a copy"),
    "trtllm: biases not declared": (trt("llama-biases"), config(setting(attn_bias=False)), "structure", r"no place for.*\.bias"),
    "trtllm: ranks swapped": (trt(), swap_ranks(0, 1), "structure", "padding"),
    "trtllm: inner ranks swapped": (trt(tp=4), swap_ranks(0, 1), "values", "rank0"),
    "trtllm: stages swapped": (trt(tp=1, pp=3), swap_ranks(1, 2), "structure", r"rank2.* lacks the tensor transformer\.ln_f"),
    "trtllm: layers swapped": (trt(), tensors(swap(FIRST + "mlp.proj.weight", TRT + "mlp.proj.weight")), "values", r"layers\.0\.mlp\.proj"),
    "trtllm: a kv head copied wrongly": (trt(tp=4), rank(1, alter(QKV, poke(-1, torch.neg))), "structure", "rank1.* must be a copy of .*rank0"),
    "trtllm: experts swapped": (trt("mixtral", moe_ep=2), rank(1, alter(TRT + "mlp.proj.weight", lambda w: w.flip(0))), "values", r"rank1.*experts\.2\.down"),
    "trtllm: experts hold gate before up": (trt("mixtral", moe_ep=2), tensors(alter(TRT + "mlp.fc.weight", lambda w: w.roll(w.shape[1] // 2, 1))), "values", r"experts\.0\.gate"),
    "trtllm: experts not renormalised": (trt("mixtral", moe_ep=2), config(lambda c: c["moe"].update(normalization_mode=0)), "values", "renormalize"),
    "trtllm: a router in fp16": (trt("mixtral", moe_ep=2), tensors(alter(TRT + "mlp.router.weight", torch.Tensor.half)), "structure", "is fp16, but must be fp32"),
    "trtllm: Phi-3 cut into row blocks": (trt("phi3"), phi3_cut_into_row_blocks, "values", r"mlp\.fc\.weight"),
    "trtllm: Gemma's norm without its 1": (trt("gemma"), tensors(alter("transformer.ln_f.weight", lambda w: w - 1)), "values", "ln_f"),
    "trtllm: OPT's default norm placement": (trt("opt"), config(remove("do_layer_norm_before")), "structure", "ln_f"),
    "trtllm: OPT's position offset kept": (trt("opt"), tensors(alter("transformer.position_embedding.weight", lambda w: w.roll(2, 0))), "values", "position_embedding"),
    "trtllm: a matrix not transposed": (trt("gpt2", tp=1), tensors(alter(TRT + "attention.dense.weight", torch.t)), "values", "dense"),
    "trtllm: a tied head left out": (trt("llama-tied"), tensors(remove("lm_head.weight")), "structure", "lacks the tensor lm_head"),
    "trtllm: a rank missing": (trt(), lambda out: (out / "rank1.safetensors").unlink(), "structure", "rank1.safetensors is missing"),
    "trtllm: a stale rank": (trt(), lambda out: shutil.copy(out / "rank1.safetensors", out / "rank2.safetensors"), "structure", "rank2.* no place"),
    "trtllm: fp8 scales not moved with their rows": (trt("tiled", quant="fp8"), rank(1, alter(FIRST + "attention.qkv.per_channel_scale", lambda s: s.roll(1))), "values", "rank1"),
    "trtllm: int4 nibbles swapped": (trt("tiled", quant="int4-group"), tensors(alter(FIRST + "mlp.proj.weight", lambda w: (w << 4) | (w >> 4) & 15)), "values", "proj"),
    "trtllm: one int4 value a step off": (trt("tiled", quant="int4-group"), rank(1, alter(FIRST + "mlp.fc.weight", poke((3, 9), lambda byte: byte ^ 1))), "values", r"rank1.*gate\.weight\[262, 9\]"),
    "trtllm: another stop id": (trt(), in_json("generation_config.json", setting(eos_token_id=0)), "tokens", "stops at"),
    "opennmt: gate and up swapped": (onmt(), saved("model", swap(ONMT + "feed_forward.w_1.weight", ONMT + "feed_forward.w_3.weight")), "values", "w_1"),
    "opennmt: keys and values swapped": (onmt(), saved("model", swap(ONMT + "self_attn.linear_keys.weight", ONMT + "self_attn.linear_values.weight")), "values", "linear_keys"),
    "opennmt: the other rope pairs": (onmt(), saved("opt", setting(rotary_interleave=True)), "values", "linear_query"),
    "opennmt: the default rope base": (onmt(), saved("opt", remove("rotary_theta")), "values", "theta"),
    "opennmt: no rope": (onmt(), saved("opt", remove("max_relative_positions")), "values", "rope of layer 0 is None"),
    "opennmt: a misspelt option": (onmt(), saved("opt", rename("norm_eps", "norm_esp")), "structure", "Did you mean norm_eps"),
    "opennmt: a width that would crop": (onmt(), saved("opt", setting(transformer_ff=256)), "structure", r"has shape \[272, 192\]"),
    "opennmt: a window one too wide": (onmt("mistral-window", drop=["sliding-window"]), saved("opt", setting(sliding_window=11)), "values", "window of layer 0 is 12"),
    "opennmt: a head shared by mistake": (onmt(), saved("opt", setting(share_decoder_embeddings=True)), "structure", "must be a copy"),
    "opennmt: a generator bias": (onmt(), saved("generator", alter("bias", lambda bias: bias + 0.01)), "values", r"head\.bias"),
    "opennmt: the embedding not divided": (onmt("gpt2"), saved("model", alter(EMBEDDING + "emb_luts.0.weight", lambda w: w * 192**0.5)), "values", "emb_luts"),
    "opennmt: rubbish after the positions": (onmt("gpt2"), saved("model", alter(EMBEDDING + "pe.pe", poke(4998, torch.ones_like))), "structure", "padding"),
    "opennmt: padded q not rescaled": (onmt("llama-narrow-heads"), saved("model", alter(ONMT + "self_attn.linear_query.weight", lambda w: w * 0.75**0.5)), "values", "linear_query"),
    "opennmt: rubbish in a head's padding": (onmt("llama-narrow-heads"), saved("model", alter(ONMT + "self_attn.linear_keys.weight", poke((15, 0), lambda _: 0.001))), "values", r"k\.weight\[15, 0\]"),
    "opennmt: epsilon not rescaled": (onmt("llama-wide-heads"), saved("opt", setting(norm_eps=1e-5)), "values", "eps"),
    "opennmt: a shifted vocabulary": (onmt(), vocabulary(lambda tokens: [*tokens[:5], *tokens[6:], tokens[5]]), "tokens", "token 5 is"),
    "opennmt: a duplicate token": (onmt(), vocabulary(lambda tokens: [*tokens[:-1], "a"]), "structure", "more than once"),
    "opennmt: the stop token is padding": (onmt(), vocabulary(exchanged("</s>", "<blank>")), "tokens", "attention would not see it"),
    "opennmt: a start token too many": (onmt(), saved("vocab", setting(decoder_start_token="</s>")), "tokens", "decoder_start_token"),
    "opennmt: merges out of order": (onmt(), swap_merges, "tokens", "merge 0"),
    "opennmt: a stale shard": (onmt(format="safetensors"), stale_shard, "structure", "also in model.old"),
    "yalm: gate and up swapped": (yalm(), tensors(swap(YALM + "mlp.w1.weight", YALM + "mlp.w3.weight")), "values", "w1"),
    "yalm: k interleaved twice": (yalm(), tensors(alter(YALM + "attn.wk.weight", adjacent_pairs)), "values", "wk"),
    "yalm: heads rolled under an fp8 cast": (yalm(dtype="fp8"), tensors(alter(YALM + "attn.wq.weight", lambda w: rolled_heads(w.view(torch.uint8)).view(w.dtype))), "values", "wq"),
    "yalm: the head dropped": (yalm(), tensors(remove("model.output.weight")), "values", r"head\.weight"),
    "yalm: half of each head rotated": (yalm(), metadata(setting(rotary_dim="8")), "values", r"rope\.dims"),
    "yalm: the context not cut to the window": (yalm("mistral-window", profile="upstream"), metadata(setting(max_seq_len="128")), "values", "window"),
    "yalm: scaling dropped": (yalm("llama-llama3"), embedded("ext_config", lambda c: c["layers"][0]["sublayers"][0]["op"]["rope"].update(scaling=None)), "values", "scaling"),
    "yalm: the extended profile under upstream's dtype": (yalm("qwen2"), metadata(setting(dtype="fp16")), "structure", "lacks the tensor"),
    "yalm: a window on the wrong layer": (yalm("gemma2"), embedded("ext_config", lambda c: c["layers"].insert(0, c["layers"].pop(1))), "values", "window"),
    "yalm: int8 scales that round all to zero": (yalm(quant="int8"), tensors(coarse_int8), "values", "down"),
    "yalm: a shifted token table": (yalm(), tensors(alter("tokenizer.tokens", lambda table: table.roll(1))), "structure", r"tokenizer\.tokens"),
    "yalm: BOS added": (yalm(), embedded("tokenizer_config", setting(add_bos=True)), "tokens", "place 0"),
    "hf: a shifted embedding": (hf(), tensors(alter("model.embed_tokens.weight", lambda w: w.roll(1, 0))), "values", "embed_tokens"),
    "hf: norms swapped": (hf(), tensors(swap(HF + "input_layernorm.weight", HF + "post_attention_layernorm.weight")), "values", "input_layernorm"),
    "hf: truncated instead of rounded": (hf(dtype="bf16"), tensors(alter("lm_head.weight", lambda _: (source_of("llama").module.lm_head.weight.data.view(torch.int32) >> 16).short().view(torch.bfloat16))), "values", "lm_head"),
    "hf: erf for tanh": (hf("gpt2"), config(setting(activation_function="gelu")), "values", "activation"),
    "hf: the soft cap dropped": (hf("gemma2"), config(setting(final_logit_softcapping=None)), "values", r"head\.soft_cap"),
    "hf: two ids exchanged": (hf(), in_json("tokenizer.json", swap_ids), "tokens", "is 'b'"),
    "hf: another pre-tokenizer": (hf(), in_json("tokenizer.json", lambda spec: spec["pre_tokenizer"].update(add_prefix_space=True)), "tokens", "in the text"),
    "hf: the chat template lost": (hf(), in_json("tokenizer_config.json", remove("chat_template")), "tokens", "chat template is missing"),
}
# fmt: on


@pytest.mark.parametrize("fault", FAULTS)
def test_the_fault_is_caught_and_named(fault, tmp_path):
    (case, target, options), mutate, step, pattern = FAULTS[fault]
    out = foreign_copy(tmp_path, case, target, **options)
    mutate(out)
    with pytest.raises(weightcast.VerificationError) as caught:
        weightcast.verify(out, source_of(case).path)
    steps = caught.value.report.steps
    assert steps["checksums"].status == "not checked"
    assert re.search(pattern, "\n".join(steps[step].failures)), caught.value.report.failures


@pytest.mark.parametrize("export", {repr(export): export for export, *_ in FAULTS.values()}.values(), ids=repr)
def test_each_passes_before_its_fault_is_made(export, tmp_path):
    case, target, options = export
    out = foreign_copy(tmp_path, case, target, **options)
    rewrite = saved("vocab", dict) if target == "opennmt" else tensors(dict)
    rewrite(out)  # so that it is not the editing itself that is caught
    assert weightcast.verify(out, source_of(case).path).steps["values"].status == "passed"
