"""Finds the tables that an exported program names, in a process with no layer over them."""

import weakref
from typing import NamedTuple

import numpy as np
from torch import Tensor

from embertier import _registry
from embertier._collection import Collection
from embertier._table import Table
from embertier.torch import _handles, _notices
from embertier.torch._bags import Bags
from embertier.torch._layout import Layout
from embertier.torch._tables import Features, Reader


class Served(NamedTuple):
    """Stands in for a layer's bridge, during one call."""

    source: Table | Collection
    reader: Reader
    features: Features
    shards: None = None

    def lookup(self, bags: Bags, layout: Layout) -> Tensor:
        return self.reader.read(self.source, bags, layout)


def find(handle: str) -> Served:
    found = _registry.found
    if (known := found.get(handle)) and (source := known[0]()) is not None:
        return Served(source, *known[1:])
    served = _search(handle)
    found[handle] = weakref.ref(served.source), *served[1:]  # A program keeps nothing open.
    return served


def _search(handle: str) -> Served:
    def refusal(text: str) -> Exception:
        return _notices.refusal(_handles.label_in(handle), text)

    wanted = _handles.parse(handle)
    if wanted is None:
        raise refusal(
            "is not open here, and this program cannot look for it; give the table a name that no "
            "other has before you export"
        )
    sources = [each for each in _registry.sources.values() if _has(each, wanted.tables)]
    sources = [each for each in sources if each.name == wanted.source] or sources
    if not sources:
        others = [name for name in dict.fromkeys(wanted.tables) if name != wanted.tables[0]]
        along = f", in one collection with {_notices.label(others)}" if others else ""
        raise refusal(f"is not open here, and this program reads it; open it{along}")
    if len(sources) > 1:
        raise refusal(
            f"is open {len(sources)} times here, so this program cannot choose; close one"
        )
    (source,) = sources
    if source.config["shard"]["count"] > 1:
        raise refusal("is open as one shard; open it whole, or make its layer on every rank")
    indexes = {name: index for index, name in enumerate(_names_in(source))}
    tables = [source if isinstance(source, Table) else source[name] for name in wanted.tables]
    for table, dim in zip(tables, wanted.dims, strict=False):
        if table.dim != dim:
            raise _notices.refusal(
                repr(table.name), f"has dim {table.dim} here, and this program reads dim {dim}"
            )
    features = Features.of(
        wanted.features,
        np.array([indexes[name] for name in wanted.tables], np.int64),
        np.array([table.dim for table in tables], np.int64),
    )
    return Served(source, Reader(source), features)


def _names_in(source: Table | Collection) -> list[str]:
    return [source.name] if isinstance(source, Table) else list(source)


def _has(source: Table | Collection, tables: list[str]) -> bool:
    if isinstance(source, Table):
        return tables == [source.name]
    return all(name in source for name in tables)
