"""Takes sources through the command line, and records what comes out. It needs nothing but weightcast's dependencies.

Run it as `python tour.py PLAN.json` in an empty folder. It writes outcomes.json there.
"""

import importlib.util
import io
import json
import sys
import zlib
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

ROOT = Path(__file__).parents[2]


def import_the_checkout():
    spec = importlib.util.spec_from_file_location("weightcast", ROOT / "__init__.py")
    sys.modules["weightcast"] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def command(*words):
    from weightcast.cli import main

    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        code = main(list(words))
    assert code == 0, f"weightcast {' '.join(words)} exits with {code}: {err.getvalue()}"
    return out.getvalue()


def tokenised(weightcast, path, texts):
    tokenizer = weightcast.load(path).tokenizer
    if tokenizer is None:
        return None
    ids = [tokenizer.encode(text) for text in texts]
    return ids, [tokenizer.decode(each) for each in ids]


def outcome(weightcast, job, texts):
    source, out = job["source"], job["out"]
    command("export", job["target"], source, out, *job["flags"], "--verify")
    files = [file for file in Path(out).parent.rglob("*") if file.is_file() and "weightcast.json" not in file.name]
    found = {"checksums": {file.name: zlib.crc32(file.read_bytes()) for file in files}}
    found["source's ids"] = tokenised(weightcast, source, texts)
    found["export's ids"] = tokenised(weightcast, out, texts)
    if found["export's ids"]:
        found["text"] = command("run", out, "--prompt", "The tide", "--max-tokens", "3", "--temperature", "0")
    return found


def main(plan):
    weightcast, outcomes = import_the_checkout(), {}
    for job in plan["jobs"]:
        try:
            outcomes[job["out"]] = outcome(weightcast, job, plan["texts"])
        except Exception as error:
            outcomes[job["out"]] = {"error": repr(error)}
    Path("outcomes.json").write_text(json.dumps(outcomes))


if __name__ == "__main__":
    main(json.loads(Path(sys.argv[1]).read_text()))
