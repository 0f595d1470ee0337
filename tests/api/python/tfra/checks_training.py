"""Whole models on our tables and on TFRA's cuckoo table, in each way that TFRA can be used."""

import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.training import saver as patched  # By TFRA, to write its files.
from tfra_support import (
    LAYOUTS,
    OPTIMIZERS,
    bits,
    by_key,
    contents,
    de,
    forget_variables,
    movielens,
    random_batches,
    ratings_model,
    tiers,
)

from embertier.tfra import TableCreator

v1 = tf.compat.v1


@pytest.fixture
def config(tmp_path):
    with tiers("host_ssd", tmp_path / "tiers") as opened:
        yield opened


def assert_same_on_both(config, run):
    """`run` gets a creator."""
    results = []
    for creator in (de.CuckooHashTableCreator(), TableCreator(config)):
        forget_variables()
        results.append(run(creator))
    assert results[1] == results[0]
    assert results[0]


@functools.cache
def on_the_cuckoo_table(optimizer):
    model = ratings_model(None, optimizer)
    return model.train(movielens()), model.state()


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_an_epoch_of_movielens_gives_the_same_bits_across_a_checkpoint(optimizer, layout, tmp_path):
    batches = movielens()
    half = len(batches) // 2
    with tiers(layout, tmp_path / "before", cached=512) as config:
        model = ratings_model(TableCreator(config), optimizer)
        losses = model.train(batches[:half])
        path = tf.train.Checkpoint(model=model).write(str(tmp_path / "checkpoint"))
    with tiers(layout, tmp_path / "after", cached=512) as config:
        model = ratings_model(creator := TableCreator(config), optimizer)
        tf.train.Checkpoint(model=model).read(path)
        losses += model.train(batches[half:])
        assert (losses, model.state()) == on_the_cuckoo_table(optimizer)
        assert creator.stats()[0]["tiers"][layout.split("_")[-1]]["hits"] > 10_000
    assert np.mean(losses[-20:]) < 1.2 < np.mean(losses[:5])


@pytest.mark.parametrize(
    "options",
    [{"bp_v2": True}, {"with_unique": False}, {"devices": ["/CPU:0"] * 3}],
    ids=["bp_v2", "repeats", "shards"],
)
def test_the_layers_options(options, config):
    def run(creator):
        model = ratings_model(creator, **options)
        return model.train(random_batches(5)), model.state()

    assert_same_on_both(config, run)


def test_eager_steps_with_a_keras_optimizer_that_is_not_legacy(config):
    def run(creator):
        model = ratings_model(creator, tf.keras.optimizers.RMSprop(jit_compile=False))
        return [bits(model.learn_eagerly(*batch)) for batch in random_batches(3)], model.state()

    assert_same_on_both(config, run)


def test_fit_with_the_pooling_layers(config):
    def run(creator):
        options = {"kv_creator": creator, "initializer": tf.keras.initializers.Constant(0.1)}
        ids = tf.keras.Input((2,), dtype=tf.int64)
        squashed = de.keras.layers.SquashedEmbedding(3, name="squashed", **options)
        fields = de.keras.layers.FieldWiseEmbedding(2, 2, lambda x: x % 2, name="fields", **options)
        total = tf.reduce_sum(squashed(ids), 1) + tf.reduce_sum(fields(ids), (1, 2))
        model = tf.keras.Model(ids, total)
        model.compile(de.DynamicEmbeddingOptimizer(OPTIMIZERS["adagrad"]()), "mse")
        users, movies, ratings = random_batches(1)[0]
        model.fit(np.stack([users, movies], 1), ratings, 64, shuffle=False, verbose=0)
        return [contents(layer.params) for layer in (squashed, fields)]

    assert_same_on_both(config, run)


@pytest.mark.parametrize("policy", [de.FrequencyRestrictPolicy, de.TimestampRestrictPolicy])
def test_a_restrict_policy_removes_rows_and_slots(policy, config):
    def run(creator):
        model = ratings_model(creator, restrict_policy=policy)
        model.train(random_batches(3))
        for layer in (model.user, model.movie):
            layer.params.restrict(100)
        assert model.user.params.size() == 100
        state = model.state()
        # Which rows are the oldest depends on the clock.
        return state if policy is de.FrequencyRestrictPolicy else [*map(len, state.values())]

    assert_same_on_both(config, run)


def test_concurrent_accums_all_apply(config):
    variable = de.Variable(name="sums", kv_creator=TableCreator(config))
    (table,), keys, ones = variable.tables, np.arange(500), tf.ones((500, 1))
    table.insert(keys, ones)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: table.accum(keys, ones, [True] * 500), range(99)))
    assert (table.lookup(keys).numpy() == 100).all()


def in_a_session(creator, steps, restore=None, save=None):
    """A TensorFlow 1 program with sparse lookups. Gives its rows and slots."""
    with tf.Graph().as_default():
        variable = de.get_variable(
            "items", dim=4, initializer=0.5, devices=["/CPU:0"] * 2, kv_creator=creator
        )
        ids = v1.placeholder(tf.int64, [8, 4])
        bags = tf.sparse.from_dense(ids)
        summed = de.embedding_lookup_sparse(variable, bags, None, name="sum", combiner="sum")
        mean = de.safe_embedding_lookup_sparse(variable, bags, name="mean", default_id=0)
        optimizer = de.DynamicEmbeddingOptimizer(v1.train.AdamOptimizer(0.1))
        loss = tf.reduce_sum(tf.square(summed))
        train = optimizer.minimize(loss)
        exports = [each.export() for each in (variable, *variable.get_slot_variables(optimizer))]
        saver = patched.Saver()
        with v1.Session() as session:
            session.run(v1.global_variables_initializer())
            if restore:
                saver.restore(session, str(restore))
            for step in steps:
                batch = {ids: np.random.default_rng(step).integers(1, 200, (8, 4))}
                session.run(train, batch)
            if save:
                saver.save(session, str(save))
            return bits(session.run(mean, batch)), [by_key(*each) for each in session.run(exports)]


@pytest.mark.parametrize("saver", [None, de.FileSystemSaver], ids=["inside", "files"])
def test_graph_mode_and_its_saver_go_to_and_from_the_cuckoo_table(saver, config, tmp_path):
    theirs = de.CuckooHashTableCreator(saver=saver and saver())
    ours = TableCreator(config, saver and saver())
    one, two = tmp_path / "one" / "model", tmp_path / "two" / "model"
    in_a_session(theirs, range(5), save=one)
    middle = in_a_session(ours, range(5, 10), restore=one, save=two)
    assert middle == in_a_session(theirs, range(10))
    assert len(middle[1]) == 3
    assert in_a_session(theirs, range(10, 15), restore=two) == in_a_session(ours, range(15))


def test_a_file_system_saver_goes_to_and_from_the_cuckoo_table_and_reshards(config, tmp_path):
    theirs = functools.partial(de.CuckooHashTableCreator, None)
    ours = functools.partial(TableCreator, config)
    path = state = None
    for turn, (make, shards) in enumerate(
        [(theirs, 2), (ours, 3), (ours, 3), (ours, 1), (theirs, 2)]
    ):
        model = ratings_model(make(de.FileSystemSaver()), devices=["/CPU:0"] * shards)
        model.make_variables()
        if path is not None:
            de.train.DECheckpoint(model=model).read(path).expect_partial()
            assert model.state() == state
        model.learn_eagerly(*random_batches(5)[turn])
        path = de.train.DECheckpoint(model=model).write(str(tmp_path / str(turn) / "model"))
        state = model.state()
        TableCreator(config).close(commit=False)
