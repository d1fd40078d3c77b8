"""Files from llama.cpp's own programs and from the gguf package, sound and damaged."""

import json
import shutil
import struct
import time

import gguf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import weightcast
from oracles import llama_cpp
from support.cli import run
from support.gguf_cases import for_llama_cpp
from support.gguf_files import rewritten
from support.models import LLAMA3, tiny
from support.sources import plain_llama
from weightcast.canonical.parts.rope import Llama3Scaling, Rope
from weightcast.runtime_formats.gguf.header import read_header
from weightcast.storage.resolve import locate

TYPES = gguf.GGMLQuantizationType


def decodable(kind):
    try:
        return gguf.dequantize(np.zeros(gguf.GGML_QUANT_SIZES[kind][1], "u1"), kind).size > 1
    except NotImplementedError:
        return False


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    """256 wide, as the K types need."""
    folder = tmp_path_factory.mktemp("gguf")
    weightcast.export(plain_llama(folder / "source", hidden=256), folder / "plain.gguf", "gguf")
    return folder / "plain.gguf"


def assert_same_weights(ours, theirs):
    ours, theirs = weightcast.load(ours), weightcast.load(theirs)
    assert ours.config == theirs.config
    for name, tensor in ours.tensors.items():
        np.testing.assert_array_equal(tensor.numpy(np.dtype("f4")), theirs[name].numpy(np.dtype("f4")), name)


@pytest.mark.parametrize("kind", ["Q4_K_M", "Q5_K_M", "Q3_K_M", "Q2_K", "Q5_0", "Q4_1", "IQ4_XS", "TQ2_0"])
def test_a_file_of_llama_quantize_reads_back_to_its_own_decoding(kind, plain, tmp_path):
    quantized = llama_cpp.quantize(plain, tmp_path / "quantized.gguf", kind)
    assert_same_weights(quantized, llama_cpp.quantize(quantized, tmp_path / "f32.gguf", "F32", "--allow-requantize"))


