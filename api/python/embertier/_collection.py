"""The collection."""

import difflib
import math
import weakref
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NoReturn, TypeAlias

import numpy as np

from embertier import _config, _native, _registry
from embertier._arrays import (
    HOST,
    Array,
    ArrayLike,
    Host,
    integer,
    memory_of,
    optional_text,
    place_keys,
    real,
)
from embertier._errors import UnknownTableError
from embertier._table import Combiner, PendingPrefetch, Table, bag_arguments, gradient_arguments
from embertier._tiered import Tiered

# One value for all tables, or a dict by table. A table that the dict lacks takes the default.
Rates: TypeAlias = float | Mapping[str, float] | None
Steps: TypeAlias = int | Mapping[str, int] | None
# Each feature's table: names, or an integer array of places in `list(collection)`.
Tables: TypeAlias = Iterable[str] | ArrayLike | None


class Collection(Tiered):
    """The tables of one model, in one set of tiers: one budget, one directory and one commit.

    Iterating gives the tables' names in the config's order, and `collection[name]` is a `Table`,
    less `commit`, `rollback` and `close`. Each table gives the same bits as a `Table` of that name
    and those settings, opened alone. Arrays and threads are as for `Table`.

    Args:
        config: The path of a TOML file, a dict with the same keys, or TOML text. It has a
            `[tables.NAME]` for each table.
    """

    _kind = "collection"

    def __init__(self, config: _config.Config) -> None:
        self._native: _native.Collection = self._open(_native.open_collection, config)
        self._list_tables()
        # Weak, since each holds on to the collection, and a cycle would keep the directory locked.
        self._tables: weakref.WeakValueDictionary[str, Table] = weakref.WeakValueDictionary()
        _registry.note(self, is_open=True)

    def lookup(
        self, keys: Mapping[str, ArrayLike], *, out: Mapping[str, ArrayLike] | None = None
    ) -> dict[str, Array]:
        """Reads rows of several tables. An absent key reads as its initial row.

        Args:
            keys: The keys of each table, of any shape. Their rows have that shape plus `(dim,)`.
            out: For each of those tables, a contiguous float32 array to fill and return.
        """
        memory, each, batch = self._flatten(keys, "keys")
        shapes = {name: (*part.shape, self._dims[name]) for name, part in each.items()}
        targets = {} if out is None else _targets(memory, out, shapes)
        flat = self._lookup_flat(*batch)
        rows, end = {}, 0
        for name, shape in shapes.items():
            start, end = end, end + math.prod(shape)
            rows[name] = flat[start:end].reshape(shape)
        for name, target in targets.items():
            target[...] = rows[name]
        return rows if out is None else {name: out[name] for name in rows}

    def apply_gradients(
        self,
        gradients: Mapping[str, tuple[ArrayLike, ArrayLike]],
        lr: Rates = None,
        step: Steps = None,
        *,
        skip: ArrayLike | None = None,
    ) -> None:
        """Takes one optimizer step in each table that it names, even one with no keys.

        Args:
            gradients: The `(keys, grads)` of each table.
            lr: The learning rate, or a dict of them by table; each table's own by default.
            step: The number of this step, or a dict of them; each table's `step + 1` by default.
            skip: The `Error.applied` of a failed call that this one completes. It covers the keys
                of one table after another, in the order of `gradients`.
        """
        for name, pair in _by_table(gradients, "gradients").items():
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise TypeError(f"table {name!r}: give its gradients as a pair (keys, grads)")
        keys = {name: pair[0] for name, pair in gradients.items()}
        memory, each, batch = self._flatten(keys, "gradients")
        grads = []
        for name, part in each.items():
            dim = self._dims[name]
            shapes = (*part.shape, dim), (math.prod(part.shape), dim)
            try:
                grads.append(memory.floats(gradients[name][1], "grads", *shapes))
            except (TypeError, ValueError) as error:
                _blame(name, error)
        self._apply_flat(*batch, memory.joined(grads, "float32"), lr, step, skip=skip)

    def prefetch(self, keys: Mapping[str, ArrayLike]) -> PendingPrefetch:
        """Starts to bring rows up to the fastest tier."""
        _, _, batch = self._flatten(keys, "keys")
        return self._prefetch_flat(*batch)

    def lookup_pooled(
        self,
        keys: ArrayLike,
        offsets: ArrayLike,
        combiner: Combiner = "sum",
        weights: ArrayLike | None = None,
        *,
        tables: Tables = None,
        out: ArrayLike | None = None,
    ) -> Array:
        """Pools F features of B samples into one array of (B, the sum of the features' dims).

        Args:
            keys: The keys of all bags: B bags of the first feature, then B of the next.
            offsets: F * B + 1 entries. Bag b is `keys[offsets[b]:offsets[b + 1]]`.
            combiner: As in `Table.lookup_pooled`.
            weights: One for each key; ones by default.
            tables: The table of each feature, which may repeat; by default each table is one
                feature. Names, or an integer array of places in `list(collection)`.
            out: A contiguous float32 array to fill and return.
        """
        memory, keys = place_keys(keys)
        bags, count = bag_arguments(memory, keys, offsets, combiner, weights)
        indexes, shape = self._pooled_layout(tables, count)
        pooled = memory.empty(shape) if out is None else memory.output(out, shape)
        self._native.lookup_pooled(indexes, *bags, memory.raw(pooled), memory.stream)
        return pooled if out is None else out

    def apply_pooled_gradients(
        self,
        keys: ArrayLike,
        offsets: ArrayLike,
        grads: ArrayLike,
        combiner: Combiner = "sum",
        weights: ArrayLike | None = None,
        lr: Rates = None,
        step: Steps = None,
        *,
        tables: Tables = None,
        skip: ArrayLike | None = None,
    ) -> None:
        """Takes one optimizer step, given the gradient of what `lookup_pooled` returned.

        A table that serves several features steps once. `lr`, `step` and `skip` are as in
        `apply_gradients`.
        """
        memory, keys = place_keys(keys)
        bags, count = bag_arguments(memory, keys, offsets, combiner, weights)
        indexes, shape = self._pooled_layout(tables, count)
        grads = memory.raw(memory.floats(grads, "grads", shape))
        options = self._gradient_arguments(keys, lr, step, skip)
        self._native.apply_pooled_gradients(indexes, *bags, grads, *options, memory.stream)

    def add(self, name: str, config: Mapping[str, Any] | None = None) -> Table:
        """Adds a table, as if it had been last in the config, and returns it.

        Args:
            config: The keys of its `[tables.NAME]`.
        """
        if not isinstance(config, Mapping | None):
            raise TypeError(f"a table's config is a dict, not {type(config).__name__}")
        self._native.add(optional_text(name, "name"), _config.source(config or {})[0])
        self._list_tables()
        self.__dict__.pop("_as_opened", None)
        return self[name]

    def drop(self, name: str) -> None:
        """Removes a stored table that the config lacks. On SSD that lasts from the next commit."""
        self._native.drop(optional_text(name, "name"))

    def __getitem__(self, name: str) -> Table:
        if (table := self._tables.get(name)) is None:
            native = self._native.table(self._index(name))
            table = self._tables[name] = Table.__new__(Table)._adopt(native, self)
        return table

    def __iter__(self) -> Iterator[str]:
        return iter(self._indexes)

    def __len__(self) -> int:
        return len(self._indexes)

    def __contains__(self, name: object) -> bool:
        return name in self._indexes

    def __repr__(self) -> str:
        tables = f"{len(self)} table{'s' * (len(self) != 1)}"
        return f"<embertier.Collection {self.name!r}: {tables}, {self._tiers()}>"

    # The flat forms do no Python work for each table. `keys` has one feature after another.
    # `tables` and `counts`, in host memory, have each feature's table index and number of keys.
    # Rows and gradients are one vector: each feature's (count, dim), one after another.

    def _lookup_flat(
        self, keys: ArrayLike, tables: ArrayLike, counts: ArrayLike, out: ArrayLike | None = None
    ) -> Array:
        memory, keys = place_keys(keys)
        features = _features(tables, counts)
        shape = (self._native.row_floats(*features, math.prod(keys.shape)),)
        rows = memory.empty(shape) if out is None else memory.output(out, shape)
        self._native.lookup(memory.raw(keys), *features, memory.raw(rows), memory.stream)
        return rows if out is None else out

    def _apply_flat(
        self,
        keys: ArrayLike,
        tables: ArrayLike,
        counts: ArrayLike,
        grads: ArrayLike,
        lr: Rates = None,
        step: Steps = None,
        *,
        skip: ArrayLike | None = None,
    ) -> None:
        memory, keys = place_keys(keys)
        features = _features(tables, counts)
        shape = (self._native.row_floats(*features, math.prod(keys.shape)),)
        batch = memory.raw(keys), *features, memory.raw(memory.floats(grads, "grads", shape))
        options = self._gradient_arguments(keys, lr, step, skip)
        self._native.apply_gradients(*batch, *options, memory.stream)

    def _prefetch_flat(
        self, keys: ArrayLike, tables: ArrayLike, counts: ArrayLike
    ) -> PendingPrefetch:
        memory, keys = place_keys(keys)
        pending = self._native.prefetch(memory.raw(keys), *_features(tables, counts), memory.stream)
        return PendingPrefetch(pending, self)

    def _list_tables(self) -> None:
        self._dims = dict(self._native.tables())
        self._indexes = {name: index for index, name in enumerate(self._dims)}
        self._width = sum(self._dims.values())

    def _index(self, name: str) -> int:
        if (index := self._indexes.get(name)) is not None:
            return index
        names = list(self._indexes)
        if near := difflib.get_close_matches(str(name), names, 1):
            advice = f"did you mean {near[0]!r}?"
        else:
            advice = f"it has {', '.join(map(repr, names[:8]))}{', ...' * (len(names) > 8)}"
        raise UnknownTableError(f"the collection has no table {name!r}; {advice}")

    def _flatten(
        self, keys: Mapping[str, ArrayLike], what: str
    ) -> tuple[Host, dict[str, Array], tuple[Array, Array, Array]]:
        """Where the call runs, each table's keys, and the arguments of a flat form."""
        tables = np.array([self._index(name) for name in _by_table(keys, what)], np.int64)
        memory = memory_of(next(iter(keys.values()), None))
        each = {}
        for name, part in keys.items():
            try:
                each[name] = memory.ints(part, "keys")
            except (TypeError, ValueError) as error:
                _blame(name, error)
        counts = np.array([math.prod(part.shape) for part in each.values()], np.int64)
        return memory, each, (memory.joined(list(each.values()), "int64"), tables, counts)

    def _pooled_layout(self, tables: Tables, bags: int) -> tuple[Array | None, tuple[int, int]]:
        """The index of each feature's table, and the shape of the pooled rows."""
        if tables is None:
            indexes, features, width = None, len(self._indexes), self._width
        else:
            indexes = self._feature_tables(tables)
            features, width = len(indexes), self._native.width(indexes)
        if bags % features != 0:
            raise ValueError(
                f"offsets has {bags + 1} entries; {features} features of B samples need "
                f"{features} * B + 1"
            )
        return indexes, (bags // features, width)

    def _feature_tables(self, tables: Tables) -> Array:
        if isinstance(tables, str | bytes | set | frozenset) or not isinstance(tables, Iterable):
            raise TypeError(f"tables must be a list of names, not {type(tables).__name__}")
        dtype = getattr(tables, "dtype", None)
        if dtype is None or getattr(dtype, "kind", "i") in "OTU":  # NumPy's kinds of text.
            tables = np.array([self._index(name) for name in tables], np.int64)
        indexes = HOST.ints(tables, "tables")
        if indexes.ndim != 1 or len(indexes) == 0:
            raise ValueError("tables must list the table of each feature, and at least one")
        return indexes

    def _gradient_arguments(
        self, keys: Array, lr: Rates, step: Steps, skip: ArrayLike | None
    ) -> tuple[float | None, int | None, Array | None, list[tuple[int, float | None, int | None]]]:
        rates, lr = (lr, None) if isinstance(lr, Mapping) else ({}, lr)
        steps, step = (step, None) if isinstance(step, Mapping) else ({}, step)
        lr, step, skip = gradient_arguments(keys, lr, step, skip)
        by_table = []
        for name in {**rates, **steps}:
            index, own_lr, own_step = self._index(name), rates.get(name), steps.get(name)
            try:
                own_lr = lr if own_lr is None else real(own_lr, "lr")
                own_step = step if own_step is None else integer(own_step, "step")
            except (TypeError, ValueError) as error:
                _blame(name, error)
            by_table.append((index, own_lr, own_step))
        return lr, step, skip, by_table


def _features(tables: ArrayLike, counts: ArrayLike) -> tuple[Array, Array]:
    return HOST.ints(tables, "tables"), HOST.ints(counts, "counts")


def _by_table(value: Mapping[str, Any], what: str) -> Mapping[str, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"{what} must be a dict by table name, not {type(value).__name__}")
    return value


def _targets(
    memory: Host, out: Mapping[str, ArrayLike], shapes: Mapping[str, tuple[int, ...]]
) -> dict[str, Array]:
    """Views of the caller's `out`."""
    for name in _by_table(out, "out").keys() ^ shapes.keys():
        raise ValueError(f"table {name!r} must be in both keys and out, or in neither")
    targets = {}
    for name, shape in shapes.items():
        try:
            targets[name] = memory.output(out[name], shape)
        except (TypeError, ValueError) as error:
            _blame(name, error)
    return targets


def _blame(table: str, error: Exception) -> NoReturn:
    kind = TypeError if isinstance(error, TypeError) else ValueError
    raise kind(f"table {table!r}: {error}") from None
