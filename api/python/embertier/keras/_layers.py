"""The embedding layers."""

import warnings
from collections.abc import Sequence
from typing import Any, Self

from tensorflow.python.ops import control_flow_util

from embertier import _arrays
from embertier.keras import _anchor, _ops, _weight_files
from embertier.keras._framework import (
    LEGACY,
    Tensor,
    called_from,
    keras,
    plain_python,
    serializable,
    tf,
)
from embertier.keras._ops import ops
from embertier.keras._placement import CPU, Local
from embertier.keras._table import Table, TableLike, as_keys, table_for

# Arguments of keras.layers.Embedding, and what takes their place.
_INSTEAD = {
    "embeddings_initializer": "use the config's [initializer], or layer.set_weights([matrix])",
    "embeddings_regularizer": "use the optimizer's weight_decay, or an activity_regularizer",
    "embeddings_constraint": "constrain the layer's output, or use layer.table.upsert",
}


class _TableLayer(keras.layers.Layer):
    def __init__(self, table: TableLike, **kwargs: Any) -> None:
        refused = [name for name in _INSTEAD if kwargs.pop(name, None) is not None]
        # Per-id weights stay float32 under mixed precision, as the rows are.
        super().__init__(**{**kwargs, "autocast": False})
        self.supports_jit = False
        self.table = table_for(table)
        if refused:
            raise ValueError(f"{self.table._label} takes no {refused[0]}; {_INSTEAD[refused[0]]}")
        self._anchor = _anchor.add_to(self, self.table)
        self.table._settings.layers += 1
        self.built = True
        if self.trainable_weights:
            _warn_of_zeros(self.table)

    def get_weights(self) -> list[Any]:
        warnings.warn(
            f"get_weights() has no rows of {self.table._label}; use layer.table.export()",
            stacklevel=2,
        )
        return super().get_weights()

    def set_weights(self, weights: Sequence[Any]) -> None:
        """Takes one matrix, whose rows become those of the ids 0, 1, 2 and so on."""
        if len(weights) == 1 and len(weights[0]):
            self.table.upsert(tf.range(len(weights[0])), weights[0])
        else:
            super().set_weights(weights)

    def get_config(self) -> dict[str, Any]:
        if self.table._settings.layers > 1 and called_from("clone_model"):
            warnings.warn(
                f"the layers that share {self.table._label} get a table each in a clone; use "
                "copy.deepcopy(model), or build the model again",
                stacklevel=2,
            )
        # Keras marks a shared object only at its second use, too late for the first layer's config.
        table = keras.saving.serialize_keras_object(self.table)
        return {**super().get_config(), "table": {**table, "shared_object_id": id(self.table)}}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**{**config, "table": keras.saving.deserialize_keras_object(config["table"])})

    def save_own_variables(self, store: Any) -> None:
        if not self.table._settings.read_only:
            _weight_files.write_to_store(self.table._placement(), store)

    def load_own_variables(self, store: Any) -> None:
        if not self.table._settings.read_only:
            _weight_files.read_from_store(self.table._placement(), store, self.name)

    def _placement(self) -> Local:
        if control_flow_util.GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph()):
            raise ValueError(
                f"XLA cannot compile the lookup of layer {self.name!r}; set jit_compile=False, and "
                "compile the dense part alone or turn on auto-clustering"
            )
        return self.table._placement()

    def _rows(self, keys: Tensor) -> Tensor:
        """The rows of a flat list of keys, with a gradient."""
        rows = self._placement().lookup(keys)
        anchor = tf.convert_to_tensor(self._anchor)
        with tf.device(CPU):
            return ops.embertier_attach(rows, anchor, keys)


