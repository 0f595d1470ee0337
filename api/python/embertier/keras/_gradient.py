"""A table's gradient in the hands of code that was written for dense ones.

TensorFlow makes a tf.IndexedSlices dense for nearly every op, which would lose the keys. So the
tape marks each anchor's gradient, a marked one refuses to become dense, and the ops listed here,
which TensorFlow offers to a dispatcher once they have failed, run on its rows.
"""

import functools
from collections.abc import Callable
from typing import Any

from tensorflow.python.framework.composite_tensor_gradient import WithValuesCompositeTensorGradient

from embertier.keras import _anchor, _ops
from embertier.keras._framework import Tensor, tf
from embertier.keras._resource import in_words

# The mark is on the dense_shape, which functions such as tf.clip_by_norm pass on to their results.
_MARK = "_embertier_label"

_OPERATORS = {
    "add": tf.add,
    "sub": tf.subtract,
    "mul": tf.multiply,
    "truediv": tf.truediv,
    "and": tf.logical_and,
    "or": tf.logical_or,
    "lt": tf.less,
    "le": tf.less_equal,
    "gt": tf.greater,
    "ge": tf.greater_equal,
}


def _names(*ops: Callable[..., Tensor]) -> set[str]:
    """A dispatcher is given an inner wrapper of the exported function, with the same name."""
    return {op.__name__ for op in ops}


_ELEMENT_WISE = _names(
    *_OPERATORS.values(),
    *(tf.add_n, tf.divide, tf.math.divide_no_nan, tf.math.multiply_no_nan, tf.maximum, tf.minimum),
    *(tf.abs, tf.negative, tf.sign, tf.square, tf.sqrt, tf.tanh, tf.zeros_like, tf.stop_gradient),
    *(tf.math.is_nan, tf.math.is_inf, tf.math.is_finite, tf.equal, tf.not_equal, tf.logical_not),
    *(tf.where, tf.debugging.check_numerics, tf.debugging.assert_all_finite),
)
# The number of zero rows has no part in these, as it has in a mean.
_REDUCTIONS = _names(
    *(tf.norm, tf.nn.l2_loss, tf.reduce_sum, tf.reduce_max, tf.reduce_min),
    *(tf.reduce_any, tf.reduce_all),
)


class _Gradient(tf.IndexedSlices):
    """What a tape gives for an anchor, or an op of such gradients."""

    # tf.recompute_grad then passes the values through its identity op, and not the whole.
    __composite_gradient__ = WithValuesCompositeTensorGradient()

    def __init__(self, values: Tensor, keys: Tensor, label: str, rest: Any = False) -> None:
        # Where a graph knows a shape, tf.zeros_like and others take that and not the gradient.
        no_rows = tf.compat.v1.placeholder_with_default(0, [])
        super().__init__(values, keys, tf.stack([no_rows, values.shape[1]]))
        setattr(self.dense_shape, _MARK, label)
        # In the result of a test, what it says of every other key. Numbers are zero there.
        self.rest = rest

    def with_values(self, values: Tensor) -> "_Gradient":
        return _Gradient(values, self.indices, _label(self), self.rest)

    def __invert__(self) -> "_Gradient":
        return _on_rows(tf.logical_not, self)

    def __abs__(self) -> "_Gradient":
        return _on_rows(tf.abs, self)

    def __neg__(self) -> "_Gradient":
        return self.with_values(-self.values)


def _add_operator(name: str, op: Callable[..., Tensor]) -> None:
    setattr(_Gradient, f"__{name}__", lambda own, other: _on_rows(op, own, other))
    setattr(_Gradient, f"__r{name}__", lambda own, other: _on_rows(op, other, own))


def _label(value: Any) -> str:
    """Names the table of a marked gradient. It is empty for anything else."""
    return getattr(value.dense_shape, _MARK, "") if isinstance(value, tf.IndexedSlices) else ""


def _refusal(label: str, what: str) -> str:
    return (
        f"the gradient of {label} has rows for the ids of its batch alone, so {what}; work on its "
        ".values, and apply tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)"
    )


