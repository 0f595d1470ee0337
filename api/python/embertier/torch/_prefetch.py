"""Reading ahead in a DataLoader."""

import collections
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from typing import Any, Generic, TypeVar, cast

from embertier import _arrays
from embertier.torch._layers import Layer

_Batch = TypeVar("_Batch")


class Prefetcher(Generic[_Batch]):
    """Yields a loader's batches, while the rows of the next ones come up from the slower tiers.

    It changes speed, never results. With shards, every rank's loader must have the same length,
    except inside `DistributedDataParallel.join()`.

    Args:
        loader: A DataLoader, or any iterable.
        ids: For each layer, a function that picks its ids out of a batch. For a collection's layer
            it gives a dict, a KeyedJaggedTensor, or a tuple of the layer's arguments.
        depth: How many batches to read ahead.
    """

    def __init__(
        self,
        loader: Iterable[_Batch],
        ids: Mapping[Any, Callable[[_Batch], Any]],
        *,
        depth: int = 1,
    ) -> None:
        if not isinstance(ids, Mapping) or not all(isinstance(layer, Layer) for layer in ids):
            raise TypeError("ids must be a dict from Embertier layers to functions of a batch")
        self._loader = loader
        self._ids = dict(ids)
        self._depth = _arrays.integer(depth, "depth", range(1, 2**31))

    def __len__(self) -> int:
        return len(cast(Sized, self._loader))

    def __iter__(self) -> Iterator[_Batch]:
        ahead: collections.deque[_Batch] = collections.deque()
        for batch in self._loader:
            for layer, pick in self._ids.items():
                ids = pick(batch)
                layer.prefetch(*ids if type(ids) in (tuple, list) else (ids,))
            ahead.append(batch)
            if len(ahead) > self._depth:
                yield ahead.popleft()
        yield from ahead
