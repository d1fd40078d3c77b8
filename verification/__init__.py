"""Proves an export against its manifest and its source, on a CPU and in blocks of rows.

`run` takes the five steps in order: `checksums`, `structure`, `values`, `logits` and `tokens`.
No step names a target. Each target declares its own `TargetRules`, in `targets/`.
"""
