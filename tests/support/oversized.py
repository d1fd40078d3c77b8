"""Sources that really lie past a limit, as late in the file as they can."""

import base64
import json
import pickle
import resource
import struct
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from weightcast.common import limits

CONFIG = {"model_type": "llama", "hidden_size": 8, "num_attention_heads": 2, "num_hidden_layers": 1}
LEGACY_START = b"".join(pickle.dumps(value, 2) for value in (0x1950A86A20F9469CFC6C, 1001, {}))


def cap_memory():
    """For `preexec_fn`: 1 GB, on Linux."""
    resource.setrlimit(resource.RLIMIT_DATA, (10**9, 10**9))


class Oversized(NamedTuple):
    file: str
    contents: Callable[[], bytes | dict[str, bytes]]
    """Bytes, or the members of a zip."""
    message: str

    def command(self, folder, model):
        """Write the file into `folder`. A tokenizer is given to `model`, and anything else is a source."""
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(CONFIG))
        if self.file == "config.json":
            for weights in Path(model).glob("*.safetensors*"):
                (folder / weights.name).symlink_to(weights)
        contents, path = self.contents(), folder / self.file
        if isinstance(contents, bytes):
            path.write_bytes(contents)
        else:
            with zipfile.ZipFile(path, "w") as archive:
                for name, data in contents.items():
                    archive.writestr(f"archive/{name}", data)
        if self.file.endswith(".yalm"):
            return ["run", path, "--prompt", "a"]
        return ["inspect", model, "--tokenizer", path] if self.file.startswith("tokenizer") else ["inspect", folder]


def _listed(entry, count):
    return b",".join([entry % number for number in range(count)])


def _safetensors(header):
    return len(header).to_bytes(8, "little") + header


def _many_tensors():
    entry = b'"model.layers.%d.weight":{"dtype":"F16","shape":[0,0],"data_offsets":[0,0]}'
    return _safetensors(b"{" + _listed(entry, limits.TENSORS + 1) + b"}")


def _many_values():
    return _safetensors(b'{"a":[' + b"[]," * (limits.HEADER_BYTES // 3 - 9) + b"[]]}")


def _long_index():
    entry = b'"model.layers.%d.mlp.up_proj.weight": "model-00001-of-00002.safetensors"'
    return b'{"weight_map": {' + _listed(entry, limits.TENSORS + 1) + b"}}"


def _deep_at_the_end():
    nest = b"[" * limits.JSON_DEPTH + b"]" * limits.JSON_DEPTH
    return b"{" + _listed(b'"a long and [quite] \\"harmless\\" key, number %d": "b"', 10**6) + b', "c": ' + nest + b"}"


def _zip_directory():
    """Without the members, which take long to write and are never looked at."""
    count = limits.TENSORS + 1
    entry = struct.pack("<4s24xH16x", b"PK\1\2", 14) + b"archive/data/0"
    return b"PK\3\4" + entry * count + struct.pack("<4s4xHHII2x", b"PK\5\6", 0xFFFF, 0xFFFF, len(entry) * count, 4)


def _config(**sizes):
    return lambda: json.dumps(CONFIG | sizes).encode()


def _pickled(make):
    return lambda: {"data.pkl": make()}


def _many_steps(steps=limits.PICKLE_STEPS, ending=b""):
    return b"(" + b"X\1\0\0\0a\x8f" * (steps // 2) + ending + b"t."


def _late(ending):
    """After nearly as many steps as are allowed."""
    return _many_steps(limits.PICKLE_STEPS - 2000, ending)


def _ranks():
    return b"".join([b"%s %d\n" % (base64.b64encode(n.to_bytes(3, "big")), n) for n in range(limits.VOCABULARY + 1)])


WEIGHTS, PICKLED, ABOVE, DEEP = "model.safetensors", "pytorch_model.bin", "above the limit", "deeper than the limit"
CASES = {
    "header size": Oversized(WEIGHTS, lambda: _safetensors(b"{" + b" " * limits.HEADER_BYTES + b"}"), ABOVE),
    "JSON size": Oversized("config.json", lambda: b" " * limits.JSON_BYTES + b"{}", ABOVE),
    "JSON nesting": Oversized("config.json", _deep_at_the_end, DEEP),
    "JSON values": Oversized(WEIGHTS, _many_values, "values, the limit"),
    "JSON values, in the engine": Oversized("model.yalm", _many_values, "values"),
    "pickle size": Oversized(PICKLED, _pickled(lambda: bytes(limits.PICKLE_BYTES + 1)), ABOVE),
    "pickle size, legacy": Oversized(PICKLED, lambda: LEGACY_START + _late(b"X\xff\xff\xff\xff"), ABOVE),
    "pickle depth": Oversized(PICKLED, _pickled(lambda: _late(b"N" + b"\x85" * limits.PICKLE_DEPTH)), DEEP),
    "pickle steps": Oversized(PICKLED, _pickled(_many_steps), "steps, the limit"),
    "pickle steps, legacy": Oversized(PICKLED, lambda: LEGACY_START + _many_steps(), "steps, the limit"),
    "pickle globals": Oversized(PICKLED, _pickled(lambda: b"ca\nb\n" * limits.PICKLE_STEPS), "globals, the limit"),
    "tensors, in a header": Oversized(WEIGHTS, _many_tensors, "tensors, the limit"),
    "tensors, in an index": Oversized("model.safetensors.index.json", _long_index, "tensors, the limit"),
    "tensors, in a zip": Oversized(PICKLED, _zip_directory, ABOVE),
    "layers": Oversized("config.json", _config(num_hidden_layers=limits.LAYERS + 1), ABOVE),
    "vocabulary, in a config": Oversized("config.json", _config(vocab_size=limits.VOCABULARY + 1), ABOVE),
    "vocabulary, in a tokenizer.json": Oversized(
        "tokenizer.json",
        lambda: b'{"model":{"vocab":{' + _listed(b'"%x":0', limits.VOCABULARY + 1) + b"}}}",
        "values, the limit",
    ),
    "vocabulary, in a tiktoken file": Oversized("tokenizer.model", _ranks, ABOVE),
    "vocabulary, in a sentencepiece file": Oversized(
        "tokenizer.model", lambda: b"\n\3\n\1a" * (limits.VOCABULARY + 1), ABOVE
    ),
}
