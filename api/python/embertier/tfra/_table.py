"""One shard of a TFRA variable, with the methods and the checkpoint entries of TFRA's own."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from tensorflow.python.framework.ops import colocate_with
from tensorflow.python.ops.lookup_ops import LookupInterface
from tensorflow.python.training.saving.saveable_object import SaveableObject, SaveSpec

from embertier.tfra._framework import Tensor, exporting, ops, tf
from embertier.tfra._tiers import Tiers

_FOLDER_VARIABLE = "TFRA_SAVED_KV"
# Nothing here branches on a tensor, and AutoGraph takes seconds to find that out.
_plain_python = tf.autograph.experimental.do_not_convert


class Table(LookupInterface):
    """TFRA reads `_name`, `_key_dtype`, `_value_dtype` and `_new_obj_trackable` from outside."""

    def __init__(
        self,
        tiers: Tiers,
        key_dtype: Any,
        default_value: Tensor,
        name: str,
        checkpoint: bool,
        device: str | None,
        make_saveable: Callable[..., Any] | None,
    ) -> None:
        super().__init__(key_dtype, tf.float32)
        self._default_value = tf.convert_to_tensor(default_value, tf.float32)
        if self._default_value.shape.rank != 1:
            raise ValueError(
                f"table {name!r}: default_value must be one row, not {self._default_value.shape}"
            )
        self._tiers = tiers
        self._name = name
        self._checkpoint = checkpoint
        self._make_saveable = make_saveable or _Saveable
        self._new_obj_trackable = None
        self._member = tiers.enrol(device, name, self._default_value.shape.as_list()[0])
        self._resource_handle = tiers.open(self._member, name)
        if not tf.compat.v1.executing_eagerly_outside_functions() and self._is_saved():
            op_name = self._resource_handle.op.name
            self.saveable = self._make_saveable(table=self, name=op_name, full_name=op_name)
            tf.compat.v1.add_to_collection(tf.compat.v1.GraphKeys.SAVEABLE_OBJECTS, self.saveable)

    @property
    def name(self) -> str:
        return self._name

    @_plain_python
    def size(self, name: str | None = None) -> Tensor:
        return self._run(ops.embertier_size, name=name)

    @_plain_python
    def lookup(
        self,
        keys: Tensor,
        dynamic_default_values: Tensor | None = None,
        return_exists: bool = False,
        name: str | None = None,
    ) -> Tensor:
        defaults = self._default_value if dynamic_default_values is None else dynamic_default_values
        rows, found = self._run(
            ops.embertier_find, self._wide(keys), defaults, dim=self._member.dim, name=name
        )
        return (rows, found) if return_exists else rows

    @_plain_python
    def insert(self, keys: Tensor, values: Tensor, name: str | None = None) -> Any:
        return self._change(ops.embertier_upsert, self._wide(keys), values, name=name)

    @_plain_python
    def accum(
        self, keys: Tensor, values_or_deltas: Tensor, exists: Tensor, name: str | None = None
    ) -> Any:
        op = ops.embertier_add_or_insert
        return self._change(op, self._wide(keys), values_or_deltas, exists, name=name)

    @_plain_python
    def remove(self, keys: Tensor, name: str | None = None) -> Any:
        return self._change(ops.embertier_erase, self._wide(keys), name=name)

    @_plain_python
    def clear(self, name: str | None = None) -> Any:
        return self._change(ops.embertier_replace, [], [], name=name)

    @_plain_python
    def export(self, name: str | None = None) -> tuple[Tensor, Tensor]:
        keys, rows = self._run(ops.embertier_export, name=name)
        rows.set_shape([None, self._member.dim])
        return tf.cast(keys, self._key_dtype), rows

    # Both stream in pieces of a few MiB, whatever `buffer_size` says.

    @_plain_python
    def save_to_file_system(
        self,
        dirpath: Tensor,
        file_name: Tensor | None = None,
        dirpath_env: str = _FOLDER_VARIABLE,
        append_to_file: bool = False,
        buffer_size: int | None = None,
        name: str | None = None,
    ) -> Any:
        op = ops.embertier_write_files
        return self._on_files(op, dirpath, file_name, dirpath_env, append_to_file, name)

    @_plain_python
    def load_from_file_system(
        self,
        dirpath: Tensor,
        file_name: Tensor | None = None,
        dirpath_env: str = _FOLDER_VARIABLE,
        load_entire_dir: bool = False,
        buffer_size: int | None = None,
        name: str | None = None,
    ) -> Any:
        op = ops.embertier_read_files
        return self._on_files(op, dirpath, file_name, dirpath_env, load_entire_dir, name)

    def _on_files(
        self, op: Any, folder: Tensor, file: Tensor, variable: str, flag: bool, name: str | None
    ) -> Any:
        if exporting() and self._tiers.keeps_rows_out():
            return tf.no_op()
        file = self._name if file is None else file
        narrow = self._key_dtype == tf.int32
        return self._change(op, folder, file, variable, narrow, flag, name=name)

    def _wide(self, keys: Tensor) -> Tensor:
        return tf.cast(tf.convert_to_tensor(keys, self._key_dtype), tf.int64)

    def _run(self, op: Any, *arguments: Any, **options: Any) -> Any:
        with colocate_with(self.resource_handle, ignore_existing=True):
            return op(self.resource_handle, *arguments, **options)

    def _change(self, op: Any, *arguments: Any, name: str | None) -> Any:
        """Gives an operation in a graph, and otherwise None."""
        step = self._run(op, *arguments, name=name)
        return None if tf.executing_eagerly() else step.op

    def _is_saved(self) -> bool:
        return self._checkpoint and not self._tiers.keeps_rows_out()

    # TensorFlow calls the methods below.

    def _create_resource(self) -> Tensor:
        # It was opened at the start, so this only ever makes the op of a SavedModel.
        return self._tiers.open_served(self._member, self._name)

    def _gather_saveables_for_checkpoint(self) -> dict[str, Any]:
        if not self._is_saved():
            return {}
        name = self._name
        return {
            "table": functools.partial(self._make_saveable, table=self, name=name, full_name=name)
        }


class _Saveable(SaveableObject):
    def __init__(self, table: Table, name: str, full_name: str = "") -> None:
        # Not before it is asked for: a restore makes one of these too.
        export = functools.cache(table.export)
        device = table.resource_handle.device or table._member.place.device
        # In a SavedModel the name is a tensor.
        specs = [
            SaveSpec(lambda: export()[0], "", name + "-keys", table.key_dtype, device),
            SaveSpec(lambda: export()[1], "", name + "-values", tf.float32, device),
        ]
        super().__init__(table, specs, name)

    def restore(
        self, restored_tensors: Sequence[Tensor], restored_shapes: Any, name: str | None = None
    ) -> Any:
        keys, rows = restored_tensors
        return self.op._change(ops.embertier_replace, self.op._wide(keys), rows, name=name)
