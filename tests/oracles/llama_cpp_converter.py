"""llama.cpp's own converter on many models, in one process: python llama_cpp_converter.py SCRIPT FOLDER OUT ...

The converter knows a tokenizer by a hash, so it is told that each tiny vocabulary splits as GPT-2's does.
An OUT whose name starts with mmproj gets the model's projector.
"""

import runpy
import sys
import traceback
from pathlib import Path


def main(script, *pairs):
    sys.path[:1] = [str(Path(script).parent), str(Path(script).with_name("gguf-py"))]
    from conversion.base import TextModel

    prepare = TextModel.prepare_metadata

    def with_plain_vocabulary(self, vocab_only):
        self.set_vocab = self._set_vocab_gpt2
        self.get_vocab_base_pre = lambda tokenizer: "gpt-2"
        prepare(self, vocab_only)

    TextModel.prepare_metadata = with_plain_vocabulary
    for folder, out in zip(pairs[::2], pairs[1::2], strict=True):
        sys.argv = [script, folder, "--outfile", out, "--outtype", "f32"]
        if Path(out).name.startswith("mmproj"):
            sys.argv.append("--mmproj")
        elif "qwen3" in Path(folder).name and "linear_attention" in Path(folder, "config.json").read_text():
            sys.argv.append("--no-mtp")  # It would insist on the layer that drafts tokens.
        try:
            runpy.run_path(script, run_name="__main__")
        except (Exception, SystemExit):
            Path(out).with_suffix(".error").write_text(traceback.format_exc())


if __name__ == "__main__":
    main(*sys.argv[1:])
