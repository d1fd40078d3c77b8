import numpy as np
import pytest

import weightcast
from support.exports import edit_torch, foreign_copy
from support.models import CORPUS, IDS, reference_logits, tiny
from weightcast.engines.forward import NumpySession

ROTARY = "-max_relative_positions -1"
TRAINED = {
    "llama": f"{ROTARY} -rotary_interleave -rotary_theta 700 -layer_norm rms -pos_ffn_activation_fn silu -num_kv 2",
    "sinusoids": "-position_encoding -share_decoder_embeddings -add_qkvbias -add_ffnbias -pos_ffn_activation_fn gelu",
    "parallel": f"{ROTARY} -rotary_dim 6 -parallel_residual -shared_layer_norm -multiquery -save_format safetensors",
    "window": f"{ROTARY} -sliding_window 5 -pos_ffn_activation_fn gated-gelu -norm_eps 0.01 -save_format safetensors",
}


def save_as_a_trainer_does(folder, flags):
    """OpenNMT-py's own option parser, model builder and saver, with an optimizer's state and some 200 options."""
    import torch
    from onmt.bin.train import _get_parser
    from onmt.inputters.inputter import dict_to_vocabs
    from onmt.model_builder import build_base_model
    from onmt.models.model_saver import build_model_saver
    from onmt.utils.optimizers import Optimizer
    from onmt.utils.parse import ArgumentParser

    sizes = "-layers 2 -hidden_size 60 -word_vec_size 60 -heads 6 -transformer_ff 88"
    kind = "-model_task lm -encoder_type transformer_lm -decoder_type transformer_lm -self_attn_type scaled-dot"
    files = ["-data", "{}", "-src_vocab", "unused", "-save_model", str(folder / "lm")]
    opt = _get_parser().parse_args([*files, *f"{sizes} {kind} {flags}".split()])
    ArgumentParser.update_model_opts(opt)
    ArgumentParser.validate_model_opts(opt)
    tokens = ["<unk>", "<blank>", "<s>", "</s>", *map(str, range(300))]
    vocabs = dict_to_vocabs({"src": tokens, "tgt": tokens, "data_task": "lm", "decoder_start_token": "<s>"})
    model, generator = build_base_model(opt, vocabs), torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter.data = torch.randn(parameter.shape, generator=generator) * 0.2 + (parameter.ndim == 1) * 0.5
    build_model_saver(opt, opt, model, vocabs, Optimizer.from_opt(model, opt), 0).save(1)
    with torch.no_grad():
        hidden, _ = model.eval()(torch.tensor(IDS).view(1, -1, 1), None, torch.tensor([len(IDS)]))
        return folder / "lm_step_1.pt", model.generator(hidden)[0].numpy()


@pytest.mark.parametrize("name", TRAINED)
def test_a_checkpoint_of_the_real_opennmt_computes_the_same(name, tmp_path):
    file, expected = save_as_a_trainer_does(tmp_path, TRAINED[name])
    model = weightcast.load(file)
    np.testing.assert_allclose(NumpySession(model).feed(IDS, all_logits=True), expected, atol=1e-4)
    assert (model.layout, model.generation.bos_id, model.generation.stop_ids) == ("opennmt", 2, (3,))
    report = weightcast.verify(file)
    assert report.steps["structure"].status == "passed"
    assert len(report.warnings) == ("safetensors" in TRAINED[name])  # Its loader does not find its saver's file.


@pytest.mark.parametrize(
    ("case", "overrides"),
    [
        ("llama-tied", {"max_position_embeddings": 128}),
        ("qwen2", {"max_position_embeddings": 128}),
        ("mistral-window", {"max_position_embeddings": 128, "sliding_window": 11}),
        ("phi", {"max_position_embeddings": 128, "hidden_act": "gelu_new"}),
        ("gpt2", {"activation_function": "gelu_new"}),
        ("opt", {}),
    ],
)
def test_the_way_back_to_hugging_face(case, overrides, tmp_path):
    from transformers import AutoModelForCausalLM

    file = foreign_copy(tmp_path, case, "opennmt", drop=["sliding-window"])
    weightcast.export(file, tmp_path / "hf", "hf", overrides=overrides, tokenizer=tiny(case).path)
    module = AutoModelForCausalLM.from_pretrained(tmp_path / "hf", attn_implementation="eager")
    np.testing.assert_allclose(reference_logits(module, IDS), tiny(case).logits(), atol=2e-4)
    assert module.config.max_position_embeddings == 128


