"""The Python API: `load`, `inspect`, `export`, `verify` and `apply`."""
