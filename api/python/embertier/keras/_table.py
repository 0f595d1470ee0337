"""One table, as TensorFlow ops reach it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import embertier
from embertier import _config
from embertier.keras._framework import Tensor, plain_python, serializable, tf
from embertier.keras._ops import ops
from embertier.keras._placement import CPU, Request, Shard
from embertier.keras._resource import Resource, Stored, TableSettings


def is_text(ids: Any) -> bool:
    """Takes any kind of tensor, an array or a list."""
    if tf.is_tensor(ids) or isinstance(getattr(ids, "dtype", None), str):
        return ids.dtype == "string"
    array = np.asarray(ids)
    return array.dtype.kind in "OSTU" and any(isinstance(each, str | bytes) for each in array.flat)


def as_keys(ids: Any) -> Tensor:
    """Integers as int64, with uint64 taken bit for bit. Text gets the keys of `hash_ids`."""
    if not tf.is_tensor(ids):
        ids = embertier.hash_ids(ids) if is_text(ids) else np.asarray(ids)
        ids = ids if ids.size else ids.astype(np.int64)
    ids = tf.convert_to_tensor(ids)
    if ids.dtype == tf.string:
        with tf.device(CPU):
            return ops.embertier_hash_ids(ids)
    if not ids.dtype.is_integer:
        raise TypeError(
            f"ids must be integers or strings, not {ids.dtype.name}, since a float cannot hold "
            'every key; use keras.Input(..., dtype="int64") or dtype="string"'
        )
    return tf.bitcast(ids, tf.int64) if ids.dtype == tf.uint64 else tf.cast(ids, tf.int64)


class AnyTable(Stored):
    """A table, alone or in a collection."""

    _settings: TableSettings

    @property
    def _owner(self) -> Resource:
        """The resource that has it."""
        raise NotImplementedError

    @property
    def dim(self) -> int:
        """The floats in a row."""
        return self._settings.opened["dim"]

    @plain_python
    def lookup(self, keys: Any) -> Tensor:
        """The rows of `keys`, with no gradient. An absent key reads as its initial row."""
        keys = as_keys(keys)
        (rows,) = self._placement().lookup([Request(self._settings.index, tf.reshape(keys, [-1]))])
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
    def erase_older_than(self, step: Any) -> Tensor:
        """Drops the rows last written before `step`, and gives how many, in all shards."""
        step = tf.convert_to_tensor(step, dtype_hint=tf.int64)
        if not step.dtype.is_integer:
            raise TypeError(f"step must be an integer, not {step.dtype.name}")
        placement = self._placement()
        erased = placement.each(ops.embertier_erase_older_than, tf.cast(step, tf.int64))
        return placement.total(erased)

    @plain_python
    def prefetch(self, keys: Any) -> None:
        """Starts to bring the rows up to the fastest tier."""
        self._placement().prefetch([self._settings.index], [tf.reshape(as_keys(keys), [-1])])

    @plain_python
    def export(self) -> tuple[Tensor, Tensor]:
        """All keys and their rows, in memory. A synchronous worker gets those of its own shard."""
        keys, rows = zip(*self._placement().one_copy().each(ops.embertier_export), strict=True)
        return tf.concat(keys, 0), tf.concat(rows, 0)

    def _send(self, op: Callable[..., Tensor], keys: Tensor, *rows: Tensor) -> None:
        index = self._settings.index

        def write(shard: Shard, keys: Sequence[Tensor], rows: Sequence[Tensor]) -> Tensor:
            return op(shard.handle, *keys, *rows, member=index)

        self._placement().send(write, [index], [tf.reshape(keys, [-1])], rows)


@serializable
class Table(AnyTable, Resource):
    """A table that TensorFlow ops can reach. A layer makes one, and shows it as `layer.table`.

    A config is opened where the current strategy wants it: sharded over the parameter servers or
    the synchronous workers, or else in this process. An open `embertier.Table` is shared as it is.
    Under MultiWorkerMirroredStrategy every worker must make the same calls, in the same order.
    """

    _kind = "table"

    def __init__(self, table: embertier.Table | _config.Config) -> None:
        super().__init__(table)
        (self._settings,) = self._shared.tables.values()

    @property
    def _owner(self) -> Resource:
        return self
