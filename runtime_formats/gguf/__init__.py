"""The GGUF container: typed keys, tensor records, and the tensors' bytes, in one file or in a numbered set.

The `gguf` package needs a local path to read one, and ten seconds for a large vocabulary.
"""
