"""Warnings and errors for what a table cannot do as a dense weight would."""

import sys
import warnings
from collections.abc import Sequence

from embertier._errors import Error


def label(names: Sequence[str]) -> str:
    """What a message calls some tables."""
    return repr(names[0]) + (f" (and {len(names) - 1} more)" if len(names) > 1 else "")


def about(label: str, text: str) -> str:
    return f"Embertier table {label} {text}"


def warn(label: str, text: str) -> None:
    """Points at the user's line, however deep inside torch the cause was noticed."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("torch.", "embertier.")):
        frame, level = frame.f_back, level + 1
    warnings.warn(about(label, text), stacklevel=level)


def refusal(label: str, text: str) -> Error:
    return Error(about(label, text), "FAILED_PRECONDITION")
