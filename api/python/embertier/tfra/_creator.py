"""The KVCreator."""

import os
from collections.abc import Callable
from typing import Any

from embertier import _arrays, _config, _saved_configs
from embertier._log import logger
from embertier.tfra._framework import Tensor, de, ops, tf
from embertier.tfra._table import Table
from embertier.tfra._tiers import Settings, Tiers, wait


class TableCreator(de.KVCreator):
    """Keeps TFRA's tables, its optimizers' slots too, in one set of tiers.

    Pass it as `kv_creator`. Creators with equal configs share their tiers. Each parameter server
    and each Horovod rank has a shard of them. In a graph, the methods that act give an operation.

    Args:
        config: The tiers, as a path, a dict or TOML text. TFRA gives names, dims and initial rows.
        saver: As for TFRA's own creators: None, or a `FileSystemSaver`.
    """

    def __init__(self, config: _config.Config, saver: Any = None) -> None:
        self._tiers = Tiers.of(config)
        if saver is not None and self._tiers.settings.read_only:
            raise ValueError("read_only tables are in no checkpoint, so they take no saver")
        super().__init__(self._tiers.settings.written, saver)

    def create(
        self,
        key_dtype: Any = None,
        value_dtype: Any = None,
        default_value: Tensor = None,
        name: str | None = None,
        checkpoint: bool | None = None,
        init_size: int | None = None,
        config: Any = None,
        device: str | None = None,
        shard_saveable_object_fn: Callable[..., Any] | None = None,
    ) -> Any:
        """Makes one shard of a variable. TFRA calls this."""
        name, saveable = name or "table", shard_saveable_object_fn
        if key_dtype in (tf.int64, tf.int32) and value_dtype == tf.float32:
            return Table(
                self._tiers, key_dtype, default_value, name, bool(checkpoint), device, saveable
            )
        logger.warning(
            "table %r has %s keys and %s values, and Embertier takes integers and float32; it is "
            "TFRA's own table, in memory and outside the tiers",
            name,
            tf.as_dtype(key_dtype).name,
            tf.as_dtype(value_dtype).name,
        )
        return de.CuckooHashTableCreator().create(
            key_dtype,
            value_dtype,
            default_value,
            name,
            checkpoint,
            init_size or 0,
            None,
            device,
            saveable,
        )

    def serve_from(self, config: _config.Config | None) -> None:
        """Chooses the tiers that a SavedModel exported from now on opens when it is loaded.

        With `read_only = true` the model only refers to the rows; otherwise it carries them, and
        loads them into those tiers. With None, the default, it loads them into host memory.
        """
        self._tiers.serving = None if config is None else Settings(config)

    def stats(self) -> list[dict[str, Any]]:
        """The stats of each shard that holds tables of this program. Eager only."""
        return self._tiers.stats()

    def flush(self) -> Any:
        """Returns when the last tier has every earlier write."""
        return wait(self._tiers.each(ops.embertier_flush))

    def commit(self, tag: str | None = None) -> Any:
        """Makes the point in each shard's SSD directory at which the next run starts."""
        return wait(self._tiers.each(ops.embertier_commit, _arrays.optional_text(tag, "tag")))

    def rollback(self, tag: str) -> Any:
        """Returns each shard to its newest commit with this tag."""
        return wait(self._tiers.each(ops.embertier_rollback, tag))

    def save(self, folder: str | os.PathLike[str], delta: bool = False) -> Any:
        """Writes an Embertier snapshot of all tables, or this Horovod rank's share of one."""
        if any(place.remote for place in self._tiers.places()):
            raise ValueError(
                "the tables of each parameter server have names of their own, so they make no "
                "snapshot together; save with a FileSystemSaver, and run `embertier import`"
            )
        path = _config.encode_path(folder)
        return wait(self._tiers.each(ops.embertier_save, path, bool(delta), ""))

    def close(self, commit: bool = True) -> Any:
        """Closes the tiers and their tables. The end of the program does that with no commit."""
        closed = wait(self._tiers.each(ops.embertier_close, bool(commit)))
        if tf.executing_eagerly():
            self._tiers.forget()
        return closed

    def get_config(self) -> dict[str, Any]:
        return {"config": _saved_configs.without_password(self.config)}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.config, self.saver)