def test_what_the_format_lost_is_said(tmp_path):
    tokenizer, context = weightcast.load(foreign_copy(tmp_path, "llama", "opennmt")).warnings
    assert "tokenizer=" in tokenizer
    assert 'overrides={"max_position_embeddings"' in context


def test_the_subword_model_beside_a_checkpoint_gives_it_a_tokenizer(tmp_path):
    file = foreign_copy(tmp_path, "llama", "opennmt")
    tokenizer = weightcast.load(file).tokenizer
    assert tokenizer.encode(CORPUS) == weightcast.load(tiny().path).tokenizer.encode(CORPUS)
    assert (tokenizer.decode(tokenizer.encode(CORPUS)), tokenizer.eos_id) == (CORPUS, 2)
    (tmp_path / "model.bpe.model").unlink()
    assert weightcast.load(file).tokenizer is None


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
def test_a_sentencepiece_model_beside_a_checkpoint(kind, tmp_path):
    import sentencepiece

    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS.split("\n")),
        model_prefix=tmp_path / "tokenizer",
        model_type=kind,
        vocab_size=310,
        hard_vocab_limit=False,
        byte_fallback=True,
        minloglevel=2,
    )
    original, file = tmp_path / "tokenizer.model", tmp_path / "out" / "model.pt"
    weightcast.export(tiny().path, file, "opennmt", tokenizer=original)
    text = "The lazy fox naps for 12 seconds, naïve."
    expected = sentencepiece.SentencePieceProcessor(str(original)).encode(text)
    assert weightcast.load(file).tokenizer.encode(text, add_bos=False) == expected
    step = weightcast.verify(file).steps["tokens"]
    assert (step.status, step.not_checked) == ("passed", ())


def test_a_row_appended_for_padding_is_left_out(tmp_path):
    import torch

    file = foreign_copy(tmp_path, "llama", "opennmt")
    with edit_torch(file) as saved:
        tokens = [token.replace("<blank>", "averyunlikelytoken99") for token in saved["vocab"]["src"]]
        saved["vocab"]["src"] = saved["vocab"]["tgt"] = [*tokens, "<blank>"]
        embedding = "decoder.embeddings.make_embedding.emb_luts.0.weight"
        for holder, name, value in (("model", embedding, 0), ("generator", "weight", 0), ("generator", "bias", -1e4)):
            tensor = saved[holder][name]
            saved[holder][name] = torch.cat([tensor, torch.full_like(tensor[:1], value)])
    (tmp_path / "model.vocab.txt").unlink()  # It lists the tokens as they were.
    assert weightcast.verify(file, tiny().path).steps["logits"].figures["max_error"] == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_task": "seq2seq"}, "encoder-decoder"),
        ({"num_experts": 8}, "experts"),
        ({"quant_type": "awq_gemm"}, "packed for a GPU"),
        ({"parallel_residual": True}, "lacks the tensor .*layer_norm_res"),
        ({"position_encoding": True}, "cannot combine"),
        ({"add_ffnbias": True}, "lacks the tensor"),
        ({"dec_layers": 2}, "no place for"),
        ({"optim": ...}, "lacks optim"),
    ],
    ids=str,
)
def test_refusals_name_their_cause(change, message, tmp_path):
    file = foreign_copy(tmp_path, "llama", "opennmt")
    with edit_torch(file) as saved:
        options = vars(saved["opt"]) | change
        saved["opt"].__dict__ = {key: value for key, value in options.items() if value is not ...}
    with pytest.raises(weightcast.InputError, match=message):
        weightcast.load(file)


def test_missing_shards_are_named(tmp_path):
    file = foreign_copy(tmp_path, "llama", "opennmt", format="safetensors")
    (tmp_path / "model.00.safetensors").unlink()
    with pytest.raises(weightcast.InputError, match=r"no model\.00\.safetensors"):
        weightcast.load(file)
