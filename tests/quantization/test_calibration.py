"""`--calibrate`, against hooks in transformers."""

import hashlib
import json

import pytest
import torch

import weightcast
from support.cli import run
from support.models import tiny
from support.quantized import TEXT, assert_same_bits, calibration_file, config_of, tensors_in

CHAT = [{"role": "user", "content": "Where is the fox?"}, {"role": "assistant", "content": "Over the lazy dog."}]


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    calibration_file()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def tokenizer_of(model):
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast.from_pretrained(model.path)


def hooked_peaks(model, sequences):
    """The largest input of each linear module, and the largest key and value in each layer's cache."""
    from transformers import DynamicCache

    peaks = {}

    def note(name, values):
        peaks[name] = max(peaks.get(name, 0), values.abs().max().item())

    linears = [(name, each) for name, each in model.module.named_modules() if isinstance(each, torch.nn.Linear)]
    hooks = [m.register_forward_pre_hook(lambda _, x, n=n: note(f"{n}.input_scale", x[0])) for n, m in linears]
    for ids in sequences:
        cache = DynamicCache() if model.module.config.model_type in ("llama", "qwen3", "phi3") else None
        with torch.no_grad():
            model.module(torch.tensor([ids]), past_key_values=cache, use_cache=cache is not None)
        for index, layer in enumerate(cache.layers if cache else ()):
            note(f"model.layers.{index}.self_attn.k_scale", layer.keys)
            note(f"model.layers.{index}.self_attn.v_scale", layer.values)
    for hook in hooks:
        hook.remove()
    return peaks


def assert_measures(model, file, sequences, out, **options):
    report = weightcast.export(model.path, out, "hf", quant="fp8-static", kv_cache="fp8", calibrate=file, **options)
    assert report.options["calibration"]["tokens"] == sum(map(len, sequences))
    written, expected = tensors_in(out), hooked_peaks(model, sequences)
    compared = [name for name in expected if name in written]
    assert len(compared) >= 8
    for name in compared:
        assert written[name].item() == pytest.approx(expected[name] / 448, rel=1e-3), name
    return compared


def in_sequences(model, ids):
    length = min(512, model.module.config.max_position_embeddings)
    return [ids[start : start + length] for start in range(0, len(ids), length)]


