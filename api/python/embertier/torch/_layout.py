"""Where the features of a batch lie in its flat tensors."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Ints: TypeAlias = NDArray[np.int64]
Mask: TypeAlias = NDArray[np.bool_]


class Layout(NamedTuple):
    """For each feature: its table's index, that table's dim, and its number of rows.

    A row belongs to a key, or in a pooled batch to a bag. Rows of keys are one vector, with one
    feature after another. Pooled rows are (bags of a feature, the sum of the dims).
    """

    tables: Ints
    dims: Ints
    counts: Ints

    @staticmethod
    def joined(layouts: Sequence["Layout"]) -> "Layout":
        return Layout(*map(np.concatenate, zip(*layouts, strict=True)))

    @property
    def floats(self) -> Ints:
        return self.counts * self.dims

    def only(self, chosen: Mask) -> "Layout":
        return Layout(self.tables[chosen], self.dims[chosen], self.counts[chosen])

    def distinct_dims(self) -> list[int]:
        return np.unique(self.dims).tolist()


NO_FEATURES = Layout(*np.empty((3, 0), np.int64))


def take(whole: Tensor, sizes: Ints, chosen: Mask, axis: int = 0) -> Tensor:
    """The parts of some features, where feature f has `sizes[f]` along the axis. May be a view."""
    parts = [whole.narrow(axis, start, length) for start, length in _runs(sizes, chosen)]
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)


def put(whole: Tensor, sizes: Ints, chosen: Mask, parts: Tensor, axis: int = 0) -> None:
    """Writes what `take` would read."""
    done = 0
    for start, length in _runs(sizes, chosen):
        whole.narrow(axis, start, length).copy_(parts.narrow(axis, done, length))
        done += length


def starts(sizes: Ints) -> Ints:
    """Where each part starts, and where the last one ends."""
    return np.concatenate([[0], sizes.cumsum()])


def _runs(sizes: Ints, chosen: Mask) -> list[tuple[int, int]]:
    edges = starts(sizes)[np.flatnonzero(np.diff(chosen, prepend=False, append=False))]
    return [(start, end - start) for start, end in edges.reshape(-1, 2).tolist()] or [(0, 0)]
