"""TorchRec's own DLRM, pipeline and optimizers, with its tables in memory and on SSD.

    torchrun --standalone --nproc-per-node 2 torchrec_dlrm.py

The clicks are generated, and their ids span all of int64. Each report follows a commit: kill the
job, start it again, and it goes on from the last one.
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torchrec
from torchrec.datasets.utils import Batch
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.models.dlrm import DLRM, DLRMTrain
from torchrec.optim import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter

import embertier.torch
import embertier.torchrec

FEATURES, DIM, SAMPLES = ["user", "item", "shop"], 16, 512


def generate(step: int) -> Batch:
    """Popular ids are drawn more often, and an odd item is clicked."""
    random = torch.Generator().manual_seed(step * dist.get_world_size() + dist.get_rank())
    ids = (1e6 ** torch.rand(len(FEATURES), SAMPLES, generator=random)).long()
    hashed = (ids * 0x5851F42D4C957F2D).view(-1)
    bags = torchrec.KeyedJaggedTensor(FEATURES, hashed, lengths=torch.ones_like(hashed))
    return Batch(torch.rand(SAMPLES, 4, generator=random), bags, ids[1] % 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", type=Path, default=Path("torchrec-dlrm"))
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--init-method", default="env://", help="where the ranks meet")
    options = parser.parse_args()
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", options.init_method, rank=rank, world_size=ranks)
    torch.manual_seed(0)

    tables = [torchrec.EmbeddingBagConfig(1000, DIM, name) for name in FEATURES]
    bags = torchrec.EmbeddingBagCollection(tables, device=torch.device("meta"))
    model = DLRMTrain(DLRM(bags, 4, [32, DIM], [32, 1]))

    config = {
        "optimizer": {"kind": "rowwise_adagrad", "lr": 0.1},
        "host": {"capacity": "2MiB"},
        "ssd": {"path": options.folder / "tables"},
    }
    sharder = embertier.torchrec.EmbeddingBagCollectionSharder(config)
    model = DistributedModelParallel(model, sharders=[sharder])

    parameters = dict(in_backward_optimizer_filter(model.named_parameters()))
    dense = KeyedOptimizerWrapper(parameters, lambda each: torch.optim.Adagrad(each, lr=0.05))
    optimizer = CombinedOptimizer([model.fused_optimizer, dense])
    pipeline = TrainPipelineSparseDist(model, optimizer, torch.device("cpu"))
    checkpoints = embertier.torch.Checkpointer(model, optimizer=optimizer)

    with sharder.collection:
        steps = range(checkpoints.resume(options.folder / "dense") or 0, options.steps)
        batches = map(generate, steps)
        for step in steps:
            loss, _, _ = pipeline.progress(batches)
            if (step + 1) % 50 == 0 or step == steps[-1]:
                checkpoints.commit(options.folder / "dense", extra=step + 1)
                if rank == 0:
                    print(f"step {step + 1}: loss {loss:.4f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
