"""tokenizer.json and its neighbours, as people have them: old, new, odd and damaged."""

import copy
import json
import random

import pytest

from support import vocabularies as made
from support.vocabularies import write_json
from weightcast import InputError
from weightcast.readers.tokenizers import find_tokenizer, from_object
from weightcast.storage.local import LocalLocation

MAKER = made.byte_level(special=["<s>", "<end>"], pattern=made.TEKKEN_PATTERN)
SIZE = MAKER.get_vocab_size()


@pytest.fixture
def spec():
    return json.loads(MAKER.to_str())


@pytest.fixture
def read(tmp_path, spec):
    """Writes `spec` as it is by then, with the given neighbours."""

    def read(**neighbours):
        for name, value in {"tokenizer": spec, **neighbours}.items():
            write_json(tmp_path / f"{name}.json", value)
        return find_tokenizer(LocalLocation(tmp_path))

    return read


def test_finding_reads_nothing(tmp_path):
    location = LocalLocation(tmp_path)
    (tmp_path / "vocab.json").touch()
    assert find_tokenizer(location) is None
    for name in ("merges.txt", "tokenizer.model", "tekken.json", "tokenizer.json"):  # Each beats those before it.
        (tmp_path / name).touch()
        assert find_tokenizer(location).origin.endswith(name.replace("merges.txt", "vocab.json"))
    assert not location.opened


@pytest.mark.parametrize("as_text", [False, True])
def test_merges_are_pairs_or_text(read, spec, as_text):
    pairs = [tuple(pair) for pair in spec["model"]["merges"]]
    if as_text:
        spec["model"]["merges"] = [" ".join(pair) for pair in pairs]
        del spec["model"]["type"], spec["model"]["byte_fallback"]
    tokenizer = read()
    assert list(tokenizer.each_merge()) == pairs
    assert [tuple(line.split(" ")) for line in tokenizer.merge_lines().split("\n")] == pairs
    assert tokenizer.encode("3333+777") == MAKER.encode("3333+777").ids


def test_the_spelling_is_decided_by_the_tokenizer_file(read, spec):
    assert read(config={"byte_fallback": True}).spelling == "byte-level"
    model = {"type": "BPE", "byte_fallback": True, "vocab": {"<0x0A>": 0, "▁Ġ": 1}, "merges": []}
    spec.update(model=model, pre_tokenizer=None, decoder=None, added_tokens=[])
    assert [token.data for token in read().tokens()] == [b"\n", " Ġ".encode()]


def test_added_tokens_are_literal_and_keep_their_ids(read):
    described = {"added_tokens_decoder": {str(SIZE + 3): {"content": "<é>", "special": True}}, "eos_token": "<é>"}
    tokenizer = read(added_tokens={"\t Ġ": SIZE}, tokenizer_config=described)
    assert tokenizer.tokens()[SIZE:] == [
        ("\t Ġ", "\t Ġ".encode(), "added"),
        None,
        None,
        ("<é>", "<é>".encode(), "special"),
    ]
    assert tokenizer.encode("\t Ġ<é>") == [SIZE, SIZE + 3] == [SIZE, tokenizer.eos_id]
    assert tokenizer.ids_beyond(SIZE + 1) == {SIZE + 3: "<é>"}
    assert tokenizer.decode([SIZE + 1, SIZE + 9, MAKER.token_to_id("a")]) == "a"


def test_roles_are_text_or_objects_in_either_file(read):
    tokenizer = read(tokenizer_config={"bos_token": None}, special_tokens_map={"eos_token": {"content": "<end>"}})
    assert (tokenizer.bos_id, tokenizer.eos_id, tokenizer.adds_bos) == (None, 1, False)


def test_the_chat_template_is_found_in_each_place_and_carried(read, tmp_path):
    named = [{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}]
    assert read(tokenizer_config={"chat_template": named}).chat_template == "plain"
    (tmp_path / "chat_template.jinja").write_text("from its own file")
    tokenizer = read(tokenizer_config={})
    assert tokenizer.chat_template == tokenizer.files()["chat_template.jinja"].decode() == "from its own file"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_are_copied_as_they_are_but_in_utf8(tmp_path, encoding):
    texts = {"tokenizer.json": MAKER.to_str(pretty=True), "tokenizer_config.json": '{\r\n"tokenizer_class": "é"}'}
    for name, text in texts.items():
        (tmp_path / name).write_bytes(text.encode(encoding))
    assert find_tokenizer(LocalLocation(tmp_path)).files() == {name: text.encode() for name, text in texts.items()}


