"""The stats of any tables as one Prometheus page. Their shards may be in other processes."""

import collections
import re
from collections.abc import Iterable
from typing import Protocol, runtime_checkable

# A metric: its two lines of comment, and then its samples.
_METRIC = re.compile(r"(# HELP [^\n]*\n# TYPE [^\n]*\n)((?:[^#][^\n]*\n)*)")
_OWNER = re.compile(r'\{.*?,shard="\d+"')


@runtime_checkable
class Measured(Protocol):
    """A table or a collection, of `embertier` or `embertier.keras`."""

    def _prometheus_pages(self) -> list[bytes]:
        """One for each shard."""


def to_prometheus(tables: Measured | Iterable[Measured]) -> str:
    """The stats of one or several tables or collections, in the Prometheus text format."""
    each = [tables] if isinstance(tables, Measured) else list(tables)
    if not all(isinstance(table, Measured) for table in each):
        raise TypeError("to_prometheus takes a table, a collection or a list of them")
    # The format wants a metric's samples together, and refuses two series alike.
    samples: dict[str, list[str]] = {}
    seen: collections.Counter[str] = collections.Counter()
    for page in (page.decode() for table in each for page in table._prometheus_pages()):
        owner = next(_OWNER.finditer(page))[0]
        if earlier := seen[owner]:
            page = _OWNER.sub(rf'\g<0>,duplicate="{earlier}"', page)
        seen[owner] += 1
        for comment, lines in _METRIC.findall(page):
            samples.setdefault(comment, []).append(lines)
    return "".join(comment + "".join(lines) for comment, lines in samples.items())
