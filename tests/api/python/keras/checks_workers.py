"""MultiWorkerMirroredStrategy. Both workers run this file, in step."""

import os
import time
from pathlib import Path

import keras_multi_worker
import keras_two_tower as towers
import numpy as np
import pytest
import tensorflow as tf
from collection_support import (
    assert_fit_trains_each_table,
    assert_trains_as_separate_layers,
    many_tables,
    mixed_batch,
    op_counts,
    push_all,
    together,
)
from keras_support import (
    PLAIN_ADAGRAD,
    RANDOM,
    XLA,
    assert_close,
    assert_same_model,
    config,
    descend,
    ids,
    keras,
    lookup_model,
    only_keras_3,
    only_tf_keras,
    push,
    rating_batches,
    sgd,
    snapshot_contents,
)
from strategy_support import (
    KEYS,
    ROWS,
    assert_assigning_copies_the_rows,
    assert_each_save_is_a_run_of_its_own,
    assert_example_learns,
    assert_saves_load_anywhere,
    layer_and_optimizer,
    save_every_way,
)

import embertier
from embertier.keras import (
    Embedding,
    EmbeddingCollection,
    Optimizer,
    PooledEmbedding,
    Table,
    _ops,
    optimizer_config,
)

strategy = tf.distribute.MultiWorkerMirroredStrategy()
RANK = strategy.cluster_resolver.task_id

not_with_xla = pytest.mark.skipif(XLA, reason="XLA has no part in this")


@pytest.fixture(scope="module", autouse=True)
def leave_together(request):
    """A worker that left early would abort the other's last exchange."""
    yield
    folder = Path(os.environ["SHARED_FOLDER"])
    (folder / f"done{RANK}").touch()
    while not request.session.testsfailed and not (folder / f"done{1 - RANK}").exists():
        time.sleep(0.05)


@pytest.fixture
def shared(request):
    """A folder that both workers see."""
    return Path(os.environ["SHARED_FOLDER"]) / request.node.name


def adam():
    return keras.optimizers.Adam(0.01, epsilon=1e-4)


def from_both(tensor):
    gather = lambda value: tf.distribute.get_replica_context().all_gather(value[None], 0)  # noqa: E731
    return strategy.run(gather, (tensor,)).numpy()


def test_two_workers_agree_with_one_process_after_every_step(shared, tmp_path):
    batches = rating_batches(4)
    alone = towers.make_model(tmp_path, adam())
    with strategy.scope():
        model = towers.make_model(shared, adam())
    keys = tf.TensorSpec([None], tf.int64)

    @tf.function(input_signature=[{"user": keys, "movie": keys}, tf.TensorSpec([None, 1])])
    def step(ids, stars):
        strategy.run(lambda: towers.train_step(model, ids, stars))

    movies = model.get_layer("movies").table
    probe = batches[0][0]["movie"]
    # Each worker is left without ids once.
    for batch, cut in zip(batches, [128, towers.BATCH, 0, 37], strict=True):
        own = slice(0, cut) if RANK == 0 else slice(cut, None)
        step(*tf.nest.map_structure(lambda array, own=own: array[own], batch))
        towers.train_step(alone, *batch)
        first, second = from_both(movies.lookup(probe))
        np.testing.assert_array_equal(first, second)
        assert_close(first, alone.get_layer("movies").table.lookup(probe))
    assert_same_model(model, alone, batches)

    owned = movies.export()[0].numpy()
    assert set(embertier.shard_of(owned, 2)) == {RANK}
    assert movies.stats()[0]["tiers"]["host"]["rows"] < len(owned)
    assert movies.size() == alone.get_layer("movies").table.size()
    assert movies.step() == len(batches)
    towers.close_tables(model)


@not_with_xla
@pytest.mark.parametrize("eager", [True, False])
def test_gradients_from_both_workers_are_summed_and_applied_once(eager, shared):
    with strategy.scope():
        layer, optimizer = PooledEmbedding(config(PLAIN_ADAGRAD)), sgd()
    keys = ids([[[0, 1, 1, 3, 3]], [[0, 1, 2, 2, 3]]][RANK])
    step = lambda: strategy.run(lambda: push(optimizer, layer, keys))  # noqa: E731
    step() if eager else tf.function(step, autograph=False)()
    layer.table.save(shared)
    expected = {0: (-1, 4), 1: (-1, 9), 2: (-1, 4), 3: (-1, 9)}
    assert snapshot_contents(shared, config(PLAIN_ADAGRAD)) == expected


@not_with_xla
def test_a_loop_in_one_function_may_change_its_batch_size():
    layer, optimizer = layer_and_optimizer(strategy)

    @tf.function
    def steps():
        for size in ids([3, 200, 0, 3]):
            strategy.run(push, (optimizer, layer, tf.range(size * (RANK + 1))))

    steps()
    assert_close(layer.table.lookup([0, 3, 199, 399, 400])[:, 0], [-6, -4, -2, -1, 0])


