"""One model of mixed tables and features: on a collection, and on a layer for each feature."""

import collections

import numpy as np
import tensorflow as tf
from keras_support import RANDOM, assert_close, descend, ids, keras, sgd

from embertier.keras import (
    Embedding,
    EmbeddingCollection,
    Optimizer,
    PooledEmbedding,
    Table,
    optimizer_config,
)

# A config's own key, and characters that neither a path nor a variable's name may have.
TABLES = {
    "user": {"dim": 4, "optimizer": {"kind": "adam"}},
    "Name": {"dim": 3, "dtype": "bfloat16", "optimizer": {"kind": "rowwise_adagrad"}},
    "tags/é 1": {"dim": 5},
}
FEATURES = {"user": "user", "item": "Name", "seen": "Name", "tags": "tags/é 1", "places": "user"}
COMBINERS = {"seen": "mean", "tags": "sqrtn", "places": "mean"}
SHARED = {"initializer": RANDOM, "host": {"rows": 4096}}


def rmsprop(**options):
    return keras.optimizers.RMSprop(
        keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.8), **options
    )


def group_config(tables=TABLES, **more):
    """A table with no rule of its own has an external one."""
    rule = optimizer_config(rmsprop())
    return {"name": "model", **SHARED, "optimizer": rule, "tables": tables, **more}


def alone_config(name):
    return {"name": name, **SHARED, "optimizer": optimizer_config(rmsprop()), **TABLES[name]}


def many_tables(count):
    tables = {f"t{index}": {"dim": 1 + index % 3} for index in range(count)}
    return {"name": "many", **SHARED, "optimizer": {"kind": "sgd"}, "tables": tables}


def together(group=None):
    return EmbeddingCollection(group_config() if group is None else group, FEATURES, COMBINERS)


class Separate(keras.layers.Layer):
    """A layer for each feature, on tables of their own or on those of `group`."""

    def __init__(self, group=None):
        super().__init__(autocast=False)
        tables = group or {name: Table(alone_config(name)) for name in TABLES}
        # As attributes, since Keras 3 hides the layers of a list from tf.train.Checkpoint.
        for name, table in FEATURES.items():
            combiner, rows = COMBINERS.get(name), tables[table]
            setattr(self, name, PooledEmbedding(rows, combiner) if combiner else Embedding(rows))

    def call(self, inputs, weights=None):
        return {
            name: getattr(self, name)(inputs[name], weights[name])
            if name in (weights or {})
            else getattr(self, name)(inputs[name])
            for name in FEATURES
        }


def tables_of(layer):
    if isinstance(layer, EmbeddingCollection):
        return {name: layer.collection[name] for name in layer.collection}
    return {table: getattr(layer, name).table for name, table in FEATURES.items()}


def mixed_batch(seed, size=6):
    """Ids that repeat within and between features, and weights for the tags."""
    random = np.random.default_rng(seed)

    def keys(*shape):
        return tf.constant(random.integers(-4, 5, shape) * (2**60 + 1), tf.int64)

    def bags():
        lengths = random.integers(0, 5, size)
        return tf.RaggedTensor.from_row_lengths(keys(lengths.sum()), lengths)

    tags = bags().to_sparse()
    scales = tags.with_values(np.float32(random.uniform(0.5, 2, len(tags.values))))
    inputs = {"tags": tags, "seen": bags(), "user": keys(size), "item": keys(size, 2)}
    return {**inputs, "places": keys(size, 3)}, {"tags": scales}


def loss_of(outputs):
    terms = [tf.sin(tf.cast(outputs[name], tf.float32) * (1 + len(name))) for name in FEATURES]
    return tf.add_n([tf.reduce_sum(each) for each in terms])


def step(optimizer, layer, inputs, weights):
    descend(optimizer, layer.trainable_variables, lambda: loss_of(layer(inputs, weights=weights)))


def trained(layer, seeds=range(2), **options):
    optimizer = Optimizer(rmsprop(**options))
    for seed in seeds:
        step(optimizer, layer, *mixed_batch(seed))
    return layer


def bits(table):
    keys, rows = table.export()
    return int(table.step()), dict(zip(keys.numpy(), map(bytes, rows.numpy()), strict=True))


def assert_same_bits(layer, reference):
    expected = {name: bits(table) for name, table in tables_of(reference).items()}
    assert {name: bits(table) for name, table in tables_of(layer).items()} == expected
    assert all(steps > 0 for steps, _ in expected.values())
    assert any(rows for _, rows in expected.values())


def assert_trains_as_separate_layers(strategy, run):
    """`run(function)` calls it on each replica, for one step."""
    with strategy.scope():
        layers = together(), Separate()
    for layer in layers:
        with strategy.scope():
            optimizer = Optimizer(rmsprop(clipnorm=2.0))
            optimizer.build(layer.trainable_variables)
        run(lambda *own, layer=layer, optimizer=optimizer: step(optimizer, layer, *own))
    assert_same_bits(*layers)
    return layers[0]


def assert_fit_trains_each_table(strategy, wrap=lambda make: make(None)):
    """`wrap` gets a function that makes the dataset."""
    with strategy.scope():
        layer = EmbeddingCollection(many_tables(2), combiner={"t1": "sum"})
        inputs = {name: keras.Input((4,), dtype="int64", name=name) for name in layer.features}
        rows = [keras.layers.Flatten()(each) for each in layer(inputs).values()]
        model = keras.Model(inputs, keras.layers.Concatenate()(rows))
        model.compile(sgd(), loss=lambda _, outputs: tf.reduce_sum(outputs, axis=1))

    def batches(_):
        sample = dict.fromkeys(inputs, ids([0, 1, 2, 3])), [0.0]
        return tf.data.Dataset.from_tensors(sample).repeat().batch(4)

    keys = dict.fromkeys(inputs, np.arange(4))
    before = layer.collection.lookup(keys)
    model.fit(wrap(batches), steps_per_epoch=3, verbose=0)
    for name, after in layer.collection.lookup(keys).items():
        assert_close(after, before[name] - 3)


def push_all(optimizer, layer, keys):
    """One step in which each row of each feature has a gradient of ones."""
    inputs = dict.fromkeys(layer.features, keys)
    descend(optimizer, layer.trainable_variables, lambda: list(layer(inputs).values()))


def op_counts(function):
    """How many ops of each type a trace of it has, in its branches too."""
    graph = tf.function(function, autograph=False).get_concrete_function().graph.as_graph_def()
    nodes = [*graph.node, *(node for each in graph.library.function for node in each.node_def)]
    return collections.Counter(node.op for node in nodes)
