"""Checks the package's types, its layers, and that no modules import each other in a cycle. Run scripts/typecheck.

The repository's root is the package. mypy and import-linter would name it after the clone's folder, which can be
called anything, so this tells them that it is `weightcast`.
"""

import importlib.util
import sys
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import grimp
import mypy.build
import mypy.main
from importlinter.cli import lint_imports
from mypy.errors import CompileError
from mypy.modulefinder import BuildSource

PACKAGE = "weightcast"
ROOT = Path(__file__).resolve().parents[1]
SETTINGS = str(ROOT / "pyproject.toml")
NOT_SHIPPED = {"benchmarks", "setup"}


def import_graph() -> dict[str, set[str]]:
    """What each of the package's modules imports, be it inside a function or only for a type checker."""
    graph = grimp.build_graph(PACKAGE, cache_dir=None)
    shipped = (module for module in sorted(graph.modules) if not NOT_SHIPPED & set(module.split(".")[1:2]))
    return {module: graph.find_modules_directly_imported_by(module) for module in shipped}


def file_of(module: str) -> str:
    path = ROOT.joinpath(*module.split(".")[1:])
    package = path / "__init__.py"
    return str(package if package.exists() else path.with_suffix(".py"))


def type_errors(modules: list[str]) -> list[str]:
    _, options = mypy.main.process_options(["--config-file", SETTINGS], require_targets=False)
    try:
        return mypy.build.build([BuildSource(file_of(module), module) for module in modules], options).errors
    except CompileError as error:
        return error.messages


def cycles(imports: dict[str, set[str]]) -> list[str]:
    """Finds one at a time, and cuts it to find the next."""
    remaining, found = {module: sorted(imported) for module, imported in imports.items()}, []
    while True:
        try:
            TopologicalSorter(remaining).prepare()
        except CycleError as error:
            chain = error.args[1][::-1]
            found.append(" -> ".join(chain))
            remaining[chain[-2]].remove(chain[-1])
        else:
            return found


def report(subject: str, faults: list[str]) -> bool:
    print(*faults, f"{subject}: {len(faults) or 'none'}", sep="\n", flush=True)
    return not faults


def main() -> int:
    # import-linter asks Python where the package is. Answer with this checkout, whichever one is installed.
    spec = importlib.util.spec_from_file_location(PACKAGE, ROOT / "__init__.py")
    assert spec
    sys.modules[PACKAGE] = importlib.util.module_from_spec(spec)

    imports = import_graph()
    passed = [
        lint_imports(SETTINGS, no_cache=True, no_logo=True) == 0,
        report("Import cycles", cycles(imports)),
        report("Messages from mypy", type_errors(list(imports))),
    ]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
