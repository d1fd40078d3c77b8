"""The container and workflow files pass their linters, and their commands are weightcast's."""

import os
import subprocess

import pytest
import yaml

from support.tools import ROOT, tool
from weightcast.app.recipes import read_recipe


@pytest.mark.parametrize(
    "command",
    [
        "hadolint docker/Dockerfile docker/Dockerfile.trtllm",
        "docker-compose --file docker/compose.yaml config --quiet",
        "actionlint .github/workflows/ci.yml docker/github-actions.yml",
    ],
    ids=lambda command: command.split()[0],
)
def test_linters_find_nothing(command):
    name, *arguments = command.split()
    path = os.pathsep.join([os.path.dirname(tool("shellcheck")), os.environ["PATH"]])  # actionlint calls it
    result = subprocess.run([tool(name), *arguments], cwd=ROOT, env={"PATH": path}, capture_output=True, text=True)
    assert (result.returncode, result.stdout + result.stderr) == (0, "")


def test_the_kubernetes_job_applies_the_recipe_that_it_mounts(tmp_path):
    config_map, job = yaml.safe_load_all((ROOT / "docker" / "kubernetes-job.yaml").read_text())
    pod = job["spec"]["template"]["spec"]
    ((name, recipe),), (container,) = config_map["data"].items(), pod["containers"]
    assert pod["volumes"][0]["configMap"]["name"] == config_map["metadata"]["name"]
    assert container["args"][:2] == ["apply", f"{container['volumeMounts'][0]['mountPath']}/{name}"]
    (tmp_path / name).write_text(recipe)
    assert [arguments["tp"] for arguments in read_recipe(tmp_path / name).values()] == [4]


@pytest.mark.parametrize("name", ["kubernetes-job", "registry/export-job", "registry/vllm", "registry/trtllm"])
def test_the_manifests_fit_the_schemas_of_kubernetes(name):
    import kubernetes_validate

    for document in yaml.safe_load_all((ROOT / "docker" / f"{name}.yaml").read_text()):
        kubernetes_validate.validate(document, "1.35", strict=True)
        with pytest.raises(kubernetes_validate.ValidationError):
            kubernetes_validate.validate(document | {"misspelt": 1}, "1.35", strict=True)


def test_the_job_for_a_registry_has_a_valid_recipe(tmp_path):
    config_map, _ = yaml.safe_load_all((ROOT / "docker" / "registry" / "export-job.yaml").read_text())
    (tmp_path / "recipe.toml").write_text(config_map["data"]["recipe.toml"])
    assert [arguments["out"][:6] for arguments in read_recipe(tmp_path / "recipe.toml").values()] == ["oci://"] * 2