@serializable
class Embedding(_TableLayer):
    """Like `keras.layers.Embedding`, for any 64-bit ids. Train it with `embertier.keras.Optimizer`.

    Dense and ragged ids give rows of the same structure. Sparse ids give a dense result, with zeros
    where there is no id.

    Args:
        table: a config (a path, a dict or TOML text), an open `embertier.Table`, or the `table` of
            another layer, to share it.
        mask_zero: whether to mask id 0 for the layers that follow.
    """

    def __init__(self, table: TableLike, *, mask_zero: bool = False, **kwargs: Any) -> None:
        super().__init__(table, **kwargs)
        self.mask_zero = mask_zero
        self.supports_masking = mask_zero

    @plain_python
    def call(self, inputs: Tensor) -> Tensor:
        if isinstance(inputs, tf.RaggedTensor):
            return inputs.with_flat_values(self.call(inputs.flat_values))
        dim = self.table.dim
        if isinstance(inputs, tf.SparseTensor):
            shape = tf.concat([inputs.dense_shape, [dim]], 0)
            rows = tf.scatter_nd(inputs.indices, self._rows(as_keys(inputs.values)), shape)
        else:
            inputs = as_keys(inputs)
            shape = tf.concat([tf.shape(inputs), [dim]], 0)
            rows = tf.reshape(self._rows(tf.reshape(inputs, [-1])), shape)
        rows.set_shape(inputs.shape.concatenate([dim]))
        return tf.cast(rows, self.compute_dtype)

    def compute_mask(self, inputs: Tensor, mask: Tensor | None = None) -> Tensor | None:
        if not self.mask_zero:
            return None
        if isinstance(inputs, tf.SparseTensor):
            inputs = tf.sparse.to_dense(tf.sparse.reorder(inputs))
        return tf.not_equal(inputs, 0) if LEGACY else keras.ops.not_equal(inputs, 0)

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, ...]:
        return (*input_shape, self.table.dim)

    def compute_output_spec(self, inputs: Any) -> Any:
        shape = self.compute_output_shape(inputs.shape)
        ragged = {"ragged": True} if getattr(inputs, "ragged", False) else {}
        return keras.KerasTensor(shape, self.compute_dtype, **ragged)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "mask_zero": self.mask_zero}


