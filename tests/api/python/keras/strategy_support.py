"""What the checks of the three distribution strategies share."""

import argparse

import numpy as np
import tensorflow as tf
from keras_support import assert_close, config, lookup_model, ratings_path, sgd

from embertier.keras import Embedding, Table, _ops

KEYS = np.arange(40)
ROWS = np.stack([KEYS, -KEYS], axis=1)


def layer_and_optimizer(strategy, make_optimizer=sgd):
    """An Embedding that starts as zeros, and an optimizer that is built for it."""
    with strategy.scope():
        layer, optimizer = Embedding(config()), make_optimizer()
        optimizer.build(layer.trainable_variables)
    return layer, optimizer


def assert_example_learns(example, runner, folder, steps):
    arguments = argparse.Namespace(ratings=ratings_path(), folder=folder, steps=steps)
    losses = example.train(runner, arguments)
    assert losses[1] < losses[0]


def save_every_way(model, folder):
    tf.train.Checkpoint(model=model).write(str(folder / "ckpt"))
    model.save_weights(str(folder / "model.weights.h5"))
    model.export(str(folder / "exported"))


def assert_saves_load_anywhere(folder, strategy):
    """Loads what `save_every_way` wrote of a `lookup_model`, into shards and into one process."""
    with strategy.scope():
        sharded, table = lookup_model()
    tf.train.Checkpoint(model=sharded).read(str(folder / "ckpt"))
    assert_close(table.lookup(KEYS), ROWS)
    assert table.size() == len(KEYS)
    alone, _ = lookup_model()
    alone.load_weights(str(folder / "model.weights.h5"))
    assert_close(alone(KEYS), ROWS)
    served = tf.saved_model.load(folder / "exported")
    assert_close(served.serve(KEYS), ROWS)


def assert_assigning_copies_the_rows(strategy):
    with strategy.scope():
        source, target = (Embedding(config()) for _ in range(2))
    source.table.upsert([1, -2, 3], np.ones((3, 2)))
    target.table.upsert([3, 4], np.full((2, 2), 7))
    target.weights[0].assign(source.weights[0])
    assert_close(target.table.lookup([1, -2, 3, 4])[:, 0], [1, 1, 1, 0])


def assert_each_save_is_a_run_of_its_own(strategy, folder, monkeypatch):
    """The library keeps runs apart. This checks the ids that it gets, with a seed set too."""
    with strategy.scope():
        table = Table(config())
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
