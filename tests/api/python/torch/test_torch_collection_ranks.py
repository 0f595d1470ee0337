"""A collection over several ranks, with gloo on loopback."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch_collections import (
    FEATURES,
    IDS,
    TABLES,
    Separate,
    batch,
    collected,
    config,
    loss_of,
    state_of,
)
from torch_support import ADAGRAD, ZEROS, assert_agree, assert_same, together

import embertier
from embertier.torch import (
    Checkpointer,
    EmbeddingBagCollection,
    EmbeddingCollection,
    Optimizer,
    Prefetcher,
)


def own_batches(count):
    """Rank 1 has empty ones."""
    rank = dist.get_rank()
    return [batch(10 * step + rank, 0 if rank == step == 1 else 6) for step in range(count)]


def train(layer, steps=4, passes=1, clips=False, joins=False):
    model, optimizer, seen = DistributedDataParallel(layer), Optimizer(layer), []
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    loader = own_batches(steps)
    if isinstance(layer, EmbeddingBagCollection):
        loader = Prefetcher(loader, {layer: lambda inputs: inputs})
    with model.join() if joins else contextlib.nullcontext():
        for inputs in loader:
            for _ in range(passes):
                seen.append(model(*inputs))
                loss_of(seen[-1]).backward()
            if clips:
                torch.nn.utils.clip_grad_value_(model.parameters(), 0.2)
            optimizer.step()
            schedule.step()
    return seen, state_of(layer)


def train_as_separate_tables_do():
    uneven = {"steps": [1, 4, 2][dist.get_rank()], "joins": True}
    for options in ({}, {"passes": 2}, {"clips": True}, uneven, uneven | {"clips": True}):
        ours, theirs = (train(make(mode="mean"), **options) for make in (collected, Separate))
        assert_same(ours[0], theirs[0])
        assert ours[1] == theirs[1], options
        assert all(step == 4 and rows for step, rows in ours[1].values())


def name_different_tables():
    layer, ids = EmbeddingCollection(config()), torch.arange(IDS)
    with embertier.Collection(config()) as whole:
        name = ["user", "item.id", "user"][dist.get_rank()]
        rows = layer({name: ids})[name]
        assert_same(rows, torch.from_numpy(whole[name].lookup(ids)))
    rows.sum().backward()
    Optimizer(layer).step()
    assert [step for step, _ in state_of(layer).values()] == [1, 1, 0]


def look_up_other_ids_than_were_sent_ahead():
    layer, theirs, rank = collected(), Separate(), dist.get_rank()
    first, second, third = (batch(10 * seed + rank) for seed in range(3))
    for inputs in (first, second):
        layer.prefetch(*inputs)
    first[0].add_(rank == 2)  # On one rank, the buffer now holds other ids.
    for inputs in (second, first, [first, third, second][rank], third, third):
        assert_same(layer(*inputs), theirs(*inputs))


def fail_on_one_rank():
    layer, rank, (ids, offsets, _) = collected(), dist.get_rank(), batch(0)
    with pytest.raises(ValueError, match="'seen'") if rank == 1 else contextlib.nullcontext():
        layer(ids, offsets + (rank == 1))
    if rank == 1:
        layer.collection.close()
    with pytest.raises(embertier.Error, match="closed" if rank == 1 else "on rank 1"):
        layer(ids[:0], offsets * 0)


def do_all():
    train_as_separate_tables_do()
    name_different_tables()
    look_up_other_ids_than_were_sent_ahead()
    fail_on_one_rank()


def test_ranks_train_a_collection_to_the_bits_of_separate_tables():
    together(3, do_all)


@contextlib.contextmanager
def counting(counts):
    """The process group numbers all its collectives."""
    group = dist.group.WORLD
    before = group._get_sequence_number_for_group()
    yield
    counts.append(group._get_sequence_number_for_group() - before)


def count_collectives(tables):
    settings = {f"t{i}": {"dim": 1 + i % 3} for i in range(tables)}
    layer = EmbeddingBagCollection({"optimizer": ADAGRAD, "tables": settings} | ZEROS)
    optimizer, counts = Optimizer(layer), []
    batches = [batch(10 * step + dist.get_rank(), 4, tables) for step in range(5)]

    def step(inputs, before_step=lambda: None):
        layer(*inputs).sum().backward()
        before_step()
        optimizer.step()

    with counting(counts):
        step(batches[0])
    with counting(counts):
        step(batches[1], lambda: torch.nn.utils.clip_grad_norm_(layer.parameters(), 1))
    layer.prefetch(*batches[2])
    with counting(counts):
        layer.prefetch(*batches[3])
        step(batches[2])
    with counting(counts):
        layer(*batches[3])
    with counting(counts):
        layer(*batches[4])
    return counts


def count_for_few_and_many():
    return [count_collectives(tables) for tables in (2, 200)]


def test_a_step_makes_at_most_six_collectives_whatever_the_number_of_tables():
    plain, clipped, prefetched, lookup_after_prefetch, lookup = 5, 7, 6, 2, 3
    expected = [plain, clipped, prefetched, lookup_after_prefetch, lookup]
    assert together(2, count_for_few_and_many) == [[expected] * 2] * 2


def all_rows(layer):
    return layer(torch.arange(IDS).repeat(4), torch.arange(len(FEATURES) * IDS + 1))


def train_with_everything(ranks):
    """On the batches of some ranks: compiled, scaled, accumulated, clipped and prefetched."""
    rule = ADAGRAD | {"lr": 0.1, "eps": 0.01}
    tables = {name: {"dim": each["dim"], "optimizer": rule} for name, each in TABLES.items()}
    model = layer = collected(tables=tables)
    optimizer, scaler = Optimizer(layer), torch.amp.GradScaler("cpu")
    if dist.is_initialized():
        model = torch.compile(DistributedDataParallel(layer), backend="aot_eager", dynamic=True)
        ranks = [dist.get_rank()]
    loader = [batch(10 * step + rank) for step in range(6) for rank in ranks]
    passes = 2 * len(ranks)
    for done, inputs in enumerate(Prefetcher(loader, {layer: lambda inputs: inputs}, depth=2), 1):
        holds_back = done % passes and model is not layer
        with model.no_sync() if holds_back else contextlib.nullcontext():
            with torch.autocast("cpu", torch.bfloat16):
                loss = loss_of(model(*inputs)) / passes
            scaler.scale(loss).backward()
        if done % passes == 0:
            scaler.unscale_(optimizer)
            assert torch.nn.utils.clip_grad_norm_(layer.parameters(), 0.5) > 0.5
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    return all_rows(layer).detach()


def test_ranks_that_use_everything_at_once_agree_with_one_process():
    assert_agree(together(2, train_with_everything, None), [train_with_everything([0, 1])] * 2)


def save_and_resume(folder):
    layer = collected(folder / "rows")
    checkpoints = Checkpointer(layer)
    train(layer)
    rows = all_rows(layer)
    checkpoints.save(folder / "saved")
    checkpoints.commit(folder / "dense", extra=4)
    train(layer)
    assert checkpoints.resume(folder / "dense") == 4
    assert_same(all_rows(layer), rows)
    return rows.detach()


def test_ranks_resume_a_collection_and_one_process_loads_it(tmp_path):
    rows = together(2, save_and_resume, tmp_path)[0]
    layer = collected()
    Checkpointer(layer).load(tmp_path / "saved")
    assert_same(all_rows(layer), rows)
