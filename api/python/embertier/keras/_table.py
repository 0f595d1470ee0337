"""A table as a TensorFlow resource, wherever its shards live."""

import dataclasses
import json
import os
import warnings
import weakref
from collections.abc import Callable
from typing import Any, Self, TypeAlias

import numpy as np
from tensorflow.python.eager import context
from tensorflow.python.saved_model import save_context
from tensorflow.python.trackable.resource import RestoredResource

import embertier
from embertier import _arrays, _config
from embertier._errors import check_version
from embertier.keras import _configs, _ops, _saving, _strategies
from embertier.keras._framework import Tensor, plain_python, serializable, tf
from embertier.keras._ops import ops
from embertier.keras._placement import CPU, Local, Shard


def as_keys(ids: Any) -> Tensor:
    """Integers as int64. uint64 is taken bit for bit."""
    if not tf.is_tensor(ids):
        ids = np.asarray(ids)
        ids = ids if ids.size else ids.astype(np.int64)
    ids = tf.convert_to_tensor(ids)
    if not ids.dtype.is_integer:
        raise TypeError(
            f"ids must be integers, not {ids.dtype.name}, since a float cannot hold every key; "
            'use keras.Input(..., dtype="int64"), and hash strings first'
        )
    return tf.bitcast(ids, tf.int64) if ids.dtype == tf.uint64 else tf.cast(ids, tf.int64)


@dataclasses.dataclass
class _Settings:
    """Kept out of the table's own attributes, which Keras would track."""

    opened: dict[str, Any]
    written: dict[str, Any]
    serving: dict[str, Any] | None = None
    layers: int = 0
    has_met_an_optimizer: bool = False

    @property
    def read_only(self) -> bool:
        return self.opened.get("read_only", False)

    @property
    def optimizer(self) -> dict[str, Any]:
        return {"kind": "none", **self.opened.get("optimizer", {})}

    @property
    def initial_rows(self) -> dict[str, Any]:
        """What decides the row of an absent key."""
        rule = self.opened["initializer"]
        if rule["kind"] in ("zeros", "constant"):
            return {"value": rule.get("value", 0.0)}
        return {**rule, "seed": self.opened.get("seed", self.opened.get("name"))}


