"""TensorFlow Recommenders Addons on the CPU: beside our NumPy API, and with our tables inside it.

It runs in `scripts/python --env tfra`. Arguments pick cases by a part of their name. TFRA runs
inside tf.function, with all of TensorFlow's threads.
"""

import contextlib
import json
import os
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

os.environ["TF_USE_LEGACY_KERAS"] = "1"

import numpy as np
import tensorflow as tf
from python_bench import (
    BATCH,
    DIM,
    ROWS,
    TURNS,
    full_table,
    interleave,
    key_batches,
    ratio,
    report,
    run_chosen,
)
from tensorflow_recommenders_addons import dynamic_embedding as de

from embertier.tfra import TableCreator

FEATURES = 4
ROWS_EACH, SAMPLES = ROWS // FEATURES, BATCH // FEATURES
# Our write-back goes on after a step. In a turn of many, little of it falls into the peer's time.
STEPS_A_TURN = 10


def beside(name: str, kind: str, distribution: str) -> None:
    variable = de.Variable(name=name, dim=DIM, initializer=0.0, init_size=ROWS + ROWS // 4)
    shadow = de.shadow_ops.ShadowVariable(variable, name="shadow")
    optimizer = de.DynamicEmbeddingOptimizer(tf.keras.optimizers.legacy.Adagrad(0.05))
    grads = np.full((BATCH, DIM), 0.01, np.float32)
    signature = [tf.TensorSpec([None], tf.int64)]

    @tf.function(input_signature=signature, autograph=False)
    def their_lookup(keys: tf.Tensor) -> tf.Tensor:
        return variable.lookup(keys)

    # As TFRA's Keras layer does it: each distinct key is read and written once.
    @tf.function(input_signature=signature, autograph=False)
    def their_step(keys: tf.Tensor) -> None:
        with tf.GradientTape() as tape:
            distinct, places = tf.unique(keys)
            rows = tf.gather(de.shadow_ops.embedding_lookup(shadow, distinct), places)
        optimizer.apply_gradients([(tape.gradient(rows, shadow, tf.constant(grads)), shadow)])

    for start in range(0, ROWS, BATCH):
        their_step(tf.range(start, start + BATCH, dtype=tf.int64) % ROWS)

    with full_table(optimizer={"kind": "adagrad", "lr": 0.05}) as table:

        def our_step(keys: np.ndarray) -> None:
            table.lookup(keys)
            table.apply_gradients(keys, grads)

        ours, theirs = (table.lookup, their_lookup) if kind == "lookup" else (our_step, their_step)
        batches = key_batches(distribution)
        tensors = [tf.constant(keys) for keys in batches]
        contenders = {
            "embertier": lambda i: ours(batches[i % len(batches)]),
            "tfra": lambda i: theirs(tensors[i % len(tensors)]),
        }
        seconds = interleave(contenders, TURNS // 2)
        report(name, seconds, speedup=ratio(seconds["tfra"], seconds["embertier"]))


class Model:
    """TFRA's Keras layer for each feature, under dense layers, with Adagrad. Every row is there."""

    def __init__(self, name: str, creator: de.KVCreator) -> None:
        layer = partial(de.keras.layers.Embedding, DIM, init_capacity=ROWS_EACH + ROWS_EACH // 4)
        self.layers = [layer(name=f"{name}_{i}", kv_creator=creator) for i in range(FEATURES)]
        dense = tf.keras.layers.Dense
        self.top = tf.keras.Sequential([dense(256, "relu"), dense(64, "relu"), dense(1)])
        self.optimizer = de.DynamicEmbeddingOptimizer(tf.keras.optimizers.legacy.Adagrad(0.05))
        self.step = tf.function(partial(self._train, whole=True), autograph=False)
        self.embedding = tf.function(partial(self._train, whole=False), autograph=False)
        for start in range(0, ROWS_EACH, SAMPLES):
            ids = np.arange(start, start + SAMPLES) % ROWS_EACH
            self.embedding(tf.constant([ids] * FEATURES, tf.int64))

    def _train(self, ids: tf.Tensor, whole: bool) -> None:
        with tf.GradientTape() as tape:
            rows = [layer(ids[i]) for i, layer in enumerate(self.layers)]
            if whole:
                clicks = tf.cast(ids[0] % 2, tf.float32)
                logits = self.top(tf.concat(rows, 1))[:, 0]
                loss = tf.reduce_mean(tf.nn.sigmoid_cross_entropy_with_logits(clicks, logits))
            else:
                loss = tf.add_n([tf.reduce_mean(each) for each in rows])
        variables = [layer.shadow for layer in self.layers]
        variables += self.top.trainable_variables if whole else []
        self.optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))


def fresh_batches(count: int, seed: int) -> list[tf.Tensor]:
    """By Zipf 1.05. None comes twice, or a cache would learn it."""
    random = np.random.default_rng(seed)
    chances = np.arange(1, ROWS_EACH + 1) ** -1.05
    ranks = random.choice(ROWS_EACH, (count, FEATURES, SAMPLES), p=chances / chances.sum())
    return [tf.constant(ids) for ids in np.random.default_rng(0).permutation(ROWS_EACH)[ranks]]


def train(step: Callable[[tf.Tensor], None], batches: Iterator[tf.Tensor], _: int) -> None:
    for _ in range(STEPS_A_TURN):
        step(next(batches))


def inside(name: str, ours: TableCreator, theirs: de.KVCreator) -> None:
    creators = {"embertier": ours, "tfra": theirs}
    models = {who: Model(f"{Path(name).name}_{who}", each) for who, each in creators.items()}
    for batch in fresh_batches(TURNS // 2, seed=0):  # Until the cache is steady.
        models["embertier"].embedding(batch)
    turns, warm_ups = max(3, TURNS // 12), 1
    for seed, part in enumerate(("step", "embedding"), 1):
        batches = fresh_batches((turns + warm_ups) * STEPS_A_TURN, seed)
        contenders = {
            who: partial(train, getattr(model, part), iter(batches))
            for who, model in models.items()
        }
        before = ours.stats()[0]["tiers"]["host"]
        seconds = interleave(contenders, turns, warm_ups=warm_ups)
        after = ours.stats()[0]["tiers"]["host"]
        report(
            f"{name}/{part}",
            {who: [turn / STEPS_A_TURN for turn in each] for who, each in seconds.items()},
            speedup=ratio(seconds["tfra"], seconds["embertier"]),
            misses_a_step=(after["misses"] - before["misses"]) // len(batches),
        )
    ours.close()


def in_memory(name: str) -> None:
    inside(
        name, TableCreator({"host": {"rows": 2 * (ROWS + ROWS // 4)}}), de.CuckooHashTableCreator()
    )


@contextlib.contextmanager
def redis_server() -> Iterator[int]:
    """Gives its port, on loopback."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["redis-server", "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as server:
        try:
            while server.poll() is None:
                with contextlib.suppress(ConnectionError):
                    socket.create_connection(("127.0.0.1", port)).close()
                    break
                time.sleep(0.01)
            yield port
        finally:
            server.kill()


def on_redis(name: str) -> None:
    """The host tier has a tenth of the weights and accumulators. Each side has its own server."""
    with redis_server() as port, redis_server() as theirs, tempfile.NamedTemporaryFile("w") as file:
        # More slices or longer commands did not lower the peer's cost.
        chosen = {"redis_connection_mode": 2, "redis_host_port": [theirs], "table_store_mode": 2}
        json.dump(de.RedisTable.default_redis_params | chosen, file)
        file.flush()
        tiers = {"host": {"rows": 2 * ROWS // 10}, "redis": {"url": f"redis://127.0.0.1:{port}"}}
        peer = de.RedisTableCreator(de.RedisTableConfig(file.name))
        inside(name, TableCreator({"name": "bench", **tiers}), peer)


if __name__ == "__main__":
    cases = {
        f"tfra/{kind}/{distribution}": partial(beside, kind=kind, distribution=distribution)
        for kind in ("lookup", "step")
        for distribution in ("zipf", "uniform")
    }
    run_chosen(cases | {"tfra/inside/memory": in_memory, "tfra/inside/redis": on_redis})
