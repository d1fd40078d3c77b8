"""What pyproject.toml cannot say: that this folder is the package, and the optional native code."""

import sys
from glob import glob
from pathlib import Path
from typing import Any

from setuptools import Extension, find_packages, setup
from setuptools.command.build_py import build_py

NOT_SHIPPED = ("benchmarks", "build", "dist", "out", "tests")
SUBPACKAGES = find_packages(exclude=[*NOT_SHIPPED, *(f"{folder}.*" for folder in NOT_SHIPPED)])
MSVC = sys.platform == "win32"


class BuildModules(build_py):
    """Builds the package's modules and nothing else."""

    def find_package_modules(self, package: str, package_dir: str) -> list[tuple[str, str, str]]:
        """This file lies among the package's modules, but is not one of them."""
        found = super().find_package_modules(package, package_dir)
        return [(parent, name, path) for parent, name, path in found if (parent, name) != ("weightcast", "setup")]

    def run(self) -> None:
        """A wheel takes all that is in the build folder, so remove what an earlier build left and this one lacks."""
        outputs = [*self.get_outputs(), *self.get_finalized_command("build_ext").get_outputs()]
        current = set(map(Path, outputs))
        for path in list(Path(self.build_lib, "weightcast").rglob("*")):
            if path.is_file() and path not in current:
                path.unlink()
        super().run()


def extension(name: str, patterns: list[str], flags: list[str], **settings: Any) -> Extension:
    """Optional: without a compiler the package still installs, and numpy does the work."""
    sources = sorted(path for pattern in patterns for path in glob(pattern, recursive=True))
    layer = name.split(".")[0]
    included = sorted(path for suffix in ("h", "cpp") for path in glob(f"{layer}/**/*.{suffix}", recursive=True))
    return Extension(
        f"weightcast.{name}", sources, depends=included, extra_compile_args=flags, optional=True, **settings
    )


setup(
    package_dir={"weightcast": "."},
    packages=["weightcast", *(f"weightcast.{name}" for name in SUBPACKAGES)],
    cmdclass={"build_py": BuildModules},
    ext_modules=[
        extension("tensors._kernels", ["tensors/native/*.c"], [] if MSVC else ["-O3", "-ffp-contract=off"]),
        extension(
            "engines._engine",
            ["engines/cpp/python/*.cpp", "engines/cpp/src/cpu/simd/*.cpp"],
            ["/std:c++20"] if MSVC else ["-std=c++20", "-O3", "-g0"],
            include_dirs=["engines/cpp/src", "engines/cpp/include"],
            language="c++",
        ),
    ],
)
