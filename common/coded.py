"""Warnings that carry a stable code."""

from __future__ import annotations


class Coded(str):
    """A warning or a caveat. Its wording may change, but its code may not: users name it in `--allow`."""

    code: str

    def __new__(cls, code: str, message: str) -> Coded:
        warning = super().__new__(cls, message)
        warning.code = code
        return warning

    def __getnewargs__(self) -> tuple[str, str]:  # type: ignore[override]
        return self.code, str(self)


UNCODED = "other"


def code_of(warning: str) -> str:
    return warning.code if isinstance(warning, Coded) else _uncoded(warning)


def _uncoded(warning: str) -> str:
    """Another package's warnings may have no code. The tests fail for one of ours that gets here."""
    return UNCODED
