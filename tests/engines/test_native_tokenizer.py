"""The C++ tokenizer against the `tokenizers` library."""

import json
import random
import unicodedata

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, trainers
from tokenizers import pre_tokenizers as pre

import weightcast
from support.cli import run
from support.exports import edit_safetensors
from support.synthetic import model_for
from support.vocabularies import CORPUS, LLAMA3_PATTERN, TEXTS, byte_level
from weightcast.engines.native import NativeSession

QWEN_PATTERN = LLAMA3_PATTERN.replace("{1,3}", "")
TEKKEN_PATTERN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
ADDED = [
    AddedToken("<s>", special=True, normalized=False),
    AddedToken("<|end|>", special=True, rstrip=True, normalized=False),
    AddedToken("<mask>", lstrip=True, normalized=False),
    AddedToken("né e", normalized=True),
    AddedToken("\t\t", normalized=True),
    AddedToken("\t\t\t\t", normalized=True),
]
FRAGMENTS = [
    *(token.content for token in ADDED),
    *" \n\r\t\0\a\x85\xa0\u3000\u200d▁'/,.$3٣½ⅣAéſKİΣǅ世가\u1100\u1161\u11a8\u0301\u0323\u212b🙂",
    *("the", " The", "'LL", "'s", "  ", "<s", "1234"),
]
BYTES = pre.ByteLevel(add_prefix_space=False, use_regex=False)
FALLBACK = {"byte_fallback": True, "fuse_unk": True, "unk_token": "<unk>"}
MARK_SPACES = normalizers.Replace(" ", "▁")


def split_bytes(pattern, behavior="isolated", invert=False):
    return pre.Sequence([pre.Split(Regex(pattern), behavior, invert), BYTES])


RECIPES = {
    "gpt2": (None, pre.ByteLevel(add_prefix_space=False), {}),
    "prefix-space": (normalizers.NFD(), pre.ByteLevel(add_prefix_space=True), {}),
    "smollm2": (None, pre.Sequence([pre.Digits(True), pre.ByteLevel(add_prefix_space=False)]), {}),
    "llama3": (None, split_bytes(LLAMA3_PATTERN), {"ignore_merges": True}),
    "qwen": (normalizers.NFC(), split_bytes(QWEN_PATTERN), {}),
    "tekken": (None, split_bytes(TEKKEN_PATTERN), {}),
    "inverted": (normalizers.Lowercase(), split_bytes(r"[a-z]+|\d", "removed", invert=True), {}),
    "falcon": (None, pre.Sequence([pre.Punctuation("contiguous"), pre.Digits(), pre.WhitespaceSplit(), BYTES]), {}),
    "llama2": (normalizers.Sequence([normalizers.Prepend("▁"), MARK_SPACES]), None, FALLBACK),
    "mistral": (None, pre.Metaspace(prepend_scheme="first", split=False), FALLBACK),
    "metaspace": (normalizers.Replace(Regex(" {2,}"), " "), pre.Metaspace(), {"unk_token": "<unk>", "fuse_unk": True}),
    "gemma3": (MARK_SPACES, pre.Split("\n", "merged_with_previous"), FALLBACK),
    "gpt1": (
        normalizers.BertNormalizer(),
        pre.BertPreTokenizer(),
        {"unk_token": "<unk>", "end_of_word_suffix": "</w>"},
    ),
}


def trained(normalizer, splitter, options):
    tokenizer = Tokenizer(models.BPE(**options))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, splitter
    byte_tokens = [f"<0x{byte:02X}>" for byte in range(256)] if options.get("byte_fallback") else []
    trainer = trainers.BpeTrainer(
        vocab_size=600,
        special_tokens=["<unk>", *byte_tokens],
        initial_alphabet=[] if "unk_token" in options else pre.ByteLevel.alphabet(),
        show_progress=False,
        **{key: options[key] for key in options.keys() & {"end_of_word_suffix"}},
    )
    tokenizer.train_from_iterator([*CORPUS, *fuzz(1, 30)], trainer)
    spec = json.loads(tokenizer.to_str())
    del spec["added_tokens"][1:]
    tokenizer = Tokenizer.from_str(json.dumps(spec))
    # BERT's normalizer turns the tabs into spaces, and its reference then makes tokens of those.
    tokenizer.add_tokens(ADDED[:4] if "end_of_word_suffix" in options else ADDED)
    return tokenizer


def fuzz(seed, count):
    generator = random.Random(seed)
    return ["".join(generator.choices(FRAGMENTS, k=generator.randint(1, 14))) for _ in range(count)]