@serializable
class PooledEmbedding(_TableLayer):
    """Looks up dense, ragged or sparse ids, and pools the rows over the last axis of the ids.

    Call it with `weights` of the same structure as the ids to weigh each one; they get a gradient.
    A bag that is empty, or whose divisor is 0, gives zeros.

    Args:
        table: as for `Embedding`.
        combiner: "sum"; "mean", which divides by the sum of the weights; or "sqrtn", which divides
            by the root of the sum of their squares.
        padding_idx: an id that is left out of every bag.
    """

    def __init__(
        self,
        table: TableLike,
        combiner: str = "sum",
        *,
        padding_idx: int | None = None,
        **kwargs: Any,
    ) -> None:
        if combiner not in _ops.COMBINERS:
            raise ValueError(f"combiner must be one of {_ops.COMBINERS}, not {combiner!r}")
        padding_idx = None if padding_idx is None else _arrays.integer(padding_idx, "padding_idx")
        super().__init__(table, **kwargs)
        self.combiner = combiner
        self.padding_idx = padding_idx

    @plain_python
    def call(self, inputs: Tensor, weights: Tensor | None = None) -> Tensor:
        if not isinstance(inputs, tf.RaggedTensor | tf.SparseTensor):
            inputs = as_keys(inputs)
        if inputs.shape.rank is None or inputs.shape.rank < 2:
            raise ValueError(f"ids need a batch axis and an axis to pool, not shape {inputs.shape}")
        if weights is not None:
            weights = _same_structure(inputs, weights)
        if isinstance(inputs, tf.RaggedTensor):
            if inputs.shape.rank > 2:
                inner = None if weights is None else weights.values
                return inputs.with_values(self.call(inputs.values, inner))
            offsets = tf.cast(inputs.row_splits, tf.int64)
            return self._pool(inputs.values, offsets, None if weights is None else weights.values)

        if isinstance(inputs, tf.SparseTensor):
            outer = inputs.dense_shape[:-1]
            strides = tf.math.cumprod(outer, exclusive=True, reverse=True)
            bags = tf.reduce_sum(inputs.indices[:, :-1] * strides, axis=1)
            # A SparseTensor need not be in order.
            order = tf.argsort(bags, stable=True)
            offsets = tf.ragged.segment_ids_to_row_splits(
                tf.gather(bags, order), tf.reduce_prod(outer), out_type=tf.int64
            )
            ids = tf.gather(inputs.values, order)
            weights = None if weights is None else tf.gather(weights.values, order)
        else:
            shape = tf.shape(inputs, out_type=tf.int64)
            outer = shape[:-1]
            offsets = tf.range(tf.reduce_prod(outer) + 1) * shape[-1]
            ids = tf.reshape(inputs, [-1])
            weights = None if weights is None else tf.reshape(weights, [-1])
        dim = self.table.dim
        pooled = tf.reshape(self._pool(ids, offsets, weights), tf.concat([outer, [dim]], 0))
        pooled.set_shape(inputs.shape[:-1].concatenate([dim]))
        return pooled

    def compute_output_shape(self, input_shape: Any) -> tuple[int | None, ...]:
        return (*input_shape[:-1], self.table.dim)

    def compute_output_spec(self, inputs: Any, weights: Any = None) -> Any:
        shape = self.compute_output_shape(inputs.shape)
        ragged = {"ragged": True} if getattr(inputs, "ragged", False) and len(shape) > 2 else {}
        return keras.KerasTensor(shape, self.compute_dtype, **ragged)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "combiner": self.combiner, "padding_idx": self.padding_idx}

    def _pool(self, ids: Tensor, offsets: Tensor, weights: Tensor | None) -> Tensor:
        keys = as_keys(ids)
        if self.padding_idx is not None:
            kept = tf.not_equal(keys, self.padding_idx)
            offsets = tf.gather(tf.pad(tf.cumsum(tf.cast(kept, tf.int64)), [[1, 0]]), offsets)
            keys = tf.boolean_mask(keys, kept)
            weights = None if weights is None else tf.boolean_mask(weights, kept)
        if weights is None:
            pooled = self._placement().lookup_pooled(keys, offsets, self.combiner)
            anchor = tf.convert_to_tensor(self._anchor)
            with tf.device(CPU):
                pooled = ops.embertier_attach_pooled(pooled, anchor, keys, offsets, self.combiner)
        else:
            # The gradient of the weights needs each row, so these are pooled outside the table.
            weights = tf.cast(weights, tf.float32)
            pooled = _ops.pool(self._rows(keys), offsets, self.combiner, weights)
        return tf.cast(pooled, self.compute_dtype)


def _warn_of_zeros(table: Table) -> None:
    settings = table._settings
    # The config of an open table does not tell whether its zeros were asked for.
    chosen = table._source is None and settings.written.get("initializer")
    zeros = settings.opened["initializer"]["kind"] == "zeros"
    if zeros and not chosen and settings.optimizer["kind"] != "none":
        warnings.warn(
            f"{table._label} has no [initializer], so its rows start at zeros, and a product of "
            'two such rows never learns; set kind = "uniform" there, as Keras has it, or '
            '"constant" if zeros are meant',
            stacklevel=4,
        )


def _same_structure(ids: Tensor, weights: Any) -> Tensor:
    """The weights, once it is checked that there is one for each id."""
    if not isinstance(weights, tf.RaggedTensor | tf.SparseTensor):
        weights = tf.convert_to_tensor(weights)
    message = "weights must have the shape of the ids, and be dense, ragged or sparse as they are"
    wanted, given = _structure(ids), _structure(weights)
    if wanted.keys() != given.keys():
        raise ValueError(message)
    for name, positions in wanted.items():
        tf.debugging.assert_equal(tf.shape(positions), tf.shape(given[name]), message)
        tf.debugging.assert_equal(positions, tf.cast(given[name], positions.dtype), message)
    return weights


def _structure(tensor: Tensor) -> dict[str, Tensor]:
    if isinstance(tensor, tf.SparseTensor):
        return {"indices": tensor.indices}
    if isinstance(tensor, tf.RaggedTensor):
        splits = {f"splits {axis}": each for axis, each in enumerate(tensor.nested_row_splits)}
        return {**splits, "shape": tf.shape(tensor.flat_values)}
    return {"shape": tf.shape(tensor)}
