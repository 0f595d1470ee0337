"""Loads the ops, and defines their gradients.

A table is not a variable, so a layer has an *anchor* to stand for each: a trainable variable with
no rows. The anchor's gradient is a tf.IndexedSlices whose indices are the keys, as that of
tf.gather would be. It is a value like any other, so backward changes nothing, and TensorFlow
carries it through functions and tf.cond, and joins it when a layer is used twice.
"""

import ctypes
from contextlib import AbstractContextManager
from typing import Any

from embertier import _op_library
from embertier.keras._framework import Tensor, tf

# In the order of the C ABI's numbers.
COMBINERS = ("sum", "mean", "sqrtn")
FORMAT_VERSION = _op_library.FORMAT_VERSION

ops, _PATH = _op_library.load(tf)


def resource(kind: str, shared_name: str, config: str = "") -> Tensor:
    """The handle of a "table" or a "collection", which opens `config` unless it was offered one."""
    op = getattr(ops, f"embertier_{kind}")
    return op(shared_name=shared_name, config=config, version=FORMAT_VERSION)


def offer(kind: str, shared_name: str, address: int) -> None:
    """Makes the resource of this name share the open table or collection at `address`."""
    function = getattr(ctypes.CDLL(str(_PATH)), f"embertier_tensorflow_offer_{kind}")
    function.argtypes = [ctypes.c_char_p, ctypes.c_void_p]
    function.restype = None
    function(shared_name.encode(), address)


def provided(condition: Tensor, message: str) -> AbstractContextManager[Any]:
    """Unless the condition holds, this fails before the ops that are made inside it run."""
    # The op would put a backslash before each quote.
    return tf.control_dependencies([tf.debugging.Assert(condition, [message.replace("'", "")])])


def sum_duplicates(keys: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
    unique, index = tf.unique(keys)
    return unique, tf.math.unsorted_segment_sum(rows, index, tf.size(unique))


def pool(rows: Tensor, offsets: Tensor, combiner: str, weights: Tensor | None = None) -> Tensor:
    """What the table's pooled lookup does, in ops that have gradients."""
    bags = ops.embertier_bags(offsets)
    count = tf.size(offsets) - 1
    if weights is None:
        return _divide(tf.math.unsorted_segment_sum(rows, bags, count), offsets, combiner)
    sums = tf.math.unsorted_segment_sum(rows * weights[:, None], bags, count)
    if combiner == "sum":
        return sums
    total = tf.math.unsorted_segment_sum(weights if combiner == "mean" else weights**2, bags, count)
    # A root or a quotient taken at 0 would make the weights' gradient NaN.
    is_zero = tf.equal(total, 0)
    total = tf.where(is_zero, 1.0, total)
    divisor = total if combiner == "mean" else tf.sqrt(total)
    return tf.where(is_zero[:, None], 0.0, sums / divisor[:, None])


def _divide(bags: Tensor, offsets: Tensor, combiner: str) -> Tensor:
    if combiner == "sum":
        return bags
    lengths = tf.cast(offsets[1:] - offsets[:-1], tf.float32)[:, None]
    return tf.math.divide_no_nan(bags, lengths if combiner == "mean" else tf.sqrt(lengths))


def _slices(anchor: Tensor, keys: Tensor, grads: Tensor) -> Tensor:
    grads = tf.ensure_shape(grads, [None, anchor.shape[1]])
    # The keys may be of the forward graph, which a backward function captures only for an op.
    return tf.IndexedSlices(grads, tf.identity(keys), tf.shape(anchor))


@tf.RegisterGradient("EmbertierAttach")
def _attach_gradient(op: Any, grads: Tensor) -> list[Tensor]:
    _, anchor, keys = op.inputs
    return [None, _slices(anchor, keys, tf.convert_to_tensor(grads)), None]


@tf.RegisterGradient("EmbertierAttachPooled")
def _attach_pooled_gradient(op: Any, grads: Tensor) -> list[Tensor]:
    _, anchor, keys, offsets = op.inputs
    combiner = tf.compat.as_str(op.get_attr("combiner"))
    grads = _divide(tf.convert_to_tensor(grads), offsets, combiner)
    grads = tf.gather(grads, ops.embertier_bags(offsets))
    return [None, _slices(anchor, keys, grads), None, None]


@tf.RegisterGradient("EmbertierFanOut")
def _fan_out_gradient(op: Any, *grads: Tensor) -> Tensor | None:
    """Joins them in the order of the features, which a tape would not keep."""
    # A feature that the loss does not depend on comes as a dense tensor with no rows.
    used = [each for each in grads if isinstance(each, tf.IndexedSlices)]
    if not used:
        return None
    keys = tf.concat([each.indices for each in used], 0)
    return _slices(op.inputs[0], keys, tf.concat([each.values for each in used], 0))


for _name in ("Lookup", "LookupPooled", "LookupFeatures", "Route", "Pack", "Answer", "Collect"):
    tf.no_gradient(f"Embertier{_name}")
