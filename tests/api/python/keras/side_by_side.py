"""Does the same to a model on keras.layers.Embedding and to one on a table, and compares them."""

import warnings

import numpy as np
import pytest
import tensorflow as tf
from keras_support import RANDOM, assert_close, config, keras, model_of

import embertier
from embertier.keras import Embedding, EmbeddingCollection, Optimizer, optimizer_config

# Each id once, since Keras's Adam also moves the rows that a batch lacks.
IDS = np.int64([3, 0, 4, 1, 2])
REPEATED = np.int64([1, 1, 4, 0, 1])
TARGETS = np.float32([[1], [-2], [0.5], [3], [-1]])

SAME, REFUSED, WARNED = "same", "refused", "warned"


@keras.utils.register_keras_serializable("checks")
class OneFeature(EmbeddingCollection):
    """Takes the place of an Embedding."""

    def call(self, inputs):
        return super().call({"ids": inputs})["ids"]

    def compute_output_shape(self, shape):
        return super().compute_output_shape({"ids": shape})["ids"]

    def compute_output_spec(self, inputs):
        return super().compute_output_spec({"ids": inputs})["ids"]


class Side:
    """Builds and trains the same small model on either kind of layer."""

    def __init__(self, ours, folder):
        self.ours, self.folder = ours, folder

    def layer(self, inner="sgd", **options):
        table = config(optimizer_config(inner), initializer=RANDOM)
        if self.ours == "collection":
            group = {**table, "tables": {"other": {"dim": 3}, "ids": {}}}
            return OneFeature(group, {"ids": "ids"}, name="rows", **options)
        if self.ours:
            return Embedding(table, name="rows", **options)
        rows = keras.initializers.Constant(embertier.Table(table).lookup(np.arange(5)).tolist())
        return keras.layers.Embedding(
            5, 2, **{"embeddings_initializer": rows, **options}, name="rows"
        )

    def wrap(self, inner):
        return Optimizer(inner) if self.ours else inner

    def model(self, inner=None, eager=True, **options):
        inner = inner or keras.optimizers.SGD(0.1)
        head = keras.layers.Dense(
            1, kernel_initializer=keras.initializers.Constant(0.5), name="head"
        )
        model = model_of(self.layer(inner, **options), head)
        model.compile(self.wrap(inner), loss="mse", run_eagerly=eager)
        return model

    def trained(self, inner=None, **options):
        return train(self.model(inner, **options))

    def path(self, name):
        return str(self.folder / f"{self.ours}-{name}")


def loss(model, ids=IDS):
    return tf.reduce_mean((tf.cast(model(ids), tf.float32) - TARGETS) ** 2)


def gradients(model, ids=IDS):
    with tf.GradientTape() as tape:
        value = loss(model, ids)
    return tape.gradient(value, model.trainable_variables)


def apply(model, grads):
    model.optimizer.apply_gradients(zip(grads, model.trainable_variables, strict=True))
    return model


def train(model, steps=2):
    for _ in range(steps):
        apply(model, gradients(model))
    return model


def fit(model, *given, epochs=2, **options):
    model.fit(IDS, TARGETS, epochs=epochs, callbacks=list(given), verbose=0, **options)
    return model


def rows_of(model):
    return model.get_layer("rows")


def pairs(model, other):
    return zip(model.weights, other.weights, strict=True)


class Operations(list):
    """The cases of a test. Each takes a Side, and gives a model or a tensor to compare."""

    def expect(self, outcome, name=None, *, when=True):
        def add(operation):
            if when:
                self.append(pytest.param(operation, outcome, id=name or operation.__name__))
            return operation

        return add

    def named(self, *names):
        by_name = {case.id: case for case in self}
        return [by_name[name] for name in names]


def result_of(operation, side):
    result = operation(side)
    if isinstance(result, keras.Model):
        result = tf.concat([tf.cast(rows_of(result)(IDS), tf.float32), result(IDS)], 1)
    return np.asarray(result)


def assert_outcome(operation, expected, folder, kind="table"):
    """The same result in silence, or else an error or a warning that names the table."""
    plain = result_of(operation, Side(False, folder))
    assert np.isfinite(plain).all()
    if expected == REFUSED:
        errors = (TypeError, ValueError, tf.errors.InvalidArgumentError)
        with pytest.raises(errors, match="Embertier table '?ids"):
            operation(Side(kind, folder))
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ours = result_of(operation, Side(kind, folder))
    said = [str(each.message) for each in caught if "Embertier" in str(each.message)]
    if expected == SAME:
        assert not said
        assert_close(ours, plain)
    else:
        assert said and all("Embertier table 'ids'" in message for message in said)
        assert ours.shape != plain.shape or not np.allclose(ours, plain), "a needless warning"
