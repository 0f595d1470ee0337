"""Warnings and errors for what a table cannot do as a dense weight would."""

import sys
import warnings

from embertier._errors import Error


def about(table: str, text: str) -> str:
    return f"Embertier table {table!r} {text}"


def warn(table: str, text: str) -> None:
    """Points at the user's line, however deep inside torch the cause was noticed."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("torch.", "embertier.")):
        frame, level = frame.f_back, level + 1
    warnings.warn(about(table, text), stacklevel=level)


def refusal(table: str, text: str) -> Error:
    return Error(about(table, text), "FAILED_PRECONDITION")
