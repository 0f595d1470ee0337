"""One model over a collection, and the same over separate tables."""

import torch
from support import contents
from torch_support import NORMAL

import embertier
from embertier.torch import EmbeddingBag, EmbeddingBagCollection

IDS = 40
TABLES = {
    "user": {"dim": 4, "optimizer": {"kind": "rowwise_adagrad", "lr": 0.1}},
    "item.id": {"dim": 7, "optimizer": {"kind": "adam", "lr": 0.01}},
    "shop": {"dim": 4, "dtype": "bfloat16", "optimizer": {"kind": "sgd", "lr": 0.05}},
}
FEATURES = {"seen": "item.id", "user": "user", "shop": "shop", "bought": "item.id"}
INITIALIZER = {"initializer": NORMAL["initializer"]}


def config(folder=None, tables=TABLES):
    tiers = {"host": {"capacity": "1MiB"}, "ssd": {"path": folder}} if folder else {}
    return {"name": "model", "tables": tables} | INITIALIZER | tiers


def collected(folder=None, tables=TABLES, features=FEATURES, mode="sum"):
    return EmbeddingBagCollection(config(folder, tables), features, mode)


class Separate(torch.nn.Module):
    """What an EmbeddingBagCollection does, with one call of an EmbeddingBag for each table."""

    def __init__(self, folder=None, tables=TABLES, features=FEATURES, mode="sum"):
        super().__init__()
        self.features = features
        self.bags = torch.nn.ModuleList()
        for name, settings in tables.items():
            tiers = {"host": {"rows": 64}, "ssd": {"path": folder / name}} if folder else {}
            table = {"name": name} | settings | INITIALIZER | tiers
            self.bags.append(EmbeddingBag(table, mode, include_last_offset=True))
        self.collection = {bag.table.name: bag.table for bag in self.bags}

    def forward(self, ids, offsets, weights=None):
        count = len(self.features)
        sizes = offsets.diff().view(count, -1)
        owner = torch.arange(count).repeat_interleave(sizes.sum(1))
        columns = {}
        for bag in self.bags:
            own = [f for f, table in enumerate(self.features.values()) if table == bag.table.name]
            kept = torch.isin(owner, torch.tensor(own))
            pooled = bag(
                ids[kept], offsets_of(sizes[own]), None if weights is None else weights[kept]
            )
            columns.update(zip(own, pooled.unflatten(0, (len(own), -1)), strict=True))
        return torch.cat([columns[f] for f in range(count)], dim=1)


class Keyed:
    """The methods of a KeyedJaggedTensor."""

    def __init__(self, names, ids, offsets, weights=None):
        self._names, self._ids, self._offsets, self._weights = names, ids, offsets, weights

    def keys(self):
        return self._names

    def values(self):
        return self._ids

    def offsets(self):
        return self._offsets

    def weights_or_none(self):
        return self._weights


def offsets_of(sizes):
    return torch.nn.functional.pad(sizes.flatten().cumsum(0), (1, 0))


def batch(seed, samples=6, features=4):
    """Ids, offsets and weights. All tables draw from the same ids."""
    generator = torch.Generator().manual_seed(seed)
    offsets = offsets_of(torch.randint(4, (features, samples), generator=generator))
    ids = torch.randint(IDS, (int(offsets[-1]),), generator=generator)
    return ids, offsets, torch.rand(len(ids), generator=generator) + 0.5


def by_feature(ids, offsets, weights, names=tuple(FEATURES)):
    """The same batch as the arguments of a torch.nn.EmbeddingBag for each feature."""
    starts = offsets[:-1].view(len(names), -1)
    sizes = offsets.diff().view(len(names), -1).sum(1).tolist()
    own = zip(ids.split(sizes), starts - starts[:, :1], weights.split(sizes), strict=True)
    return dict(zip(names, own, strict=True))


def loss_of(pooled):
    return (pooled - 1).square().sum() / 8


def close(layer, commit=True):
    group = layer.collection
    for each in [group] if isinstance(group, embertier.Collection) else group.values():
        each.close(commit)


def state_of(layer):
    """Each table's step and rows."""
    group = layer.collection
    return {name: (group[name].step, contents(group[name])) for name in group}
