"""Writes docs/reference/compatibility.md from the table. From `tests`: `python -m docs.compatibility_page`."""

from pathlib import Path

from docs.support_table import row

from weightcast.exporters.hf.pytorch_backend import LISTED, UNLISTED
from weightcast.exporters.serving.cells import cell, engines_for, in_words, schemes_for
from weightcast.exporters.serving.table import ENGINES, GENERATIONS, KINDS
from weightcast.families import portable_config
from weightcast.families.base.lookup import built_in_families

PAGE = Path(__file__).parents[2] / "docs/reference/compatibility.md"
INTRODUCTION = """\
# Which engine loads what

These tables say what `--for ENGINE` writes and what it refuses, by [scheme](quantization.md#schemes) and kind of model.
The export, `inspect` and `plan` all go by them. For one model, `weightcast inspect` lists the schemes of each engine.

- **run**: the engine's own code computed logits from such an export, on a CPU. No engine has run any of them on a GPU.
- **read**: it should load, by the engine's source. That has not been tried.
- **no**: the export is refused, for the reason given. If that is about experts, `--quant-exclude '*.experts'` may do.

An engine must also have code for the model's class. The export checks that for
[TensorRT-LLM](#families-for-tensorrt-llm), and for the [architectures](gguf.md#architectures) of GGUF.
It does not for vLLM, SGLang and transformers.
For llama.cpp and Ollama, every other [mix](mixes.md) is written or refused as `q4_0` is.

This page is generated from `exporters/serving/table.py` by `tests/docs/compatibility_page.py`, and a test fails when it
is stale.

## Kinds of model

A model may be of several kinds, as DeepSeek is `latent` and `experts`. It then needs the cell of each.
"""


def page():
    lines = [INTRODUCTION, row(["Kind", "Models"]), row(["---"] * 2)]
    lines += [row([f"`{kind}`", models]) for kind, models in KINDS.items()]
    for engine in (*engines_for("hf"), *engines_for("gguf")):
        lines += ["", *section(engine)]
    lines += ["", "## Families for TensorRT-LLM", "", *families()]
    lines += ["", "## GPUs for TensorRT-LLM", "", *gpus()]
    return "\n".join(lines) + "\n"


def section(engine):
    title, release, target = ENGINES[engine]
    notes, lines = {}, [f"## {title}", "", f"`export {target} --for {engine}`, as of release {release}.", ""]
    lines += [row(["Scheme", "Layout", *KINDS]), row(["---"] * (2 + len(KINDS)))]
    for scheme in schemes_for(engine):
        layouts = cell(engine, scheme).layouts
        entries = [entry(cell(engine, scheme, [kind]), layouts, notes) for kind in KINDS]
        lines.append(row([f"`{scheme}`", layouts[0] if layouts else "", *entries]))
    if notes:
        lines += ["", *(f"{number}. {note}" for note, number in notes.items())]
    return lines


def entry(found, usual_layouts, notes):
    remarks = [found.refusal or found.row.remark]
    if found.layouts and found.floats:
        remarks.append(f"{in_words([f'`{module[1:]}`' for module in found.floats])} must stay in floats.")
    if found.layouts and found.layouts[0] not in usual_layouts[:1]:
        remarks.append(f"In the layout `{found.layouts[0]}`.")
    numbers = [str(notes.setdefault(remark, len(notes) + 1)) for remark in filter(None, remarks)]
    word = "run" if found.is_run else "read"
    return (word if found.layouts else "no") + (f" ({', '.join(numbers)})" if numbers else "")


def has_class(model_type, architecture):
    [name] = portable_config({"model_type": model_type, "architectures": [architecture]})["architectures"]
    return name in (*LISTED, *UNLISTED)


def families():
    """By `model_type`. One that is written as another family is published only with vision, or under its own class."""
    known = {}
    for family in built_in_families():
        if not family.written_as:
            known[family.model_type] = has_class(family.model_type, family.architecture)
        elif not family.wrapper:
            known[family.model_type] = False
        if family.wrapper:
            known[family.wrapper.model_type] = has_class(family.wrapper.model_type, family.wrapper.architecture)
    yield "`export hf --for trtllm` refuses a [family](families.md) that the PyTorch backend has no class for.\n"
    yield row(["The backend", "`model_type`"])
    yield row(["---"] * 2)
    for verdict, is_known in (("has a class for", True), ("has none for", False)):
        yield row([verdict, ", ".join(f"`{name}`" for name in sorted(known) if known[name] == is_known)])
    yield "\nKimi K2 is a `deepseek_v3` there. The experts of `exaone_moe` load only in floats, or in `fp8-block`"
    yield "with the layout `compressed-tensors`, in which transformers does not load experts."
    yield "Hunyuan in `int4-group` takes half as many ranks as it has kv heads."


def gpus():
    routes = {"trtllm": "folder", "trtllm-build": "engine"}
    yield "By its support matrix and builder. A *folder* is from `export hf`, and an *engine* from `export trtllm`.\n"
    yield row(["Scheme", *GENERATIONS.values()])
    yield row(["---"] * (1 + len(GENERATIONS)))
    for scheme in dict.fromkeys([*schemes_for("trtllm"), *schemes_for("trtllm-build")]):
        able = ([route for name, route in routes.items() if gpu in cell(name, scheme).row.gpus] for gpu in GENERATIONS)
        yield row([f"`{scheme}`", *map(", ".join, able)])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
