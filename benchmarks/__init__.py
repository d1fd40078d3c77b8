"""Every figure of the docs: `python -m benchmarks --help`."""
