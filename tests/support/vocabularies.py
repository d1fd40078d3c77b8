"""Small tokenizers of every kind, trained and written by their makers' libraries."""

import base64
import functools
import io
import json
import random

import sentencepiece
import tiktoken
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from weightcast.canonical.tokenizer.kimi import PATTERN as KIMI_PATTERN

PROSE = "The lighthouse keeper didn't sleep; she'd counted 1,204 waves by dawn, and THE tide was still rising."
CODE = "def area(r):\n    if r < 0:\n\t\traise ValueError(r)  # no ##\n\n        return 3.14159 * r ** 2\r\n"
FOREIGN = "Crème brûlée, Straße, Привет, мир! 世界你好 ﬁne ① e\u0301 🙂"
CORPUS = [PROSE, CODE, FOREIGN, "3333 + 777 = 4110, 1234567", "a" + " " * 9 + "b ----- ==== #### ##"] * 3
_random = random.Random(3)
TEXTS = [
    *CORPUS[:5],
    "",
    "3333+777",
    "unseen: ζ ☃ \x01",
    *(" " * n + "x" + " " * n for n in range(1, 12)),
    *("".join(_random.choices([*" \n\t-=3.é世", "the", "  "], k=20)) for _ in range(100)),
]
LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|"
    r"\s*[\r\n]+|\s+(?!\S)|\s+"
)
TEKKEN_PATTERN = r" ?\p{Lu}*\p{Ll}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+|\p{L}+"
AS_LLAMA2 = {
    "model_type": "bpe",
    "vocab_size": 480,
    "byte_fallback": True,
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
    "allow_whitespace_only_pieces": True,
    "split_digits": True,
}


def write_sentencepiece(file, corpus=CORPUS, **options):
    model = io.BytesIO()
    options = AS_LLAMA2 | {"hard_vocab_limit": False, "minloglevel": 3, "num_threads": 1} | options
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(corpus), model_writer=model, **options)
    file.write_bytes(model.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def byte_level(size=420, special=(), pattern=None):
    tokenizer = Tokenizer(models.BPE())
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=pattern is None)
    split = [pre_tokenizers.Split(Regex(pattern), "isolated")] if pattern else []
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*split, to_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    return _trained(tokenizer, size, special, initial_alphabet=pre_tokenizers.ByteLevel.alphabet())


def word_suffix():
    tokenizer = Tokenizer(models.BPE(end_of_word_suffix="</w>"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.Whitespace()
    return _trained(tokenizer, 200, ["<unk>"], end_of_word_suffix="</w>")


def write_vocab_and_merges(tokenizer, folder, vocab="vocab.json", merges="merges.txt"):
    tokenizer.model.save(str(folder))
    (folder / "vocab.json").rename(folder / vocab)
    (folder / "merges.txt").rename(folder / merges)


def write_tiktoken(file):
    """With one word that no merges lead to, as Llama 3 has many."""
    table = [*_ranked(LLAMA3_PATTERN), b"unseen"]
    file.write_bytes(b"".join(base64.b64encode(token) + b" %d\n" % rank for rank, token in enumerate(table)))
    return _encoding(table, LLAMA3_PATTERN)


def write_kimi(folder):
    """Returns the encoding that Moonshot's class builds from these files."""
    table = _ranked(KIMI_PATTERN)
    lines = (base64.b64encode(token) + b" %d\n" % rank for rank, token in enumerate(table))
    (folder / "tiktoken.model").write_bytes(b"".join(lines))
    (folder / "tokenization_kimi.py").write_text("class TikTokenTokenizer: ...\n")
    special = {"[BOS]": len(table), "[EOS]": len(table) + 1, "<|im_end|>": len(table) + 2}
    config = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "added_tokens_decoder": {id: {"content": token, "special": True} for token, id in special.items()},
        "bos_token": "[BOS]",
        "eos_token": "[EOS]",
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    ranks = {token: rank for rank, token in enumerate(table)}
    return tiktoken.Encoding("kimi", pat_str=KIMI_PATTERN, mergeable_ranks=ranks, special_tokens=special)


def write_tekken(file, specials=30, **more):
    """The last 20 ranks lie beyond the vocabulary. Returns an encoding of ranks, not of ids."""
    table = _ranked(TEKKEN_PATTERN)
    config = {
        "pattern": TEKKEN_PATTERN,
        "default_vocab_size": specials + len(table) - 20,
        "default_num_special_tokens": specials,
    }
    vocab = [{"rank": n, "token_bytes": base64.b64encode(t).decode(), "token_str": None} for n, t in enumerate(table)]
    write_json(file, {"config": config, "vocab": vocab, **more})
    return _encoding(table[:-20], TEKKEN_PATTERN)


def write_json(file, value):
    file.write_text(json.dumps(value), encoding="utf-8")


def _trained(tokenizer, size, special, **options):
    trainer = trainers.BpeTrainer(vocab_size=size, special_tokens=list(special), show_progress=False, **options)
    tokenizer.train_from_iterator(CORPUS, trainer)
    return tokenizer


@functools.cache
def _ranked(pattern):
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    vocab = byte_level(pattern=pattern).get_vocab()
    return [bytes(map(byte_of.get, token)) for token in sorted(vocab, key=vocab.get)]


def _encoding(table, pattern):
    ranks = {token: rank for rank, token in enumerate(table)}
    return tiktoken.Encoding("small", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
