"""Models and batches for the TorchRec tests, which scripts/test runs with --env."""

import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torchrec import KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology

sys.path.append(str(Path(__file__).parents[1] / "torch"))
from torch_support import assert_agree, assert_same, in_processes, together

__all__ = ["assert_agree", "assert_same", "in_processes", "together"]

CPU, META = torch.device("cpu"), torch.device("meta")
ROWS, DIM, SAMPLES = 200, 8, 16


def tiers(folder, **settings):
    """Most rows live on SSD."""
    return {"host": {"rows": 64}, "ssd": {"path": folder}} | settings


def random_for(step):
    return torch.Generator().manual_seed(1000 * dist.get_rank() + step)


def sparse_batch(features, random, weighted=False, samples=SAMPLES):
    """Bags of 0 to 3 ids, with duplicates in and between them."""
    lengths = torch.randint(4, (len(features) * samples,), generator=random, dtype=torch.int32)
    chances = torch.rand(int(lengths.sum()), generator=random)
    weights = torch.rand(len(chances), generator=random) + 0.5 if weighted else None
    return KeyedJaggedTensor(features, (chances.square() * ROWS).long(), weights, lengths)


def sharded(model, sharders, replicated=()):
    """Left alone, the planner would replicate such small tables, with no fused optimizer."""
    names = [name.split(".")[-2] for name in model.state_dict() if "embedding" in name]
    constraints = {
        name: ParameterConstraints(["data_parallel" if name in replicated else "table_wise"])
        for name in names
    }
    topology = Topology(dist.get_world_size(), "cpu")
    planner = EmbeddingShardingPlanner(topology, constraints=constraints)
    plan = planner.collective_plan(model, sharders, dist.group.WORLD)
    return DistributedModelParallel(model, plan=plan, sharders=sharders)


def started(model, sharders, replicated=()):
    """The sharded model, loaded with weights that depend only on their names' order."""
    random = torch.Generator().manual_seed(0)
    weights = {
        name: (torch.rand(each.shape, generator=random) - 0.5) * 0.6
        for name, each in model.state_dict().items()
    }
    model = sharded(model, sharders, replicated)
    assert not any(model.load_state_dict(weights))
    return model


def every_id(features):
    """A batch that reads each row in a bag of its own."""
    count = len(features) * ROWS
    ones = torch.ones(count, dtype=torch.int32)
    return KeyedJaggedTensor(features, torch.arange(count) % ROWS, ones.float(), ones)
