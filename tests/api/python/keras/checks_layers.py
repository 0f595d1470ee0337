"""The layers and the table's ops, in one process."""

import gc
import warnings

import numpy as np
import pytest
import tensorflow as tf
from keras_support import RANDOM, assert_close, config, descend, ids, keras, push, sgd

import embertier
from embertier.keras import Embedding, PooledEmbedding, Table, _anchor

BAGS = [[3, 1, 3], [], [7], [0, 2]]
WEIGHTS = [[0.5, 2.0, 1.0], [], [3.0], [1.0, -0.25]]


def unordered(ragged):
    sparse = ragged.to_sparse()
    return tf.SparseTensor(sparse.indices[::-1], sparse.values[::-1], sparse.dense_shape)


FORMS = {
    "ragged": lambda ragged: ragged,
    "sparse": unordered,
    "padded": lambda ragged: ragged.to_tensor(default_value=-1),
}


def pooled_by_hand(matrix, weights, combiner):
    rows = []
    for bag, scales in zip(BAGS, weights, strict=True):
        row = tf.reduce_sum(tf.gather(matrix, ids(bag)) * scales[:, None], 0)
        divisors = {"sum": 1.0, "mean": tf.reduce_sum(scales), "sqrtn": tf.norm(scales)}
        rows.append(row / divisors[combiner] if bag else row)
    return tf.stack(rows)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("combiner", ["sum", "mean", "sqrtn"])
def test_pooling_and_its_gradients_match_the_formula(combiner, form, weighted):
    padding = -1 if form == "padded" else None
    layer = PooledEmbedding(config(initializer=RANDOM), combiner, padding_idx=padding)
    matrix = tf.Variable(layer.table.lookup(np.arange(8)))
    weights = tf.ragged.constant(WEIGHTS)
    flat = weights.values if weighted else tf.ones_like(weights.values)
    upstream = np.arange(8, dtype=np.float32).reshape(4, 2) / 4
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(flat)
        given = {"weights": FORMS[form](weights.with_values(flat))} if weighted else {}
        pooled = layer(FORMS[form](tf.ragged.constant(BAGS, tf.int64)), **given)
        expected = pooled_by_hand(matrix, tf.split(flat, [len(bag) for bag in BAGS]), combiner)
        loss, expected_loss = pooled * upstream, expected * upstream
    assert_close(pooled, expected)
    if weighted:
        assert_close(
            tf.convert_to_tensor(tape.gradient(loss, flat)), tape.gradient(expected_loss, flat)
        )
    anchors = layer.trainable_variables
    sgd().apply_gradients(zip(tape.gradient(loss, anchors), anchors, strict=True))
    step = tf.convert_to_tensor(tape.gradient(expected_loss, matrix))
    assert_close(layer.table.lookup(np.arange(8)), matrix - step)
    assert layer.table.size() == 5


def test_a_bag_whose_weights_cancel_is_zeros_with_finite_gradients():
    layer = PooledEmbedding(config(initializer=RANDOM), "mean")
    weights = tf.constant([[1.0, -1.0]])
    with tf.GradientTape() as tape:
        tape.watch(weights)
        pooled = layer(ids([[1, 2]]), weights=weights)
    assert not pooled.numpy().any()
    assert np.isfinite(tape.gradient(pooled, weights)).all()


def test_the_last_axis_is_pooled_at_any_rank():
    layer = PooledEmbedding(config(initializer=RANDOM))
    keys = np.arange(1, 13).reshape(2, 3, 2)
    expected = layer.table.lookup(keys).numpy().sum(axis=2)
    assert_close(layer(keys), expected)
    assert_close(layer(tf.sparse.from_dense(keys)), expected)
    assert_close(layer(tf.ragged.constant(keys.tolist())).to_tensor(), expected)


def test_rows_keep_the_structure_of_the_ids():
    layer = Embedding(config(initializer=RANDOM))
    ragged = tf.ragged.constant(BAGS, tf.int64)
    rows = layer(ragged)
    assert rows.row_lengths().numpy().tolist() == [3, 0, 1, 2]
    assert_close(rows.values, layer.table.lookup(ragged.values))
    assert_close(layer(ragged.to_sparse()), rows.to_tensor())


def test_models_take_ragged_and_sparse_inputs():
    pooled = PooledEmbedding(config(initializer=RANDOM), "mean")
    ragged = tf.ragged.constant(BAGS, tf.int64)
    for form, keys in (("ragged", ragged), ("sparse", ragged.to_sparse())):
        inputs = keras.Input((None,), dtype="int64", **{form: True})
        assert_close(tf.function(keras.Model(inputs, pooled(inputs)))(keys), pooled(ragged))


def test_mask_zero_reaches_the_next_layer():
    layer = Embedding(config(initializer=RANDOM), mask_zero=True)
    inputs = keras.Input((None,), dtype="int64")
    model = keras.Model(inputs, keras.layers.GlobalAveragePooling1D()(layer(inputs)))
    assert_close(model(ids([[5, 0, 0]])), layer.table.lookup([5]))


def test_every_key_is_legal():
    keys = np.array([0, -1, -2, -3, -4, 2**32, -(2**63), 2**63 - 1])
    layer = Embedding(config())
    tf.function(push)(sgd(), layer, ids(keys), np.arange(8, dtype=np.float32)[:, None])
    assert layer.table.size() == 8
    assert_close(layer(keys)[:, 0], -np.arange(8))
    assert_close(layer(keys.view(np.uint64))[:, 0], -np.arange(8))


