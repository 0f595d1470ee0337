"""TorchRec's DLRM under its pipeline, on our tables and on its own fused CPU tables.

Run it with scripts/python --env torchrec-stable. Arguments and EMBERTIER_BENCH_SCALE are as for
collection_bench.py. All rows are in memory, and both sides run row-wise Adagrad.
"""

import itertools
import os
import tempfile
from functools import partial

import torch
import torch.distributed as dist
from collection_bench import Trainer, room_for, scaled
from python_bench import fbgemm_ops, interleave, ratio, report, run_chosen

# ruff: noqa: E402
fbgemm_ops("torchrec", "training")  # Before TorchRec loads it, with its vector code off.

import torchrec
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.datasets.utils import Batch
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist, embeddingbag
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.models.dlrm import DLRM, DLRMTrain
from torchrec.optim import CombinedOptimizer, KeyedOptimizerWrapper, RowWiseAdagrad
from torchrec.optim.optimizers import in_backward_optimizer_filter

import embertier.torchrec

WORK, COUNTS, CPU = Trainer.WORK, 13, torch.device("cpu")


class Job:
    """Every step has new ids, and both sides see the same ones."""

    def __init__(self, sharder: embeddingbag.EmbeddingBagCollectionSharder) -> None:
        tables = [
            torchrec.EmbeddingBagConfig(rows, WORK.dim, name)
            for name, rows in zip(WORK.names, WORK.sizes, strict=True)
        ]
        bags = torchrec.EmbeddingBagCollection(tables, device=torch.device("meta"))
        _apply_optimizer_in_backward(RowWiseAdagrad, bags.parameters(), {"lr": 0.05})
        torch.manual_seed(0)
        model = DLRMTrain(DLRM(bags, COUNTS, [512, 256, WORK.dim], [512, 256, 1]))
        # The planner places the tables, but may not give the small ones a dense optimizer.
        kinds = [kind for kind in sharder.sharding_types("cpu") if kind != "data_parallel"]
        fused = {name: ParameterConstraints(kinds) for name in WORK.names}
        topology = Topology(dist.get_world_size(), "cpu")
        planner = EmbeddingShardingPlanner(topology, WORK.batch, constraints=fused)
        plan = planner.collective_plan(model, [sharder], dist.group.WORLD)
        self.model = DistributedModelParallel(model, plan=plan, sharders=[sharder])

        parameters = dict(in_backward_optimizer_filter(self.model.named_parameters()))
        dense = KeyedOptimizerWrapper(parameters, partial(torch.optim.SGD, lr=0.01))
        optimizer = CombinedOptimizer([self.model.fused_optimizer, dense])
        self.pipeline = TrainPipelineSparseDist(self.model, optimizer, CPU)
        self.gradient = torch.from_numpy(WORK.gradient())
        self.source, self.drawn = WORK.batches(dist.get_rank()), []
        self.batches = (self.drawn.pop(0) for _ in itertools.count())

    def draw(self) -> None:
        """As many batches as the pipeline may ask for in a step."""
        while len(self.drawn) < 3:
            ids = torch.from_numpy(next(self.source))
            lengths = torch.ones(len(ids), dtype=torch.int32)
            sparse = torchrec.KeyedJaggedTensor(WORK.names, ids, lengths=lengths)
            labels = torch.rand(WORK.batch).round()
            self.drawn.append(Batch(torch.rand(WORK.batch, COUNTS), sparse, labels))

    def whole(self, _: int) -> None:
        self.pipeline.progress(self.batches)

    def embedding(self, _: int) -> None:
        bags = self.model.module.model.sparse_arch.embedding_bag_collection
        bags(next(self.batches).sparse_features).values().backward(self.gradient)


def on_rank(rank: int, ranks: int, folder: str, name: str) -> None:
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "LOCAL_WORLD_SIZE": str(ranks)}
    torch.set_num_threads(max(1, torch.get_num_threads() // ranks))
    dist.init_process_group("gloo", f"file://{folder}/meet", rank=rank, world_size=ranks)
    config = {"host": room_for(sum(WORK.sizes) // ranks)}
    sharder = embertier.torchrec.EmbeddingBagCollectionSharder(config)
    jobs = {"ours": Job(sharder), "fused": Job(embeddingbag.EmbeddingBagCollectionSharder())}
    for table, rows in zip(WORK.names, WORK.sizes, strict=True):
        ids = torch.arange(rows).numpy()
        sharder.collection[table].lookup(ids[embertier.shard_of(ids, ranks) == rank], insert=True)

    def prepare(who: str) -> None:
        jobs[who].draw()
        dist.barrier()

    for part in ("embedding", "whole"):
        steps = {who: getattr(job, part) for who, job in jobs.items()}
        seconds = interleave(steps, scaled(40), prepare)
        if rank == 0:
            report(f"{name}/{part}", seconds, speedup=ratio(seconds["fused"], seconds["ours"]))
    dist.barrier()
    dist.destroy_process_group()


def dlrm(name: str, ranks: int) -> None:
    with tempfile.TemporaryDirectory(prefix="embertier-bench-") as folder:
        torch.multiprocessing.spawn(on_rank, (ranks, folder, name), ranks)


if __name__ == "__main__":
    run_chosen({f"torchrec/ranks{ranks}": partial(dlrm, ranks=ranks) for ranks in (1, 2)})
