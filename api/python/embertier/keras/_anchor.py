"""The variable that stands for a table among a layer's weights. _ops.py says why."""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from embertier.keras._framework import LEGACY, Tensor, keras, tf
from embertier.keras._table import Table

_thread = threading.local()
_UNWRAPPED = (
    "this optimizer cannot update an Embertier table; wrap it, as in "
    "embertier.keras.Optimizer(keras.optimizers.Adam()), or set trainable=False"
)


class _Guard(keras.constraints.Constraint):
    """Every optimizer runs a variable's constraint, so one that cannot train the table fails."""

    def __init__(self, table: Table) -> None:
        self.table = table

    def __call__(self, anchor: Tensor) -> Tensor:
        if not getattr(_thread, "in_wrapper", False):
            raise TypeError(_UNWRAPPED)
        return tf.convert_to_tensor(anchor)


def add_to(layer: Any, table: Table) -> Any:
    with _unpartitioned():
        anchor = layer.add_weight(
            name="anchor",
            shape=(0, table.dim),
            dtype="float32",
            initializer="zeros",
            trainable=not table._settings.read_only,
            constraint=_Guard(table),
            **{"experimental_autocast" if LEGACY else "autocast": False},
        )
    if not table._settings.read_only:
        _check_assignments(anchor)
        if not LEGACY:
            # Keras 3 then hands the gradient to `assign` first of all. An eager step would
            # otherwise fail on an index before it came to the constraint.
            anchor.overwrite_with_gradient = True
    return anchor


def claim(variables: Sequence[Any]) -> None:
    """Lets a loss scaler around the wrapper treat the anchors like other variables."""
    for variable in variables:
        if table_of(variable) is not None:
            variable.overwrite_with_gradient = False


def table_of(variable: Any) -> Table | None:
    constraint = getattr(variable, "constraint", None)
    return constraint.table if isinstance(constraint, _Guard) else None


@contextlib.contextmanager
def unguarded() -> Iterator[None]:
    _thread.in_wrapper = True
    try:
        yield
    finally:
        _thread.in_wrapper = False


def _unpartitioned() -> contextlib.AbstractContextManager[Any]:
    """A variable partitioner fails on zero rows, but leaves a colocated variable alone."""
    strategy = tf.distribute.get_strategy()
    if not isinstance(strategy, tf.distribute.ParameterServerStrategy):
        return contextlib.nullcontext()
    with tf.init_scope():
        neighbour = tf.Variable(0.0, trainable=False)
    return strategy.extended.colocate_vars_with(neighbour)


def _check_assignments(anchor: Any) -> None:
    assign = anchor.assign

    def checked(value: Any, *arguments: Any, **options: Any) -> Any:
        if isinstance(value, tf.IndexedSlices):
            raise TypeError(_UNWRAPPED)
        if isinstance(value, np.ndarray):
            raise ValueError(
                "an Embertier table is not among the arrays of get_weights() or of a legacy .h5 "
                "file, so they cannot restore it; use .keras, .weights.h5 or tf.train.Checkpoint"
            )
        return assign(value, *arguments, **options)

    anchor.assign = checked
