"""The model in tests/fixtures/released_keras, which has an archive for each Keras.

Release f8c7d6e wrote them by running this file with a folder, and they are never written again.
"""

import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf

from embertier.keras import Embedding, Optimizer, PooledEmbedding, optimizer_config
from embertier.keras._framework import keras

KEYS = np.arange(12).reshape(4, 3) % 7 * 2**40 - 5


def table_config(name, dim):
    rules = {"initializer": {"kind": "normal"}, "optimizer": optimizer_config("adam")}
    return {"name": name, "dim": dim, **rules, "host": {"rows": 64}}


def make_model(tables=None):
    tables = tables or {"bags": table_config("bags", 2), "ids": table_config("ids", 3)}
    inputs = keras.Input((3,), dtype="int64")
    pooled = PooledEmbedding(tables["bags"], "mean", name="pooled")(inputs)
    single = keras.layers.Flatten()(Embedding(tables["ids"], name="single")(inputs))
    joined = keras.layers.Concatenate()([pooled, single])
    model = keras.Model(inputs, keras.layers.Dense(1)(joined))
    model.compile(Optimizer(keras.optimizers.Adam(0.05)), loss="mse")
    model.optimizer.build(model.trainable_variables)
    return model


def train(model):
    with tf.GradientTape() as tape:
        loss = (model(KEYS[:3]) - 1) ** 2
    variables = model.trainable_variables
    model.optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))
    return model


def main(archives):
    with tempfile.TemporaryDirectory() as folder:
        model = train(train(make_model()))
        tf.train.Checkpoint(model=model).write(f"{folder}/ckpt")
        model.save_weights(f"{folder}/model.weights.h5")
        model.save(f"{folder}/model.keras")
        model.export(f"{folder}/exported")
        np.save(f"{folder}/outputs.npy", [model(KEYS), train(model)(KEYS)])
        shutil.make_archive(str(archives / keras.__name__), "gztar", folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
