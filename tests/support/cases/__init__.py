"""Tiny configs of the families that not every target takes. Each module has `CASES`, and is found without being listed.

A case is (model type, config values). Each goes through the forward pass, `export hf` and the support table.
"""