@pytest.mark.parametrize("kind", list(filter(decodable, TYPES)), ids=lambda kind: kind.name)
def test_every_type_that_the_gguf_package_decodes_is_read(kind, plain, tmp_path):
    values, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = np.random.default_rng(0).integers(0, 0x70, (256, 768 // values * size), "u1")
    file = rewritten(plain, tmp_path / "model.gguf", tensors={"blk.0.ffn_down.weight": (blocks, kind)})
    read = weightcast.load(file)["layers.0.mlp.down.weight"]
    np.testing.assert_array_equal(read[5:200, 100:700].numpy(), gguf.dequantize(blocks, kind)[5:200, 100:700])


@pytest.mark.parametrize(
    ("target", "name", "options"), [("hf", "m", {}), ("trtllm", "m", {"tp": 2}), ("yalm", "m.yalm", {})]
)
def test_a_k_type_goes_to_other_targets(target, name, options, plain, tmp_path):
    quantized = llama_cpp.quantize(plain, tmp_path / "quantized.gguf", "Q4_K_M")
    report = weightcast.export(quantized, tmp_path / name, target, verify=True, **options)
    assert report.verified and report.options["dtype"] == "fp16"


@pytest.mark.parametrize("mix", ["Q4_K_M", "Q2_K", "IQ4_XS", "Q5_1"])
def test_verify_judges_each_tensor_of_a_mix_by_its_type(mix, plain, tmp_path):
    quantized = llama_cpp.quantize(plain, tmp_path / "quantized.gguf", mix)
    result = run("verify", quantized, "--source", plain.with_name("source"))
    assert result.code == 0 and "within what a search for scales explains" in result.out


def test_a_split_set_is_read_from_any_part_or_from_its_folder(plain, tmp_path):
    llama_cpp.run("llama-gguf-split", "--split-max-tensors", 5, plain, tmp_path / "part")
    first, second, third = sorted(tmp_path.iterdir())
    for source in (first, second, tmp_path):
        assert_same_weights(source, plain)
    shutil.copy(second, third)
    with pytest.raises(weightcast.InputError, match="is not part 3 of the same model"):
        weightcast.load(first)
    third.unlink()
    with pytest.raises(weightcast.InputError, match=f"lacks {third.name}"):
        weightcast.load(first)


def test_an_ollama_blob_is_known_by_its_first_bytes(plain, tmp_path):
    assert_same_weights(shutil.copy(plain, tmp_path / f"sha256-{'0f' * 32}"), plain)


def test_a_folder_gives_its_one_model_or_lists_them(plain, tmp_path):
    shutil.copy(plain, tmp_path / "a-Q8_0.gguf")
    shutil.copy(plain.with_name("source") / "config.json", tmp_path)
    (tmp_path / "mmproj-f16.gguf").touch()
    assert weightcast.load(tmp_path).layout == "gguf"
    shutil.copy(plain, tmp_path / "b-F16.gguf")
    with pytest.raises(weightcast.InputError, match=r"models: a-Q8_0.gguf, b-F16.gguf. Choose one .*/a-Q8_0.gguf"):
        weightcast.load(tmp_path)
    shutil.copy(plain.with_name("source") / "model.safetensors", tmp_path)
    assert weightcast.load(tmp_path).layout == "hf"


def test_a_file_that_cannot_say_its_window_names_the_set_that_restores_it(plain, tmp_path):
    file = rewritten(plain, tmp_path / "model.gguf", {"llama.attention.sliding_window": None})
    [warning] = weightcast.load(file).warnings
    assert warning.code == "window-unknown" and 'overrides={"sliding_window": N}' in warning
    report = weightcast.export(file, tmp_path / "hf", "hf", overrides={"sliding_window": 11})
    config = json.loads((tmp_path / "hf" / "config.json").read_text())
    assert (report.warnings, config["model_type"], config["sliding_window"]) == ((), "mistral", 11)


@pytest.mark.parametrize(("head_dim", "factor"), [(128, 8.0), (64, 32.0)])
def test_llama_3_s_table_gives_its_parameters(head_dim, factor, tmp_path):
    scaling = LLAMA3 | {"factor": factor, "original_max_position_embeddings": 8192}
    sizes = {"head_dim": head_dim, "num_hidden_layers": 1, "max_position_embeddings": 131072, "rope_theta": 5e5}
    source = tiny(rope_scaling=scaling, **sizes)
    weightcast.export(source.path, tmp_path / "ours.gguf", "gguf")
    plain = 5e5 ** -(np.arange(0, head_dim, 2) / head_dim)
    table = plain.astype("f4") / source.module.model.rotary_emb.inv_freq.numpy()
    file = rewritten(tmp_path / "ours.gguf", tmp_path / "model.gguf", tensors={"rope_freqs.weight": table})
    assert weightcast.load(file).config.first(Rope) == Rope(5e5, head_dim, Llama3Scaling(factor, 8192))


def test_any_other_table_is_kept_as_it_is(plain, tmp_path):
    table = np.linspace(3, 1, 16, dtype="f4")
    file = rewritten(plain, tmp_path / "model.gguf", tensors={"rope_freqs.weight": table})
    weightcast.export(file, tmp_path / "again.gguf", "gguf", verify=True)
    np.testing.assert_array_equal(gguf.GGUFReader(tmp_path / "again.gguf").tensors[0].data, table)


@pytest.mark.parametrize(
    ("keys", "tensors", "named"),
    [
        ({"general.architecture": "clip", "general.type": None}, {}, "multimodal projector"),
        ({"general.type": "adapter"}, {}, "is an adapter"),
        ({"general.architecture": "rwkv7"}, {}, "the architecture 'rwkv7'"),
        ({"llama.attention.causal": False}, {}, "an encoder"),
        ({"llama.rope.scaling.type": "spiral"}, {}, "the rope scaling 'spiral'"),
        ({"llama.block_count": 10**6}, {}, "above the limit of 2,048"),
        ({}, {"blk.0.ffn_down.weight": np.zeros((256, 768), "i1")}, "type number 24"),
        ({}, {"blk.0.ffn_down.scale": np.ones(1, "f4")}, "no place for: blk.0.ffn_down.scale"),
        ({}, {"blk.0.ffn_down.weight": None}, "lacks tensors that its config calls for: blk.0.ffn_down.weight"),
    ],
)
def test_what_is_not_read_is_refused_by_name(keys, tensors, named, plain, tmp_path):
    with pytest.raises(weightcast.InputError, match=named):
        weightcast.load(rewritten(plain, tmp_path / "model.gguf", keys, tensors))


@pytest.mark.parametrize(
    ("start", "named"),
    [
        (b"GGUF" + struct.pack(">I", 3), "big-endian"),
        (b"GGUF" + struct.pack("<I", 1), "version 1"),
        (b"GGUF" + struct.pack("<IQQ", 3, 2**60, 0), "tensor count"),
        (b"GGUF" + struct.pack("<IQQ", 3, 0, 2**60), "key count"),
        (b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 2**60), "cut short"),
        (b"GGUF" + struct.pack("<IQQQcIIQ", 3, 0, 1, 1, b"k", 9, 8, 2**40), "number of strings"),
        (b"version https://git-lfs.github.com/spec/v1", "Git LFS pointer"),
        (b"", "cut short"),
    ],
)
def test_the_header_has_limits(start, named, tmp_path):
    (tmp_path / "model.gguf").write_bytes(start)
    with pytest.raises(weightcast.InputError, match=named):
        weightcast.load(tmp_path / "model.gguf")


@pytest.mark.parametrize("case", ["llama-llama3", "gemma3", "deepseek-v3", "nemotron-h-experts"])
def test_a_damaged_header_never_crashes_or_hangs(case, tmp_path):
    file = tmp_path / "model.gguf"
    weightcast.export(for_llama_cpp(case).path, file, "gguf", quant="q4_0")
    header = file.read_bytes()[: read_header(locate(file).open()).data_start]
    reader = gguf.GGUFReader(file)
    fields = [*reader.fields.values(), *(tensor.field for tensor in reader.tensors[:12])]
    ends = [field.offset + sum(part.nbytes for part in field.parts) for field in fields]
    places = st.integers(0, len(header) - 8) | st.sampled_from([end - back for end in ends for back in (4, 4, 4, 8)])
    numbers = [
        struct.pack("<I", n) for n in (0, 1, 2, 3, 9, 2**16, 2**31, 2**32 - 1, 0x7F800000, 0xBF800000, 0x7F000000)
    ]

    @settings(max_examples=50)
    @given(
        st.lists(
            st.tuples(places, st.binary(min_size=1, max_size=8) | st.sampled_from(numbers)), min_size=1, max_size=2
        )
    )
    def survives(damages):
        damaged = bytearray(header)
        for place, data in damages:
            damaged[place : place + len(data)] = data
        with file.open("r+b") as opened:
            opened.write(damaged)
        started = time.process_time()
        try:
            weightcast.export(file, tmp_path / "out.gguf", "gguf", dry_run=True)
        except weightcast.InputError as refusal:
            assert len(str(refusal)) < 3000
        assert time.process_time() - started < 20

    survives()
