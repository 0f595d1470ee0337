"""The layers over a collection, in one process."""

import os
import weakref

import numpy as np
import pytest
import safetensors.torch
import torch
from support import contents
from torch_collections import (
    FEATURES,
    TABLES,
    Keyed,
    Separate,
    batch,
    by_feature,
    collected,
    config,
    loss_of,
    offsets_of,
    state_of,
)
from torch_support import ADAGRAD, ZEROS, assert_agree, assert_same, in_processes

import embertier
from embertier.torch import (
    Embedding,
    EmbeddingBag,
    EmbeddingBagCollection,
    EmbeddingCollection,
    Optimizer,
    Prefetcher,
)

pytestmark = pytest.mark.filterwarnings("error:Embertier table ")

ONE = torch.tensor([[1]])
SCALARS = {"dim": 1, "optimizer": ADAGRAD, "tables": {"a": {}, "b": {}}} | ZEROS


def accumulators(group):
    """For each table that has key 1: the sum of its squared gradients, and its step."""
    rows = {name: contents(group[name]).get(1) for name in group}
    return {name: (row[1]["accumulator"][0], group[name].step) for name, row in rows.items() if row}


@pytest.mark.parametrize("passes", [[6], [6, 6], [6, 0, 3]], ids=str)
@pytest.mark.parametrize(
    ("mode", "weighting"),
    [("sum", None), ("mean", None), ("max", None), ("sqrtn", "fixed"), ("mean", "learned")],
)
def test_each_table_trains_to_the_bits_of_a_table_alone(mode, weighting, passes):
    def train(layer):
        optimizer, seen = Optimizer(layer), []
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 5, eta_min=0.004)
        for step in range(4):
            for samples in passes:
                ids, offsets, weights = batch(10 * step + samples, samples)
                weights.requires_grad_(weighting == "learned")
                seen.append(layer(ids, offsets, weights if weighting else None))
                loss_of(seen[-1]).backward()
                of_weights.append(weights.grad)
            optimizer.step()
            schedule.step()
        return seen, state_of(layer)

    of_weights = []
    (ours, our_state), (theirs, their_state) = (train(m(mode=mode)) for m in (collected, Separate))
    assert_same(ours, theirs)
    assert our_state == their_state
    half = len(of_weights) // 2
    assert_agree(of_weights[:half], of_weights[half:])


def test_clipping_and_loss_scaling_reach_every_table():
    def train(layer):
        optimizer, scaler, norms = Optimizer(layer), torch.amp.GradScaler("cpu"), []
        for step, factor in enumerate([1, 1e36, 1, 1]):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.bfloat16):
                scaler.scale(loss_of(layer(*batch(step))) * factor).backward()
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_value_(layer.parameters(), 0.4)
            norms.append(torch.nn.utils.get_total_norm([p.grad for p in layer.parameters()]))
            scaler.step(optimizer)
            scaler.update()
        return norms, state_of(layer)

    (our_norms, ours), (their_norms, theirs) = train(collected()), train(Separate())
    torch.testing.assert_close(our_norms, their_norms, equal_nan=True)
    assert ours == theirs
    assert ours["user"][0] == 3


def test_every_form_of_input_gives_the_same_rows():
    layer, (ids, offsets, weights) = collected(mode="mean"), batch(0)
    expected, named = layer(ids, offsets, weights), by_feature(ids, offsets, weights)
    assert expected.shape == (6, layer.embedding_dim) == (6, 22)
    assert_same(layer(ids.int(), offsets.int(), weights.double()), expected)
    assert_same(layer(dict(reversed(named.items()))), expected)
    assert_same(layer(Keyed(list(FEATURES), ids, offsets, weights)), expected)
    for names in (["shop", "bought", "seen", "user"], ["user", "other", "seen", "shop", "bought"]):
        parts = [named.get(name, named["shop"]) for name in names]
        sizes = torch.cat([starts.diff(append=torch.tensor([len(k)])) for k, starts, _ in parts])
        keys, _, factors = map(torch.cat, zip(*parts, strict=True))
        assert_same(layer(Keyed(names, keys, offsets_of(sizes), factors)), expected)

    grid = torch.arange(6).view(3, 2)
    jagged = torch.nested.nested_tensor(list(grid), layout=torch.jagged)
    forms = grid, jagged, (grid.flatten(), torch.tensor([0, 2, 4])), (grid, None, torch.ones(3, 2))
    assert_same(
        layer(dict(zip(FEATURES, forms, strict=True))),
        layer(grid.flatten().repeat(4), torch.arange(13) * 2),
    )


