"""The one build of the C++ engine that all tests share, with warnings as errors and under ASan and UBSan."""

import fcntl
import subprocess

from .tools import ROOT

SOURCES = ROOT / "engines/cpp"


def call(*command):
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, errors="replace", timeout=900)


def succeed(*command):
    done = call(*command)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def checked_build(target="all"):
    """Its folder. Kept between runs, so that only changes are compiled. One translation unit halves the time."""
    folder = ROOT / "build/engine-checked"
    folder.mkdir(parents=True, exist_ok=True)
    flags = ("-DWEIGHTCAST_CHECKED=ON", "-DCMAKE_UNITY_BUILD=ON", "-DCMAKE_UNITY_BUILD_BATCH_SIZE=0")
    example = f"-DCMAKE_PROJECT_INCLUDE={ROOT / 'tests/stable/engine_example.cmake'}"
    with open(folder / "lock", "w") as lock:  # Test files run side by side.
        fcntl.flock(lock, fcntl.LOCK_EX)
        succeed("cmake", "-S", SOURCES, "-B", folder, *flags, example)
        succeed("cmake", "--build", folder, "--target", target, "--parallel", 2)
    return folder
