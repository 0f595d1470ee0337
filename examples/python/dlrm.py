"""DLRM on a click log in Criteo's format, with its 26 tables in one collection.

    python dlrm.py                # on a generated log
    python dlrm.py train.txt.gz --memory 2GiB
    torchrun --standalone --nproc-per-node 2 dlrm.py train.txt --folder dlrm-sharded

The tables share one budget of memory, and the other rows live on SSD. An id gets a row when it
comes again, and loses it when it stays away, so the log may be endless. It makes one pass, and
scores each row before it trains on it, so the loss and AUC are those of unseen data.
Each report follows a commit: kill the job, start it again, and it goes on from the last one.
"""

import argparse
import itertools
import os
import sys
import time
from pathlib import Path

import criteo
import torch
import torch.distributed as dist

import embertier.torch

DIM = 64


def tables_config(folder: Path, memory: str, min_count: int = 2, lifetime: int = 100_000) -> dict:
    return {
        "name": "dlrm",
        "dim": DIM,
        "initializer": {"kind": "normal", "stddev": 0.05},
        "optimizer": {"kind": "rowwise_adagrad", "lr": 0.05},
        "admission": {"min_count": min_count},
        "expiry": {"after_steps": lifetime},
        "host": {"capacity": memory},
        "ssd": {"path": folder / "tables"},
        "tables": {feature: {} for feature in criteo.FEATURES},
    }


def layers(*widths: int) -> torch.nn.Sequential:
    pairs = [(torch.nn.Linear(a, b), torch.nn.ReLU()) for a, b in itertools.pairwise(widths)]
    return torch.nn.Sequential(*itertools.chain(*pairs))


class DLRM(torch.nn.Module):
    def __init__(self, embeddings: embertier.torch.EmbeddingBagCollection) -> None:
        super().__init__()
        vectors = 1 + len(criteo.FEATURES)
        row, column = torch.tril_indices(vectors, vectors, -1)
        self.register_buffer("pairs", row * vectors + column, persistent=False)
        self.embeddings = embeddings
        self.bottom = layers(len(criteo.COUNTS), 512, 256, DIM)
        self.top = layers(DIM + len(row), 512, 256).append(torch.nn.Linear(256, 1))

    def forward(
        self, counts: torch.Tensor, ids: torch.Tensor, offsets: torch.Tensor
    ) -> torch.Tensor:
        dense = self.bottom(counts)
        vectors = torch.cat([dense, self.embeddings(ids, offsets)], dim=1).unflatten(1, (-1, DIM))
        products = (vectors @ vectors.mT).flatten(1).index_select(1, self.pairs)
        return self.top(torch.cat([dense, products], dim=1)).squeeze(1)


class Scores:
    """The loss and AUC of any number of rows, from a histogram of predictions for each label."""

    BINS = 10_000

    def __init__(self) -> None:
        self.loss = torch.zeros(1, dtype=torch.float64)
        self.histograms = torch.zeros(2 * self.BINS, dtype=torch.float64)

    def add(self, loss: torch.Tensor, logits: torch.Tensor, labels: torch.Tensor) -> None:
        bins = (logits.sigmoid() * (self.BINS - 1)).long() + labels.long() * self.BINS
        self.loss += loss.detach()
        self.histograms += bins.bincount(minlength=2 * self.BINS)

    def summarize(self) -> str:
        """Over all ranks, each of which calls it once."""
        if dist.is_initialized():
            dist.all_reduce(self.loss)
            dist.all_reduce(self.histograms)
        others, clicks = self.histograms.view(2, -1)
        auc = clicks @ (others.cumsum(0) - others / 2) / (clicks.sum() * others.sum())
        return f"loss {float(self.loss / self.histograms.sum()):.4f}, AUC {auc:.4f}"


def train(options: argparse.Namespace, rank: int, ranks: int) -> None:
    torch.manual_seed(0)
    config = tables_config(options.folder, options.memory, options.min_count, options.expire_after)
    embeddings = embertier.torch.EmbeddingBagCollection(config)  # Each rank opens its own shard.
    model = DLRM(embeddings)
    if ranks > 1:
        model = torch.nn.parallel.DistributedDataParallel(model)
    dense = torch.optim.Adam(model.parameters(), lr=0.002)
    sparse = embertier.torch.Optimizer(model)
    checkpoints = embertier.torch.Checkpointer(model, dense=dense, sparse=sparse)

    name, done = checkpoints.resume(options.folder / "dense") or (options.data.name, 0)
    if name != options.data.name:
        sys.exit(f"{options.folder} holds a job on {name}; give another --folder")
    if done and rank == 0:
        print(f"resuming after {done:,} rows", flush=True)

    loader = criteo.batches(options.data, options.batch_size, done, rank, ranks)
    batches = iter(embertier.torch.Prefetcher(loader, {embeddings: lambda b: (b.ids, b.offsets)}))
    while True:
        scores, rows, start = Scores(), 0, time.monotonic()
        for batch in itertools.islice(batches, options.commit_every):
            logits = model(batch.counts, batch.ids, batch.offsets)
            loss = torch.nn.functional.binary_cross_entropy_with_logits(
                logits, batch.labels, reduction="sum"
            )
            model.zero_grad()
            (loss * ranks / batch.rows).backward()  # Gradients are averaged over the ranks.
            dense.step()
            sparse.step()
            scores.add(loss, logits, batch.labels)
            rows += batch.rows
        if rows == 0:
            break
        done += rows
        checkpoints.commit(options.folder / "dense", extra=(name, done))
        summary, speed = scores.summarize(), rows / (time.monotonic() - start)
        if rank == 0:
            print(f"{done:,} rows: {summary} ({batch.progress:.0%}, {speed:,.0f}/s)", flush=True)
    embeddings.collection.close(commit=False)  # The last commit has everything.


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, nargs="?", help="text or .gz; by default generated")
    parser.add_argument("--folder", type=Path, default=Path("dlrm"), help="for the job's files")
    parser.add_argument("--memory", default="64MiB", help="for all the tables of a rank")
    parser.add_argument("--batch-size", type=positive, default=2048, help="over all ranks")
    parser.add_argument("--commit-every", type=positive, default=20, metavar="STEPS")
    parser.add_argument("--min-count", type=positive, default=2, help="steps until an id has a row")
    parser.add_argument("--expire-after", type=positive, default=100_000, metavar="STEPS")
    parser.add_argument("--generate", type=positive, default=300_000, metavar="ROWS")
    parser.add_argument("--init-method", default="env://", help="for torch.distributed")
    options = parser.parse_args()

    rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if options.data is None:
        options.data = options.folder / f"generated-{options.generate}.tsv"
        if rank == 0 and not options.data.exists():
            print(f"writing {options.data}", flush=True)
            options.folder.mkdir(parents=True, exist_ok=True)
            criteo.generate(options.data, options.generate)
    if ranks > 1:  # The other ranks wait here for the file.
        dist.init_process_group("gloo", options.init_method, rank=rank, world_size=ranks)
    try:
        train(options, rank, ranks)
    except (criteo.BadFile, embertier.Error) as error:
        sys.exit(str(error))
    if ranks > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