def test_unpooled_features_train_as_alone_and_an_unused_one_is_left_alone():
    layer, theirs = EmbeddingCollection(config(), FEATURES), Separate()
    alone = {name: Embedding(table) for name, table in theirs.collection.items()}
    optimizers = [Optimizer(layer), Optimizer(alone.values())]
    for step in range(4):
        ids = batch(step)[0]
        given = {"user": ids[:6].view(2, 3), "seen": ids[3:], "shop": ids[0]}
        ours = layer(given)
        expected = {name: alone[FEATURES[name]](each) for name, each in given.items()}
        assert list(ours) == list(given)
        assert_same(ours, expected)
        for rows in (ours, expected):
            sum(loss_of(rows[name].relu_()) for name in list(given)[: 1 + step]).backward()
        for optimizer in optimizers:
            optimizer.step()
    assert state_of(layer) == state_of(theirs)
    assert [step for step, _ in state_of(layer).values()] == [4, 3, 2]


def test_a_keyed_jagged_tensor_gives_jagged_rows():
    layer, (ids, offsets, weights) = EmbeddingCollection(config()), batch(0)
    names = ["other", "shop", "user", "more"]
    rows, named = layer(Keyed(names, ids, offsets)), by_feature(ids, offsets, weights, names)
    assert list(rows) == ["shop", "user"]
    for name, each in rows.items():
        assert_same(each.values(), layer({name: named[name][0]})[name])
        assert_same(each.offsets()[:-1], named[name][1])


@pytest.mark.parametrize("order", ["pooled first", "pooled last", "after the optimizer"])
def test_a_table_that_layers_and_features_share_gets_one_summed_update(order):
    group = embertier.Collection(SCALARS)

    def pooled_layer():
        return EmbeddingBagCollection(group, {"x": "a", "y": "b", "z": "a"})

    pooled = None if order == "pooled last" else pooled_layer()
    optimizer = Optimizer(pooled) if order == "after the optimizer" else None
    single, each = Embedding(group["a"]), EmbeddingCollection(group)
    model = torch.nn.ModuleList([single, each, pooled := pooled or pooled_layer()])
    optimizer = optimizer or Optimizer(model)
    rows = pooled(dict.fromkeys("xyz", ONE)) * torch.tensor([1, 2, 3])
    (rows.sum() + 4 * single(ONE).sum() + 3 * each({"b": ONE})["b"].sum()).backward()
    assert torch.nn.utils.clip_grad_norm_(model.parameters(), 100) == pytest.approx(89**0.5)
    optimizer.step()
    assert accumulators(group) == {"a": (64, 1), "b": (25, 1)}


def test_freezing_a_layer_freezes_only_its_tables():
    group = embertier.Collection(SCALARS)
    both, first = EmbeddingBagCollection(group), EmbeddingBag(group["a"])
    optimizer = Optimizer(both)
    first.requires_grad_(False)
    both({"a": ONE, "b": ONE}).sum().backward()
    optimizer.step()
    assert accumulators(group) == {"b": (1, 1)}
    assert group["a"].step == 0


def test_freezing_a_layer_that_came_too_late_for_an_anchor_of_its_own_warns():
    layer = EmbeddingBagCollection(SCALARS)
    Optimizer(layer)
    with pytest.warns(UserWarning, match="table 'b' is frozen or thawed along with 'a'"):
        Embedding(layer.collection["a"]).requires_grad_(False)


def test_a_table_without_an_update_rule_is_frozen_beside_the_others():
    tables = {"a": {"optimizer": {"kind": "none"}}, "b": {}}
    layer = EmbeddingBagCollection(SCALARS | {"tables": tables})
    optimizer = Optimizer(layer)
    layer({"a": ONE, "b": ONE}).sum().backward()
    assert torch.nn.utils.clip_grad_norm_(layer.parameters(), 100) == 1
    optimizer.step()
    assert accumulators(layer.collection) == {"b": (1, 1)}


