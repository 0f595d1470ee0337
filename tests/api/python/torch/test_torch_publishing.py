"""A Checkpointer ships a whole model."""

import pytest
import torch
from object_store import ObjectStore
from support import redis_server
from torch_support import NORMAL, assert_same, together

import embertier
from embertier.torch import Checkpointer

IDS = torch.arange(40)
GROUP = {"name": "g", "dim": 3, "tables": {"item": {}, "shop": {}}} | NORMAL | {"seed": None}


class Model(torch.nn.Module):
    def __init__(self, seed=0, group=None, **settings):
        super().__init__()
        torch.manual_seed(seed)
        settings = settings or {"optimizer": {"kind": "adagrad", "lr": 0.1}}
        self.user = embertier.torch.Embedding({"name": "user", "dim": 3} | NORMAL | settings)
        self.rest = embertier.torch.EmbeddingCollection(GROUP | settings | (group or {}))
        self.head = torch.nn.Linear(3, 1)

    def forward(self, ids):
        return self.head(self.user(ids) * sum(self.rest({"item": ids, "shop": ids % 7}).values()))

    def step(self, ids):
        self.zero_grad()
        self(ids).square().sum().backward()
        torch.optim.SGD(self.head.parameters(), lr=0.01).step()
        embertier.torch.Optimizer(self).step()


def test_dense_weights_and_tables_are_of_one_version(url):
    trainer, served = Model(), Model(1, read_only=True)
    publisher, replica = Checkpointer(trainer), Checkpointer(served)
    for version in (1, 2, 3):
        trainer.step(IDS[: 40 // version])
        assert publisher.publish(url, extra={"day": version}) == version
        if version != 2:
            assert replica.load(url) == replica.load(url) == {"day": version}
            assert replica.version == served.user.table.version == version
            assert_same(served(IDS), trainer(IDS))
    served.extra_layer = torch.nn.Linear(1, 1)
    with pytest.raises(embertier.Error, match="extra_layer.bias"):
        Checkpointer(served).load(url)
    assert Checkpointer(served).load(url, strict=False) == {"day": 3}


def test_no_version_appears_until_every_table_is_in_it(tmp_path, monkeypatch):
    root = ObjectStore.url(tmp_path / "store") + "/root"
    trainer, served = Model(), Model(1, read_only=True)
    publisher, replica = Checkpointer(trainer), Checkpointer(served)
    trainer.step(IDS)
    publisher.publish(root)
    first = trainer(IDS)
    for failing in ("dense.bin", "shop/manifest.json", "version.json"):
        trainer.step(IDS[:5])
        with monkeypatch.context() as patch, pytest.raises(embertier.Error, match="away"):
            patch.setattr(
                ObjectStore, "fails", lambda *call, f=failing: call == ("put", f"root/2/{f}")
            )
            publisher.publish(root)
        replica.load(root)
        assert_same(served(IDS), first)
    trainer.step(IDS[5:9])
    assert publisher.publish(root) == 2
    replica.load(root)
    assert_same(served(IDS), trainer(IDS))


def test_a_replica_on_redis_takes_the_dense_weights_of_its_rows(tmp_path):
    trainer, root = Model(), tmp_path / "root"
    with (
        redis_server(tmp_path) as url,
        embertier.Collection(GROUP | {"redis": {"url": url}}) as home,
    ):
        trainer.step(IDS)
        Checkpointer(trainer).publish(root)
        home.load(root)
        expected = trainer(IDS)
        trainer.step(IDS)
        Checkpointer(trainer).publish(root)
        served = Model(1, {"redis": {"url": url}}, read_only=True)
        Checkpointer(served).load(root)
        assert_same(served(IDS), expected)


def test_a_replica_goes_on_to_the_version_that_pruned_its_own(tmp_path, monkeypatch):
    trainer, served = Model(), Model(1, read_only=True)
    Checkpointer(trainer).publish(tmp_path)
    load = embertier.Collection.load

    def load_late(*arguments, version):
        if version == 1:
            trainer.step(IDS)
            Checkpointer(trainer).publish(tmp_path, keep=1, full=True)
        load(*arguments, version=version)

    monkeypatch.setattr(embertier.Collection, "load", load_late)
    Checkpointer(served).load(tmp_path)
    assert_same(served(IDS), trainer(IDS))


def test_tables_that_replicas_could_not_tell_apart_are_refused(tmp_path):
    layers = [embertier.torch.Embedding({"dim": 1} | NORMAL) for _ in range(2)]
    with pytest.raises(ValueError, match="need names"):
        Checkpointer(torch.nn.ModuleList(layers)).publish(tmp_path)
    assert Checkpointer(layers[0]).publish(tmp_path, extra=5) == 1
    assert Checkpointer(layers[1]).load(tmp_path) == 5


def publish_on_ranks(root):
    model = Model()
    publisher, versions = Checkpointer(model), []
    for round in range(3):
        if round == 2 and torch.distributed.get_rank() == 1:
            model.rest.collection["shop"].clear()  # So this rank alone cannot make a delta.
        model.step(IDS[: 40 if round == 0 else 6])
        versions.append(publisher.publish(root))
    return versions, model(IDS).detach()


def test_all_ranks_publish_one_version(tmp_path):
    root = ObjectStore.url(tmp_path / "store") + "/root"
    (versions, expected), (others, _) = together(2, publish_on_ranks, root)
    assert versions == others == [1, 2, 3]
    served = Model(1, read_only=True)
    Checkpointer(served).load(root)
    assert_same(served(IDS), expected)
