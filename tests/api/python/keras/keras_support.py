"""What the checks share. Importing it splits the CPU into two devices, outside a cluster."""

import os
from pathlib import Path

import keras_mirrored
import keras_two_tower as towers
import numpy as np
import pytest
import tensorflow as tf

import embertier.keras

keras = towers.keras
LEGACY = os.environ.get("TF_USE_LEGACY_KERAS") == "1"
XLA = bool(os.environ.get("TF_XLA_FLAGS"))
DEVICES = None if "TF_CONFIG" in os.environ else keras_mirrored.two_devices()

only_keras_3 = pytest.mark.skipif(LEGACY, reason="a feature of Keras 3")
only_tf_keras = pytest.mark.skipif(not LEGACY, reason="Keras 3 cannot do this itself")

RANDOM = {"kind": "normal", "stddev": 0.5}
PLAIN_ADAGRAD = {"kind": "adagrad", "eps": 0.0, "initial_accumulator": 0.0}


def ratings_path():
    if not os.environ.get("EMBERTIER_TEST_DATA"):
        pytest.skip("EMBERTIER_TEST_DATA is not set")
    return Path(os.environ["EMBERTIER_TEST_DATA"]) / "ml-latest-small" / "ratings.csv"


def rating_batches(count, size=towers.BATCH):
    ids, stars = towers.read_ratings(ratings_path())
    cuts = [slice(step * size, (step + 1) * size) for step in range(count)]
    return [({name: each[cut] for name, each in ids.items()}, stars[cut]) for cut in cuts]


def config(optimizer=None, dim=2, **more):
    optimizer = optimizer or {"kind": "sgd"}
    defaults = {"name": "ids", "initializer": {"kind": "constant"}, "host": {"rows": 4096}}
    return {**defaults, "dim": dim, "optimizer": optimizer, **more}


def sgd(rate=1.0, **options):
    return embertier.keras.Optimizer(keras.optimizers.SGD(rate, **options))


def ids(values):
    return tf.constant(values, tf.int64)


def descend(optimizer, variables, loss):
    """One step down `loss()`."""
    with tf.GradientTape() as tape:
        value = loss()
    optimizer.apply_gradients(zip(tape.gradient(value, variables), variables, strict=True))
    return value


def push(optimizer, layer, keys, gradient=1.0):
    """One step in which every element of the layer's output has this gradient."""
    descend(optimizer, layer.trainable_variables, lambda: tf.reduce_sum(layer(keys) * gradient))


def contents(table):
    """{key: (first weight, first element of each slot)} of an open embertier.Table."""
    return {
        int(key): (batch.weights[row, 0], *(slot[row, 0] for slot in batch.state.values()))
        for batch in table.export()
        for row, key in enumerate(batch.keys)
    }


def snapshot_contents(folder, table_config):
    with embertier.Table(table_config) as table:
        table.load(folder)
        return contents(table)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5)


def assert_same_model(model, reference, batches):
    """Dense weights, and the rows of every id in `batches`."""
    for name, layer in (("user", "users"), ("movie", "movies")):
        keys = np.unique(np.concatenate([each[name] for each, _ in batches]))
        assert_close(model.get_layer(layer)(keys), reference.get_layer(layer)(keys))
    for layer, other in zip(model.layers, reference.layers, strict=True):
        if isinstance(layer, keras.layers.Dense):
            for weights, expected in zip(layer.get_weights(), other.get_weights(), strict=True):
                assert_close(weights, expected)


def model_of(*layers):
    """The layers in a row, on one id for each sample."""
    return keras.Sequential([keras.Input((), dtype="int64"), *layers], name="model")


def lookup_model():
    """A model that is one Embedding, and its table."""
    layer = embertier.keras.Embedding(config())
    return model_of(layer), layer.table
