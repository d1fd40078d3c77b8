"""What pyproject.toml cannot say: the packages under the mapped folders, and the optional native code."""

import sys
from glob import glob

from setuptools import Extension, find_packages, setup

LAYERS = ["canonical", "families", "runtime_formats", "readers", "exporters", "engines"]
FOLDERS = {"weightcast": "app", **{f"weightcast.{layer}": layer for layer in LAYERS}}
MSVC = sys.platform == "win32"


def extension(name, patterns, flags, **settings):
    """Optional: without a compiler the package still installs, and numpy does the work."""
    sources = sorted(path for pattern in patterns for path in glob(pattern, recursive=True))
    layer = name.split(".")[0]
    included = sorted(path for suffix in ("h", "cpp") for path in glob(f"{layer}/**/*.{suffix}", recursive=True))
    return Extension(
        f"weightcast.{name}", sources, depends=included, extra_compile_args=flags, optional=True, **settings
    )


setup(
    package_dir=FOLDERS,
    packages=[*FOLDERS, *(f"{name}.{sub}" for name, folder in FOLDERS.items() for sub in find_packages(folder))],
    ext_modules=[
        extension("canonical._kernels", ["canonical/native/*.c"], [] if MSVC else ["-O3", "-ffp-contract=off"]),
        extension("runtime_formats._scan", ["runtime_formats/native/*.c"], []),
        extension(
            "engines._engine",
            ["engines/cpp/python/*.cpp", "engines/cpp/src/cpu/simd/*.cpp"],
            ["/std:c++20"] if MSVC else ["-std=c++20", "-O3", "-g0"],
            include_dirs=["engines/cpp/src"],
            language="c++",
        ),
    ],
)