def export(folder, tokenizer):
    """Returns the file and the export's warnings."""
    tokenizer.save(str(folder / "tokenizer.json"))
    report = weightcast.export(model_for(folder / "tokenizer.json"), folder / "model.yalm", "yalm", dtype="fp32")
    return folder / "model.yalm", report.warnings


@pytest.mark.parametrize("name", RECIPES)
def test_ids_are_those_of_the_library(tmp_path, name):
    reference = trained(*RECIPES[name])
    path, warnings = export(tmp_path, reference)
    session = NativeSession(path, threads=1)
    assert not warnings and not session.tokenizer_caveat
    for text in (*TEXTS, *fuzz(2, 600)):
        assert session.encode(text, plain_prompt=False) == reference.encode(text).ids, ascii(text)


@pytest.mark.parametrize("name", ["qwen", "tekken", "falcon", "gpt1"])
def test_the_unicode_tables(tmp_path, name):
    """Every character with a decomposition, a case or a combining class, and a sample of the others."""
    normalizer, splitter, _ = RECIPES[name]
    reference = trained(normalizer, pre.Sequence([splitter, BYTES]) if name == "gpt1" else splitter, {})
    session = NativeSession(export(tmp_path, reference)[0], threads=1)
    characters = [
        char
        for char in map(chr, [*range(0xD800), *range(0xE000, 0x32000)])
        if unicodedata.decomposition(char) or unicodedata.combining(char) or char.lower() != char or ord(char) % 37 == 0
    ]
    for start in range(0, len(characters), 200):
        text = "".join(f"th{char}\u0323e " for char in characters[start : start + 200])
        assert session.encode(text, plain_prompt=False) == reference.encode(text).ids, hex(ord(characters[start]))


@pytest.mark.parametrize("name", ["gpt2", "gemma3"])
def test_tokens_print_as_their_bytes(tmp_path, name):
    session = NativeSession(export(tmp_path, trained(*RECIPES[name]))[0], threads=1)
    text = "a\0\a\0 é🙂 né e\t\t\n"
    assert b"".join(map(session.token_bytes, session.encode(f"<s>{text}<|end|>"))) == text.encode()


@pytest.mark.parametrize(
    ("change", "step"),
    [
        (lambda t: setattr(t, "normalizer", normalizers.NFKC()), "NFKC"),
        (lambda t: setattr(t, "pre_tokenizer", split_bytes(r"\w+")), "pattern"),
        (lambda t: setattr(t, "pre_tokenizer", split_bytes(r"\p{L}++")), "pattern"),
        (lambda t: setattr(t, "pre_tokenizer", split_bytes(r"(?i:é)")), "pattern"),
        (lambda t: setattr(t, "pre_tokenizer", pre.Sequence([pre.Whitespace(), BYTES])), "Whitespace"),
        (lambda t: t.add_tokens([AddedToken("he", single_word=True)]), "single_word"),
    ],
)
def test_a_step_that_the_engine_lacks_is_announced_and_run_stays_exact(tmp_path, change, step):
    reference = byte_level()
    change(reference)
    path, (warning,) = export(tmp_path, reference)
    assert step in warning and step in NativeSession(path).tokenizer_caveat
    result = run("run", path, "--prompt", "the ﬁne é he", "--max-tokens", 1, "--json").json
    assert result["engine"] == "native" and result["prompt_ids"] == reference.encode("the ﬁne é he").ids


@pytest.mark.parametrize(("eos", "stops"), [("[1, 2]", [1, 2]), ("7", [7]), ("None", [])])
def test_a_file_of_upstreams_converter_goes_by_longest_match(tmp_path, eos, stops):
    reference = trained(*RECIPES["gemma3"])
    path, _ = export(tmp_path, reference)
    with edit_safetensors(path) as (tensors, metadata):
        del tensors["tokenizer.json"], metadata["tokenizer_config"]
        metadata.update(bos_token_id="5", eos_token_id=eos)
    session = NativeSession(path)
    assert session.stop_ids == [*stops, reference.token_to_id("<|end|>")]
    longest = max((token for token in reference.get_vocab() if "▁" in token), key=len)
    expected = [5, *map(reference.token_to_id, [longest, "<0xCE>", "<0xB6>", "a"])]
    assert session.encode(longest.replace("▁", " ") + "ζa") == expected
    assert "longest match" in run("run", path, "--prompt", "a", "--max-tokens", 1).err
