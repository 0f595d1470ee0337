"""Training over tiny tiers agrees with torch's own sparse layers and optimizers."""

import itertools
import os

import pytest
import torch
from torch.nn import functional
from torch_support import DIM, IDS, OPTIMIZERS, assert_agree, config, in_processes, rows_of

import embertier

pytestmark = pytest.mark.filterwarnings("ignore:Sparse invariant checks")


class Features(torch.nn.Module):
    """One table, read in every way in one step, and twice with the same ids."""

    def __init__(self, single, summed, averaged):
        super().__init__()
        self.single, self.summed, self.averaged = single, summed, averaged

    def forward(self, grid, ids, offsets, weights):
        return (
            self.single(grid).sum(dim=1) / 4
            + (self.single(grid[:, 0]) + self.single(grid[:, 0])) / 4
            + self.summed(ids, offsets, weights)
            + self.averaged(grid)
        )


def our_features(table):
    layers = embertier.torch
    return Features(
        layers.Embedding(table), layers.EmbeddingBag(table, "sum"), layers.EmbeddingBag(table)
    )


def torch_features(rows):
    features = Features(
        torch.nn.Embedding(IDS, DIM, sparse=True),
        torch.nn.EmbeddingBag(IDS, DIM, mode="sum", sparse=True),
        torch.nn.EmbeddingBag(IDS, DIM, sparse=True),
    )
    shared = torch.nn.Parameter(rows)
    for layer in features.children():
        layer.weight = shared
    return features


def random_batch():
    bags = int(torch.randint(6, 12, ()))
    count = int(torch.randint(20, 40, ()))
    offsets = functional.pad(torch.randint(count + 1, (bags - 1,)).sort().values, (1, 0))
    inputs = torch.randint(IDS, (bags, 3)), torch.randint(IDS, (count,)), offsets, torch.rand(count)
    return inputs, torch.randn(bags, DIM)


def train_beside_torch(folder, compiled):
    """One table for each optimizer, in one model, so that there is only one graph to compile."""
    torch.manual_seed(0)
    tables = [embertier.Table(config(folder / kind, kind)) for kind in OPTIMIZERS]
    ours = [our_features(table) for table in tables]
    theirs = [torch_features(rows_of(table)) for table in tables]
    optimizers = [embertier.torch.Optimizer(ours)]
    for model, (settings, make) in zip(theirs, OPTIMIZERS.values(), strict=True):
        optimizers.append(make(model.parameters(), **settings))

    def forward(*inputs):
        return [model(*inputs) for model in ours]

    if compiled:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "inductor")
        options = {"compile_threads": 1, "cpp.vec_isa_ok": False}  # Both only save time.
        forward = torch.compile(forward, fullgraph=True, dynamic=True, options=options)
        torch._dynamo.config.error_on_recompile = True

    for _ in range(100):
        inputs, target = random_batch()
        outputs, expected = forward(*inputs), [model(*inputs) for model in theirs]
        assert_agree(outputs, expected)
        for results in (outputs, expected):
            sum((result - target).square().sum() / 4 for result in results).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    for table, model in zip(tables, theirs, strict=True):
        assert_agree(rows_of(table), model.single.weight)
        assert table.step == 100
        assert table.stats()["tiers"]["ssd"]["hits"] > 0
        table.close()


def test_eager_training_agrees_with_torch(tmp_path):
    train_beside_torch(tmp_path, compiled=False)


def test_compiled_training_agrees_with_torch(tmp_path):
    in_processes(1, train_beside_torch, tmp_path, True)


def pooled_by_hand(rows, ids, offsets, weights, mode, padding):
    results = []
    for start, end in itertools.pairwise(offsets):
        kept = [i for i in range(start, end) if int(ids[i]) != padding]
        terms, factors = rows[ids[kept]], weights[kept]
        if not kept:
            results.append(torch.zeros(DIM))
        elif mode == "max":
            results.append(terms.amax(dim=0))
        else:
            divisor = {"sum": 1, "mean": factors.sum(), "sqrtn": factors.norm()}[mode]
            results.append(factors @ terms / divisor)
    return torch.stack(results)


