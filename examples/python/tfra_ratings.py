"""An ordinary TFRA model, whose rows and Adam slots live mostly on SSD. A second run resumes.

python tfra_ratings.py WORK_FOLDER
"""

import argparse
import os
from pathlib import Path

os.environ.setdefault("TF_USE_LEGACY_KERAS", "1")

import numpy as np
import tensorflow as tf
from tensorflow_recommenders_addons import dynamic_embedding as de

import embertier.tfra


def make_model(creator):
    ids = tf.keras.Input((2,), dtype=tf.int64)
    user = de.keras.layers.Embedding(16, name="user", kv_creator=creator)(ids[:, 0])
    item = de.keras.layers.Embedding(16, name="item", kv_creator=creator)(ids[:, 1])
    model = tf.keras.Model(ids, tf.reduce_sum(user * item, 1))
    model.compile(de.DynamicEmbeddingOptimizer(tf.keras.optimizers.legacy.Adam(0.01)), "mse")
    return model


def made_up_ratings(count=30_000):
    random = np.random.default_rng(0)
    ids = random.integers(0, 2000, (count, 2))
    tastes = random.random((2000, 2), np.float32)
    return ids, (tastes[ids[:, 0]] * tastes[ids[:, 1]]).sum(1)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder

    # In place of de.CuckooHashTableCreator(). Nothing else differs from a model on TFRA's own.
    creator = embertier.tfra.TableCreator(
        {"host": {"rows": 2000}, "ssd": {"path": folder / "rows"}}
    )

    model = make_model(creator)
    checkpoint = tf.train.Checkpoint(model=model)
    manager = tf.train.CheckpointManager(checkpoint, folder / "checkpoints", max_to_keep=2)
    manager.restore_or_initialize()
    for epoch in range(3):
        history = model.fit(*made_up_ratings(), batch_size=512, verbose=0).history
        print(f"epoch {epoch + 1}: loss {history['loss'][0]:.5f}")
    manager.save()


if __name__ == "__main__":
    main()
