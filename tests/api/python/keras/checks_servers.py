"""ParameterServerStrategy, from the coordinator of two servers and two workers."""

import keras_parameter_server
import keras_two_tower as towers
import numpy as np
import pytest
import tensorflow as tf
from collection_support import (
    assert_fit_trains_each_table,
    assert_trains_as_separate_layers,
    mixed_batch,
    together,
)
from keras_support import (
    LEGACY,
    assert_close,
    config,
    ids,
    keras,
    lookup_model,
    only_keras_3,
    only_tf_keras,
    push,
    ratings_path,
    sgd,
)
from strategy_support import (
    KEYS,
    ROWS,
    assert_assigning_copies_the_rows,
    assert_each_save_is_a_run_of_its_own,
    assert_example_learns,
    assert_saves_load_anywhere,
    save_every_way,
)

import embertier
from embertier.keras import Embedding, Optimizer, PooledEmbedding, Table, optimizer_config

strategy = tf.distribute.ParameterServerStrategy(
    tf.distribute.cluster_resolver.TFConfigClusterResolver(),
    # Partitions nothing of this size, but would trip over a variable with no rows.
    tf.distribute.experimental.partitioners.MinSizePartitioner(max_shards=2),
)
coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)


def push_from_each_worker(optimizer, layer, keys, steps):
    """Both workers make `steps` steps, at the same time."""
    with strategy.scope():
        optimizer.build(layer.trainable_variables)

    @tf.function
    def loop():
        for _ in tf.range(steps):
            strategy.run(push, (optimizer, layer, ids(keys)))

    for _ in range(2):
        coordinator.schedule(loop)
    coordinator.join()


def test_no_update_is_lost():
    steps = 20 if LEGACY else 500
    with strategy.scope():
        layer, optimizer = Embedding(config()), sgd()
    push_from_each_worker(optimizer, layer, [7], steps)
    assert layer.table.lookup([7]).numpy().tolist() == [[-2 * steps] * 2]
    assert layer.table.step() == 2 * steps


def test_no_update_of_an_external_optimizer_is_lost():
    with strategy.scope():
        plain = keras.optimizers.SGD(1.0)
        layer = PooledEmbedding(config(optimizer_config(plain, fused=False)))
        optimizer = Optimizer(plain)
    push_from_each_worker(optimizer, layer, [[1, 2, 3, 4, 4]], 40)
    assert_close(layer.table.lookup([1, 2, 3, 4])[:, 0], [-80, -80, -80, -160])


def test_shards_live_on_the_servers_and_saves_hold_both(tmp_path):
    with strategy.scope():
        model, table = lookup_model()
    table.upsert(KEYS, ROWS)
    devices = [shard.handle.device for shard in table._placement().shards]
    assert devices == [f"/job:ps/replica:0/task:{task}/device:CPU:0" for task in range(2)]
    sizes = [stats["tiers"]["host"]["rows"] for stats in table.stats()]
    assert min(sizes) > 0
    assert table.size() == len(KEYS)
    metrics = embertier.to_prometheus(table)
    for shard, size in enumerate(sizes):
        assert f'embertier_rows{{table="ids",shard="{shard}"}} {size}\n' in metrics

    save_every_way(model, tmp_path)
    assert_saves_load_anywhere(tmp_path, strategy)
    assert (table.erase_older_than(1), table.size()) == (len(KEYS), 0)


def test_a_collection_trains_to_the_bits_of_separate_layers_and_saves_both_shards(tmp_path):
    def run(step):
        inputs = mixed_batch(0)
        traced = tf.function(lambda: strategy.run(lambda: step(*inputs)), autograph=False)
        for _ in range(2):
            coordinator.schedule(traced)
            coordinator.join()

    layer = assert_trains_as_separate_layers(strategy, run)
    assert len(layer.collection.stats()) == 2
    path = tf.train.Checkpoint(layer=layer).write(str(tmp_path / "ckpt"))
    alone = together()
    tf.train.Checkpoint(layer=alone).read(path)
    tf.nest.map_structure(assert_close, layer(*mixed_batch(1)), alone(*mixed_batch(1)))


@only_tf_keras
def test_fit_trains_a_collection():
    assert_fit_trains_each_table(strategy, keras.utils.experimental.DatasetCreator)


def test_assigning_an_anchor_copies_the_rows():
    assert_assigning_copies_the_rows(strategy)


def test_each_save_is_a_run_of_its_own(tmp_path, monkeypatch):
    assert_each_save_is_a_run_of_its_own(strategy, tmp_path, monkeypatch)


def test_a_read_only_table_counts_each_row_once(tmp_path):
    keys = np.arange(10)
    source = Table(config())
    source.upsert(keys, np.ones((10, 2)))
    source.save(tmp_path)
    with strategy.scope():
        table = Table(config(read_only=True))
    table.load(tmp_path)
    assert_close(table.lookup(keys), np.ones((10, 2)))
    assert table.size() == 10
    assert sorted(table.export()[0].numpy()) == keys.tolist()


@only_keras_3
def test_the_example_learns(tmp_path):
    assert_example_learns(keras_parameter_server, coordinator, tmp_path, steps=15)


@only_tf_keras
def test_fit_learns(tmp_path):
    ratings = tf.nest.map_structure(lambda each: each[:4096], towers.read_ratings(ratings_path()))
    with strategy.scope():
        model = towers.make_model(tmp_path)
    data = keras.utils.experimental.DatasetCreator(lambda _: towers.batches(ratings))
    losses = model.fit(data, epochs=2, steps_per_epoch=15, verbose=0).history["loss"]
    assert losses[1] < losses[0]
    movies = model.get_layer("movies").table
    assert sum(stats["tiers"]["host"]["rows"] for stats in movies.stats()) < movies.size()
    towers.close_tables(model)


def test_an_error_on_a_server_reaches_the_caller(tmp_path):
    with strategy.scope():
        layer = Embedding(config())
    with pytest.raises(tf.errors.NotFoundError, match="absent"):
        layer.table.load(tmp_path / "absent")
