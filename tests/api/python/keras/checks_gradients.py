"""What people do to gradients on their way to the optimizer, and whether a table's takes it."""

import numpy as np
import pytest
import tensorflow as tf
from keras_support import LEGACY, descend, keras
from side_by_side import (
    IDS,
    REFUSED,
    REPEATED,
    SAME,
    Operations,
    apply,
    assert_outcome,
    gradients,
    loss,
    rows_of,
)

OPERATIONS = Operations()
expect = OPERATIONS.expect


def expect_eagerly_and_traced(outcome, name, step):
    """`step` takes a model, and gives what to compare, or nothing for the model."""

    def operation(side, wrap):
        model = side.model()
        model.optimizer.build(model.trainable_variables)
        result = wrap(lambda: step(model))()
        return model if result is None else result

    expect(outcome, f"{name}_eagerly")(lambda side: operation(side, lambda run: run))
    expect(outcome, f"{name}_traced")(
        lambda side: operation(side, lambda run: tf.function(run, autograph=False))
    )


def transforming(transform, ids=REPEATED):
    def step(model):
        apply(model, transform(gradients(model, ids)))

    return step


def each(transform):
    return transforming(lambda grads: [transform(gradient) for gradient in grads])


def cleaning(clean):
    """One of a repeated id's gradients is NaN, and another id's is infinite."""

    def step(model):
        layer = rows_of(model)
        with tf.GradientTape() as tape:
            rows = layer(REPEATED) * np.float32([[np.nan, 1], [2, 3], [4, np.inf], [5, 6], [7, 8]])
        variable = layer.trainable_variables[0]
        model.optimizer.apply_gradients([(clean(tape.gradient(rows, variable)), variable)])

    return step


def accumulated_by_sum(model):
    both = zip(gradients(model, REPEATED), gradients(model, IDS), strict=True)
    apply(model, [tf.add_n(list(parts)) / 2 for parts in both])


def logged(model):
    gradient = gradients(model, REPEATED)[0]
    tests = [tf.reduce_any(tf.math.is_nan(gradient)), tf.reduce_all(tf.math.is_finite(gradient))]
    sizes = [tf.norm(gradient), tf.reduce_max(tf.abs(gradient)), tf.reduce_sum(tf.square(gradient))]
    return tf.concat([tf.cast(tests, tf.float32), sizes], 0)


def penalised(model):
    variables = model.trainable_variables
    descend(model.optimizer, variables, lambda: loss(model) + sum(map(tf.nn.l2_loss, variables)))


def recomputed(model):
    """The layer is used twice inside the block, and once outside it."""
    block = tf.recompute_grad(lambda scale: scale * (loss(model) + loss(model, REPEATED)))
    descend(
        model.optimizer, model.trainable_variables, lambda: block(tf.constant(0.5)) + loss(model)
    )


def through_a_function(model):
    traced = tf.function(lambda: loss(model), autograph=False)
    descend(model.optimizer, model.trainable_variables, traced)


def clipped_then_cleaned(gradient):
    gradient = tf.clip_by_value(gradient, -5, 5)
    return tf.where(tf.math.is_nan(gradient), 0.0, gradient)


for _outcome, _name, _step in [
    (
        SAME,
        "clip_by_global_norm",
        transforming(lambda grads: tf.clip_by_global_norm(grads, 0.1)[0]),
    ),
    (SAME, "clip_by_norm", each(lambda g: tf.clip_by_norm(g, 0.1))),
    (SAME, "normalised", each(lambda g: tf.divide(g, tf.norm(g) + 1e-8))),
    (SAME, "signs", each(tf.sign)),
    (SAME, "checked", each(lambda g: tf.debugging.check_numerics(g, "a gradient"))),
    (SAME, "cleaned", cleaning(lambda g: tf.where(tf.math.is_finite(g), g, tf.zeros_like(g)))),
    (SAME, "clipped_then_cleaned", cleaning(clipped_then_cleaned)),
    (SAME, "accumulated_by_sum", accumulated_by_sum),
    (SAME, "logged", logged),
    (SAME, "recomputed", recomputed),
    (SAME, "through_a_function", through_a_function),
    (REFUSED, "filled", each(lambda g: tf.where(tf.math.is_finite(g), 1.0, g))),
    (REFUSED, "noise", each(lambda g: tf.add(g, tf.random.normal([], seed=1)))),
    (REFUSED, "centred", each(lambda g: tf.subtract(g, tf.reduce_mean(g)))),
    (REFUSED, "made_dense", each(tf.convert_to_tensor)),
    (REFUSED, "penalised", penalised),
]:
    expect_eagerly_and_traced(_outcome, _name, _step)

if not LEGACY:
    _step = cleaning(lambda g: keras.ops.nan_to_num(g, posinf=9.0))
    expect_eagerly_and_traced(SAME, "nan_to_num", _step)


@expect(REFUSED)
def accumulated_in_variables(side):
    model = side.model()
    sums = [tf.Variable(tf.zeros(variable.shape)) for variable in model.trainable_variables]
    for total, gradient in zip(sums, gradients(model), strict=True):
        total.assign_add(gradient)
    return apply(model, sums)


@expect(SAME, when=not LEGACY)
def remat_scope(side):
    with keras.RematScope("full"):
        layer = side.layer()
    layer(tf.constant(IDS))
    optimizer = side.wrap(keras.optimizers.SGD(0.1))
    descend(optimizer, layer.trainable_variables, lambda: layer(tf.constant(REPEATED)) ** 2)
    return layer(IDS)


@pytest.mark.parametrize(("operation", "expected"), OPERATIONS)
def test_a_gradient_does_as_a_dense_embeddings_does_or_says_so(operation, expected, tmp_path):
    assert_outcome(operation, expected, tmp_path)


@pytest.mark.parametrize(
    ("operation", "expected"),
    OPERATIONS
    if __import__("os").environ.get("ALLOPS")
    else OPERATIONS.named("clip_by_global_norm_traced", "recomputed_eagerly", "penalised_eagerly"),
)
def test_so_does_that_of_a_table_of_a_collection(operation, expected, tmp_path):
    assert_outcome(operation, expected, tmp_path, "collection")
