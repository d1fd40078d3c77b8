"""`weightcast apply`."""

import dataclasses
import json
import os
import shutil

import pytest

import weightcast
from support.cli import run
from support.sources import files_of, plain_llama
from weightcast.app import registry
from weightcast.app.recipe_file import read_recipe
from weightcast.exporters.base import option

RECIPE = """
version = 1
source = "models/llama"
set = { rope_theta = 500.0 }

[[export]]
target = "trtllm"
out = "out/trtllm"
tp = 2
set = { max_position_embeddings = 77 }

[[export]]
target = "yalm"
out = "out/model.yalm"
verify = true
"""


@pytest.fixture
def recipe(tmp_path, monkeypatch):
    plain_llama(tmp_path / "project" / "models" / "llama")
    monkeypatch.chdir(tmp_path)
    path = tmp_path / "project" / "recipe.toml"
    path.write_text(RECIPE)
    return path


def statuses(recipe, **arguments):
    return [report.status for report in weightcast.apply(recipe, **arguments)]


def test_a_recipe_gives_what_its_commands_give(recipe):
    result = run("apply", "project/recipe.toml", "--json")
    assert [(entry["status"], entry["verified"]) for entry in result.json["exports"]] == [
        ("written", False),
        ("written", True),
    ]
    source = "project/models/llama", "--set", "rope_theta=500.0"
    run("export", "trtllm", *source, "project/cli/trtllm", "--tp", 2, "--set", "max_position_embeddings=77")
    run("export", "yalm", *source, "project/cli/model.yalm", "--verify")
    assert files_of("project/out") == files_of("project/cli")
    assert json.loads(files_of("project/out")["trtllm/config.json"])["max_position_embeddings"] == 77


def test_only_what_changed_is_written_again(recipe):
    assert statuses(recipe, dry_run=True) == ["planned", "planned"] and not os.path.exists("project/out")
    assert statuses(recipe) == ["written", "written"]
    assert statuses(recipe) == ["skipped", "skipped"]
    assert run("apply", recipe).out.count("is up to date") == 2
    recipe.write_text(RECIPE.replace("tp = 2", "tp = 1"))
    assert statuses(recipe) == ["written", "skipped"] and "trtllm/rank1.safetensors" not in files_of("project/out")
    plain_llama(recipe.parent / "models" / "llama", seed=1)
    assert statuses(recipe) == ["written", "written"]
    shutil.rmtree("project/out/trtllm")
    assert statuses(recipe) == ["written", "skipped"]
    os.truncate("project/out/trtllm/rank0.safetensors", 100)
    assert "--force" in run("apply", recipe).err
    assert statuses(recipe, force=True) == ["written", "written"]


@pytest.mark.parametrize("chosen", [{}, {"planted": "a"}], ids=["plain default", "default that the plan chooses"])
def test_an_option_that_a_target_gains_outdates_nothing_until_it_is_set(recipe, monkeypatch, chosen):
    assert statuses(recipe) == ["written", "written"]
    find, yalm = registry.exporter, registry.exporter("yalm")

    @dataclasses.dataclass(frozen=True)
    class LaterOptions(yalm.options):
        planted: str | None = option(None, "New in a later release.")

    def later_plan(model, options, name):
        plan = yalm.plan(model, options, name)
        return plan if options.planted else dataclasses.replace(plan, chosen={**plan.chosen, **chosen})

    later = dataclasses.replace(yalm, options=LaterOptions, plan=later_plan)
    monkeypatch.setattr(registry, "exporter", lambda target: later if target == "yalm" else find(target))
    assert statuses(recipe) == ["skipped", "skipped"]
    recipe.write_text(RECIPE + 'planted = "b"')
    assert statuses(recipe) == ["skipped", "written"]
    recipe.write_text(RECIPE)
    assert statuses(recipe) == ["skipped", "written"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("source =", "sorce =", "unknown key sorce. Did you mean source?"),
        ("[[export]]", "[[exports]]", "Did you mean export?"),
        ("tp = 2", "tpp = 2", "export 1: unknown key tpp. Did you mean tp?"),
        ('target = "yalm"', 'traget = "yalm"', "export 2: unknown key traget. Did you mean target?"),
        ("verify = true", "tp = 2", "export 2: unknown key tp."),
        ("verify = true", 'source = "x"', "above the first [[export]]"),
        ("verify = true", 'verify = "maybe"', "export 2: verify must be true or false"),
        ("verify = true", "set = 3", "export 2: set must be an object"),
        ("verify = true", 'dtype = "fp12"', "export 2: --dtype must be one of"),
        ("verify = true", 'lora = "./absent"', "does not exist"),
        ('"yalm"', '"yaml"', "Did you mean yalm?"),
        ("tp = 2", "tp = 3", "export 1: "),
        ("out/model.yalm", "out/trtllm/model.yalm", "export 2: its out is, or lies inside"),
        ('out = "out/model.yalm"', "", "export 2 gives no out"),
        ("version = 1", "version = 2", "newer weightcast"),
        ("models/llama", r"models\llama", "Windows paths"),
        ("out/trtllm", r"out\trtllm", "Windows paths"),
        (RECIPE, 'source = "models/llama"', "lists no export"),
        (RECIPE, 'source = "models/llama"\nexport = ["yalm"]', "must be an object"),
    ],
)
def test_a_mistake_is_named_before_anything_is_written(recipe, old, new, message):
    recipe.write_text(RECIPE.replace(old, new))
    result = run("apply", recipe, "--json")
    assert result.code == 2 and message in result.json["error"]["message"] and str(recipe) in result.err
    assert not os.path.exists("project/out")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_recipe_saved_on_windows(recipe, encoding):
    expected = read_recipe(recipe)
    recipe.write_bytes(RECIPE.replace("\n", "\r\n").encode(encoding))
    assert read_recipe(recipe) == expected


@pytest.mark.parametrize(
    ("source", "address"),
    [("org/name", "hf://org/name"), ("org/name@a/b", "hf://org/name@a%2Fb"), ("s3://bucket/a", "s3://bucket/a")],
)
def test_addresses_are_not_paths(recipe, source, address):
    os.makedirs("org/name")  # in the working directory, which is not the recipe's
    recipe.write_text(RECIPE.replace("models/llama", source))
    assert {arguments["source"] for arguments in read_recipe(recipe).values()} == {address}
