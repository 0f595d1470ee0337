"""Keras's update rules as a table's [optimizer]: fused where one matches, otherwise external."""

import math
import operator
import re
import threading
from collections.abc import Callable
from typing import Any

from embertier.keras._framework import LEGACY, Tensor, keras, private, tf
from embertier.keras._ops import ops
from embertier.keras._table import AnyTable

_NOT_ELEMENT_WISE = ("Adafactor", "Lamb", "Muon")
_SET_FOR_EACH_STEP = ("_iterations", "_learning_rate")


def optimizer_config(optimizer: Any, *, fused: bool = True) -> dict[str, Any]:
    """The [optimizer] section under which a table's rows are trained as `optimizer` would.

    That is a fused kind where one has the same formula, unless `fused` is false. Otherwise it is
    `kind = "external"`: the Keras optimizer then runs on each batch's rows, and the table stores
    its slots.
    """
    optimizer = keras.optimizers.get(optimizer)
    while hasattr(optimizer, "inner_optimizer"):
        optimizer = optimizer.inner_optimizer
    return (fused and _fused_config(optimizer)) or ExternalRule(optimizer).config()


def _fused_config(optimizer: Any) -> dict[str, Any] | None:
    # A subclass may have another formula. Decay and momentum differ from the fused ones in how they
    # follow a changing learning rate.
    kind, known = type(optimizer), keras.optimizers
    if optimizer.weight_decay:
        return None
    if kind is known.SGD and not optimizer.momentum:
        return {"kind": "sgd"}
    if kind is known.Adagrad:
        return {
            "kind": "adagrad",
            "eps": optimizer.epsilon,
            "eps_inside_sqrt": True,
            "initial_accumulator": optimizer.initial_accumulator_value,
        }
    if kind is known.Adam and not (optimizer.amsgrad or getattr(optimizer, "adaptive_epsilon", 0)):
        betas = {"beta1": optimizer.beta_1, "beta2": optimizer.beta_2}
        return {"kind": "adam", "eps": optimizer.epsilon, **betas}
    if (
        kind is known.Ftrl
        and optimizer.learning_rate_power == -0.5
        and not (optimizer.l2_shrinkage_regularization_strength)
    ):
        return {
            "kind": "ftrl",
            "initial_accumulator": optimizer.initial_accumulator_value,
            "l1": optimizer.l1_regularization_strength,
            "l2": optimizer.l2_regularization_strength,
            "beta": optimizer.beta,
        }
    return None


class _Cell:
    """Passes for a variable in `update_step`, and holds a batch's rows as a plain tensor.

    A real variable would have one shape, and be shared by the workers of a parameter server.
    """

    dtype = tf.float32
    was_assigned = False

    def __init__(self, name: str, first_value: float = 0.0) -> None:
        self.name = self.path = self._unique_id = name
        self.first_value = first_value
        self.tensor = tf.zeros([1, 1])

    @property
    def shape(self) -> Any:
        return self.tensor.shape

    def __tf_tensor__(self, dtype: Any = None, name: str | None = None) -> Tensor:
        return tf.convert_to_tensor(self.tensor, dtype, name=name)

    def __neg__(self) -> Tensor:
        return -self.tensor

    def assign(self, value: Any) -> None:
        self.tensor = tf.convert_to_tensor(value)
        self.was_assigned = True

    def assign_add(self, value: Any) -> None:
        self.tensor = self.tensor + value

    def assign_sub(self, value: Any) -> None:
        self.tensor = self.tensor - value


def _add_operator(name: str, function: Callable[[Any, Any], Tensor]) -> None:
    setattr(_Cell, f"__{name}__", lambda cell, other: function(cell.tensor, other))
    setattr(_Cell, f"__r{name}__", lambda cell, other: function(other, cell.tensor))


for _name in ("add", "sub", "mul", "truediv", "pow"):
    _add_operator(_name, getattr(operator, _name))