@pytest.mark.parametrize("as_tensor", [False, True])
def test_each_table_has_a_parameter_group(as_tensor):
    tables = {name: {"optimizer": {"kind": "sgd", "lr": lr}} for name, lr in [("a", 1), ("b", 8)]}
    layer = EmbeddingBagCollection(SCALARS | {"tables": tables})
    optimizer = Optimizer(layer)
    groups = optimizer.param_groups
    assert [(group["table"], group["lr"]) for group in groups] == [("a", 1), ("b", 8)]
    groups[1]["lr"] = torch.tensor(8.0) if as_tensor else 8.0
    for _ in range(3):
        optimizer.step(lambda: layer({"a": ONE, "b": ONE}).sum().backward())
        groups[1]["lr"] /= 2
    assert layer({"a": ONE, "b": ONE}).tolist() == [[-3, -14]]
    groups.pop()
    with pytest.raises(embertier.Error, match="one parameter group for each table"):
        optimizer.step()


def test_only_a_table_without_an_initializer_is_named():
    tables = {"a": ZEROS, "b": {}, "c": {"initializer": {"kind": "zeros"}}}
    with pytest.warns(UserWarning, match="table 'b' has no .initializer"):
        EmbeddingCollection({"dim": 1, "optimizer": ADAGRAD, "tables": tables})


def test_a_failed_step_can_be_completed():
    layer = EmbeddingBagCollection(SCALARS | {"host": {"rows": 64}})
    optimizer, group = Optimizer(layer), layer.collection
    group["b"].step = 5
    ids, others = torch.arange(20)[:, None], torch.arange(100, 150)
    group["a"].lookup(torch.cat([ids[:5, 0], others]), insert=True)
    layer({"a": ids, "b": ids}).sum().backward()
    for _ in range(2):
        with pytest.raises(embertier.Error) as caught:
            optimizer.step()
        assert caught.value.code == "RESOURCE_EXHAUSTED"
    group["a"].erase(others)
    optimizer.step()
    assert state_of(layer) == {
        name: (step, {key: ([-1], {"accumulator": [1]}, step) for key in range(20)})
        for name, step in [("a", 1), ("b", 6)]
    }


class Large:
    """A batch that is large enough for its memory to be shared and used again."""

    def __init__(self):
        settings = {"dim": 64, "optimizer": {"kind": "sgd", "lr": 1}}
        self.layer = EmbeddingBagCollection(SCALARS | settings)
        self.optimizer = Optimizer(self.layer)

    def __call__(self):
        return self.layer(torch.arange(2048), torch.arange(2049))


def test_a_step_is_one_call_each_way_and_reads_the_gradient_where_it_lies(monkeypatch):
    large, gradient, calls = Large(), torch.ones(1024, 128), []
    group, address = large.layer.collection, gradient.data_ptr()
    lookup, apply = group.lookup_pooled, group.apply_pooled_gradients

    def spy_on_lookup(*arguments, out, **options):
        calls.append(out.data_ptr())
        return lookup(*arguments, out=out, **options)

    def spy_on_apply(keys, offsets, grads, *arguments, **options):
        calls.append(grads.ctypes.data)
        apply(keys, offsets, grads, *arguments, **options)

    monkeypatch.setattr(group, "lookup_pooled", spy_on_lookup)
    monkeypatch.setattr(group, "apply_pooled_gradients", spy_on_apply)
    for _ in range(3):
        output = large()
        output.backward(gradient)
        large.optimizer.step()
        block = output.data_ptr()
        del output
    assert calls == [block, address] * 3


def test_an_output_keeps_its_memory_while_anything_reads_it():
    large = Large()
    kept = [large()[5], large().detach().numpy()[5], large().add_(0)[5]]
    large().sum().backward()
    large.optimizer.step()
    assert all((large() == -1).all() for _ in range(8))
    assert not any(row.any() for row in kept)


@pytest.mark.parametrize("writer", ["torch", "numpy", "numpy's own", "strided", "the anchor"])
def test_a_large_gradient_may_be_written_to_before_the_step(writer):
    large, gradient = Large(), torch.ones(1024, 128)
    if writer == "numpy's own":
        gradient = torch.from_numpy(np.ones((1024, 128), np.float32))
    elif writer == "strided":
        gradient = torch.ones(1024, 130)[:, 2:]
    view = gradient.numpy() if "numpy" in writer else gradient
    large().backward(gradient)
    if writer == "the anchor":
        large.layer.anchor.grad.mul_(4)
        assert (gradient == 1).all()
    else:
        view *= 0
    large.optimizer.step()
    assert (large() == (-4 if writer == "the anchor" else -1)).all()


