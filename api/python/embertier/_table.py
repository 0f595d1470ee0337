"""The table."""

import math
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self, TypeAlias, overload

import numpy as np
from numpy.typing import NDArray

from embertier import _config, _native, _registry
from embertier._arrays import HOST, Array, ArrayLike, Host, integer, place_keys, real
from embertier._tiered import Tiered

if TYPE_CHECKING:
    from embertier._collection import Collection

Combiner: TypeAlias = Literal["sum", "mean", "sqrtn"]
_COMBINERS = ("sum", "mean", "sqrtn")


class ExportBatch(NamedTuple):
    """Rows from `Table.export`. `table.upsert(*batch)` writes them back."""

    keys: NDArray[np.int64]
    weights: NDArray[np.float32]
    state: dict[str, NDArray[np.float32]]
    steps: NDArray[np.int64]


class PendingPrefetch:
    """A prefetch in progress. Dropping it does not cancel the prefetch."""

    def __init__(self, pending: _native.Prefetch, owner: Tiered) -> None:
        self._pending = pending
        self._owner = owner

    def wait(self) -> None:
        """Returns when the rows are in the fastest tier, room allowing."""
        self._pending.wait()


class Table(Tiered):
    """Maps 64-bit keys to rows of `dim` floats.

    Keys are an integer array of any shape, and their rows have that shape plus `(dim,)`. Arrays
    that are contiguous int64 or float32 are not copied. Results are NumPy arrays, or torch tensors
    when the keys are a CUDA tensor. Calls release the GIL, and threads may share a table.

    Args:
        config: The path of a TOML file, a dict with the same keys, or TOML text.
    """

    _kind = "table"

    def __init__(self, config: _config.Config) -> None:
        self._adopt(self._open(_native.open, config), None)
        _registry.note(self, is_open=True)

    def _adopt(self, native: _native.Table, collection: "Collection | None") -> Self:
        self._native: _native.Table = native
        self._collection = collection
        self._dim = native.dim()
        self._slots = {name: slice(at, at + width) for name, at, width in native.slots()}
        self._state_dim = max((columns.stop for columns in self._slots.values()), default=0)
        return self

    @property
    def dim(self) -> int:
        """The floats in a row."""
        return self._dim

    @property
    def slots(self) -> dict[str, int]:
        """The name and width of each part of a row's optimizer state."""
        return {name: columns.stop - columns.start for name, columns in self._slots.items()}

    @property
    def step(self) -> int:
        """Rises with each call that applies gradients. It can be set."""
        return self._native.step()

    @step.setter
    def step(self, step: int) -> None:
        self._native.set_step(integer(step, "step"))

    @overload
    def lookup(
        self,
        keys: ArrayLike,
        default: ArrayLike | None = None,
        insert: bool = False,
        out: ArrayLike | None = None,
        return_found: Literal[False] = False,
    ) -> Array: ...

    @overload
    def lookup(
        self,
        keys: ArrayLike,
        default: ArrayLike | None = None,
        insert: bool = False,
        out: ArrayLike | None = None,
        *,
        return_found: Literal[True],
    ) -> tuple[Array, Array]: ...

    def lookup(
        self,
        keys: ArrayLike,
        default: ArrayLike | None = None,
        insert: bool = False,
        out: ArrayLike | None = None,
        return_found: bool = False,
    ) -> Array | tuple[Array, Array]:
        """Reads rows. An absent key reads as its initial row.

        Args:
            keys: The keys.
            default: Replaces the initial row: one row, or one for each key.
            insert: Stores what each absent key read as.
            out: A contiguous float32 array to fill and return.
            return_found: Also returns whether each key was there before the call.
        """
        memory, keys = place_keys(keys)
        shape = (*keys.shape, self._dim)
        if default is not None:
            default = memory.floats(default, "default", shape, (self._dim,), (1, self._dim))
        rows = memory.empty(shape) if out is None else memory.output(out, shape)
        found = memory.empty(keys.shape, "uint8") if return_found else None
        raw = memory.raw
        self._native.lookup(
            raw(keys), raw(rows), raw(default), bool(insert), raw(found), None, memory.stream
        )
        result = rows if out is None else out
        return (result, memory.as_bool(found)) if return_found else result

    def lookup_with_state(self, keys: ArrayLike) -> tuple[Array, dict[str, Array]]:
        """Reads rows together with their optimizer state, by slot name."""
        memory, keys = place_keys(keys)
        rows = memory.empty((*keys.shape, self._dim))
        state = memory.empty((*keys.shape, self._state_dim))
        raw = memory.raw
        self._native.lookup(raw(keys), raw(rows), None, False, None, raw(state), memory.stream)
        return rows, self._split(state)

    def lookup_pooled(
        self,
        keys: ArrayLike,
        offsets: ArrayLike,
        combiner: Combiner = "sum",
        weights: ArrayLike | None = None,
    ) -> Array:
        """Reads one row for each bag of keys. An empty bag gives zeros.

        Args:
            keys: The keys of all bags.
            offsets: Bag b is `keys[offsets[b]:offsets[b + 1]]`.
            combiner: "mean" divides the sum by the sum of the weights, and "sqrtn" by the root of
                the sum of their squares.
            weights: One for each key; ones by default.
        """
        memory, keys = place_keys(keys)
        bags, count = bag_arguments(memory, keys, offsets, combiner, weights)
        pooled = memory.empty((count, self._dim))
        self._native.lookup_pooled(*bags, memory.raw(pooled), memory.stream)
        return pooled

    def contains(self, keys: ArrayLike) -> Array:
        """Whether each key is stored."""
        memory, keys = place_keys(keys)
        found = memory.empty(keys.shape, "uint8")
        self._native.contains(memory.raw(keys), memory.raw(found), memory.stream)
        return memory.as_bool(found)

    def upsert(
        self,
        keys: ArrayLike,
        rows: ArrayLike,
        state: Mapping[str, ArrayLike] | None = None,
        steps: ArrayLike | None = None,
        scores: ArrayLike | None = None,
    ) -> None:
        """Writes rows. Of duplicate keys, the last wins.

        Args:
            keys: The keys.
            rows: Their weights.
            state: An array for every slot. By default rows keep their optimizer state.
            steps: The step to record for each row; the table's by default.
            scores: Under the "score" policy, rows with low scores leave a tier first.
        """
        memory, keys = place_keys(keys)
        shape = tuple(keys.shape)
        rows = self._rows(memory, keys, rows, "rows")
        joined = self._join(memory, shape, state)
        if steps is not None:
            steps = memory.ints(steps, "steps", shape)
        if scores is not None:
            given, scores = scores, memory.ints(scores, "scores", shape)
            if "uint" not in str(getattr(given, "dtype", "")) and (scores < 0).any():
                raise ValueError("scores cannot be negative; above 2**63, pass a uint64 array")
        raw = memory.raw
        self._native.upsert(raw(keys), rows, raw(joined), raw(steps), raw(scores), memory.stream)

    def accumulate(self, keys: ArrayLike, deltas: ArrayLike) -> None:
        """Adds to rows. An absent key starts from its initial row."""
        memory, keys = place_keys(keys)
        deltas = self._rows(memory, keys, deltas, "deltas")
        self._native.accumulate(memory.raw(keys), deltas, memory.stream)

    def apply_gradients(
        self,
        keys: ArrayLike,
        grads: ArrayLike,
        lr: float | None = None,
        step: int | None = None,
        *,
        skip: ArrayLike | None = None,
    ) -> None:
        """Takes one optimizer step. The gradients of duplicate keys are summed first.

        Args:
            keys: The keys.
            grads: Their gradients.
            lr: The learning rate; the config's by default.
            step: The number of this step; `self.step + 1` by default.
            skip: The `Error.applied` of a failed call that this one completes.
        """
        memory, keys = place_keys(keys)
        grads = self._rows(memory, keys, grads, "grads")
        options = gradient_arguments(keys, lr, step, skip)
        self._native.apply_gradients(memory.raw(keys), grads, *options, memory.stream)

    def apply_pooled_gradients(
        self,
        keys: ArrayLike,
        offsets: ArrayLike,
        grads: ArrayLike,
        combiner: Combiner = "sum",
        weights: ArrayLike | None = None,
        lr: float | None = None,
        step: int | None = None,
        *,
        skip: ArrayLike | None = None,
    ) -> None:
        """Takes one optimizer step, given the gradient of what `lookup_pooled` returned.

        `skip` is the `Error.applied` of a failed call that this one completes.
        """
        memory, keys = place_keys(keys)
        bags, count = bag_arguments(memory, keys, offsets, combiner, weights)
        grads = memory.floats(grads, "grads", (count, self._dim))
        options = gradient_arguments(keys, lr, step, skip)
        self._native.apply_pooled_gradients(*bags, memory.raw(grads), *options, memory.stream)

    def erase(self, keys: ArrayLike) -> None:
        """Drops rows with their optimizer state. Absent keys are ignored."""
        memory, keys = place_keys(keys)
        self._native.erase(memory.raw(keys), memory.stream)

    def erase_older_than(self, step: int) -> int:
        """Drops the rows last written before `step`, and returns how many."""
        return self._native.erase_older_than(integer(step, "step"))

    def clear(self) -> None:
        """Drops every row."""
        self._native.clear()

    def prefetch(self, keys: ArrayLike) -> PendingPrefetch:
        """Starts to bring rows up to the fastest tier."""
        memory, keys = place_keys(keys)
        return PendingPrefetch(self._native.prefetch(memory.raw(keys), memory.stream), self)

    def export(self, state: bool = True, *, batch_rows: int | None = None) -> Iterator[ExportBatch]:
        """Yields each key once, in no order, without disturbing the caches.

        Args:
            state: Whether to fill `ExportBatch.state`.
            batch_rows: The most rows in a batch; by default as many as fit in a few MiB.
        """
        limit = 0 if batch_rows is None else integer(batch_rows, "batch_rows", range(1, 2**63))
        return self._batches(self._native.export(bool(state), limit), bool(state))

    def __len__(self) -> int:
        return self._native.size()

    def __contains__(self, key: int) -> bool:
        return bool(self.contains([key]).item())

    def __repr__(self) -> str:
        return f"<embertier.Table {self.name!r}: dim {self._dim}, {self._tiers()}>"

    def _rows(self, memory: Host, keys: Array, rows: ArrayLike, name: str) -> Any:
        flat = (math.prod(keys.shape), self._dim)
        return memory.raw(memory.floats(rows, name, (*keys.shape, self._dim), flat))

    def _split(self, state: Array) -> dict[str, Array]:
        return {name: state[..., columns] for name, columns in self._slots.items()}

    def _join(
        self, memory: Host, shape: tuple[int, ...], state: Mapping[str, ArrayLike] | None
    ) -> Array | None:
        if state is not None and not isinstance(state, Mapping):
            raise TypeError(f"state must be a dict by slot name, not {type(state).__name__}")
        if not state:
            return None
        if set(state) != set(self._slots):
            raise ValueError(f"state has slots {list(state)}; the table has {list(self._slots)}")
        joined = memory.empty((*shape, self._state_dim))
        for name, width in self.slots.items():
            part = memory.floats(state[name], f"state[{name!r}]", (*shape, width))
            joined[..., self._slots[name]] = part
        return joined

    def _batches(self, exporter: _native.Exporter, with_state: bool) -> Iterator[ExportBatch]:
        while (arrays := exporter.next()) is not None:
            keys, weights, state, steps = arrays
            slots = self._split(state.reshape(len(keys), self._state_dim)) if with_state else {}
            slots = {name: np.ascontiguousarray(part) for name, part in slots.items()}
            yield ExportBatch(keys, weights.reshape(len(keys), self._dim), slots, steps)


