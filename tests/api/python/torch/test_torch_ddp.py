"""What people do with several ranks, done to a torch.nn model and to ours."""

import contextlib
import math

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms import Join
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch_rig import ALL, FIRST_ROWS, LR, ROWS, TABLE
from torch_support import assert_agree, together

import embertier


class Net(torch.nn.Module):
    def __init__(self, ours):
        super().__init__()
        self.ours = ours
        self.always, self.sometimes = (
            embertier.torch.Embedding(TABLE)
            if ours
            else torch.nn.Embedding.from_pretrained(FIRST_ROWS.clone(), freeze=False)
            for _ in range(2)
        )
        self.gain = torch.nn.Parameter(torch.ones(()))
        self.optimizers = [torch.optim.SGD(self.parameters())]
        self.optimizers += [embertier.torch.Optimizer(self)] if ours else []

    def forward(self, ids, looks=True, uses=True):
        loss = (self.always(ids) * self.gain - 1).square().mean()
        extra = self.sometimes(ids).square().mean() if looks else 0
        return loss + extra if uses else loss

    def step(self, lr=LR):
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = lr
            optimizer.step()
        self.zero_grad()


def batches(count):
    generator = torch.Generator().manual_seed(dist.get_rank())
    return list(torch.randint(ROWS, (count, 5), generator=generator))


def with_an_unused_table(net, as_view):
    model = DistributedDataParallel(
        net, find_unused_parameters=True, gradient_as_bucket_view=as_view
    )
    on_one_rank, not_at_all = (True, dist.get_rank() == 0), (False, False)
    for passes in ([(True, True), not_at_all], [not_at_all], [on_one_rank], [not_at_all]):
        for ids, use in zip(batches(len(passes)), passes, strict=True):
            with contextlib.nullcontext() if use == passes[-1] else model.no_sync():
                model(ids, *use).backward()
        clip_grad_norm_(net.parameters(), 0.1)
        net.step()


def with_uneven_inputs(net, counts, enter=DistributedDataParallel.join, **options):
    model = DistributedDataParallel(net)
    for epoch in range(2):
        loader = batches(counts[(dist.get_rank() + epoch) % len(counts)])
        if net.ours:
            loader = embertier.torch.Prefetcher(loader, {net.always: lambda ids: ids})
        with enter(model, **options):
            for step, ids in enumerate(loader):
                model(ids).backward()
                clip_grad_value_(net.parameters(), 0.1)
                clip_grad_norm_(net.parameters(), 0.3)
                net.step(LR * (1 + step))


def with_a_step_after_the_join(net):
    model = DistributedDataParallel(net)
    with model.join():
        for ids in batches(1 + dist.get_rank()):
            net.zero_grad()
            model(ids).backward()
            clip_grad_value_(net.parameters(), 0.1)
    for parameter in net.parameters():  # Only the last rank's dense gradients are current.
        dist.broadcast(parameter.grad, dist.get_world_size() - 1)
    net.step()


def with_a_rank_that_joins_between_two_passes(net):
    model = DistributedDataParallel(net)
    batch = batches(1)[0]
    if not net.ours:  # Torch's own would drop the first pass's share of a rank that has joined.
        loss = model(batch)
        (loss * (2 if dist.get_rank() else 1)).backward()
        net.gain.grad = None
        net.step()
        return
    with model.join():
        for last in [False, True][: 1 + dist.get_rank()]:
            model(batch).backward()
            net.always.anchor.grad.norm()
            net.sometimes.anchor.grad.norm()
            if last:
                net.optimizers[1].step()


def with_a_join_that_throws(net):
    model = DistributedDataParallel(net)
    join = model.join(throw_on_early_termination=True)
    with pytest.raises(RuntimeError, match="exhausted"), join:
        for ids in batches(1 + dist.get_rank()):
            model(ids).backward()
            net.step()


def with_nan_on_one_rank(net):
    model = DistributedDataParallel(net)
    loss = model(*batches(1))
    loss = loss + net.always(ALL[:1]).sum() * (math.nan if dist.get_rank() == 0 else 1)
    loss.backward()
    assert next(net.always.parameters()).grad.isnan().any()
    for parameter in net.parameters():
        parameter.grad = torch.where(parameter.grad.isnan(), 0.0, parameter.grad)
    net.step()


def reduced_by_hand(net):
    for parameter in net.parameters():
        dist.broadcast(parameter.data, 0)
    net(*batches(1)).backward()
    for parameter in net.parameters():
        dist.all_reduce(parameter.grad.data)
        parameter.grad.data /= dist.get_world_size()
    net.step()


CASES = {
    "unused": lambda net: with_an_unused_table(net, as_view=False),
    "unused, with bucket views": lambda net: with_an_unused_table(net, as_view=True),
    "join": lambda net: with_uneven_inputs(net, [1, 4, 2]),
    "join with no batch": lambda net: with_uneven_inputs(net, [0, 2, 2], lambda m: Join([m])),
    "join, dividing by the active": lambda net: with_uneven_inputs(
        net, [3, 1, 2], divide_by_initial_world_size=False
    ),
    "join, disabled": lambda net: with_uneven_inputs(net, [2], enable=False),
    "a step after the join": with_a_step_after_the_join,
    "joining between two passes": with_a_rank_that_joins_between_two_passes,
    "a join that throws": with_a_join_that_throws,
    "nan": with_nan_on_one_rank,
    "reduced by hand": reduced_by_hand,
}


def run_all_cases():
    def outcome(case, ours):
        net = Net(ours)
        case(net)
        with torch.no_grad():
            return net.always(ALL), net.sometimes(ALL), net.gain.clone()

    return {name: [outcome(case, True), outcome(case, False)] for name, case in CASES.items()}


@pytest.fixture(scope="module")
def outcomes():
    return together(3, run_all_cases)


@pytest.mark.parametrize("name", CASES)
def test_every_rank_ends_as_with_torchs_layers(outcomes, name):
    for of_rank in outcomes:
        ours, theirs = of_rank[name]
        assert_agree(ours, theirs)
        assert not torch.equal(ours[0], FIRST_ROWS)


def log_on_one_rank():
    net = Net(ours=True)
    net(ALL).backward()
    if dist.get_rank() == 0:
        with pytest.warns(UserWarning, match="misses it"):
            net.always.anchor.grad.abs().max()
    net.step()


def test_a_statistic_on_one_rank_warns_and_holds_nobody_up():
    together(2, log_on_one_rank)