class ExternalRule:
    """Runs a copy of an element-wise Keras optimizer on rows, with its slots in the table."""

    def __init__(self, optimizer: Any) -> None:
        self._original = optimizer
        self._name = type(optimizer).__name__
        if any(kind.__name__ in _NOT_ELEMENT_WISE for kind in type(optimizer).__mro__):
            raise self._refusal("is not element-wise")
        self._slots: list[_Cell] = []
        self._lock = threading.Lock()
        with tf.init_scope():
            # The wrapper accumulates, and gives the rate and the step.
            config = {**optimizer.get_config(), "learning_rate": 0.0, "use_ema": False}
            config.pop("gradient_accumulation_steps", None)
            self._weights = _Cell("weights")
            self._copy = type(optimizer).from_config(config)
            vars(self._copy)["add_variable_from_reference"] = self._add_slot
            self._copy.build([self._weights])
        if any(slot.was_assigned for slot in self._slots):
            raise self._refusal("starts its state from the weights")
        for name in _SET_FOR_EACH_STEP:
            private.get(self._copy, name)
        # State that is not per element, such as Nadam's running product.
        self._scalars = [
            name
            for name, value in vars(self._copy).items()
            if hasattr(value, "assign_add") and name not in _SET_FOR_EACH_STEP
        ]
        if self._scalars and LEGACY:
            raise self._refusal("has state that rows cannot hold")

    def config(self) -> dict[str, Any]:
        names = [slot.name for slot in self._slots]
        values = [slot.first_value for slot in self._slots]
        return {"kind": "external", "slots": names, "slot_values": values}

    def check(self, table: AnyTable) -> None:
        wanted, given = self.config(), table._settings.optimizer
        values = given.get("slot_values") or [0.0] * len(wanted["slots"])
        if given.get("slots", []) != wanted["slots"] or not all(
            math.isclose(*pair, rel_tol=1e-6)
            for pair in zip(values, wanted["slot_values"], strict=True)
        ):
            raise ValueError(
                f"the [optimizer] of {table._label} is {given}, and {self._name} needs {wanted}, "
                "which embertier.keras.optimizer_config(optimizer) gives"
            )

    def apply(
        self, handle: Tensor, table: int, keys: Tensor, grads: Tensor, rate: Tensor, decay: Any
    ) -> Tensor:
        """One step on distinct keys."""
        dim = grads.shape[1]
        rows, state = ops.embertier_lookup_with_state(handle, keys, member=table)
        rate = tf.cast(rate, tf.float32)
        with self._lock:
            self._weights.assign(rows - rows * decay * rate if decay else rows)
            for index, slot in enumerate(self._slots):
                slot.assign(state[:, index * dim : (index + 1) * dim])
            settings = vars(self._copy)
            settings.update({name: getattr(self._original, name) for name in self._scalars})
            settings.update(
                _iterations=ops.embertier_step(handle, member=table), _learning_rate=rate
            )
            self._copy.update_step(grads, self._weights, *(() if LEGACY else (rate,)))
            if self._slots:
                state = tf.concat([slot.tensor for slot in self._slots], axis=1)
            return ops.embertier_store_step(handle, keys, self._weights.tensor, state, member=table)

    def _refusal(self, reason: str) -> ValueError:
        return ValueError(
            f"{self._name} {reason}, so it cannot train an Embertier table; give the table a rule "
            'of its own, such as {"optimizer": {"kind": "adam"}}'
        )

    def _add_slot(self, *arguments: Any, **options: Any) -> _Cell:
        def keras_3(reference_variable: Any, name: Any = None, initializer: Any = "zeros") -> Any:
            return name, keras.initializers.get(initializer)((1,), dtype="float32")

        def legacy(model_variable: Any, variable_name: str, initial_value: Any = 0.0) -> Any:
            return variable_name, initial_value

        name, values = (legacy if LEGACY else keras_3)(*arguments, **options)
        name = re.sub(r"[^A-Za-z0-9_-]", "_", name or f"slot{len(self._slots)}")
        self._slots.append(_Cell(name, float(tf.reduce_max(values))))
        self._slots[-1].was_assigned = values is self._weights
        return self._slots[-1]
