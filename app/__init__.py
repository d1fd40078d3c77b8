"""The Python API: `load`, `inspect`, `export` and `apply`."""
