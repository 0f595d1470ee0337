"""The coordinator's checks under ParameterServerStrategy."""

import os
from pathlib import Path

import numpy as np
import tensorflow as tf
from tfra_support import OPTIMIZERS, Ratings, bits, de, forget_variables, movielens

from embertier.tfra import TableCreator

resolver = tf.distribute.cluster_resolver.TFConfigClusterResolver()
SERVERS = [f"/job:ps/replica:0/task:{task}/device:CPU:0" for task in range(2)]


def test_the_tables_are_on_the_servers_and_train_as_the_cuckoo_table_does():
    folder = Path(os.environ["SHARED_FOLDER"])
    strategy = tf.distribute.ParameterServerStrategy(resolver)
    coordinator = tf.distribute.coordinator.ClusterCoordinator(strategy)
    batches = movielens()[:30]

    def trained(creator):
        forget_variables()
        with strategy.scope():
            optimizer = de.DynamicEmbeddingOptimizer(OPTIMIZERS["adam"]())
            model = Ratings(creator, optimizer, devices=SERVERS)
        step = tf.function(lambda *batch: strategy.run(model.learn_eagerly, batch), autograph=False)
        # One step at a time, or their order would decide the bits.
        losses = [
            coordinator.schedule(step, tuple(map(tf.constant, batch))).fetch() for batch in batches
        ]
        return model, [*map(float, losses)]

    theirs, their_losses = trained(None)
    creator = TableCreator({"host": {"rows": 256}, "ssd": {"path": str(folder / "rows")}})
    ours, losses = trained(creator)
    assert (losses, ours.state()) == (their_losses, theirs.state())
    assert np.mean(losses[-10:]) < losses[0] / 2

    for task, stats in enumerate(creator.stats()):
        assert stats["shard"] == task and stats["tiers"]["ssd"]["hits"] > 0
        assert f"movie-parameter_mht_{task + 1}of2" in stats["tables"]
    assert sorted(os.listdir(folder / "rows")) == ["shard-0-of-2", "shard-1-of-2"]

    path = tf.train.Checkpoint(model=ours).write(str(folder / "checkpoint"))
    ours.clear()
    tf.train.Checkpoint(model=ours).read(path)
    assert ours.state() == theirs.state()

    users, movies, _ = batches[0]
    ours.serve = tf.function(lambda: ours((users, movies)), input_signature=[], autograph=False)
    expected = bits(ours.serve())
    tf.saved_model.save(ours, str(folder / "exported"))
    creator.close()
    assert bits(tf.saved_model.load(str(folder / "exported")).serve()) == expected
