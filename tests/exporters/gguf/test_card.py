"""A file's name, licence, base models and labels, as the gguf package reads them."""

import gguf
import pytest

import weightcast
from oracles import llama_cpp
from support.models import CORPUS
from support.sources import plain_adapter, plain_llama

CARD = """---
license: other
license_name: "Shared: terms"
license_link: https://example.org/terms
model_name: Tuned
base_model:
- maker/Base-1B
- /home/alice/models/Other
---
# Tuned
"""
ALWAYS = ("architecture", "type", "file_type", "quantization_version")


@pytest.fixture
def source(tmp_path):
    return plain_llama(tmp_path / "source")


def facts(source, out, **options):
    weightcast.export(source, out, "gguf", **options)
    fields = gguf.GGUFReader(out).fields
    found = {key.removeprefix("general."): fields[key].contents() for key in fields if key.startswith("general.")}
    return {key: value for key, value in found.items() if key not in ALWAYS}


@pytest.mark.parametrize(("encoding", "line_end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_the_card_travels_without_paths_and_on_from_the_file(encoding, line_end, source, tmp_path):
    (source / "README.md").write_bytes(CARD.replace("\n", line_end).encode(encoding))
    found = facts(source, tmp_path / "m.gguf")
    assert found == {
        "name": "Tuned",
        "license": "other",
        "license.name": "Shared: terms",
        "license.link": "https://example.org/terms",
        "base_model.count": 2,
        "base_model.0.organization": "maker",
        "base_model.0.name": "Base-1B",
        "base_model.1.name": "Other",
    }
    assert facts(tmp_path / "m.gguf", tmp_path / "again.gguf", quant="q8_0") == found


@pytest.mark.parametrize("card", ["", "---\nlicense: [unclosed\n---\n", "---\n- a list\n---\n", "---\nlicense:\n---\n"])
def test_without_a_card_the_file_and_the_licence_give_their_own_names(card, source, tmp_path):
    (source / "README.md").write_text(card)
    (source / "LICENSE.md").write_bytes("\n# Plain Licence\n\n© Somebody".encode("cp1252"))
    assert facts(source, tmp_path / "mine.gguf") == {"name": "mine", "license.name": "Plain Licence"}


def test_labels_take_their_own_keys_or_become_tags(source, tmp_path):
    labels = {"name": "Helper", "license": "mit", "version": 3, "team": "a=b\nc", "architecture": "other"}
    wanted = {"name": "Helper", "license": "mit", "version": "3", "tags": ["architecture=other", "team=a=b\nc"]}
    assert facts(source, tmp_path / "m.gguf", label=labels, verify=True) == wanted


def test_a_merged_model_does_not_take_the_name_of_its_base(source, tmp_path):
    (source / "README.md").write_text(CARD)
    adapter = plain_adapter(tmp_path / "adapter", 64, 1)
    assert facts(source, tmp_path / "merged.gguf", lora=adapter)["name"] == "merged"


def test_a_name_does_not_change_how_llama_cpp_splits_text(source, tmp_path):
    text = f"<|im_end|> \n {CORPUS}"
    assert facts(source, tmp_path / "like-Phi-3.gguf")["name"] == "like-Phi 3"
    assert llama_cpp.tokenize(tmp_path / "like-Phi-3.gguf", text) == weightcast.load(source).tokenizer.encode(text)
