"""The optimizer wrapper, in one process."""

import numpy as np
import pytest
import tensorflow as tf
from keras_support import (
    LEGACY,
    PLAIN_ADAGRAD,
    RANDOM,
    assert_close,
    config,
    contents,
    descend,
    ids,
    keras,
    model_of,
    only_keras_3,
    push,
    sgd,
)

import embertier
from embertier.keras import Embedding, Optimizer, PooledEmbedding, optimizer_config

optimizers = keras.optimizers
LossScaler = keras.mixed_precision.LossScaleOptimizer


def falling():
    return optimizers.schedules.ExponentialDecay(0.1, decay_steps=1, decay_rate=0.7)


RULES = {
    "sgd": ("sgd", lambda: optimizers.SGD(falling())),
    "adagrad": ("adagrad", lambda: optimizers.Adagrad(falling(), epsilon=0.01)),
    "adam": ("adam", lambda: optimizers.Adam(falling(), beta_1=0.8, beta_2=0.9, epsilon=0.01)),
    "ftrl": ("ftrl", lambda: optimizers.Ftrl(0.1, -0.5, 0.2, 0.01, 0.1, beta=0.1)),
    "clipnorm": ("sgd", lambda: optimizers.SGD(0.1, clipnorm=0.5)),
    "clipvalue": ("sgd", lambda: optimizers.SGD(0.1, clipvalue=0.5)),
    "global_clipnorm": ("sgd", lambda: optimizers.SGD(0.1, global_clipnorm=0.5)),
    "nesterov": ("external", lambda: optimizers.SGD(falling(), momentum=0.9, nesterov=True)),
    "decay_alone": ("external", lambda: optimizers.SGD(0.1, weight_decay=0.1)),
    "rmsprop": ("external", lambda: optimizers.RMSprop(0.1, momentum=0.5, centered=True)),
    "adamw": ("external", lambda: optimizers.AdamW(falling(), weight_decay=0.1, amsgrad=True)),
    "adadelta": ("external", lambda: optimizers.Adadelta(1.0)),
    "adamax": ("external", lambda: optimizers.Adamax(0.1)),
    "lion": ("external", lambda: optimizers.Lion(0.1)),
    "shrinking_ftrl": ("external", lambda: optimizers.Ftrl(0.1, learning_rate_power=-0.3)),
}
if not LEGACY:
    RULES["nadam"] = ("external", lambda: optimizers.Nadam(0.1))
    RULES["accumulated_adam"] = (
        "adam",
        lambda: optimizers.Adam(falling(), gradient_accumulation_steps=2, clipnorm=0.5),
    )


@pytest.mark.parametrize("rule", RULES)
def test_rows_follow_the_keras_optimizer(rule, tmp_path):
    kind, make = RULES[rule]
    section = optimizer_config(make())
    assert section["kind"] == kind
    tiers = {"host": {"rows": 64}, "ssd": {"path": tmp_path}}
    layer = Embedding(config(section, dim=3, initializer=RANDOM, **tiers))
    # Every row is in every batch, some twice, since a dense optimizer moves the others too.
    keys = np.arange(130) % 100
    matrix = tf.Variable(layer.table.lookup(np.arange(100)))
    scales = [tf.Variable(1.0), tf.Variable(1.0)]
    wrapper, plain = Optimizer(make()), make()
    variables = [scales[0], *layer.trainable_variables]
    loss = lambda rows, scale: tf.reduce_mean((rows * scale - 1) ** 2) * 20  # noqa: E731

    def step():
        descend(wrapper, variables, lambda: loss(layer(keys), scales[0]))

    for run in [step] * 2 + [tf.function(step, autograph=False)] * 2:
        run()
        descend(plain, [scales[1], matrix], lambda: loss(tf.one_hot(keys, 100) @ matrix, scales[1]))
    assert_close(layer.table.lookup(np.arange(100)), matrix)
    assert_close(*scales)
    assert layer.table.step() == int(wrapper.iterations.numpy()) == int(plain.iterations.numpy())


def test_the_rate_can_be_set_or_be_the_tables_own():
    layer, optimizer = Embedding(config()), sgd(1.0)
    step = tf.function(lambda: push(optimizer, layer, ids([1])))
    step()
    optimizer.learning_rate = 0.25
    step()
    own = Optimizer("adam", table_learning_rate=falling())
    for _ in range(2):
        push(own, layer, ids([2]))
    assert_close(layer.table.lookup([1, 2])[:, 0], [-1.25, -0.17])