@not_with_xla
def test_an_external_optimizer_runs_at_the_owners():
    def train(run, keys):
        plain = keras.optimizers.RMSprop(0.1)
        layer = Embedding(config(optimizer_config(plain), initializer=RANDOM))
        optimizer = Optimizer(plain)
        for _ in range(2):
            run(descend, (optimizer, layer.trainable_variables, lambda: layer(keys) ** 2))
        return layer.table.lookup(np.arange(12))

    expected = train(lambda step, arguments: step(*arguments), ids([*range(8), *range(4, 12)]))
    with strategy.scope():
        assert_close(train(strategy.run, tf.range(8) + 4 * RANK), expected)


@not_with_xla
def test_a_collection_trains_to_the_bits_of_separate_layers_and_saves_both_shards(shared):
    def run(step):
        strategy.run(step, mixed_batch(RANK))
        strategy.run(step, mixed_batch(2, size=6 * RANK))  # One worker has no ids.

    layer = assert_trains_as_separate_layers(strategy, run)
    tf.train.Checkpoint(layer=layer).write(str(shared / str(RANK) / "ckpt"))
    layer.prefetch(mixed_batch(RANK)[0])
    layer.collection.flush()  # Waits for the chief's files.
    alone = together()
    tf.train.Checkpoint(layer=alone).read(str(shared / "0" / "ckpt"))
    assert alone.collection.size() == layer.collection.size() > 0
    tf.nest.map_structure(assert_close, layer(*mixed_batch(RANK)), alone(*mixed_batch(RANK)))


@only_tf_keras
def test_fit_trains_a_collection():
    assert_fit_trains_each_table(strategy)


@pytest.mark.parametrize("tables", [1, 12])
def test_a_step_takes_five_collectives_whatever_the_number_of_tables(tables):
    with strategy.scope():
        layer, optimizer = EmbeddingCollection(many_tables(tables), combiner="sum"), sgd()
        optimizer.build(layer.trainable_variables)
    last = layer.collection[f"t{tables - 1}"]
    before = last.lookup(np.arange(3))

    def step():
        strategy.run(push_all, (optimizer, layer, ids([[RANK, 2]])))

    counts = op_counts(step)
    # The other is TensorFlow's, for the dense gradients.
    collectives = {name: count for name, count in counts.items() if "Collective" in name}
    assert collectives.pop("CollectiveAllToAllV2") == 5
    assert sum(collectives.values()) <= 1
    tf.function(step, autograph=False)()
    assert_close((before - last.lookup(np.arange(3)))[:, 0], [1, 1, 2])


@not_with_xla
def test_workers_that_ask_for_different_features_are_told():
    with strategy.scope():
        layer = EmbeddingCollection(many_tables(4))
    with pytest.raises(tf.errors.InvalidArgumentError, match="ids of other tables"):
        layer({["t0", "t3"][RANK]: ids([1])})


@not_with_xla
def test_saves_hold_both_shards_and_load_anywhere(shared):
    with strategy.scope():
        model, table = lookup_model()
    table.upsert(KEYS[RANK::2], ROWS[RANK::2])
    save_every_way(model, shared / str(RANK))
    table.flush()  # Waits for the chief's files.
    assert_saves_load_anywhere(shared / "0", strategy)
    assert (table.erase_older_than(1), table.size()) == (len(KEYS), 0)


@not_with_xla
def test_assigning_an_anchor_copies_the_rows():
    assert_assigning_copies_the_rows(strategy)


@not_with_xla
def test_each_save_is_a_run_of_its_own(shared, monkeypatch):
    assert_each_save_is_a_run_of_its_own(strategy, shared, monkeypatch)


@not_with_xla
def test_a_killed_jobs_share_does_not_complete_a_save(shared, monkeypatch):
    with strategy.scope():
        table = Table(config())
    if RANK == 0:
        embertier.Table(config(shard={"rank": 1, "count": 2})).save(shared)
    else:  # It would otherwise replace that share at once.
        monkeypatch.setattr(_ops.ops, "embertier_save", lambda *_: tf.constant(0))
    table.save(shared)
    assert not (shared / "manifest.json").exists()


@not_with_xla
def test_a_table_that_is_not_sharded_is_refused():
    outside = Embedding(config())
    with strategy.scope():
        with pytest.raises(ValueError, match="pass its config"):
            Embedding(embertier.Table(config()))
        optimizer = sgd()
        with pytest.raises(ValueError, match="(?i)strategy.scope"):
            strategy.run(push, (optimizer, outside, ids([1])))


@not_with_xla
@only_keras_3
def test_the_example_learns(shared):
    assert_example_learns(keras_multi_worker, strategy, shared, steps=8)


@only_tf_keras
def test_fit_agrees_with_one_process(shared, tmp_path):
    batches = rating_batches(4)
    alone = towers.make_model(tmp_path, adam())
    for batch in batches:
        towers.train_step(alone, *batch)
    with strategy.scope():
        model = towers.make_model(shared, adam())
    data = towers.batches(tf.nest.map_structure(lambda *parts: np.concatenate(parts), *batches))
    model.fit(data, steps_per_epoch=len(batches), verbose=0)
    assert_same_model(model, alone, batches)
    towers.close_tables(model)
