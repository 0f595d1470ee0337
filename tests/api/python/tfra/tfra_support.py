"""What the checks inside TFRA share. To run a file of them by hand:

TF_USE_LEGACY_KERAS=1 scripts/python --env tfra -m pytest FILE
"""

import contextlib
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from support import eventually
from tensorflow_recommenders_addons import dynamic_embedding as de

from embertier.tfra import TableCreator

# With more, the order in which TFRA's table applies the repeats of a key is a race.
tf.config.threading.set_intra_op_parallelism_threads(1)

BATCH = 256
LAYOUTS = ("gpu_host_redis", "host_ssd")
legacy = tf.keras.optimizers.legacy
OPTIMIZERS = {
    "sgd": lambda: legacy.SGD(0.05, momentum=0.5),
    "adagrad": lambda: legacy.Adagrad(0.1),
    "adam": lambda: legacy.Adam(0.01),
    "ftrl": lambda: legacy.Ftrl(0.1, l1_regularization_strength=1e-4),
}


@contextlib.contextmanager
def redis_server(folder):
    """Gives its URL."""
    options = ["--port", "0", "--unixsocket", "socket", "--save", ""]
    with subprocess.Popen(
        ["redis-server", *options], cwd=folder, stdout=subprocess.DEVNULL
    ) as server:
        try:
            eventually((folder / "socket").exists)
            yield f"unix://{folder}/socket"
        finally:
            server.kill()


@contextlib.contextmanager
def tiers(layout, folder, cached=64):
    """Gives a config whose caches are far smaller than the tables. At the end it is closed."""
    folder.mkdir(parents=True, exist_ok=True)
    config = {"name": "model", "host": {"rows": 10**6 if layout == "host" else 2 * cached}}
    with contextlib.ExitStack() as stack:
        if "gpu" in layout:
            config["gpu"] = {"device": "emulated", "rows": cached}
        if "redis" in layout:
            config["redis"] = {"url": stack.enter_context(redis_server(folder))}
        if "ssd" in layout:
            config["ssd"] = {"path": str(folder / "rows")}
        stack.callback(lambda: TableCreator(config).close(commit=False))
        yield config


def forget_variables():
    """de.get_variable gives the same variable for a name until then."""
    tf.keras.backend.clear_session()


def bits(values):
    values = np.asarray(values)
    return values.view(f"u{values.itemsize}").tolist()


def by_key(keys, values):
    rows = dict(zip(np.asarray(keys).tolist(), bits(values), strict=True))
    assert len(rows) == len(keys)
    return rows


def contents(variable):
    return by_key(*variable.export())


def movielens():
    """Batches of users, movies and ratings, in a seeded order."""
    folder = os.environ.get("EMBERTIER_TEST_DATA")
    if not folder:
        pytest.skip("EMBERTIER_TEST_DATA is not set")
    path = Path(folder) / "ml-latest-small" / "ratings.csv"
    rows = np.loadtxt(path, delimiter=",", skiprows=1, usecols=(0, 1, 2))
    rows = np.random.default_rng(0).permutation(rows)[: len(rows) // BATCH * BATCH]
    return [
        (each[:, 0].astype(np.int64), each[:, 1].astype(np.int64), each[:, 2].astype(np.float32))
        for each in rows.reshape(-1, BATCH, 3)
    ]


def random_batches(count):
    random = np.random.default_rng(0)
    return [
        (*random.integers(-300, 300, (2, BATCH)), random.random(BATCH, np.float32))
        for _ in range(count)
    ]


class Ratings(tf.keras.Model):
    """Predicts a rating from two tables of different dims."""

    def __init__(self, creator, optimizer, layer=de.keras.layers.Embedding, **options):
        super().__init__()

        def embedding(name, dim):
            initializer = tf.keras.initializers.RandomNormal(seed=dim)
            return layer(
                embedding_size=dim,
                initializer=initializer,
                kv_creator=creator,
                name=name,
                **options,
            )

        def dense(units, activation):
            initializer = tf.keras.initializers.GlorotUniform(seed=units)
            return tf.keras.layers.Dense(units, activation, kernel_initializer=initializer)

        self.user, self.movie = embedding("user", 8), embedding("movie", 20)
        self.hidden, self.last = dense(16, "tanh"), dense(1, None)
        self.optimizer = optimizer
        self.learn = tf.function(self.learn_eagerly, autograph=False)

    def call(self, ids):
        rows = tf.concat([self.user(ids[0]), self.movie(ids[1])], -1)
        return self.last(self.hidden(rows))[:, 0]

    def learn_eagerly(self, users, movies, ratings):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(self((users, movies)) - ratings))
        variables = self.trainable_variables
        self.optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))
        return loss

    def make_variables(self):
        """The dense weights and the slots, with no step."""
        self(random_batches(1)[0][:2])
        self.optimizer._create_all_weights(self.trainable_variables)

    def train(self, batches):
        return [float(self.learn(*batch)) for batch in batches]

    def tables(self):
        shadows = self.user.shadow, self.movie.shadow
        return [table for each in shadows for table in (each.params, *each._optimizer_vars.value)]

    def clear(self):
        for table in self.tables():
            table.clear()

    def state(self):
        """The bits of every row, slot and dense weight."""
        dense = {i: bits(each) for i, each in enumerate(self.hidden.weights + self.last.weights)}
        return {table.name: contents(table) for table in self.tables()} | dense


def ratings_model(creator, optimizer="adam", **options):
    forget_variables()
    inner = OPTIMIZERS[optimizer]() if isinstance(optimizer, str) else optimizer
    wrapped = de.DynamicEmbeddingOptimizer(inner, bp_v2=options.get("bp_v2", False))
    return Ratings(creator, wrapped, **options)
