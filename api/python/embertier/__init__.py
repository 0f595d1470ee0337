"""Embedding tables spread over GPU memory, host memory, Redis and SSD.

The bindings, such as `embertier.torch`, import their frameworks on first use.
"""

import importlib
from types import ModuleType

from embertier import _native
from embertier._collection import Collection
from embertier._errors import Error
from embertier._metrics import to_prometheus
from embertier._table import ExportBatch, PendingPrefetch, Table, shard_of
from embertier._text_ids import hash_ids
from embertier._tiered import CommitInfo

__all__ = [
    "Collection",
    "CommitInfo",
    "Error",
    "ExportBatch",
    "PendingPrefetch",
    "Table",
    "hash_ids",
    "shard_of",
    "to_prometheus",
]
__version__ = _native.version()


def __getattr__(name: str) -> ModuleType:
    if name in ("keras", "tfra", "torch", "torchrec"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
