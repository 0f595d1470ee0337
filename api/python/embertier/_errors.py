"""The package's exception."""

import numpy as np
from numpy.typing import NDArray


class Error(RuntimeError):
    """Any failure but a bad argument, which raises ValueError or TypeError.

    Attributes:
        code: The kind of failure, such as "UNAVAILABLE", "RESOURCE_EXHAUSTED" or "DATA_LOSS".
        applied: For a write that failed part-way, a flat array with True for each key that was
            applied; else None. Repeat the call with the other keys, or repeat a gradient call
            whole, with `skip=applied` and the same `step=`.
    """

    __module__ = "embertier"

    def __init__(
        self, message: str, code: str = "UNKNOWN", applied: NDArray[np.bool_] | None = None
    ) -> None:
        super().__init__(message)
        self.code = code
        self.applied = applied


class UnknownTableError(KeyError, ValueError):
    """A name that a collection lacks, which is both a missing key and a bad argument."""

    def __str__(self) -> str:
        return str(self.args[0])  # KeyError would quote it.


def check_version(what: str, version: int, newest: int) -> None:
    """Refuses what a later release stored."""
    if version > newest:
        raise Error(
            f"{what} has format version {version}, and this release reads up to {newest}; upgrade "
            "Embertier",
            "FAILED_PRECONDITION",
        )


def from_status(code: str, message: bytes, applied: bytes | None) -> Exception:
    """What the extension raises for a status."""
    text = message.decode(errors="backslashreplace")
    if code == "INVALID_ARGUMENT" and applied is None:
        return ValueError(text)
    return Error(text, code, None if applied is None else np.frombuffer(applied, np.uint8) != 0)
