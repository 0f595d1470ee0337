"""TorchRec's own DLRM, under its own pipeline, on several ranks."""

import itertools
import os
import signal

import pytest
import torch
import torch.distributed as dist
import torchrec
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.datasets.utils import Batch
from torchrec.distributed import TrainPipelineSparseDist, embeddingbag
from torchrec.models.dlrm import DLRM, DLRMTrain
from torchrec.optim import CombinedOptimizer, KeyedOptimizerWrapper, RowWiseAdagrad
from torchrec.optim.optimizers import in_backward_optimizer_filter
from torchrec_support import (
    CPU,
    DIM,
    META,
    ROWS,
    SAMPLES,
    assert_agree,
    assert_same,
    every_id,
    in_processes,
    random_for,
    sparse_batch,
    started,
    tiers,
    together,
)

import embertier.torch
import embertier.torchrec

TABLES = {"user": ["user"], "item": ["clicked", "bought"], "shop": ["shop"], "town": ["town"]}
FEATURES = [*itertools.chain(*TABLES.values())]
STEPS = 50
SOME = ["item", "town"]


class Job:
    """With no folder, TorchRec keeps all tables."""

    def __init__(self, folder=None, tables=None):
        configs = [
            torchrec.EmbeddingBagConfig(ROWS, DIM, name, feature_names=features)
            for name, features in TABLES.items()
        ]
        bags = torchrec.EmbeddingBagCollection(configs, device=META)
        _apply_optimizer_in_backward(RowWiseAdagrad, bags.parameters(), {"lr": 0.05})
        self.sharder = embeddingbag.EmbeddingBagCollectionSharder()
        if folder is not None:
            config = tiers(folder / "tables")
            self.sharder = embertier.torchrec.EmbeddingBagCollectionSharder(config, tables=tables)
        self.model = started(DLRMTrain(DLRM(bags, 4, [16, DIM], [16, 1])), [self.sharder])
        dense = dict(in_backward_optimizer_filter(self.model.named_parameters()))
        adagrad = KeyedOptimizerWrapper(dense, lambda each: torch.optim.Adagrad(each, eps=0.01))
        self.optimizer = CombinedOptimizer([self.model.fused_optimizer, adagrad])
        self.optimizer.save_param_groups(True)
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.98)
        self.pipeline = TrainPipelineSparseDist(self.model, self.optimizer, CPU)
        self.checkpoints = embertier.torch.Checkpointer(
            self.model, optimizer=self.optimizer, schedule=self.schedule
        )

    def train(self, steps, after_step=lambda step: None):
        batches, losses = map(batch, steps), []
        for step in steps:
            losses.append(self.pipeline.progress(batches)[0])
            self.schedule.step()
            after_step(step)
        return torch.stack(losses)

    @torch.no_grad()
    def weights(self):
        dlrm = self.pipeline.detach().module.model
        rows = dlrm.sparse_arch.embedding_bag_collection(every_id(FEATURES)).to_dict()
        return rows | dlrm.dense_arch.state_dict() | dlrm.over_arch.state_dict()


def batch(step):
    random = random_for(step)
    dense = torch.rand(SAMPLES, 4, generator=random)
    return Batch(dense, sparse_batch(FEATURES, random), (dense[:, 0] > 0.5).int())


def beside_torchrec(folder):
    first, theirs = Job().weights(), Job()
    losses, weights = theirs.train(range(STEPS)), theirs.weights()
    assert all((weights[name] - first[name]).abs().max() > 0.05 for name in FEATURES)
    for tables in (None, SOME):
        ours = Job(folder / str(tables), tables)
        assert_agree(ours.train(range(STEPS)), losses)
        assert_agree(ours.weights(), weights)
        with ours.sharder.collection as collection:
            assert list(collection) == (tables or list(TABLES))
            assert collection.stats()["tiers"]["ssd"]["hits"] > 0


def test_it_agrees_with_torchrecs_own_tables(tmp_path):
    together(2, beside_torchrec, tmp_path)


def prefetched_before_each_step(folder):
    job, calls = Job(folder), []
    collection = job.sharder.collection
    prefetch = collection._prefetch_flat
    collection._prefetch_flat = lambda keys, *rest: [calls.append(keys), prefetch(keys, *rest)]
    job.train(range(3), calls.append)
    job.weights()
    return [call if isinstance(call, int) else sorted(set(call.tolist())) for call in calls]


