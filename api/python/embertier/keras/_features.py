"""Dense, ragged and sparse ids as the flat keys of a lookup, and its rows in their structure."""

import dataclasses
import difflib
from collections.abc import Callable, Iterable
from typing import Any

import embertier
from embertier.keras._framework import LEGACY, Tensor, keras, tf
from embertier.keras._table import as_keys, is_text


@dataclasses.dataclass
class Flat:
    """One feature's ids."""

    keys: Tensor
    # Takes a row for each key, or for each bag.
    restore: Callable[[Tensor], Tensor]
    combiner: str | None = None
    offsets: Tensor | None = None
    weights: Tensor | None = None


def flatten(
    ids: Any,
    dim: int,
    combiner: str | None = None,
    weights: Any = None,
    padding_idx: int | None = None,
    who: str = "",
) -> Flat:
    """With a combiner, the last axis holds the bags. `who` starts the message of an error."""
    try:
        # TensorFlow pads text with "", where it pads numbers with 0.
        if padding_idx == 0 and is_text(ids):
            padding_idx = int(embertier.hash_ids(""))
        if not isinstance(ids, tf.RaggedTensor | tf.SparseTensor):
            ids = as_keys(ids)
        if combiner is None:
            if weights is not None:
                raise ValueError("weights are for pooling, so they need a combiner")
            return _rows(ids, dim)
        if ids.shape.rank is None or ids.shape.rank < 2:
            raise ValueError(f"ids need a batch axis and an axis to pool, not shape {ids.shape}")
        flat = _bags(ids, None if weights is None else _same_structure(ids, weights, who), dim)
    except (TypeError, ValueError) as error:
        if not who:
            raise
        raise (TypeError if isinstance(error, TypeError) else ValueError)(f"{who}{error}") from None
    flat.combiner = combiner
    if padding_idx is not None:
        kept = tf.not_equal(flat.keys, padding_idx)
        flat.offsets = tf.gather(tf.pad(tf.cumsum(tf.cast(kept, tf.int64)), [[1, 0]]), flat.offsets)
        flat.keys = tf.boolean_mask(flat.keys, kept)
        flat.weights = None if weights is None else tf.boolean_mask(flat.weights, kept)
    return flat


def output_shape(ids_shape: Any, dim: int, combiner: str | None) -> tuple[int | None, ...]:
    return (*(ids_shape[:-1] if combiner else ids_shape), dim)


def output_spec(ids: Any, dim: int, combiner: str | None, dtype: str) -> Any:
    shape = output_shape(ids.shape, dim, combiner)
    ragged = {"ragged": True} if getattr(ids, "ragged", False) and len(shape) > 2 else {}
    return keras.KerasTensor(shape, dtype, **ragged)


def is_not_zero(ids: Tensor) -> Tensor:
    if isinstance(ids, tf.SparseTensor):
        ids = tf.sparse.to_dense(tf.sparse.reorder(ids))
    zero = "" if is_text(ids) else 0
    return tf.not_equal(ids, zero) if LEGACY else keras.ops.not_equal(ids, zero)


def advice(unknown: object, known: Iterable[str]) -> str:
    names = list(known)
    if near := difflib.get_close_matches(str(unknown), names, 1):
        return f"did you mean {near[0]!r}?"
    return f"it has {', '.join(map(repr, names[:8]))}{', ...' * (len(names) > 8)}"


def _rows(ids: Tensor, dim: int) -> Flat:
    if isinstance(ids, tf.RaggedTensor):
        inner = _rows(as_keys(ids.flat_values), dim)
        return Flat(inner.keys, lambda rows: ids.with_flat_values(inner.restore(rows)))
    if isinstance(ids, tf.SparseTensor):

        def scatter(rows: Tensor) -> Tensor:
            rows = tf.scatter_nd(ids.indices, rows, tf.concat([ids.dense_shape, [dim]], 0))
            rows.set_shape(ids.shape.concatenate([dim]))
            return rows

        return Flat(as_keys(ids.values), scatter)
    if ids.shape.rank == 1:
        return Flat(ids, _reshaper(None, ids.shape, dim))
    return Flat(tf.reshape(ids, [-1]), _reshaper(tf.shape(ids), ids.shape, dim))


def _bags(ids: Tensor, weights: Tensor | None, dim: int) -> Flat:
    if isinstance(ids, tf.RaggedTensor):
        weights = None if weights is None else weights.values
        if ids.shape.rank > 2:
            inner = _bags(ids.values, weights, dim)
            restore = lambda rows: ids.with_values(inner.restore(rows))  # noqa: E731
            return dataclasses.replace(inner, restore=restore)
        outer, keys, offsets = None, ids.values, tf.cast(ids.row_splits, tf.int64)
    elif isinstance(ids, tf.SparseTensor):
        outer = ids.dense_shape[:-1]
        strides = tf.math.cumprod(outer, exclusive=True, reverse=True)
        bags = tf.reduce_sum(ids.indices[:, :-1] * strides, axis=1)
        # A SparseTensor need not be in order.
        order = tf.argsort(bags, stable=True)
        offsets = tf.ragged.segment_ids_to_row_splits(
            tf.gather(bags, order), tf.reduce_prod(outer), out_type=tf.int64
        )
        keys = tf.gather(ids.values, order)
        weights = None if weights is None else tf.gather(weights.values, order)
    else:
        shape = tf.shape(ids, out_type=tf.int64)
        outer = shape[:-1]
        offsets = tf.range(tf.reduce_prod(outer) + 1) * shape[-1]
        keys = tf.reshape(ids, [-1])
        weights = None if weights is None else tf.reshape(weights, [-1])
    restore = _reshaper(outer if ids.shape.rank > 2 else None, ids.shape[:-1], dim)
    return Flat(as_keys(keys), restore, offsets=offsets, weights=weights)


def _reshaper(outer: Tensor | None, known: Any, dim: int) -> Callable[[Tensor], Tensor]:
    """Gives rows the shape `outer` + (dim,). With None they have it."""

    def reshape(rows: Tensor) -> Tensor:
        if outer is not None:
            rows = tf.reshape(rows, tf.concat([outer, [dim]], 0))
        rows.set_shape(known.concatenate([dim]))
        return rows

    return reshape


def _same_structure(ids: Tensor, weights: Any, who: str) -> Tensor:
    """The weights, once it is checked that there is one for each id."""
    if not isinstance(weights, tf.RaggedTensor | tf.SparseTensor):
        weights = tf.convert_to_tensor(weights)
    message = "weights must have the shape of the ids, and be dense, ragged or sparse as they are"
    wanted, given = _structure(ids), _structure(weights)
    if wanted.keys() != given.keys():
        raise ValueError(message)
    for name, positions in wanted.items():
        tf.debugging.assert_equal(tf.shape(positions), tf.shape(given[name]), who + message)
        tf.debugging.assert_equal(positions, tf.cast(given[name], positions.dtype), who + message)
    return weights


def _structure(tensor: Tensor) -> dict[str, Tensor]:
    if isinstance(tensor, tf.SparseTensor):
        return {"indices": tensor.indices}
    if isinstance(tensor, tf.RaggedTensor):
        splits = {f"splits {axis}": each for axis, each in enumerate(tensor.nested_row_splits)}
        return {**splits, "shape": tf.shape(tensor.flat_values)}
    return {"shape": tf.shape(tensor)}
