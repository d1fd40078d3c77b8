"""Whatever transformers reads beside the weights has its effect, or a warning names it."""

import json
import subprocess

import pytest
from transformers import AutoTokenizer

import weightcast
from oracles.transformers4 import PYTHON as TRANSFORMERS_4
from support import vocabularies as made
from support.folders import GONE, copied, edit_json
from weightcast.generation.chat import render
from weightcast.readers.tokenizers import find_tokenizer
from weightcast.storage.resolve import locate

END = {"content": "<|im_end|>", "special": True, "normalized": False}
SETTINGS = {
    "legacy": {"legacy": True},
    "not legacy": {"legacy": False},
    "no space": {"legacy": True, "add_prefix_space": False},
    "no space, not legacy": {"legacy": False, "add_prefix_space": False},
    "respelt": {"legacy": False, "eos_token": "<|im_end|>", "added_tokens_decoder": {"2": END}},
    "stripping": {"legacy": False, "added_tokens_decoder": {"2": END | {"content": "</s>", "rstrip": True}}},
}
TEXTS = ["Hello", "</s>the tide", "The keeper</s>  didn't<s> sleep", "the<|im_end|>tide", made.PROSE]
ENCODE = """
import json, sys, transformers
texts, *folders = sys.argv[1:]
loaded = [transformers.AutoTokenizer.from_pretrained(folder) for folder in folders]
print(json.dumps([[each.encode(text) for text in json.loads(texts)] for each in loaded]))
"""


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    found = {name: tmp_path_factory.mktemp("settings") for name in SETTINGS}
    for name, folder in found.items():
        made.write_sentencepiece(folder / "tokenizer.model")
        edit_json(folder / "tokenizer_config.json", tokenizer_class="LlamaTokenizer", **SETTINGS[name])
    source = copied(tmp_path_factory.mktemp("saved"))
    saved = AutoTokenizer.from_pretrained(source, extra_special_tokens=["<|endoftext|>"])
    saved.save_pretrained(source)
    weightcast.export(source, source.parent / "out", "hf")
    return found | {"saved by 5": source.parent / "out"}


@pytest.fixture(scope="module")
def in_transformers4(folders):
    # Its converter needs sentencepiece and protobuf, which only this environment has.
    site = str(made.sentencepiece.__file__).rpartition("/sentencepiece/")[0]
    script = f"import sys, importlib.machinery as m; sys.path.append({site!r})\n" + ENCODE
    script = "import sys; sys.modules.update(dict.fromkeys(['torch', 'torchvision', 'tensorflow']))\n" + script
    done = subprocess.run(
        [TRANSFORMERS_4, "-I", "-c", script, json.dumps(TEXTS), *folders.values()], capture_output=True
    )
    assert done.returncode == 0, done.stderr.decode()
    return dict(zip(folders, json.loads(done.stdout), strict=True))


@pytest.mark.parametrize("name", [*SETTINGS, "saved by 5"])
def test_the_ids_are_those_of_transformers(name, folders, in_transformers4):
    tokenizer = find_tokenizer(locate(folders[name]))
    for text, expected in zip(TEXTS, in_transformers4[name], strict=True):
        if name != "respelt" or "</s>" not in text:  # transformers gives the old spelling an id that has no row.
            assert tokenizer.encode(text) == expected


def test_what_transformers_5_saved_keeps_its_special_tokens(folders):
    assert "<|endoftext|>" in AutoTokenizer.from_pretrained(folders["saved by 5"]).extra_special_tokens


def exported(source, target="hf"):
    out = source.parent / ("out.yalm" if target == "yalm" else "out")
    return out, " ".join(weightcast.export(source, out, target, verify=True).warnings)


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"add_bos_token": True}, "add_bos_token is true"),
        ({"add_prefix_space": True}, "add_prefix_space"),
        ({"pad_token": "<|novel|>"}, "<|novel|>"),
        ({"add_eos_token": True}, "add_eos_token"),
        ({"chat_template": [{"name": "default", "template": "a"}, {"name": "rag", "template": "b"}]}, "template rag"),
    ],
)
def test_what_has_no_effect_is_named(settings, named, tmp_path):
    edit_json((source := copied(tmp_path)) / "tokenizer_config.json", **settings)
    assert named in exported(source, "yalm")[1]


def test_further_chat_templates_travel(tmp_path):
    (templates := copied(tmp_path) / "additional_chat_templates").mkdir()
    (templates / "tool_use.jinja").write_text("tools!")
    (templates.parent / "chat_template.jinja").write_text("plain")
    out, warnings = exported(templates.parent)
    assert AutoTokenizer.from_pretrained(out).chat_template == {"default": "plain", "tool_use": "tools!"}
    assert not warnings
    assert "template tool_use" in exported(templates.parent, "yalm")[1]


@pytest.mark.parametrize("target", ["hf", "yalm"])
def test_a_template_may_use_any_special_token(target, tmp_path):
    template = "\n{% for m in messages %}{{ m.content + sep_token + unk_token }}{% endfor %}"
    edit_json((source := copied(tmp_path)) / "tokenizer_config.json", sep_token="<|im_start|>", chat_template=template)
    messages = [{"role": "user", "content": "Hi"}]
    expected = AutoTokenizer.from_pretrained(source).apply_chat_template(messages, tokenize=False)
    assert render(weightcast.load(exported(source, target)[0]).tokenizer, messages) == expected


@pytest.mark.parametrize("target", ["hf", "trtllm", "onnx"])
def test_the_end_token_stops_generation_though_no_config_says_so(target, tmp_path):
    edit_json((source := copied(tmp_path)) / "tokenizer_config.json", eos_token="<|endoftext|>")
    out, _ = exported(source, target)
    assert json.loads((out / "generation_config.json").read_text())["eos_token_id"] == [2, 0]
    if target == "onnx":
        assert json.loads((out / "genai_config.json").read_text())["model"]["eos_token_id"] == [2, 0]


@pytest.mark.parametrize("top_k", [0, -1])
def test_sampling_defaults_keep_their_meaning(top_k, tmp_path):
    source = copied(tmp_path)
    (source / "generation_config.json").unlink()
    edit_json(source / "config.json", do_sample=True, temperature=0.6, top_k=top_k, top_p=1.0, min_p=0.1, dtype=GONE)
    out, warnings = exported(source, "onnx")
    carried = json.loads((out / "generation_config.json").read_text())
    assert {key: carried.get(key) for key in ("temperature", "top_k", "top_p")} == {
        "temperature": 0.6,
        "top_k": 0,
        "top_p": None,
    }
    assert json.loads((out / "genai_config.json").read_text())["search"]["top_k"] == 331
    assert "min_p" in warnings
    assert "temperature=0.6" in exported(source, "yalm")[1]