def test_prefetching_brings_up_the_rows_of_every_form(tmp_path):
    with embertier.Collection(config(tmp_path)) as group:
        for name in group:
            group[name].lookup(range(100), insert=True)
    grid = torch.arange(50, 54)[:, None]
    with embertier.Collection(config(tmp_path)) as group:
        pooled, each = EmbeddingBagCollection(group, FEATURES), EmbeddingCollection(group)
        single, start, pending = Embedding(group["shop"]), group._prefetch_flat, []
        group._prefetch_flat = lambda *arguments: pending.append(start(*arguments))
        picks = {pooled: lambda b: b, each: lambda _: {"user": grid}, single: lambda _: grid + 9}
        list(Prefetcher([batch(0), by_feature(*batch(1)), Keyed(list(FEATURES), *batch(2))], picks))
        for prefetch in pending:
            prefetch.wait()
        misses = group.stats()["tiers"]["host"]["misses"]
        for seed in range(3):
            pooled(*batch(seed))
        each({"user": grid}), single(grid + 9)
        assert group.stats()["tiers"]["host"]["misses"] == misses
        single(grid)
        assert group.stats()["tiers"]["host"]["misses"] == misses + 4


def test_a_state_dict_carries_every_table_and_loads_all_or_none():
    saved, loaded = collected(), collected()
    loss_of(saved(*batch(0))).backward()
    Optimizer(saved).step()
    state = safetensors.torch.load(safetensors.torch.save(saved.state_dict()))
    assert {"user.keys", "item%2Eid.weights", "shop.step"} < set(state)
    with pytest.raises(RuntimeError, match="table 'shop' cannot take"):
        loaded.load_state_dict(state | {"shop.weights": state["shop.weights"][:, 1:]})
    assert state_of(loaded) == state_of(collected())
    loaded.load_state_dict(state)
    assert state_of(loaded) == state_of(saved)

    rows = {"user.weight": torch.eye(4), "other.weight": torch.eye(4)}
    outcome = loaded.load_state_dict(rows, strict=False)
    assert outcome.unexpected_keys == ["other.weight"] and "shop.keys" in outcome.missing_keys
    assert len(loaded.collection["user"]) == 4
    assert state_of(loaded)["shop"] == state_of(saved)["shop"]
    saved.state_dict_limit = 1
    with pytest.raises(embertier.Error, match="Checkpointer"):
        saved.state_dict()


class Mixed(torch.nn.Module):
    """Every layer and every form of input, over one collection."""

    def __init__(self):
        super().__init__()
        self.pooled = collected()
        self.collection = self.pooled.collection
        self.each = EmbeddingCollection(self.collection, {"a": "user", "b": "item.id"})

    def forward(self, ids, offsets, weights, grid):
        keyed = Keyed(list(reversed(FEATURES)), ids, offsets)
        named = dict.fromkeys(FEATURES, grid) | {"user": (ids, offsets[: grid.shape[0]])}
        pooled = self.pooled(ids, offsets, weights) + self.pooled(keyed) + self.pooled(named)
        return pooled, self.each({"a": grid, "b": ids})["b"]


def train_compiled_beside_eager(folder):
    def train(wrap):
        model = Mixed()
        forward, optimizer = wrap(model), Optimizer(model)
        for step in range(4):
            ids, offsets, weights = batch(step, 5 + step)
            outputs = forward(
                ids, offsets, weights.requires_grad_(), ids[: 10 + 2 * step].view(-1, 2).clone()
            )
            sum(map(loss_of, outputs)).backward()
            optimizer.step()
        rows = model.collection.lookup(dict.fromkeys(["user", "item.id"], ids))
        return outputs, weights.grad, rows, [step for step, _ in state_of(model).values()]

    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(folder / "inductor")
    options = {"compile_threads": 1, "cpp.vec_isa_ok": False}  # Both only save time.
    torch._dynamo.config.error_on_recompile = True
    compiled = train(lambda m: torch.compile(m, fullgraph=True, dynamic=True, options=options))
    assert_agree(compiled, train(lambda model: model))


def test_the_layers_compile_whole_for_any_batch_size(tmp_path):
    in_processes(1, train_compiled_beside_eager, tmp_path)


def run_exported_graph(path):
    graph, (ids, offsets, _) = torch.export.load(path).module(), batch(0)
    with pytest.raises(embertier.Error, match="not open"):
        graph(ids, offsets)
    other = collected(features=dict(reversed(FEATURES.items())))
    without_its_layer = graph(ids, offsets)
    layer = EmbeddingBagCollection(other.collection, FEATURES)
    assert_same(without_its_layer, layer(ids, offsets))
    assert_same(graph(ids, offsets), layer(ids, offsets))


