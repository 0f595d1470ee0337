"""One small model, over torch.nn layers or over tables, for tests that do the same to both."""

import torch

import embertier

ROWS, DIM, LR = 12, 3, 0.1
ALL = torch.arange(ROWS)
TABLE = {
    "name": "items",
    "dim": DIM,
    "initializer": {"kind": "normal", "stddev": 0.5},
    "optimizer": {"kind": "sgd", "lr": LR},
}
with embertier.Table(TABLE) as _table:
    FIRST_ROWS = torch.from_numpy(_table.lookup(ALL))


COLLECTED = "collected"  # As `ours`: each row is cut in two, for two tables of a collection.


class Halves(torch.nn.Module):
    """Gives a collection's layer the same ids for both its tables."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, ids, per_sample_weights=None):
        if isinstance(self.layer, embertier.torch.EmbeddingBagCollection):
            return self.layer(dict.fromkeys(("items", "rest"), (ids, None, per_sample_weights)))
        return torch.cat(list(self.layer({"items": ids, "rest": ids}).values()), dim=-1)


class Net(torch.nn.Module):
    """Two layers that share their rows, under a dense one."""

    def __init__(self, ours, padding_idx=None):
        super().__init__()
        if ours == COLLECTED:
            group = embertier.Collection(
                TABLE | {"tables": {"items": {"dim": 1}, "rest": {"dim": 2}}}
            )
            for name, rows in zip(group, FIRST_ROWS.split([1, 2], dim=1), strict=True):
                group[name].upsert(ALL, rows)
            self.items = Halves(embertier.torch.EmbeddingCollection(group))
            self.bags = Halves(embertier.torch.EmbeddingBagCollection(group))
        elif ours:
            self.items = embertier.torch.Embedding(TABLE, padding_idx)
            self.bags = embertier.torch.EmbeddingBag(self.items.table, "sum")
        else:
            self.items = torch.nn.Embedding.from_pretrained(FIRST_ROWS.clone(), False, padding_idx)
            self.bags = torch.nn.EmbeddingBag(ROWS, DIM, mode="sum")
            self.bags.weight = self.items.weight
        torch.manual_seed(0)
        self.head = torch.nn.Linear(DIM, 1)

    def forward(self, ids):
        return self.head(self.items(ids[:, 0]) * self.bags(ids[:, 1:]))


class Rig:
    """A Net with its optimizers: `sparse` trains the rows, and `dense` the rest."""

    def __init__(self, ours):
        self.ours = ours
        self.use(Net(ours))
        self._batches = torch.Generator().manual_seed(0)

    def use(self, model):
        self.model = self.forward = model
        self.parameters = list(model.parameters())
        self.rows = self.parameters[0]  # The anchor, or the dense weight.
        self.sparse = (
            embertier.torch.Optimizer(model) if self.ours else torch.optim.SGD([self.rows], LR)
        )
        self.use_dense(torch.optim.SGD)

    def use_dense(self, make, **options):
        """Ours holds the anchor as well, as it does when it is given `model.parameters()`."""
        self.dense = make(self.parameters[0 if self.ours else 1 :], lr=LR, **options)

    def twin(self, **options):
        return Net(self.ours, **options)

    def batch(self):
        return torch.randint(ROWS - 2, (4, 3), generator=self._batches)

    def loss(self):
        return (self.forward(self.batch()).float() - 1).square().mean()

    def backward(self):
        self.loss().backward()

    def step(self):
        self.dense.step()
        self.sparse.step()

    def train(self, before_step=lambda: None, after_step=lambda: None, backward=None):
        """Three steps. Gives what the two functions returned."""
        seen = []
        for _ in range(3):
            self.model.zero_grad()
            (backward or self.backward)()
            seen.append(before_step())
            self.step()
            seen.append(after_step())
        return seen

    @torch.no_grad()
    def outcome(self):
        return self.model.items(ALL), self.model.head.weight.clone()


# Operations on a Rig, by what they must give.
SAME, WARNS, RAISES = {}, {}, {}


def listed_in(table):
    def add(operation):
        table[operation.__name__] = operation
        return operation

    return add


same, warns, raises = map(listed_in, (SAME, WARNS, RAISES))
