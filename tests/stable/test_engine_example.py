"""The C++ example that people copied from the manual keeps working.

It changes only where users gain by the break, with the upgrade step in CHANGELOG.md.
"""

import subprocess
from pathlib import Path

from tokenizers import Tokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

import weightcast
from support.cpp import checked_build
from support.models import tiny
from support.tools import ROOT


def test_the_example_gives_the_token_that_transformers_does(tmp_path):
    reference = tiny()
    weightcast.export(reference.path, tmp_path / "model.yalm", "yalm", dtype="fp32")
    tokenizer = Tokenizer.from_file(str(reference.path / "tokenizer.json"))
    logits = reference.logits(tokenizer.encode("The quick brown fox").ids)[-1]
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    expected = bytes(byte_of[character] for character in tokenizer.id_to_token(int(logits.argmax())))
    program = checked_build("engine-example") / "engine-example"
    assert subprocess.check_output([program], cwd=tmp_path) == expected


def test_the_manual_shows_this_example():
    example = (Path(__file__).with_name("examples") / "engine.cpp").read_text()
    assert example in (ROOT / "docs/reference/engine.md").read_text(encoding="utf-8")