@pytest.mark.parametrize("line_end", ["\r\n", "\r", " \n\n"])
def test_merges_as_an_editor_saved_them(tmp_path, line_end):
    maker, merges = made.byte_level(), tmp_path / "merges.txt"
    made.write_vocab_and_merges(maker, tmp_path)
    merges.write_bytes(merges.read_bytes().decode().replace("\n", line_end).encode("utf-8-sig"))
    assert find_tokenizer(LocalLocation(merges)).encode(made.CODE) == maker.encode(made.CODE).ids


def test_an_empty_file_of_merges_is_refused(tmp_path):
    made.write_vocab_and_merges(made.byte_level(), tmp_path)
    (tmp_path / "merges.txt").write_bytes(b"")
    with pytest.raises(InputError, match=r"merges\.txt is empty"):
        find_tokenizer(LocalLocation(tmp_path)).ids_beyond(10)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("tokenizer.model", b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "Git LFS pointer"),
        ("tokenizer.json", b"<!DOCTYPE html><html>", "HTML"),
        ("tokenizer.json", b'{"model": {"vocab": {"a"', "not valid JSON"),
        ("tokenizer.json", b'{"hidden_size": 8}', "has no model"),
        ("tokenizer.json", b'{"model": {"vocab": {"a": 99999999999}}}', "above the limit"),
        ("tokenizer.json", b'{"model": {"vocab": {"\\ud800": 0}}}', "not valid JSON"),
        ("tokenizer.json", b'{"model": {"vocab": {"a": -1}}}', "not a sound tokenizer"),
        ("tokenizer.json", b"[" * 100_000, "nests deeper"),
        ("tokenizer.model", b"\n\x0e\n\x05<unk>", "cut-off sentencepiece"),
        ("tokenizer.model", b"", "neither a sentencepiece model nor a tiktoken"),
        ("tokenizer.model", b"IQ== 0\nIg== 2\n", "ranks from 0"),
        ("tekken.json", b'{"config": {"default_vocab_size": 1e12, "default_num_special_tokens": 1e11}}', "limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_are_named_with_the_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}.*{cause}"):
        find_tokenizer(LocalLocation(tmp_path)).ids_beyond(10)


def test_an_unknown_object_is_refused():
    with pytest.raises(InputError, match="dict is not a tokenizer"):
        from_object({})


ODD_VALUES = [None, True, -1, 2**40, 1.5, "", "a b c", "\ud800", [], [[]], {}, {"type": "Sequence"}]


def damaged(data, chance):
    """With a value of its JSON replaced, or with bytes changed or cut."""
    if data.startswith(b"{") and chance.random() < 0.8:
        node = root = json.loads(data)
        while True:
            key = chance.choice(list(node) if isinstance(node, dict) else range(len(node)))
            if not isinstance(node[key], dict | list) or not node[key] or chance.random() < 0.25:
                node[key] = copy.deepcopy(chance.choice(ODD_VALUES))
                return json.dumps(root).encode()
            node = node[key]
    at = chance.choice([chance.randrange(len(data)), len(data) - 1 - chance.randrange(min(len(data), 200))])
    return data[:at] + chance.randbytes(chance.randrange(3)) + data[at + chance.choice([1, 1, 7, len(data)]) :]


def write_hub_files(folder):
    MAKER.save(str(folder / "tokenizer.json"))
    config = {"bos_token": {"content": "<s>"}, "add_bos_token": True, "chat_template": [{"name": "default"}]}
    write_json(folder / "tokenizer_config.json", config | {"added_tokens_decoder": {"900": {"content": "<x>"}}})
    write_json(folder / "added_tokens.json", {"<y>": 901})


WRITERS = {
    "tokenizer.json": write_hub_files,
    "sentencepiece": lambda folder: made.write_sentencepiece(folder / "tokenizer.model", user_defined_symbols=["=="]),
    "tiktoken": lambda folder: made.write_tiktoken(folder / "tokenizer.model"),
    "tekken": lambda folder: made.write_tekken(folder / "tekken.json"),
    "merges": lambda folder: made.write_vocab_and_merges(made.byte_level(), folder),
}
USES = [
    lambda t: (t.kind, t.size, t.bos_id, t.adds_bos, t.chat_template),
    lambda t: t.tokens(),
    lambda t: (list(t.each_merge()), t.merge_lines()),
    lambda t: t.files(),
    lambda t: t.decode(t.encode(made.FOREIGN)),
]


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_damage_raises_only_our_own_error(tmp_path, write, rounds=60):
    write(tmp_path)
    files, chance, refusals = {file: file.read_bytes() for file in sorted(tmp_path.iterdir())}, random.Random(1), 0
    for _ in range(rounds):
        file = chance.choice(list(files))
        file.write_bytes(damaged(files[file], chance))
        tokenizer = find_tokenizer(LocalLocation(tmp_path))
        for use in USES:
            try:
                use(tokenizer)
            except InputError:
                refusals += 1
        file.write_bytes(files[file])
    assert 0 < refusals < rounds * len(USES)
