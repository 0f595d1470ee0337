"""The two-tower model on tiered tables against the same model on keras.layers.Embedding."""

import keras_two_tower as towers
import numpy as np
import pytest
import tensorflow as tf
from keras_support import XLA, assert_same_model, keras, only_keras_3, rating_batches

import embertier.keras

# XLA compiles again for each new count of unique ids.
STEPS = 4 if XLA else 8
OPTIMIZERS = {
    "sgd": lambda: keras.optimizers.SGD(0.05),
    "adagrad": lambda: keras.optimizers.Adagrad(0.05),
}


def dense_twin(model, optimizer, batches):
    """Its layers hold just the batches' ids, and start from the tables' initial rows."""

    class Twin(keras.layers.Embedding):
        def __init__(self, name, keys):
            rows = keras.initializers.Constant(model.get_layer(name).table.lookup(keys).numpy())
            super().__init__(len(keys), towers.DIM, embeddings_initializer=rows, name=name)
            self.keys = keys

        def call(self, inputs):
            return super().call(tf.searchsorted(self.keys, inputs))

    keys = [np.unique([each[name] for each, _ in batches]) for name in ("user", "movie")]
    twin = towers.two_towers(Twin("users", keys[0]), Twin("movies", keys[1]))
    for batch, stars in batches:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((twin(batch) - stars) ** 2)
        # Dense, so that the gradients of a repeated id are summed before Adagrad squares them.
        grads = map(tf.convert_to_tensor, tape.gradient(loss, twin.trainable_variables))
        optimizer.apply_gradients(zip(grads, twin.trainable_variables, strict=True))
    return twin


def fit(model, batches):
    ids = {name: np.concatenate([each[name] for each, _ in batches]) for name in batches[0][0]}
    stars = np.concatenate([stars for _, stars in batches])
    model.fit(ids, stars, batch_size=towers.BATCH, shuffle=False, verbose=0)


def eager_loop(model, batches):
    for batch in batches:
        towers.train_step(model, *batch)


def function_loop(model, batches):
    step = tf.function(lambda ids, stars: towers.train_step(model, ids, stars))
    for batch in batches:
        step(*batch)


@pytest.fixture(scope="module")
def batches():
    batches = rating_batches(STEPS)
    assert len({len(np.unique(ids["movie"])) for ids, _ in batches}) > 2
    return batches


@pytest.fixture(scope="module", params=OPTIMIZERS)
def reference(request, batches, tmp_path_factory):
    make = OPTIMIZERS[request.param]
    untrained = towers.make_model(tmp_path_factory.mktemp("untrained"), make())
    return make, dense_twin(untrained, make(), batches)


@pytest.mark.parametrize("train", [fit, eager_loop, function_loop])
def test_training_agrees_with_a_dense_embedding(train, reference, batches, tmp_path):
    make_optimizer, twin = reference
    model = towers.make_model(tmp_path, make_optimizer())
    train(model, batches)
    assert_same_model(model, twin, batches)
    for name in ("users", "movies"):
        table = model.get_layer(name).table
        assert table.step() == STEPS
        assert table.stats()[0]["tiers"]["host"]["rows"] < table.size()
    towers.close_tables(model)


@only_keras_3
def test_jit_compile_falls_back_with_a_warning(batches, tmp_path):
    model = towers.make_model(tmp_path)
    with pytest.warns(UserWarning, match="jit_compile=False"):
        model.compile(model.optimizer, loss="mse", jit_compile=True)
    fit(model, batches[:1])
    assert model.get_layer("users").table.step() == 1


def test_a_function_compiled_whole_says_what_to_do():
    layer = embertier.keras.Embedding({"dim": 2, "host": {"rows": 64}})
    with pytest.raises(ValueError, match="set jit_compile=False"):
        tf.function(layer, jit_compile=True)(tf.constant([1]))
