"""llama.cpp's token ids for long and hard text, with vocabularies large enough to show a wrong split. It is a sweep.

WEIGHTCAST_VOCABULARIES names a folder of folders, each with a published tokenizer.json or Kimi's tiktoken.model.
Each pattern is also tried with a vocabulary that is trained under it, as a published one is.
"""

import base64
import json
import os
import re
import unicodedata
from pathlib import Path

import pytest
import tiktoken
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

import weightcast
from oracles import llama_cpp
from support.models import tiny
from support.vocabularies import KIMI_PATTERN, TEXTS
from weightcast.exporters.gguf import splitting
from weightcast.readers.gguf.splitters import SPLITTERS

FOLDER = os.environ.get("WEIGHTCAST_VOCABULARIES")
pytestmark = pytest.mark.skipif(not FOLDER, reason="WEIGHTCAST_VOCABULARIES names no folder.")
PUBLISHED = sorted(Path(FOLDER).iterdir()) if FOLDER else []
HARD = [
    "DON'T, it'S, we'Re getHTTPResponse iPhone McDonald's x86_64 a/b/\n/c 1234567890 3.14e-10 $5,000.25",
    "if (x) {\r\n\t\treturn y;   \r\n}\n\n\n" + " " * 70 + "end\t \n",
    "ÉCOLE école ПриВет ǅungla İstanbul नमस्ते दुनिया สวัสดีชาวโลก مَرْحَبًا 한국어 단어 ２０２４年の東京タワー 👩‍🔬",
]


@pytest.fixture(scope="module")
def lines():
    records = (Path(weightcast.__file__).parent / "calibration/texts/builtin.jsonl").read_text("utf-8").splitlines()
    texts = [json.loads(record).get("text", record) for record in records]
    return [*HARD, *TEXTS, *(line for text in texts for line in text.split("\n"))]


def assert_same_ids(folder, encode, size, lines, tmp_path):
    """Only text that a warning names may differ."""
    model = tiny(vocab_size=size + 512, hidden_size=24, num_hidden_layers=1, intermediate_size=8)
    report = weightcast.export(model.path, tmp_path / "model.gguf", "gguf", tokenizer=folder)
    text = "\n".join(lines)
    assert weightcast.load(report.output).tokenizer.encode(text) == encode(text)
    if "splitting-approximated" in report.warning_codes:
        text = "\n".join(filter(str.isascii, lines))
    if "nfc-needs-recent-build" in report.warning_codes:
        text = unicodedata.normalize("NFC", text)
    if any("spaces before a number" in warning for warning in report.warnings):
        text = re.sub(r"\s+(?=\d)", " ", text)
    assert llama_cpp.tokenize(report.output, text) == encode(text)


@pytest.mark.parametrize("folder", PUBLISHED, ids=lambda folder: folder.name)
def test_a_published_vocabulary(folder, lines, tmp_path):
    if (folder / "tiktoken.model").exists():
        entries = map(bytes.split, (folder / "tiktoken.model").read_bytes().splitlines())
        ranks = {base64.b64decode(token): int(rank) for token, rank in entries}
        encoding = tiktoken.Encoding("kimi", pat_str=KIMI_PATTERN, mergeable_ranks=ranks, special_tokens={})
        assert_same_ids(folder, encoding.encode, len(ranks), lines, tmp_path)
    else:
        theirs = Tokenizer.from_file(str(folder / "tokenizer.json"))
        assert_same_ids(folder, lambda text: theirs.encode(text).ids, theirs.get_vocab_size(), lines, tmp_path)


@pytest.mark.parametrize("name", sorted({each.name for each in splitting.SPLITTERS}))
def test_a_trained_vocabulary(name, lines, tmp_path):
    spec = json.loads(Tokenizer(models.BPE(ignore_merges=SPLITTERS[name].whole_words)).to_str())
    spec["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": SPLITTERS[name].steps}
    theirs = Tokenizer.from_str(json.dumps(spec))
    theirs.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=12000, special_tokens=["<|end|>"], initial_alphabet=alphabet, show_progress=False
    )
    theirs.train_from_iterator(["\n".join(lines), *HARD * 9], trainer)
    theirs.save(str(tmp_path / "tokenizer.json"))
    assert_same_ids(tmp_path / "tokenizer.json", lambda text: theirs.encode(text).ids, 12000, lines, tmp_path)
