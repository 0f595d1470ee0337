"""Checkpoints of a collection, and of a model whose tables change."""

import os

import pytest
import torch
from torch_collections import (
    FEATURES,
    TABLES,
    Separate,
    batch,
    close,
    collected,
    loss_of,
    state_of,
)
from torch_support import assert_same

import embertier
from embertier.torch import Checkpointer, Optimizer

pytestmark = pytest.mark.filterwarnings("error:Embertier table ")

REVERSED = dict(reversed(TABLES.items()))
GROWN = {"new": TABLES["user"]} | TABLES
SHRUNK = {name: TABLES[name] for name in ("user", "item.id")}


class Job:
    """Its dense optimizer holds the anchors too, and its scheduler a rate for each table."""

    def __init__(self, make, folder=None, tables=TABLES):
        features = {feature: name for feature, name in FEATURES.items() if name in tables}
        features |= {name: name for name in tables if name not in TABLES}
        torch.manual_seed(0)
        self.layer, self.head = make(folder, tables, features), torch.nn.Linear(4, 1)
        self.model = torch.nn.ModuleList([self.layer, self.head])
        self.dense, self.sparse = torch.optim.Adam(self.model.parameters()), Optimizer(self.model)
        self.schedule = torch.optim.lr_scheduler.LambdaLR(self.sparse, lambda step: 0.5**step)
        self.checkpoints = Checkpointer(
            self.model, dense=self.dense, sparse=self.sparse, schedule=self.schedule
        )

    def train(self, steps):
        for step in steps:
            self.model.zero_grad()
            pooled = self.layer(*batch(step, features=len(self.layer.features)))
            (loss_of(pooled) + loss_of(self.head(pooled[:, :4]))).backward()
            for each in (self.dense, self.sparse, self.schedule):
                each.step()
        return self

    def rates(self):
        return {group["table"]: group["lr"] for group in self.sparse.param_groups}


def assert_goes_on(job, step):
    expected = Job(collected).train(range(6))
    job.train(range(step, 6))
    assert state_of(job.layer) == state_of(expected.layer)
    assert_same(job.head.state_dict(), expected.head.state_dict())


def test_a_collection_has_one_snapshot_and_goes_on_bit_for_bit(tmp_path):
    first, second = Job(collected).train(range(2)), Job(collected, tables=REVERSED)
    first.checkpoints.save(tmp_path / "2")
    first.train(range(2, 4)).checkpoints.save(tmp_path / "4", extra=4, delta=True)
    assert sorted(os.listdir(tmp_path / "2")) == ["collection.0", "dense.pt"]
    second.checkpoints.load(tmp_path / "2")
    assert_goes_on(second, second.checkpoints.load(tmp_path / "4"))


def test_a_collection_has_one_commit_and_goes_on_bit_for_bit(tmp_path):
    job = Job(collected, tmp_path / "rows").train(range(3))
    job.checkpoints.commit(tmp_path / "dense", extra=3)
    assert len(job.layer.collection.commits()) == 1
    close(job.train(range(10, 12)).layer, commit=False)
    job = Job(collected, tmp_path / "rows")
    assert_goes_on(job, job.checkpoints.resume(tmp_path / "dense"))
    close(job.layer)


@pytest.mark.parametrize("named_groups", [True, False], ids=["today's", "as released"])
def test_separate_tables_load_into_a_collection(tmp_path, named_groups):
    old, new = Job(Separate).train(range(2)), Job(collected, tables=REVERSED)
    for group in [] if named_groups else old.sparse.param_groups:
        del group["table"]
    old.checkpoints.save(tmp_path / "2")
    old.train(range(2, 4)).checkpoints.save(tmp_path / "4", delta=True)
    new.checkpoints.load(tmp_path / "2")
    new.checkpoints.load(tmp_path / "4")
    assert_goes_on(new, 4)


def test_a_collection_loads_into_separate_tables(tmp_path):
    Job(collected).train(range(3)).checkpoints.save(tmp_path)
    job = Job(Separate, tables=REVERSED)
    job.checkpoints.load(tmp_path)
    assert_goes_on(job, 3)


def test_commits_of_separate_tables_reach_a_collection_as_the_error_says(tmp_path):
    old, new = Job(Separate, tmp_path / "old").train(range(3)), Job(collected, tmp_path / "new")
    old.checkpoints.commit(tmp_path / "dense", extra=3)
    for strict in (True, False):
        with pytest.raises(embertier.Error, match=r"resume\(\) the old model and save\(\) it"):
            new.checkpoints.resume(tmp_path / "dense", strict)
    old.checkpoints.save(tmp_path / "moved", extra=old.checkpoints.resume(tmp_path / "dense"))
    new.checkpoints.commit(tmp_path / "anew", extra=new.checkpoints.load(tmp_path / "moved"))
    assert_goes_on(new, new.checkpoints.resume(tmp_path / "anew"))
    close(old.layer)
    close(new.layer)


@pytest.mark.parametrize(
    ("before", "after", "way", "tables"),
    [
        (collected, collected, "load", GROWN),
        (collected, collected, "load", SHRUNK),
        (collected, collected, "resume", GROWN),
        (collected, collected, "resume", SHRUNK),
        (Separate, collected, "load", GROWN),
        (Separate, collected, "load", SHRUNK),
        (Separate, Separate, "load", TABLES | GROWN),
        (Separate, Separate, "resume", TABLES | GROWN),
    ],
)
def test_tables_come_and_go_only_with_strict_off(tmp_path, before, after, way, tables):
    old = Job(before, tmp_path / "rows").train(range(3))
    (old.checkpoints.save if way == "load" else old.checkpoints.commit)(tmp_path / "c", extra=3)
    saved = state_of(old.layer)
    close(old.layer, commit=False)

    new = Job(after, tmp_path / ("rows" if way == "resume" else "other"), tables)
    restore, untouched = getattr(new.checkpoints, way), state_of(new.layer)
    with pytest.raises(embertier.Error, match="strict=False"):
        restore(tmp_path / "c")
    assert state_of(new.layer) == untouched
    assert restore(tmp_path / "c", strict=False) == 3
    assert state_of(new.layer) == {name: saved.get(name, (0, {})) for name in tables}
    assert new.dense.state[new.head.bias]["step"] == 3
    assert new.train([3]).rates() == {n: t["optimizer"]["lr"] / 16 for n, t in tables.items()}
    close(new.layer)


def test_another_dim_is_refused_even_with_strict_off(tmp_path):
    Job(collected).checkpoints.save(tmp_path)
    job = Job(collected, tables=TABLES | {"shop": TABLES["item.id"]})
    with pytest.raises(embertier.Error, match="'shop' of dim 7"):
        job.checkpoints.load(tmp_path, strict=False)


def test_with_strict_off_new_dense_parts_keep_their_values(tmp_path):
    old, new = Job(collected).train(range(2)), Job(collected)
    old.checkpoints.save(tmp_path)
    new.model.append(torch.nn.Linear(2, 2))
    dense = torch.optim.Adam(new.model.parameters())
    with pytest.warns(UserWarning, match="'dense' with other parameters"):
        Checkpointer(new.model, dense=dense, scaler=torch.amp.GradScaler("cpu")).load(
            tmp_path, False
        )
    assert_same(new.head.weight, old.head.weight)
    assert state_of(new.layer) == state_of(old.layer) and not dense.state