def test_the_pipeline_prefetches_the_next_batch_on_the_owners_of_its_ids(tmp_path, monkeypatch):
    calls = together(2, prefetched_before_each_step, tmp_path)
    ids = [set(), set(), set()]
    for rank, step in itertools.product(range(2), range(3)):
        monkeypatch.setattr(dist, "get_rank", lambda rank=rank: rank)
        ids[step].update(batch(step).sparse_features.values().tolist())
    for rank in range(2):
        own = [sorted(id for id in each if embertier.shard_of([id], 2) == rank) for each in ids]
        assert calls[rank] == [own[0], own[1], 0, own[2], 1, 2]


def run_on(folder, tables, killed_after=None):
    job = Job(folder, tables)
    start = job.checkpoints.resume(folder / "dense") or 0

    def after_step(step):
        if step % 10 == 9:
            job.checkpoints.commit(folder / "dense", extra=step + 1)
        if step == killed_after:
            job.sharder.collection.flush()  # So that the SSD has rows from after the commit.
            dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)

    losses = job.train(range(start, STEPS), after_step)
    job.checkpoints.save(folder / "final", extra=STEPS)
    return start, losses[-10:], job.weights()


def loaded(folder, tables):
    job = Job(folder / "elsewhere", tables)
    # The parameter groups of TorchRec's own tables belong to one placement of them.
    checkpoints = embertier.torch.Checkpointer(job.model) if tables else job.checkpoints
    assert checkpoints.load(folder / "final") == STEPS
    return job.weights()


@pytest.mark.parametrize("tables", [None, SOME])
def test_a_killed_job_ends_as_an_unbroken_one_and_loads_on_three_ranks(tmp_path, tables):
    unbroken = together(2, run_on, tmp_path / "a", tables)
    in_processes(2, run_on, tmp_path / "b", tables, 36, exit_code=-signal.SIGKILL)
    resumed = together(2, run_on, tmp_path / "b", tables)
    for before, after in zip(unbroken, resumed, strict=True):
        assert (before[0], after[0]) == (0, 30)
        assert_same(after[1:], before[1:])
    kept = [path.suffix for path in (tmp_path / "b/dense").iterdir()]
    assert sorted(kept) == [".pt"] * 2 + [".sharded"] * (2 if tables else 0)
    for weights in together(3, loaded, tmp_path / "b", tables):
        assert_same(weights, unbroken[0][2])


def usual_checkpoints(folder):
    theirs, ours = Job(), Job(folder)
    theirs.train(range(3))
    assert not any(ours.model.load_state_dict(theirs.model.state_dict()))
    assert_same(ours.weights(), theirs.weights())
    with pytest.raises(embertier.Error, match="'user'.* is sharded.*embertier.torch.Checkpointer"):
        ours.model.state_dict()

    mixed = Job(folder / "mixed", SOME)
    mixed.checkpoints.save(folder / "saved")
    with pytest.raises(embertier.Error, match="lacks table 'user'"):
        ours.checkpoints.load(folder / "saved")
    adam = KeyedOptimizerWrapper({"w": torch.nn.Parameter(torch.ones(1))}, torch.optim.Adam)
    adam.save_param_groups(True)
    adam.init_state()
    both = CombinedOptimizer([adam, mixed.model.fused_optimizer])
    checkpoints = embertier.torch.Checkpointer(mixed.model, both=both)
    checkpoints.save(folder / "adam")
    adam.state.clear()
    with pytest.raises(embertier.Error, match=r"both.state.w.exp_avg.* call init_state\(\)"):
        checkpoints.load(folder / "adam")
    dist.barrier()
    (folder / "saved/dense.sharded/.metadata").unlink(missing_ok=True)
    with pytest.raises(embertier.Error, match="cannot load .*dense.sharded"):
        mixed.checkpoints.load(folder / "saved")


def test_torchrecs_shards_load_and_what_cannot_be_saved_or_loaded_says_so(tmp_path):
    together(2, usual_checkpoints, tmp_path)