@pytest.mark.parametrize("padding", [None, 7])
@pytest.mark.parametrize(
    ("mode", "weighting"),
    [("max", None)]
    + [(m, w) for m in ("sum", "mean", "sqrtn") for w in (None, "fixed", "learned")],
)
def test_bags_and_their_gradients_follow_the_definition(mode, weighting, padding):
    torch.manual_seed(0)
    table = embertier.Table(config(None, "sgd") | {"ssd": None, "host": None})
    layer = embertier.torch.EmbeddingBag(table, mode, include_last_offset=True, padding_idx=padding)
    optimizer = embertier.torch.Optimizer(layer, lr=1)
    ids, offsets = torch.tensor([1, 7, 2, 2, 7, 7, 3, 1]), torch.tensor([0, 4, 4, 6, 8])
    rows = rows_of(table).requires_grad_()
    weights = (torch.rand(8) + 0.5 if weighting else torch.ones(8)).requires_grad_()
    given = weights.detach().requires_grad_(weighting == "learned") if weighting else None
    upstream = torch.randn(4, DIM)

    for _ in range(2):  # Two passes go through another path than one.
        output = layer(ids, offsets, given)
        expected = pooled_by_hand(rows, ids, offsets.tolist(), weights, mode, padding)
        assert_agree(output, expected)
        output.backward(upstream)
        expected.backward(upstream)
    optimizer.step()

    assert_agree(rows_of(table), rows - rows.grad)
    assert (7 in table) == (padding is None)
    if weighting == "learned":
        assert_agree(given.grad, weights.grad)


def test_bags_pooled_by_torch_compile_too_even_between_two_backward_passes():
    def train(wrap):
        torch.manual_seed(0)
        table = embertier.Table(config(None, "sgd") | {"ssd": None, "host": None})
        weighted = embertier.torch.EmbeddingBag(table, "sqrtn", padding_idx=7)
        largest = embertier.torch.EmbeddingBag(table, "max", padding_idx=7)
        optimizer = embertier.torch.Optimizer(largest, lr=1)
        ids, weights = torch.randint(9, (4, 3)), torch.rand(4, 3, requires_grad=True)

        def loss(ids, weights):
            return (weighted(ids, None, weights) * largest(ids)).sum()

        loss(ids, weights).backward()
        wrap(loss)(ids, weights).backward()
        optimizer.step()
        return rows_of(table), weights.grad

    compiled = train(lambda loss: torch.compile(loss, fullgraph=True, backend="aot_eager"))
    assert_agree(compiled, train(lambda loss: loss))


CLIPPERS = {
    "norm": lambda ps: torch.nn.utils.clip_grad_norm_(ps, 0.5),
    "norm_foreach": lambda ps: torch.nn.utils.clip_grad_norm_(ps, 0.5, 1, foreach=True),
    "largest": lambda ps: torch.nn.utils.clip_grad_norm_(ps, 0.5, "inf"),
    "value": lambda ps: torch.nn.utils.clip_grad_value_(ps, 0.5),
    "value_foreach": lambda ps: torch.nn.utils.clip_grad_value_(ps, 0.5, foreach=True),
    "by_hand": lambda ps: [p.grad.data.div_(2).detach().mul_(3).norm() for p in ps],
}


@pytest.mark.parametrize("clip", CLIPPERS.values(), ids=CLIPPERS)
def test_torchs_clipping_treats_a_table_like_a_dense_weight(tmp_path, clip):
    torch.manual_seed(0)
    with embertier.Table(config(tmp_path, "sgd")) as table:
        ours, theirs = our_features(table), torch_features(rows_of(table))
        for layer in theirs.children():
            layer.sparse = False
        inputs, target = random_batch()
        norms = []
        for model in (ours, theirs):
            model.bias = torch.nn.Parameter(torch.ones(DIM))
            (model(*inputs) + model.bias - target).square().mean().mul(10).backward()
            norms.append(clip(list(model.parameters())))
        embertier.torch.Optimizer(ours, lr=1).step()
        torch.testing.assert_close(*norms)
        assert_agree(ours.bias.grad, theirs.bias.grad)
        assert_agree(rows_of(table), theirs.single.weight - theirs.single.weight.grad)
