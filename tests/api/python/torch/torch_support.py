"""Models and processes for the PyTorch tests."""

import datetime
import multiprocessing
import os
import tempfile
import traceback
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
from support import DEADLINE, tiny

import embertier

IDS, DIM = 120, 5
NORMAL = {"initializer": {"kind": "normal", "stddev": 0.5}, "seed": 3}
ZEROS = {"initializer": {"kind": "constant", "value": 0}}
ADAGRAD = {"kind": "adagrad", "lr": 1, "eps": 0}

# With a tiny eps, a gradient near zero would turn rounding into a whole step.
OPTIMIZERS = {
    "sgd": ({"lr": 0.02}, torch.optim.SGD),
    "adagrad": ({"lr": 0.05, "eps": 0.01}, torch.optim.Adagrad),
    "adam": ({"lr": 0.01, "eps": 0.01}, torch.optim.SparseAdam),
}


def config(folder, kind="adagrad"):
    return tiny(folder, DIM, optimizer={"kind": kind} | OPTIMIZERS[kind][0], **NORMAL)


def rows_of(table):
    return torch.from_numpy(table.lookup(torch.arange(IDS)))


def assert_agree(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-5)


def assert_same(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


class Model(torch.nn.Module):
    """Two tables, one of them used twice, under a dense layer."""

    def __init__(self, folder, **sharding):
        super().__init__()
        torch.manual_seed(0)
        self.users = embertier.torch.Embedding(config(folder / "users", "adagrad"), **sharding)
        self.items = embertier.torch.Embedding(config(folder / "items", "adam"), **sharding)
        self.history = embertier.torch.EmbeddingBag(self.items.table, padding_idx=0)
        self.head = torch.nn.Linear(3 * DIM, 1)

    def forward(self, ids):
        parts = self.users(ids[:, 0]), self.items(ids[:, 1]), self.history(ids[:, 2:])
        return self.head(torch.cat(parts, dim=1))

    def close(self, commit=True):
        self.users.table.close(commit)
        self.items.table.close(commit)


class Job:
    """Trains a Model on batches that depend only on the step, alone or as one rank."""

    def __init__(self, folder, **ddp_options):
        self.module = self.model = Model(folder)
        self.rank, self.ranks = 0, 1
        if dist.is_initialized():
            self.model = torch.nn.parallel.DistributedDataParallel(self.module, **ddp_options)
            self.rank, self.ranks = dist.get_rank(), dist.get_world_size()
        self.dense = torch.optim.SGD(self.model.parameters(), lr=0.05, momentum=0.5)
        self.sparse = embertier.torch.Optimizer(self.model)
        self.schedule = torch.optim.lr_scheduler.ExponentialLR(self.sparse, 0.95)
        self.checkpoints = embertier.torch.Checkpointer(
            self.model, dense=self.dense, sparse=self.sparse, schedule=self.schedule
        )

    def batch(self, step):
        ids = torch.randint(IDS, (24, 6), generator=torch.Generator().manual_seed(step))
        return ids[self.rank :: self.ranks]

    def train(self, steps):
        """With prefetching, accumulation and clipping."""
        layers = {self.module.users: lambda ids: ids[:, 0], self.module.history: lambda ids: ids}
        for ids in embertier.torch.Prefetcher(map(self.batch, steps), layers):
            self.model.zero_grad()
            for half in ids.chunk(2):
                (self.model(half) - half[:, :1] % 3).square().mean().backward()
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
            self.dense.step()
            self.sparse.step()
            self.schedule.step()

    @torch.no_grad()
    def outcome(self):
        ids, module = torch.arange(IDS), self.module
        return [module.users(ids), module.items(ids), module.head.weight.clone()]


def in_processes(count, work, *arguments, exit_code=0):
    """Runs `work` in new processes, as the ranks of a group if several. Gives what each returned.

    They fork from a server that has imported torch, which takes seconds.
    """
    context = multiprocessing.get_context("forkserver")
    # It skips those that are not installed.
    context.set_forkserver_preload(
        ["embertier.torch", "embertier.torchrec", "pytest", "torch._dynamo"]
    )
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        processes = [
            context.Process(target=_run, args=(folder, rank, count, work, arguments))
            for rank in range(count)
        ]
        try:
            for process in processes:
                process.start()
            for process in processes:
                process.join(DEADLINE)
        finally:
            for process in processes:
                if process.is_alive():
                    process.kill()
                    process.join()
        failures = [file.read_text() for file in sorted(folder.glob("*.failure"))]
        assert not failures, "\n".join(failures)
        assert [process.exitcode for process in processes] == [exit_code] * count
        results = [folder / f"{rank}.pt" for rank in range(count)]
        return [torch.load(file) if file.exists() else None for file in results]


def _run(folder, rank, count, work, arguments):
    try:
        torch.set_num_threads(1)
        warnings.filterwarnings("error", "Embertier table ")
        if count > 1:
            os.environ["GLOO_SOCKET_IFNAME"] = "lo"
            timeout = datetime.timedelta(seconds=DEADLINE * 2)
            dist.init_process_group("gloo", f"file://{folder}/meet", timeout, count, rank)
        torch.save(work(*arguments), folder / f"{rank}.pt")
    except BaseException:
        (folder / f"{rank}.failure").write_text(f"rank {rank}: {traceback.format_exc()}")
        os._exit(1)


def together(count, work, *arguments):
    """`in_processes`, where no rank leaves while another may still be receiving from it."""
    return in_processes(count, _then_wait, work, *arguments)


def _then_wait(work, *arguments):
    result = work(*arguments)
    dist.barrier()
    dist.destroy_process_group()
    return result
