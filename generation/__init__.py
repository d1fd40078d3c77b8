"""Generating and scoring text, for `weightcast run`."""