def test_an_exported_graph_keeps_its_features_beside_a_layer_with_others(tmp_path):
    in_processes(1, export_graph, tmp_path / "graph.pt2")
    in_processes(1, run_exported_graph, tmp_path / "graph.pt2")


def export_graph(path):
    torch.export.save(torch.export.export(collected(), batch(0)[:2]), path)


def test_dropping_the_model_releases_its_collection():
    layer = collected()
    layer(*batch(0)).sum().backward()
    group = weakref.ref(layer.collection)
    del layer
    assert group() is None


def test_thousands_of_tables_share_one_anchor():
    count = 4096
    layer = EmbeddingBagCollection(SCALARS | {"tables": {f"t{i}": {} for i in range(count)}})
    optimizer, ids, offsets = Optimizer(layer), torch.ones(count).long(), torch.arange(count + 1)
    assert len(list(layer.parameters())) == 1
    layer(ids, offsets).backward(torch.arange(1.0, count + 1)[None])
    torch.nn.utils.clip_grad_value_(layer.parameters(), 4000)
    optimizer.step()
    expected = {f"t{i}": (min(i + 1, 4000) ** 2, 1) for i in range(count)}
    assert accumulators(layer.collection) == expected


def test_bad_arguments_name_their_feature():
    layer, (ids, offsets, weights) = collected(), batch(0)
    group, named = layer.collection, by_feature(ids, offsets, weights)
    each, largest = EmbeddingCollection(group), EmbeddingBagCollection(group, FEATURES, "max")
    shop, starts, _ = named["shop"]
    falling = offsets.index_put((torch.tensor(8),), torch.tensor(0))
    for kind, words, call in [
        (ValueError, "'x' names table 'y'", lambda: EmbeddingCollection(group, {"x": "y"})),
        (TypeError, "features must be a dict", lambda: EmbeddingCollection(group, ["user"])),
        (ValueError, "features is empty", lambda: EmbeddingCollection(group, {})),
        (ValueError, "mode", lambda: EmbeddingBagCollection(group, mode="median")),
        (TypeError, "takes a Collection", lambda: EmbeddingCollection(group["user"])),
        (TypeError, "takes one table", lambda: Embedding(group)),
        (ValueError, "1-D, with offsets", lambda: layer(ids)),
        (ValueError, r"4 \* B \+ 1", lambda: layer(ids, offsets[1:])),
        (ValueError, "feature 'user': offsets", lambda: layer(ids, falling)),
        (ValueError, "feature 'user': offsets", lambda: largest(ids, falling)),
        (ValueError, "feature 'user': offsets", lambda: layer.prefetch(ids, falling)),
        (ValueError, "feature 'bought': offsets", lambda: layer(ids.repeat(2), offsets)),
        (ValueError, "per_sample_weights", lambda: layer(ids, offsets, weights[1:])),
        (ValueError, "per_sample_weights", lambda: largest(ids, offsets, weights)),
        (TypeError, "a dict or", lambda: layer([ids])),
        (ValueError, "go with a flat tensor", lambda: layer(named, offsets)),
        (ValueError, "no feature 'x'", lambda: layer(named | {"x": ONE})),
        (ValueError, "lacks feature 'seen'", lambda: layer({"user": ONE})),
        (ValueError, "lacks feature 'seen'", lambda: layer(Keyed(["user"], ids, offsets))),
        (ValueError, "'shop' has 1 bags", lambda: layer(named | {"shop": ONE})),
        (TypeError, "'shop'.*integers", lambda: layer(named | {"shop": ONE * 0.5})),
        (ValueError, "'shop'.*1-D with offsets", lambda: layer(named | {"shop": shop})),
        (ValueError, "'shop': offsets", lambda: layer(named | {"shop": (shop, starts + 1)})),
        (ValueError, "'shop': offsets", lambda: layer(named | {"shop": (shop[:1], starts)})),
        (ValueError, "no feature 'seen'", lambda: each({"seen": ids})),
        (TypeError, "'user' must hold integers", lambda: each({"user": weights})),
        (TypeError, "a dict or", lambda: each(ids)),
        (AttributeError, "has no 'weight'", lambda: layer.weight),
    ]:
        with pytest.raises(kind, match=words):
            call()
    assert state_of(layer) == dict.fromkeys(TABLES, (0, {}))
