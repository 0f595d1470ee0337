"""What each Horovod rank runs: first on two ranks, and then on three."""

import os
import pickle
from pathlib import Path

import horovod.tensorflow as hvd
import numpy as np
from tfra_support import OPTIMIZERS, Ratings, de, forget_variables, movielens

import embertier
from embertier.tfra import TableCreator

hvd.init()
SHARED = Path(os.environ["SHARED_FOLDER"])
STEPS = 60


def config():
    return {"host": {"rows": 256}, "ssd": {"path": str(SHARED / f"rows-of-{hvd.size()}")}}


def saver():
    return de.FileSystemSaver(proc_size=hvd.size(), proc_rank=hvd.rank())


def model_on(creator):
    forget_variables()
    optimizer = de.DynamicEmbeddingOptimizer(OPTIMIZERS["adam"](), synchronous=True)
    return Ratings(creator, optimizer, de.keras.layers.HvdAllToAllEmbedding)


def checkpoint_of(model):
    # Unless it is named here, only rank 0 saves the optimizer's slots.
    return de.train.DECheckpoint(model=model, optimizer=model.optimizer)


def own_batches(first, count):
    return movielens()[first + hvd.rank() :: hvd.size()][:count]


def of_all_ranks(model):
    """Each table's rows, and the dense weights. Also checks that a row is on its rank alone."""
    states = hvd.allgather_object(model.state())
    whole = dict(states[0])
    for name in (table.name for table in model.tables()):
        for rank, state in enumerate(states):
            assert {key % hvd.size() for key in state[name]} == {rank}
        whole[name] = {key: row for state in states for key, row in state[name].items()}
    return whole


def test_two_ranks():
    results = []
    creator = TableCreator(config(), saver())
    for each in (de.CuckooHashTableCreator(saver=saver()), creator):
        model = model_on(each)
        results.append((model.train(own_batches(0, STEPS)), of_all_ranks(model)))
    assert results[1] == results[0]
    (stats,) = creator.stats()
    assert stats["shard"] == hvd.rank() and stats["tiers"]["ssd"]["hits"] > 0

    checkpoint_of(model).write(str(SHARED / "checkpoint" / "model"))
    creator.save(SHARED / "snapshot")
    hvd.allgather_object(None)
    state = results[1][1]
    with embertier.Table({"dim": 20}) as movies:
        movies.load(SHARED / "snapshot" / "movie-parameter")
        keys = np.array(list(state["movie-parameter"]))
        assert len(movies) == len(keys)
        assert movies.lookup(keys).view(np.uint32).tolist() == [*state["movie-parameter"].values()]
    if hvd.rank() == 0:
        (SHARED / "state").write_bytes(pickle.dumps(state))


def test_three_ranks():
    results = []
    for creator in (de.CuckooHashTableCreator(saver=saver()), TableCreator(config(), saver())):
        model = model_on(creator)
        model.make_variables()
        checkpoint_of(model).read(str(SHARED / "checkpoint" / "model"))
        assert of_all_ranks(model) == pickle.loads((SHARED / "state").read_bytes())
        results.append((model.train(own_batches(2 * STEPS, 10)), of_all_ranks(model)))
    assert results[1] == results[0]
