"""The variable that stands for a table among a layer's weights. _ops.py says why.

It has no rows, so a write to it would silently do nothing. Here each write reaches the table, or
says that it does not. _gradient.py does the same for its gradient.
"""

import contextlib
import functools
import inspect
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from tensorflow.python.distribute.distribute_lib import get_update_replica_id

from embertier.keras import _ops
from embertier.keras._framework import LEGACY, Tensor, called_from, keras, plain_python, tf
from embertier.keras._table import AnyTable

_GUARD = "_embertier_guard"
_WRITES = ("assign", "assign_add", "assign_sub", "scatter_add", "scatter_sub", "scatter_update")
# Assigning one anchor to another takes the rows through memory.
_MAX_COPIED_BYTES = 1 << 30

_thread = threading.local()


class Guard(keras.constraints.Constraint):
    """Every optimizer runs a variable's constraint, so one that cannot train the table fails."""

    def __init__(self, table: AnyTable, layer_name: str) -> None:
        self.table = table
        self.label = f"{table._label} of layer {layer_name!r}"

    def __call__(self, anchor: Tensor) -> Tensor:
        self.check_optimizer()
        return tf.convert_to_tensor(anchor)

    def check_optimizer(self) -> None:
        if not _is_unguarded():
            raise TypeError(
                f"a plain optimizer or a direct update cannot train {self.label}; use "
                "embertier.keras.Optimizer(keras.optimizers.Adam()) or the like, or set "
                "trainable=False. To write rows, use layer.table.upsert"
            )

    def write(self, method: str, value: Any) -> Any:
        """Does to the table what `anchor.method(value)` means, or says that it cannot.

        Gives what is left of the value for the anchor itself.
        """
        if isinstance(value, tf.IndexedSlices):
            self.check_optimizer()
        if method == "assign" and (source := guard_of(value)):
            self._copy(source)
        elif method == "assign" and (matrix := _matrix(value)) is not None:
            self.table.upsert(tf.range(tf.shape(matrix)[0]), matrix)
            return matrix[:0]
        elif isinstance(value, np.ndarray) or called_from("set_weights", "set_state_tree"):
            # A restore without the table is wrong. Other writes, such as a decay, only fall short.
            raise ValueError(
                f"{self.label} is not among the arrays of get_weights(), a state tree or a legacy "
                ".h5 file, so they cannot restore it; use .keras, .weights.h5 or "
                "tf.train.Checkpoint. To keep the best epoch, use "
                "ModelCheckpoint(save_best_only=True) and load_weights"
            )
        elif not called_from("initialize_variables"):  # As tf.function does, for those made in it.
            _warn(
                f"{method} does not reach {self.label}, whose variable has no rows; to average, "
                "decay or initialize them, use layer.table.export, lookup and upsert, and leave "
                "this variable out"
            )
        return value

    def _copy(self, source: "Guard") -> None:
        ours, theirs = self.table, source.table
        if ours is theirs:
            return
        if ours._settings.initial_rows != theirs._settings.initial_rows:
            _warn(
                f"{self.label} gets the stored rows of {source.label}, and other ids will read "
                "differently; give both the same seed and [initializer]"
            )
        fits = (ours.size() + theirs.size()) * (4 * ours.dim) <= _MAX_COPIED_BYTES
        advice = f"{source.label} is too large to assign; use layer.table.save and load"
        with _ops.provided(fits, advice):
            keys, _ = tf.unique(tf.concat([ours.export()[0], theirs.export()[0]], 0))
        ours.upsert(keys, theirs.lookup(keys))


def add_to(layer: Any, table: AnyTable, name: str, frozen: bool) -> Any:
    guard = Guard(table, layer.name)
    trainable = not (frozen or table._settings.read_only)
    with _unpartitioned():
        anchor = layer.add_weight(
            name=name,
            shape=(0, table.dim),
            dtype="float32",
            initializer="zeros",
            trainable=trainable,
            constraint=guard,
            **{"experimental_autocast" if LEGACY else "autocast": False},
        )
    # Keras 3 hands out the tf.Variable inside its own too, as in a state tree.
    inside = [] if LEGACY or not isinstance(anchor.value, tf.Variable) else [anchor.value]
    for variable in (anchor, *inside):
        vars(variable)[_GUARD] = guard
        if not table._settings.read_only:
            _watch_writes(variable, guard)
    if trainable and not LEGACY:
        # Keras 3 then hands the gradient to `assign` first of all. An eager step would
        # otherwise fail on an index before it came to the constraint.
        anchor.overwrite_with_gradient = True
    return anchor


def claim(variables: Sequence[Any]) -> None:
    """Lets a loss scaler around the wrapper treat the anchors like other variables."""
    for variable in filter(guard_of, variables):
        variable.overwrite_with_gradient = False


def guard_of(variable: Any) -> Guard | None:
    """None unless this is an anchor. TensorFlow's copies of a variable keep only its constraint."""
    own = getattr(variable, "__dict__", {})
    guard = own.get(_GUARD) or (isinstance(variable, tf.Variable) and variable.constraint)
    return guard if isinstance(guard, Guard) else None


@contextlib.contextmanager
def unguarded() -> Iterator[None]:
    """For code that treats an anchor like any variable, while the table is seen to elsewhere."""
    before, _thread.unguarded = _is_unguarded(), True
    try:
        yield
    finally:
        _thread.unguarded = before


def _is_unguarded() -> bool:
    return getattr(_thread, "unguarded", False)


def _unpartitioned() -> contextlib.AbstractContextManager[Any]:
    """A variable partitioner fails on zero rows, but leaves a colocated variable alone."""
    strategy = tf.distribute.get_strategy()
    if not isinstance(strategy, tf.distribute.ParameterServerStrategy):
        return contextlib.nullcontext()
    with tf.init_scope():
        neighbour = tf.Variable(0.0, trainable=False)
    return strategy.extended.colocate_vars_with(neighbour)


def _watch_writes(variable: Any, guard: Guard) -> None:
    def watched(name: str, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        # A strategy steps the anchor on another thread than the optimizer's.
        by_strategy = tf.distribute.has_strategy() and get_update_replica_id() is not None
        if by_strategy or _is_unguarded():
            return method(*args, **kwargs)
        call = inspect.signature(method).bind(*args, **kwargs)
        value = guard.write(name, call.args[0])
        with unguarded():
            return method(value, *call.args[1:], **call.kwargs)

    for name in _WRITES:
        if method := getattr(variable, name, None):
            vars(variable)[name] = functools.partial(plain_python(watched), name, method)
    if not (LEGACY or isinstance(variable, tf.Variable)):
        # On a parameter server a checkpoint restores by `assign`. It has the table as well.
        restore = unguarded()(variable._restore_from_tensors)
        vars(variable)["_restore_from_tensors"] = restore


def _matrix(value: Any) -> Tensor | None:
    """The value, if it has rows."""
    matrix = tf.cast(value, tf.float32)
    return matrix if matrix.shape.rank == 2 and matrix.shape[0] else None


def _warn(message: str) -> None:
    warnings.warn(message, stacklevel=5)