def shard_of(keys: ArrayLike, shards: int) -> NDArray[np.int64]:
    """The rank that owns each key, among `shards` workers. The same in every release."""
    keys = HOST.ints(keys, "keys")
    return _native.shard_of(keys, integer(shards, "shards", range(1, 2**31))).reshape(keys.shape)


def bag_arguments(
    memory: Host, keys: Array, offsets: ArrayLike, combiner: str, weights: ArrayLike | None
) -> tuple[tuple[Any, Any, int, Any], int]:
    """The extension's arguments for bags, and the number of bags."""
    if combiner not in _COMBINERS:
        raise ValueError(f"combiner is {combiner!r}; it must be one of {_COMBINERS}")
    offsets = memory.ints(offsets, "offsets")
    if offsets.ndim != 1 or len(offsets) == 0:
        raise ValueError("offsets must be a vector of bags + 1 entries, from 0 to len(keys)")
    if weights is not None:
        weights = memory.floats(weights, "weights", tuple(keys.shape))
    raw = memory.raw
    return (raw(keys), raw(offsets), _COMBINERS.index(combiner), raw(weights)), len(offsets) - 1


def gradient_arguments(
    keys: Array, lr: float | None, step: int | None, skip: ArrayLike | None
) -> tuple[float | None, int | None, Array | None]:
    return (
        None if lr is None else real(lr, "lr"),
        None if step is None else integer(step, "step"),
        # The library reads it on the host, wherever the batch is.
        None if skip is None else HOST.mask(skip, "skip", (math.prod(keys.shape),)),
    )
