"""The text by which a compiled or exported graph names what a layer reads.

It is "TABLE#" for a plain table, and for a collection goes on with the number of features, a colon
and a description. A random suffix marks one whose names another layer's tables had taken.
"""

import json
import uuid
from typing import NamedTuple


class Named(NamedTuple):
    source: str
    features: list[str]
    tables: list[str]
    dims: list[int]  # A plain table's is not part of its handle.


def of(named: Named, is_collection: bool) -> str:
    handle = f"{named.tables[0]}#"  # What follows has no "#".
    if not is_collection:
        return handle
    description = json.dumps(named, separators=(",", ":")).replace("#", r"\u0023")
    return f"{handle}{len(named.tables)}:{description}"


def made_unique(handle: str) -> str:
    return handle + uuid.uuid4().hex


def parse(handle: str) -> Named | None:
    """None unless the handle means something in another process."""
    table, _, rest = handle.rpartition("#")
    if rest.endswith("]"):
        return Named(*json.loads(rest.partition(":")[2]))
    return None if rest else Named(table, [""], [table], [])


def label_in(handle: str) -> str:
    return repr(handle.rpartition("#")[0])


def count_in(handle: str) -> int:
    """The number of features, which a graph needs for its shapes before any table is open."""
    count, colon, _ = handle.rpartition("#")[2].partition(":")
    return int(count) if colon else 1
