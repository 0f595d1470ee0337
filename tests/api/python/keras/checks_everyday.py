"""What people do to a model, and whether a table gives the same result, refuses or warns."""

import copy
import pickle

import numpy as np
import pytest
import tensorflow as tf
from keras_support import LEGACY, keras
from side_by_side import (
    IDS,
    REFUSED,
    REPEATED,
    SAME,
    TARGETS,
    WARNED,
    Operations,
    apply,
    assert_outcome,
    fit,
    gradients,
    pairs,
    rows_of,
    train,
)

optimizers, callbacks = keras.optimizers, keras.callbacks
schedules = optimizers.schedules

PRETRAINED = np.arange(10, dtype=np.float32).reshape(5, 2) / 10
OPERATIONS = Operations()
expect = OPERATIONS.expect


# Optimizers and schedules. checks_optimizer.py has each rule's formula.

for _name, _make in {
    "adam": lambda: optimizers.Adam(0.1),
    "cosine_decay": lambda: optimizers.SGD(
        schedules.CosineDecay(0.01, 3, warmup_target=0.2, warmup_steps=1)
    ),
    "piecewise_decay": lambda: optimizers.RMSprop(
        schedules.PiecewiseConstantDecay([0], [0.1, 0.01])
    ),
    "global_clipnorm": lambda: optimizers.SGD(0.1, global_clipnorm=0.1),
}.items():
    expect(SAME, _name)(lambda side, make=_make: side.trained(make()))


@expect(SAME)
def learning_rate_scheduler(side):
    model = side.model(optimizers.RMSprop(0.1), eager=False)
    return fit(model, callbacks.LearningRateScheduler(lambda epoch: 0.1 * 3**-epoch))


@expect(SAME)
def reduce_lr_on_plateau(side):
    plateau = callbacks.ReduceLROnPlateau("loss", patience=1, min_delta=100)
    return fit(side.model(), plateau, epochs=3)


@expect(SAME)
def sample_weights_and_validation(side):
    return fit(side.model(), sample_weight=np.arange(5.0), validation_data=(IDS, TARGETS))


@expect(SAME)
def clipping_set_after_compile(side):
    model = side.trained()
    model.optimizer.clipvalue = 0.01
    return train(model)


@expect(WARNED)
def beta_changed_after_compile(side):
    model = side.trained(optimizers.Adam(0.1))
    model.optimizer.beta_1 = 0.5
    return train(model)


@expect(SAME)
def embeddings_excluded_from_weight_decay(side):
    adamw = optimizers.AdamW(0.1, weight_decay=0.5)
    adamw.exclude_from_weight_decay(var_names=["embeddings"])
    return side.trained(adamw)


@expect(SAME)
def recompiled_with_sgd(side):
    model = side.trained()
    model.compile(side.wrap(optimizers.SGD(0.01)), loss="mse")
    return train(model)


@expect(WARNED)
def recompiled_with_a_fresh_adam(side):
    model = side.trained(optimizers.Adam(0.1))
    model.compile(side.wrap(optimizers.Adam(0.01)), loss="mse")
    return train(model)


@expect(SAME, when=hasattr(optimizers, "MultiOptimizer"))
def an_optimizer_for_each_layer(side):
    model = side.model()
    chosen = optimizers.OptimizerMap(
        optimizers.Adam(0.1), {".*rows/.*": side.wrap(optimizers.SGD(0.3))}
    )
    model.compile(optimizers.MultiOptimizer(chosen), loss="mse")
    return train(model)


@expect(REFUSED)
def unwrapped_optimizer(side):
    model = side.model()
    model.compile("adam", loss="mse")
    return train(model)


@expect(REFUSED)
def descent_by_hand(side):
    model = side.model()
    for variable, gradient in zip(model.trainable_variables, gradients(model), strict=True):
        variable.assign_sub(tf.multiply(0.1, gradient))
    return model


# Initialising and regularising.


@expect(SAME)
def made_while_the_first_step_is_traced(side):
    class Lazy(keras.Model):
        def build(self, shape):
            self.rows = side.layer()

        def call(self, inputs):
            return self.rows(inputs)

    model = Lazy()
    model.compile(side.wrap(optimizers.SGD(0.1)), loss="mse")
    return fit(model)(IDS)


@expect(SAME)
def pretrained_rows_by_set_weights(side):
    model = side.model()
    rows_of(model).set_weights([PRETRAINED])
    return train(model)


@expect(SAME)
def pretrained_rows_by_assign(side):
    model = side.trained()
    rows_of(model).weights[0].assign(PRETRAINED)
    return train(model)


@expect(WARNED)
def initialised_again(side):
    model = side.trained()
    for variable in model.weights:
        variable.assign(tf.ones(variable.shape))
    return model


@expect(WARNED)
def decayed_by_hand(side):
    model = side.trained()
    for variable in model.weights:
        variable.assign_sub(0.1 * variable)
    return model


@expect(WARNED)
def rows_read_by_get_weights(side):
    return rows_of(side.model()).get_weights()[0]


@expect(SAME)
def activity_regularizer(side):
    return fit(side.model(activity_regularizer=keras.regularizers.L2(0.1)))


for _name, _value in {"initializer": "ones", "regularizer": "l2", "constraint": "non_neg"}.items():
    expect(REFUSED, f"embeddings_{_name}")(
        lambda side, options={f"embeddings_{_name}": _value}: side.model(**options)
    )


