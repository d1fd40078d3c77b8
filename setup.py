"""What pyproject.toml cannot say: the packages under the mapped folders, and the optional native code."""

import sys
from glob import glob

from setuptools import Extension, find_packages, setup

SUBPACKAGES = find_packages(exclude=["benchmarks", "tests", "tests.*"])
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
    package_dir={"weightcast": "."},
    packages=["weightcast", *(f"weightcast.{name}" for name in SUBPACKAGES)],
    ext_modules=[
        extension("tensors._kernels", ["tensors/native/*.c"], [] if MSVC else ["-O3", "-ffp-contract=off"]),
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
