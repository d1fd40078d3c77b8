"""Every speed and memory figure of the docs: `python -m benchmarks --help`."""
