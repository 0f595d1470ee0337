"""Exported programs, in a process that has only opened their tables."""

import gc
import io
import os
import weakref

import pytest
import torch
from torch_collections import FEATURES, IDS, INITIALIZER, TABLES, config
from torch_support import assert_same, in_processes

import embertier
from embertier.torch import Embedding, EmbeddingBagCollection, EmbeddingCollection

SGD = {"optimizer": {"kind": "sgd", "lr": 0.1}}
PLAIN = {name: {"name": name, "dim": 3} | INITIALIZER | SGD for name in ('a "#city', "day")}
SLOW = pytest.mark.skipif(
    not os.environ.get("EMBERTIER_SLOW_TESTS"), reason="set EMBERTIER_SLOW_TESTS=1"
)


class Ranker(torch.nn.Module):
    """Every kind of lookup. Tables of one dim would hide a mix-up, were it not for their rows."""

    def __init__(self):
        super().__init__()
        self.bags = EmbeddingBagCollection(config(), FEATURES, "mean")
        self.rows = EmbeddingCollection(self.bags.collection, {"a": "shop", "b": "user"})
        self.city, self.day = (Embedding(each, padding_idx=0) for each in PLAIN.values())
        self.head = torch.nn.Linear(22 + 8 + 6, 1)

    def forward(self, ids):
        bags = self.bags({name: ids[:, i : i + 2] for i, name in enumerate(FEATURES)})
        rows = self.rows({"a": ids[:, 0], "b": ids[:, 1]})
        parts = bags, rows["a"], rows["b"], self.city(ids[:, 2]), self.day(ids[:, 3])
        return self.head(torch.cat(parts, dim=1))


def requests(size):
    return torch.randint(IDS, (size, 5), generator=torch.Generator().manual_seed(size))


def train_and_export(folder, route):
    model = Ranker()
    optimizer = embertier.torch.Optimizer(model)
    for size in range(20, 25):
        optimizer.zero_grad()
        model(requests(size)).square().mean().backward()
        optimizer.step()
    for source in (model.bags.collection, model.city.table, model.day.table):
        source.save(folder / source.name)
    shapes = [{0: torch.export.Dim("batch")}]
    program = torch.export.export(
        model.eval(), (requests(8),), dynamic_shapes=shapes, strict=route == "strict"
    )
    if route == "inductor":
        torch._inductor.aoti_compile_and_package(program, package_path=str(folder / "model.pt2"))
    else:
        torch.export.save(program, folder / "model.pt2")
    with torch.no_grad():
        return [model(requests(size)) for size in (3, 50)]


def opened(kind, settings, folder):
    source = kind(settings | {"read_only": True})
    source.load(folder)
    return source


@torch.no_grad()
def serve(folder, route):
    if route == "inductor":
        program = torch._inductor.aoti_load_package(str(folder / "model.pt2"))
    else:
        program = torch.export.load(folder / "model.pt2").module()
    with pytest.raises(RuntimeError if route == "inductor" else embertier.Error, match="not open"):
        program(requests(3))
    tables = {"new": {"dim": 4}} | dict(reversed(TABLES.items()))
    sources = [opened(embertier.Table, PLAIN[name], folder / name) for name in reversed(PLAIN)]
    settings = config(tables=tables) | {"name": "replica"}
    sources.append(opened(embertier.Collection, settings, folder / "model"))
    return [program(requests(size)) for size in (3, 50)]


@pytest.mark.parametrize("route", ["export", "strict", pytest.param("inductor", marks=SLOW)])
def test_a_program_gives_the_trainers_predictions_over_tables_in_another_order(tmp_path, route):
    (trained,) = in_processes(1, train_and_export, tmp_path, route)
    (served,) = in_processes(1, serve, tmp_path, route)
    # The compiler may sum the dense layer in another order.
    torch.testing.assert_close(served, trained, rtol=0, atol=1e-6 if route == "inductor" else 0)


def refuse_the_wrong_tables():
    def group(name="model", dim=4, **settings):
        tables = {"user": {"dim": dim}, "shop": {"dim": 4}}
        return embertier.Collection({"name": name, "tables": tables} | INITIALIZER | settings)

    def refused(text, *sources):
        with pytest.raises(embertier.Error, match=text):
            program(*batch)
        for source in sources:
            source.close()

    batch = torch.tensor([1, 2]), torch.tensor([0, 1, 2])
    layer = EmbeddingBagCollection(group())
    expected, saved = layer(*batch).detach(), io.BytesIO()
    torch.export.save(torch.export.export(layer, batch), saved)
    del layer
    gc.collect()
    program = torch.export.load(saved).module()

    refused("'user' is not open here.*one collection with 'shop'")
    refused("'user' has dim 5 here, and this program reads dim 4", group(dim=5))
    refused("is open 2 times", group("one"), group("two"))
    refused("one shard", group(shard={"rank": 0, "count": 2}))
    other, right = group("other", dim=5), group()
    assert_same(program(*batch), expected)
    alive = weakref.ref(right)
    del right
    assert alive() is None
    refused("has dim 5", other)


def test_a_program_refuses_tables_that_are_missing_other_ambiguous_or_a_shard():
    in_processes(1, refuse_the_wrong_tables)