@pytest.mark.parametrize("case", ["llama", "qwen3", "phi3", "deepseek-v3", "gemma4", "qwen3.5", "granite4-hybrid"])
def test_scales_are_those_of_hooks(case, tmp_path):
    model = tiny(case)
    sequences = in_sequences(model, tokenizer_of(model).encode(TEXT))
    options = {"quant_exclude": "*.experts"} if case == "granite4-hybrid" else {}
    compared = assert_measures(model, calibration_file(), sequences, tmp_path / "out", **options)
    assert any("k_scale" in name for name in compared) == (case in ("llama", "qwen3", "phi3"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_lines_with_text_and_messages_up_to_a_limit(encoding, tmp_path):
    model, file = tiny(), tmp_path / "data.jsonl"
    records = [{"text": "The quick fox"}, {"messages": CHAT}, {"text": TEXT}, {"text": "never reached"}]
    file.write_bytes("\r\n\r\n".join(map(json.dumps, records)).encode(encoding))
    tokenizer = tokenizer_of(model)
    texts = ["The quick fox", tokenizer.apply_chat_template(CHAT, tokenize=False), TEXT]
    sequences = [tokenizer.encode(text) for text in texts]
    sequences[2] = sequences[2][:9]
    assert_measures(model, file, sequences, tmp_path / "out", calibrate_tokens=sum(map(len, sequences)))
    recorded = config_of(tmp_path / "out", "weightcast.json")["job"]["options"]["calibration"]
    assert recorded["sha256"] == hashlib.sha256(file.read_bytes()).hexdigest()


def test_half_an_emoji_in_a_text_or_a_chat_counts_as_a_question_mark(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    counts = []
    for end in ("\ud83d", "?"):
        records = [{"text": f"fox {end}"}, {"messages": [{"role": "user", "content": f"fox {end}"}]}]
        (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
        report = weightcast.export(
            tiny().path, tmp_path / "o", "hf", quant="nvfp4", calibrate="~/a.jsonl", dry_run=True
        )
        counts.append(report.options["calibration"]["tokens"])
    assert counts[0] == counts[1]


def test_an_expert_that_no_token_chose_has_a_scale(tmp_path):
    options = {"quant": "nvfp4", "calibrate": calibration_file(), "calibrate_tokens": 1}
    weightcast.export(tiny("mixtral").path, tmp_path / "out", "hf", **options)
    scales = [tensor.item() for name, tensor in tensors_in(tmp_path / "out").items() if "input_scale" in name]
    assert len(scales) == 3 * (4 + 4 * 3) and min(scales) > 1e-5


class Progress:
    def __init__(self, stop_at=None):
        self.layers, self.stop_at = [], stop_at

    def __call__(self, done, total):
        pass

    def calibrating(self, done, total):
        self.layers.append(done)
        if done == self.stop_at:
            raise KeyboardInterrupt


@pytest.mark.parametrize("case", ["llama", "gemma4"])
def test_it_resumes_after_the_last_whole_layer(case, tmp_path, monkeypatch):
    def export(out, progress):
        options = {"quant": "fp8-static", "kv_cache": "fp8", "calibrate": calibration_file(), "progress": progress}
        weightcast.export(tiny(case).path, tmp_path / out, "hf", **options)
        return progress.layers

    last = tiny(case).module.config.num_hidden_layers - 1
    with pytest.raises(KeyboardInterrupt):
        export("resumed", Progress(stop_at=last))
    assert export("resumed", Progress()) == [last, last + 1]
    assert export("again", Progress()) == []
    for file in (tmp_path / "cache").rglob("*.npz"):
        file.write_bytes(file.read_bytes()[:100])
    assert export("anew", Progress()) == list(range(last + 2))
    assert_same_bits(tensors_in(tmp_path / "resumed"), tensors_in(tmp_path / "anew"))


def test_a_recipe_is_out_of_date_once_its_data_changes(tmp_path):
    recipe = f'source = {json.dumps(str(tiny().path))}\n[[export]]\ntarget = "trtllm"\nout = "out"\n'
    (tmp_path / "recipe.toml").write_text(recipe + 'kv_cache = "fp8"\ncalibrate = "data.txt"\n')
    (tmp_path / "data.txt").write_text(TEXT)
    assert "Calibrated 3 of 3 layers" in run("apply", tmp_path / "recipe.toml").err
    assert "up to date" in run("apply", tmp_path / "recipe.toml").out
    (tmp_path / "data.txt").write_text(TEXT[::-1])
    assert "Calibrated 3 of 3 layers" in run("apply", tmp_path / "recipe.toml").err


def test_a_dry_run_calibrates_nothing(tmp_path):
    progress, options = Progress(), {"quant": "nvfp4", "calibrate": calibration_file(), "dry_run": True}
    assert weightcast.export(tiny().path, tmp_path / "out", "hf", progress=progress, **options).size
    assert not progress.layers and not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "contents", "reason"),
    [
        ("a.txt", None, "cannot be read"),
        ("a.txt", b" \n", "holds no text"),
        ("a.txt", b"caf\xe9 au lait", "not UTF-8"),
        ("a.jsonl", b'{"text": "a"}\n{"prompt": "b"}', "Line 2"),
        ("a.json", b'[{"prompt": "a"}]', "Item 1"),
        ("a.json", b'[{"text": "a"},]', "not one JSON array"),
        ("a.jsonl", b'{"text": "a",}', "not valid JSON"),
    ],
)
def test_bad_data_is_one_clear_message(name, contents, reason, tmp_path):
    if contents:
        (tmp_path / name).write_bytes(contents)
    result = run("export", "hf", tiny().path, tmp_path / "out", "--quant", "nvfp4", "--calibrate", tmp_path / name)
    assert result.code == 2 and reason in result.err, result.err