def test_layers_on_one_table_make_one_update():
    table = embertier.Table(config(PLAIN_ADAGRAD))
    first, second = Embedding(table), PooledEmbedding(table)
    variables = first.trainable_variables + second.trainable_variables
    descend(
        sgd(), variables, lambda: first(ids([5])) + first(ids([5])) * 2 + second(ids([[5]])) * 4
    )
    assert (contents(table), table.step) == ({5: (-1, 49)}, 1)


def test_a_gradient_that_is_not_applied_changes_nothing():
    layer = Embedding(config())
    with tf.GradientTape() as tape:
        rows = layer(ids([1]))
    tape.gradient(rows, layer.trainable_variables)
    push(sgd(), layer, ids([2]))
    assert layer.table.export()[0].numpy().tolist() == [2]


@only_keras_3
def test_accumulated_gradients_are_averaged_and_applied_once():
    table = embertier.Table(config(PLAIN_ADAGRAD))
    layer, optimizer = Embedding(table), sgd(gradient_accumulation_steps=2)
    push(optimizer, layer, ids([5]), 2 * 3.0)
    assert contents(table) == {}
    push(optimizer, layer, ids([5]), 2 * 4.0)
    assert (contents(table), table.step) == ({5: (-1, 49)}, 1)


@pytest.mark.parametrize("scaler_inside", [False, True])
def test_a_scaled_loss_is_unscaled_and_an_overflow_changes_nothing(scaler_inside):
    layer, plain = Embedding(config()), optimizers.SGD(1.0)
    optimizer = Optimizer(LossScaler(plain)) if scaler_inside else LossScaler(Optimizer(plain))

    @tf.function
    def step(gradient):
        variables = layer.trainable_variables
        if not LEGACY:
            scaled = lambda: optimizer.scale_loss(layer(ids([9])) * gradient)  # noqa: E731
            descend(optimizer, variables, scaled)
        else:
            optimizer.minimize(lambda: layer(ids([9])) * gradient, variables)

    step(tf.constant(1e35))
    assert (layer.table.size(), layer.table.step()) == (0, 0)
    step(tf.constant(3.0))
    assert layer.table.lookup([9]).numpy().tolist() == [[-3, -3]]


@only_keras_3
def test_a_fixed_loss_scale_is_undone():
    layer, optimizer = Embedding(config()), sgd(loss_scale_factor=128.0)
    descend(optimizer, layer.trainable_variables, lambda: optimizer.scale_loss(layer(ids([9]))))
    assert layer.table.lookup([9]).numpy().tolist() == [[-1, -1]]


def test_fit_under_mixed_float16_uses_unscaled_gradients():
    keras.mixed_precision.set_global_policy("mixed_float16")
    try:
        layer = Embedding(config())
        model = model_of(layer)
        model.compile(sgd(), loss="mse")
    finally:
        keras.mixed_precision.set_global_policy("float32")
    assert isinstance(model.optimizer, LossScaler)
    model.fit(np.int64([9]), np.float32([[0.5, 0.25]]), verbose=0)
    assert layer.table.lookup([9]).numpy().tolist() == [[0.5, 0.25]]


def test_training_without_the_wrapper_is_an_error():
    layer = Embedding(config())
    model = model_of(layer, keras.layers.Dense(1))
    model.compile("adagrad", loss="mse")
    with pytest.raises(TypeError, match="embertier.keras.Optimizer"):
        model.fit(np.int64([1]), np.float32([1]), verbose=0)
    with pytest.raises(TypeError, match="embertier.keras.Optimizer"):
        push(optimizers.SGD(), layer, ids([1]))
    with pytest.raises(TypeError, match="embertier.keras.Optimizer"):
        tf.function(push)(optimizers.SGD(), layer, ids([-1]))

    layer.trainable = False
    model.compile("sgd", loss="mse")
    model.fit(np.int64([1]), np.float32([1]), verbose=0)
    assert layer.table.size() == 0


def test_a_table_that_the_optimizer_cannot_train_is_refused():
    with pytest.raises(ValueError, match="has no .optimizer."):
        push(sgd(), Embedding(config({"kind": "none"})), ids([1]))
    for_rmsprop = Embedding(config(optimizer_config("rmsprop")))
    with pytest.raises(ValueError, match="Adam needs"):
        push(Optimizer("adam"), for_rmsprop, ids([1]))
    with pytest.raises(ValueError, match="not element-wise"):
        optimizer_config(optimizers.Adafactor())
    if hasattr(optimizers, "ScheduleFreeAdamW"):
        with pytest.raises(ValueError, match="starts its state from the weights"):
            optimizer_config(optimizers.ScheduleFreeAdamW())
    with pytest.raises(TypeError, match="made dense"):
        sgd().apply_gradients([(tf.zeros([0, 2]), Embedding(config()).trainable_variables[0])])