# A TrackableResource would do, but this is the only kind of one that tf-keras's export keeps.
@serializable
class Table(RestoredResource):
    """A table that TensorFlow ops can reach. A layer makes one, and shows it as `layer.table`.

    A config is opened where the current strategy wants it: sharded over the parameter servers or
    the synchronous workers, or else in this process. An open `embertier.Table` is shared as it is.
    Under MultiWorkerMirroredStrategy every worker must make the same calls, in the same order.
    """

    def __init__(self, table: embertier.Table | _config.Config) -> None:
        super().__init__(device=CPU)
        with tf.init_scope():
            if isinstance(table, embertier.Table):
                opened = table.config
                written = _configs.as_written(_config.to_toml(opened))
                self._opened_at = _strategies.adopt(table)
            else:
                opened = _config.to_dict(table)
                written = _configs.as_written(table)
                self._opened_at = _strategies.place(opened)
        # Held, so that `table_for` never meets another table at its address.
        self._source = table if isinstance(table, embertier.Table) else None
        self._settings = _Settings(opened, written)
        self._resource_handle = self._opened_at.shards[0].handle
        self._rows = _saving.Rows(self)
        weakref.finalize(self, _strategies.destroy_all, self._opened_at.shards).atexit = False

    @property
    def dim(self) -> int:
        """The floats in a row."""
        return self._opened_at.dim

    @plain_python
    def lookup(self, keys: Any) -> Tensor:
        """The rows of `keys`, with no gradient. An absent key reads as its initial row."""
        keys = as_keys(keys)
        rows = self._placement().lookup(tf.reshape(keys, [-1]))
        return tf.reshape(rows, tf.concat([tf.shape(keys), [self.dim]], 0))

    @plain_python
    def upsert(self, keys: Any, rows: Any) -> None:
        """Replaces the weights, and keeps the optimizer's state. Of duplicates, the last wins."""
        keys = as_keys(keys)
        rows = tf.cast(rows, tf.float32)
        if not rows.shape.is_compatible_with(keys.shape.concatenate([self.dim])):
            raise ValueError(f"rows have the shape {rows.shape}, not {keys.shape} + ({self.dim},)")
        rows = tf.reshape(rows, [tf.size(keys), self.dim])
        self._send(ops.embertier_upsert, keys, rows)

    @plain_python
    def erase(self, keys: Any) -> None:
        """Drops rows with their optimizer state. Absent keys are ignored."""
        self._send(ops.embertier_erase, as_keys(keys))

    @plain_python
    def prefetch(self, keys: Any) -> None:
        """Starts to bring the rows up to the fastest tier."""
        self._send(ops.embertier_prefetch, as_keys(keys))

    @plain_python
    def size(self) -> Tensor:
        """The number of rows in all shards."""
        placement = self._placement().one_copy()
        return placement.total(placement.each(ops.embertier_size))

    @plain_python
    def step(self) -> Tensor:
        """The number of updates so far."""
        return tf.reduce_max(self._placement().each(ops.embertier_step))

    @plain_python
    def export(self) -> tuple[Tensor, Tensor]:
        """All keys and their rows, in memory. A synchronous worker gets those of its own shard."""
        keys, rows = zip(*self._placement().one_copy().each(ops.embertier_export), strict=True)
        return tf.concat(keys, 0), tf.concat(rows, 0)

    def stats(self) -> list[dict[str, Any]]:
        """`embertier.Table.stats()` of each shard, or of a synchronous worker's own. Eager only."""
        return [json.loads(text.numpy()) for text in self._placement().each(ops.embertier_stats)]

    def save(self, folder: str | os.PathLike[str], delta: bool = False) -> None:
        """Writes a snapshot, in a folder that every shard can reach."""
        self._placement().one_copy().save(_absolute(folder), bool(delta))

    def load(self, folder: str | os.PathLike[str]) -> None:
        """Reads a snapshot or a delta, whatever number of shards wrote it."""
        self._placement().together(ops.embertier_load, _absolute(folder))

    def flush(self) -> None:
        """Returns when the last tier has every earlier write."""
        self._placement().together(ops.embertier_flush)

    def commit(self, tag: str | None = None) -> None:
        """Makes a durable point in each shard's SSD directory."""
        self._placement().together(ops.embertier_commit, _arrays.optional_text(tag, "tag"))

    def rollback(self, tag: str) -> None:
        """Returns each shard to its newest commit with this tag."""
        self._placement().together(ops.embertier_rollback, tag)

    def close(self, commit: bool = True) -> None:
        """Closes every shard. A table that is just dropped never commits."""
        self._placement().together(ops.embertier_close, commit)

    def serve_from(self, config: _config.Config | None) -> None:
        """Chooses the tiers that a SavedModel exported from now on opens when it is loaded.

        The name, dim, dtype, seed and initializer default to this table's, and `${NAME}` is read
        by the serving process. With `read_only = true` the model only refers to the table that the
        config names; otherwise it carries a snapshot, and loads it into those tiers. With None, the
        default, it loads the snapshot into host memory.
        """
        self._settings.serving = (
            None
            if config is None
            else _configs.for_serving(self._settings.opened, _configs.as_written(config))
        )

    def get_config(self) -> dict[str, Any]:
        written = _configs.without_password(self._settings.written)
        return {"version": _ops.FORMAT_VERSION, "table": written}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        check_version("the saved table", config["version"], _ops.FORMAT_VERSION)
        return cls(config["table"])

    def __deepcopy__(self, memo: Any) -> Self:
        warnings.warn(
            f"this copy shares {self._label} with the original; for rows of its own, copy a whole "
            "built model, or make a new layer and use layer.table.save and load",
            stacklevel=2,
        )
        return self

    @property
    def _label(self) -> str:
        name = self._settings.opened.get("name")
        return f"Embertier table {name!r}" if name else "the unnamed Embertier table"

    def _placement(self) -> Local:
        """How ops reach the table. In a SavedModel it is whole, and in the serving process."""
        if save_context.in_save_context():
            return Local([Shard(self.resource_handle)], self.dim)
        return self._opened_at

    def _send(self, op: Callable[..., Tensor], keys: Tensor, *rows: Tensor) -> None:
        flat = tf.reshape(keys, [-1])
        self._placement().send(lambda shard, *owned: op(shard.handle, *owned), flat, *rows)

    def _serving_config(self) -> dict[str, Any]:
        if self._settings.serving is not None:
            return self._settings.serving
        if self._settings.read_only:
            return _configs.without_password(self._settings.written)
        with context.eager_mode():
            rows = int(self._opened_at.total(self._opened_at.each(ops.embertier_size)))
        # Training may go on between this count and the snapshot.
        tiers = {"host": {"rows": rows + rows // 4 + 4096}}
        return _configs.for_serving(self._settings.opened, tiers)

    # TensorFlow calls the methods below.

    def _create_resource(self) -> Tensor:
        # The table was opened at the start, so this only ever makes the op of a SavedModel.
        text = _configs.to_text(self._serving_config())
        name = f"embertier_served_{id(self._settings):x}"
        return _ops.table(name, text)

    def _destroy_resource(self) -> None:
        _strategies.destroy(Shard(self.resource_handle))

    def _trackable_children(self, save_type: str = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        children = super()._trackable_children(save_type, **kwargs)
        serving = self._settings.serving if save_type == "savedmodel" else None
        if not (self._settings.read_only if serving is None else serving.get("read_only")):
            children["rows"] = self._rows
        return children

    def _lookup_dependency(self, name: str, cached_dependencies: Any = None) -> Any:
        return self._rows if name == "rows" and not self._settings.read_only else None

    def __del__(self) -> None:
        # The base class would also destroy the table when an export drops its copy of this object.
        pass


TableLike: TypeAlias = Table | embertier.Table | _config.Config

_adopted: weakref.WeakValueDictionary[int, Table] = weakref.WeakValueDictionary()


def table_for(table: TableLike) -> Table:
    """The same Table each time for an open table, so that its layers get one update a step."""
    if isinstance(table, Table):
        return table
    if not isinstance(table, embertier.Table):
        return Table(table)
    if (adopted := _adopted.get(id(table))) is None:
        adopted = _adopted[id(table)] = Table(table)
    return adopted


def _absolute(folder: str | os.PathLike[str]) -> bytes:
    path = _config.encode_path(folder)
    # The library refuses a URL, which abspath would disguise.
    return path if _configs.is_url(os.fsdecode(path)) else os.path.abspath(path)