@expect(REFUSED, when=not LEGACY)
def regularizer_set_on_the_variable(side):
    model = side.model()
    rows_of(model).weights[0].regularizer = keras.regularizers.L2(0.1)
    return fit(model)


@expect(REFUSED, when=not LEGACY)
def constraint_set_on_the_variable(side):
    model = side.model()
    rows_of(model).weights[0].constraint = keras.constraints.NonNeg()
    return train(model)


# Freezing and casting.


@expect(SAME)
def frozen_then_fine_tuned(side):
    model = side.model()
    for trainable in (False, True):
        rows_of(model).trainable = trainable
        model.compile(side.wrap(optimizers.SGD(0.1)), loss="mse")
        train(model)
    return model


@expect(SAME)
def frozen_from_the_start(side):
    return side.trained(trainable=False)


@expect(SAME)
def float64(side):
    return side.trained(dtype="float64")


@expect(SAME)
def mixed_bfloat16(side):
    return side.trained(dtype=keras.mixed_precision.Policy("mixed_bfloat16"))


# Copying and averaging.


@expect(SAME)
def cloned(side):
    return keras.models.clone_model(side.trained())


@expect(SAME)
def deep_copied_and_trained_apart(side):
    model = side.trained()
    twin = copy.deepcopy(model)
    return tf.concat([train(model)(IDS), twin(IDS)], 0)


@expect(WARNED if LEGACY else SAME)
def layer_deep_copied(side):
    model = side.trained()
    twin = copy.deepcopy(rows_of(model))
    train(model)
    return twin(IDS)


@expect(SAME)
def pickled(side):
    return pickle.loads(pickle.dumps(side.trained()))


@expect(SAME)
def twin_assigned_variable_by_variable(side):
    twin, model = side.trained(), side.model()
    apply(model, gradients(model, REPEATED))
    tf.function(lambda: [own.assign(other) for own, other in pairs(twin, model)], autograph=False)()
    return twin


@expect(REFUSED)
def twin_given_get_weights(side):
    twin = side.model()
    twin.set_weights(side.trained().get_weights())
    return twin


@expect(SAME, when=not LEGACY)
def twin_given_the_state_tree(side):
    twin = side.model()
    twin.set_state_tree(side.trained().get_state_tree())
    return train(twin)


@expect(REFUSED, when=not LEGACY)
def state_tree_kept_and_restored(side):
    model = side.trained()
    kept = tf.nest.map_structure(tf.identity, model.get_state_tree())
    train(model).set_state_tree(kept)
    return model


@expect(WARNED)
def twin_keeps_a_moving_average(side):
    twin = side.model()
    for average, live in pairs(twin, side.trained()):
        average.assign(0.9 * average + 0.1 * live)
    return twin


@expect(WARNED)
def use_ema(side):
    return fit(side.model(optimizers.SGD(0.1, use_ema=True, ema_momentum=0.5)))


@expect(WARNED, when=LEGACY)
def exponential_moving_average(side):
    model, averages = side.model(), tf.train.ExponentialMovingAverage(0.5)
    for _ in range(2):
        averages.apply(train(model).trainable_variables)
    for variable in model.trainable_variables:
        variable.assign(averages.average(variable))
    return model


# Saving. checks_saving.py has each format.


@expect(REFUSED)
def early_stopping_restores_the_best_weights(side):
    stop = callbacks.EarlyStopping("loss", min_delta=100, restore_best_weights=True)
    return fit(side.model(), stop, epochs=3)


@expect(SAME)
def best_epoch_kept_by_model_checkpoint(side):
    path = side.path("best.weights.h5")
    keep = callbacks.ModelCheckpoint(path, "loss", 0, True, save_weights_only=True, mode="max")
    model = fit(side.model(), keep)
    model.load_weights(path)
    return model


@expect(SAME)
def backup_and_restore(side):
    def crash(epoch, logs):
        if epoch == 1:
            raise InterruptedError

    def run(*more):
        return fit(
            side.model(optimizers.Adam(0.1)), callbacks.BackupAndRestore(side.path("b")), *more
        )

    with pytest.raises(InterruptedError):
        run(callbacks.LambdaCallback(on_epoch_begin=crash))
    return run()


@expect(SAME)
def checkpoint_restored_into_the_same_model(side):
    model = side.trained(optimizers.Adam(0.1))
    checkpoint = tf.train.Checkpoint(model=model)
    path = checkpoint.write(side.path("ckpt"))
    train(model)
    checkpoint.read(path)
    return train(model)


@pytest.mark.parametrize(("operation", "expected"), OPERATIONS)
def test_a_table_does_as_a_dense_embedding_does_or_says_so(operation, expected, tmp_path):
    assert_outcome(operation, expected, tmp_path)


@pytest.mark.parametrize(
    ("operation", "expected"),
    OPERATIONS
    if __import__("os").environ.get("ALLOPS")
    else OPERATIONS.named(
        *("embeddings_excluded_from_weight_decay", "recompiled_with_a_fresh_adam"),
        *("descent_by_hand", "pretrained_rows_by_assign", "decayed_by_hand", "cloned"),
        *("frozen_then_fine_tuned", "twin_assigned_variable_by_variable", "twin_given_get_weights"),
    ),
)
def test_so_does_a_table_of_a_collection(operation, expected, tmp_path):
    assert_outcome(operation, expected, tmp_path, "collection")