def _on_rows(op: Callable[..., Tensor], /, *args: Any, **kwargs: Any) -> Any:
    """Runs `op` on one row for each distinct key, and a last one that stands for all the others."""
    operands = tf.nest.flatten((args, kwargs))
    gradients = [each for each in operands if _label(each)]
    label = _label(gradients[0])
    for other in operands:
        shape = getattr(other, "shape", ())
        if not _label(other) and (isinstance(other, tf.IndexedSlices) or len(shape) > 1):
            raise TypeError(_refusal(label, f"it cannot be combined with the shape {shape}"))
    keys, places = tf.unique(tf.concat([each.indices for each in gradients], 0))
    parts = iter(tf.split(places, [tf.size(each.indices) for each in gradients]))

    def rows(operand: Any) -> Any:
        if not _label(operand):
            return operand
        add_up = functools.partial(
            tf.math.unsorted_segment_sum, segment_ids=next(parts), num_segments=tf.size(keys) + 1
        )
        if operand.dtype != tf.bool:
            return add_up(operand.values)
        rest = getattr(operand, "rest", False)
        return tf.not_equal(add_up(tf.cast(tf.not_equal(operand.values, rest), tf.int32)) > 0, rest)

    args, kwargs = tf.nest.map_structure(rows, (args, kwargs))
    result = op(*args, **kwargs)
    if op.__name__ in _REDUCTIONS:
        return result
    if result.dtype == tf.bool:
        return _Gradient(result[:-1], keys, label, rest=result[-1])
    # A NaN passes, as when a gradient is scaled by an overflowed norm: the rows then show it too.
    changed = tf.reduce_any(tf.abs(result[-1]) > 0)
    with _ops.provided(~changed, _refusal(label, f"this {op.__name__} cannot reach the others")):
        return _Gradient(result[:-1], keys, label)


class _Dispatcher(tf.__internal__.dispatch.GlobalOpDispatcher):
    def handle(self, op: Any, args: Any, kwargs: Any) -> Any:
        name = op.__name__
        whole = name in _REDUCTIONS and len(args) == 1 and kwargs.get("axis") is None
        # With a condition alone, tf.where gives positions.
        each = name in _ELEMENT_WISE and not (
            name == tf.where.__name__ and len(args) + len(kwargs) < 3
        )
        if (whole or each) and any(map(_label, tf.nest.flatten((args, kwargs)))):
            return _on_rows(op, *args, **kwargs)
        return self.NOT_SUPPORTED


def _refuse_to_make_dense(value: Any, **_: Any) -> Any:
    if label := _label(value):
        raise TypeError(_refusal(label, "it cannot be made dense"))
    return NotImplemented


def made_dense(label: str) -> TypeError:
    return TypeError(
        f"{label} needs its keys, and this table's gradient was made dense. Keep it a "
        "tf.IndexedSlices, or None; look ids up before a tf.while_loop, not inside it; and in "
        "place of a penalty on the layer's variable, use weight_decay or an activity_regularizer"
    )


def _marked(source: Any, gradient: Any) -> Any:
    if not isinstance(gradient, tf.IndexedSlices) or not (guard := _anchor.guard_of(source)):
        return gradient
    # A gradient that comes out of a function or a branch may have lost its static width.
    gradient.values.set_shape([None, guard.table.dim])
    return _Gradient(gradient.values, gradient.indices, guard.label)


def _extend_tape() -> None:
    """Only the tape sees a whole gradient: TensorFlow rebuilds one wherever it joins two."""
    original = tf.GradientTape.gradient

    # Not `plain_python`, which would keep AutoGraph out of the user's recomputed code too.
    @functools.wraps(original)
    def gradient(tape: Any, target: Any, sources: Any, *args: Any, **kwargs: Any) -> Any:
        guards = list(filter(None, map(_anchor.guard_of, tf.nest.flatten(sources))))
        try:
            gradients = original(tape, target, sources, *args, **kwargs)
        except tf.errors.InvalidArgumentError as error:
            if guards and "is out of range [0, 0)" in error.message:
                raise made_dense(in_words(sorted({each.label for each in guards}), "or")) from error
            raise
        if not guards:
            return gradients
        return tf.nest.map_structure(_marked, sources, gradients, check_types=False)

    tf.GradientTape.gradient = gradient


for _name, _op in _OPERATORS.items():
    _add_operator(_name, _op)
_Dispatcher().register()
tf.register_tensor_conversion_function(tf.IndexedSlices, _refuse_to_make_dense, priority=0)
_extend_tape()
