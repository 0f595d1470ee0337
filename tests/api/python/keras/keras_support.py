"""What the checks share. Importing it splits the CPU into two devices, outside a cluster."""

import os
from pathlib import Path

import keras_mirrored
import keras_two_tower as towers
import numpy as np
import pytest
import tensorflow as tf

import embertier.keras
from embertier.keras import _ops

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


def save_every_way(model, folder):
    tf.train.Checkpoint(model=model).write(str(folder / "ckpt"))
    model.save_weights(str(folder / "model.weights.h5"))
    model.export(str(folder / "exported"))


def assert_saves_load_anywhere(folder, strategy, keys, rows):
    """Loads what `save_every_way` wrote of a `lookup_model`, into shards and into one process."""
    with strategy.scope():
        sharded, table = lookup_model()
    tf.train.Checkpoint(model=sharded).read(str(folder / "ckpt"))
    assert_close(table.lookup(keys), rows)
    assert table.size() == len(keys)
    alone, _ = lookup_model()
    alone.load_weights(str(folder / "model.weights.h5"))
    assert_close(alone(keys), rows)
    served = tf.saved_model.load(folder / "exported")
    assert_close(served.serve(keys), rows)


def assert_assigning_copies_the_rows(strategy):
    with strategy.scope():
        source, target = (embertier.keras.Embedding(config()) for _ in range(2))
    source.table.upsert([1, -2, 3], np.ones((3, 2)))
    target.table.upsert([3, 4], np.full((2, 2), 7))
    target.weights[0].assign(source.weights[0])
    assert_close(target.table.lookup([1, -2, 3, 4])[:, 0], [1, 1, 1, 0])


def assert_each_save_is_a_run_of_its_own(table, folder, monkeypatch):
    """The library keeps runs apart. This checks the ids that it gets, with a seed set too."""
    run_ids, save = [], _ops.ops.embertier_save

    def noting(handle, path, delta, run_id):
        run_ids.append(run_id)
        return save(handle, path, delta, run_id)

    def save_once():
        tf.random.set_seed(0)
        table.save(folder)
        return run_ids[-1]

    monkeypatch.setattr(_ops.ops, "embertier_save", noting)
    traced = tf.function(save_once, autograph=False)
    seen = []
    for run in (save_once, save_once, traced, traced):
        run_id = run().numpy()
        table.flush()  # Waits for the servers.
        seen.append((run_id, (folder / "manifest.json").read_text()))
    assert all(len(set(column)) == 4 for column in zip(*seen, strict=True))