def test_empty_batches_and_bags_succeed():
    layer = PooledEmbedding(config(initializer=RANDOM), "mean")
    empty_bags = tf.ragged.constant([[], []], tf.int64)
    assert layer(empty_bags).numpy().tolist() == [[0, 0], [0, 0]]
    push(sgd(), layer, empty_bags)
    push(sgd(), Embedding(layer.table), ids([]))
    assert (layer.table.size(), layer.table.step()) == (0, 2)


def test_strided_arrays_are_read_as_their_copies():
    table = Table(config())
    keys, rows = np.arange(6)[::2], np.arange(6, dtype=np.float32).reshape(2, 3).T
    table.upsert(keys, rows)
    assert_close(Embedding(table)(keys[::-1]), rows[::-1])


def test_bad_arguments_name_the_cause():
    layer = PooledEmbedding(config())
    with pytest.raises(TypeError, match="ids must be integers"):
        layer(tf.constant([[1.0]]))
    with pytest.raises(ValueError, match="an axis to pool"):
        layer(ids([1]))
    with pytest.raises(ValueError, match="dense, ragged or sparse as they are"):
        layer(ids([[1]]), weights=tf.ragged.constant([[1.0]]))
    with pytest.raises(tf.errors.InvalidArgumentError, match="the shape of the ids"):
        layer(tf.ragged.constant([[1], [2]]), weights=tf.ragged.constant([[1.0, 1.0], []]))
    with pytest.raises(ValueError, match="combiner must be"):
        PooledEmbedding(config(), "max")
    with pytest.raises(ValueError, match="rows have the shape"):
        layer.table.upsert([1, 2], np.zeros((1, 4)))
    with pytest.raises(ValueError, match="dim"):
        Embedding({"dimm": 2})


def test_only_a_trainable_layer_is_warned_of_a_missing_initializer():
    bare = config(initializer=None)
    for table in (bare, embertier.Table(bare)):
        with pytest.warns(UserWarning, match=r"Embertier table 'ids' has no \[initializer\]"):
            PooledEmbedding(table)
    with warnings.catch_warnings(action="error", category=UserWarning):
        Embedding(config(initializer={"kind": "zeros"}))
        Embedding(bare, trainable=False)
        Embedding({**bare, "read_only": True})
        Embedding({**bare, "optimizer": None})


def test_an_assignment_that_cannot_be_a_whole_copy_says_so(monkeypatch):
    source = Embedding(config(initializer=RANDOM))
    source.table.upsert([1, 2], np.ones((2, 2)))
    other_seed = Embedding(config(initializer=RANDOM, seed=1))
    with pytest.warns(UserWarning, match="other ids will read differently"):
        other_seed.weights[0].assign(source.weights[0])
    assert_close(other_seed.table.lookup([1, 2]), np.ones((2, 2)))

    monkeypatch.setattr(_anchor, "_MAX_COPIED_BYTES", 15)
    twin = Embedding(config(initializer=RANDOM))
    with pytest.raises(tf.errors.InvalidArgumentError, match="too large to assign"):
        tf.function(lambda: twin.weights[0].assign(source.weights[0]), autograph=False)()
    assert twin.table.size() == 0


def test_gradients_pass_through_functions_and_branches():
    layer, optimizer = Embedding(config()), sgd()
    nested = tf.function(lambda keys: tf.reduce_sum(layer(keys)))

    def loss(branch):
        total = tf.cond(branch, lambda: tf.reduce_sum(layer(ids([10]))), lambda: 0.0)
        return total + nested(ids([20])) + nested(ids([20, 30]))

    step = tf.function(lambda x: descend(optimizer, layer.trainable_variables, lambda: loss(x)))
    step(tf.constant(False))
    assert layer.table.size() == 2
    step(tf.constant(True))
    descend(optimizer, layer.trainable_variables, lambda: tf.function(loss)(tf.constant(True)))
    assert_close(layer.table.lookup([10, 20, 30])[:, 0], [-2, -6, -3])
    assert layer.table.step() == 3


def test_a_gradient_through_a_graph_loop_is_refused():
    layer, optimizer = Embedding(config()), sgd()

    def loss():
        return tf.map_fn(layer, ids([[1], [2]]), fn_output_signature=tf.float32)

    with pytest.raises(TypeError, match="before a tf.while_loop"):
        tf.function(lambda: descend(optimizer, layer.trainable_variables, loss))()


def test_the_table_ops_run_in_a_function():
    table = Table(config())

    @tf.function
    def edit():
        table.upsert([1, 2, 3, 1], [[1, 1], [2, 2], [3, 3], [4, 4]])
        table.erase([2])
        table.prefetch([1])
        return table.size(), *table.export()

    size, keys, rows = edit()
    assert size == 2
    assert dict(zip(keys.numpy(), rows.numpy()[:, 0], strict=True)) == {1: 4, 3: 3}


def test_an_open_table_is_shared_until_it_is_closed():
    with embertier.Table(config()) as table:
        layer = Embedding(table)
        table.upsert([4], np.float32([[1, 2]]))
        push(sgd(), layer, ids([4]))
        assert table.lookup([4]).tolist() == [[0, 1]]
    with pytest.raises(tf.errors.FailedPreconditionError, match="closed"):
        layer(ids([4]))


def test_a_dropped_layer_frees_its_directory_at_its_last_commit(tmp_path):
    on_ssd = config(ssd={"path": tmp_path})
    layer = Embedding(on_ssd)
    for tag in ("first", "second"):
        push(sgd(), layer, ids([1]))
        layer.table.commit(tag)
    with pytest.raises(tf.errors.NotFoundError, match='kept: ."second", "first"'):
        layer.table.rollback("third")
    layer.table.rollback("first")
    push(sgd(), layer, ids([1]))
    del layer
    gc.collect()
    assert Table(on_ssd).lookup([1]).numpy().tolist() == [[-1, -1]]
