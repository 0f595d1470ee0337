"""Collections: a step beside FBGEMM's, the cost of many tables, a shared budget, and DLRM.

Arguments pick cases by a part of their name. EMBERTIER_BENCH_SCALE shrinks tables and turns.
Ids are drawn by Zipf 1.05, one for each bag. SSD tiers go under TMPDIR.
"""

import contextlib
import itertools
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import numpy as np
import torch
from python_bench import SCALE, fbgemm_layer, interleave, ratio, report, run_chosen, torch_step

import embertier.torch

sys.path.append(str(Path(__file__).parents[1] / "examples/python"))
import criteo
import dlrm

MIB = 2**20
TRAINED = {"initializer": {"kind": "normal"}, "optimizer": {"kind": "rowwise_adagrad", "lr": 0.05}}


def scaled(count: int, least: int = 3) -> int:
    return max(min(least, count), int(count * SCALE))


@cache
def zipf(rows: int) -> tuple[np.ndarray, np.ndarray]:
    """The cumulative chances of the ranks, and each rank's id."""
    chances = np.cumsum(np.arange(1, rows + 1) ** -1.05)
    return chances / chances[-1], np.random.default_rng(rows).permutation(rows)


def draw(random: np.random.Generator, rows: int, count: int) -> np.ndarray:
    chances, ids = zipf(rows)
    return ids[chances.searchsorted(random.random(count))]


def fill(table: embertier.Table, rows: int, first: int = 0) -> None:
    for start in range(0, rows, 16_384):
        table.lookup(first + np.arange(start, min(start + 16_384, rows)), insert=True)


def room_for(rows: int) -> dict:
    """A host tier fills unevenly, so it needs a margin."""
    return {"rows": rows + rows // 4 + 1024}


@dataclass(frozen=True)
class Workload:
    sizes: list[int]
    dim: int
    batch: int

    @property
    def names(self) -> list[str]:
        return [f"t{i}" for i in range(len(self.sizes))]

    def batches(self, seed: int) -> Iterator[np.ndarray]:
        """Without end, and each with one feature's ids after another's."""
        random = np.random.default_rng(seed)
        while True:
            yield np.concatenate([draw(random, rows, self.batch) for rows in self.sizes])

    def offsets(self) -> np.ndarray:
        return np.arange(len(self.sizes) * self.batch + 1)

    def gradient(self) -> np.ndarray:
        shape = self.batch, len(self.sizes) * self.dim
        return np.random.default_rng(0).standard_normal(shape, np.float32) / self.batch

    def filled(self, **tiers: object) -> embertier.Collection:
        tables = {name: {} for name in self.names}
        group = embertier.Collection(TRAINED | {"dim": self.dim, "tables": tables} | tiers)
        for name, rows in zip(self.names, self.sizes, strict=True):
            fill(group[name], rows)
        return group


CRITEO_SIZES = [scaled(min(rows, 1_000_000), 1000) for rows in criteo.SIZES]
CRITEO = Workload(CRITEO_SIZES, dim=64, batch=4096)
MANY = Workload([scaled(20_000, 100)] * 200, dim=16, batch=512)


def numpy_step(
    tables: embertier.Collection | embertier.Table,
    offsets: np.ndarray,
    gradient: np.ndarray,
    ids: np.ndarray,
) -> None:
    tables.lookup_pooled(ids, offsets)
    tables.apply_pooled_gradients(ids, offsets, gradient)


def step(name: str, work: Workload) -> None:
    """The pooled lookup and the row-wise Adagrad update, with all rows in memory."""
    batches = list(itertools.islice(work.batches(0), 61))
    offsets, gradient = work.offsets(), work.gradient()

    def stepper(layer: Callable, optimizer: object) -> Callable[[int], None]:
        run = partial(torch_step, layer, optimizer, torch.from_numpy(gradient))
        return lambda i: run(torch.from_numpy(batches[i % len(batches)]), torch.from_numpy(offsets))

    with contextlib.ExitStack() as stack:
        group = stack.enter_context(work.filled(host=room_for(sum(work.sizes))))
        ours = embertier.torch.EmbeddingBagCollection(group)
        bags = torch.nn.ModuleList()
        for table_name, rows in zip(work.names, work.sizes, strict=True):
            config = TRAINED | {"name": table_name, "dim": work.dim, "host": room_for(rows)}
            table = stack.enter_context(embertier.Table(config))
            fill(table, rows)
            bags.append(embertier.torch.EmbeddingBag(table, "sum"))

        def separate(ids: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
            parts, starts = ids.split(work.batch), offsets[: work.batch]
            return torch.cat([bag(part, starts) for bag, part in zip(bags, parts, strict=True)], 1)

        contenders = {
            "collection": stepper(ours, embertier.torch.Optimizer(ours)),
            "numpy": lambda i: numpy_step(group, offsets, gradient, batches[i % len(batches)]),
            "separate": stepper(separate, embertier.torch.Optimizer(bags)),
        }
        if fbgemm := fbgemm_layer(name, work.sizes, work.dim, "EXACT_ROWWISE_ADAGRAD"):
            contenders["fbgemm"] = stepper(fbgemm, None)
        seconds = interleave(contenders, scaled(40))
    peers = [peer for peer in ("fbgemm", "separate") if peer in seconds]
    speedups = {f"speedup_vs_{p}": ratio(seconds[p], seconds["collection"]) for p in peers}
    report(name, seconds, **speedups, torch_threads=torch.get_num_threads())


def on_ssd(folder: Path, capacity: int) -> dict:
    return {"host": {"capacity": f"{capacity}B"}, "ssd": {"path": folder}}


def await_quiet() -> None:
    """So that no contender pays for the background work of the one before."""
    before = -1.0
    while time.process_time() - before > 0.002:
        before = time.process_time()
        time.sleep(0.03)


def process_status(field: str) -> int:
    """In bytes."""
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{field}:")[1].split()[0])


def resources_used(folder: Path, budget: int) -> tuple[int, int]:
    """The most descriptors and bytes that filling, training and committing add to this process."""
    batches, offsets, gradient = MANY.batches(0), MANY.offsets(), MANY.gradient()
    memory, descriptors = process_status("VmRSS"), [len(os.listdir("/proc/self/fd"))]
    with MANY.filled(**on_ssd(folder, budget)) as group:
        for done in range(scaled(60)):
            numpy_step(group, offsets, gradient, next(batches))
            if done % 20 == 0:
                group.commit()
            descriptors.append(len(os.listdir("/proc/self/fd")))
    return max(descriptors) - descriptors[0], process_status("VmHWM") - memory


def index_bytes_per_key(folder: Path) -> int:
    """As `embertier check` states it."""
    config = folder / "check.toml"
    config.write_text(f"dim = {MANY.dim}\nssd.path = 'unused'\n[tables.a]\n")
    command = [sys.executable, "-m", "embertier", "check", config, "--json"]
    tiers = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)["tiers"]
    return tiers[-1]["memory"]["host_bytes_per_key"]


def many_on_ssd(name: str, folder: Path) -> None:
    """The peer has the same rows in one table, under disjoint keys. Five steps precede a commit."""
    budget = scaled(50 * MIB, MIB)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as new_process:
        descriptors, memory = new_process.submit(resources_used, folder / "alone", budget).result()

    firsts = np.arange(len(MANY.sizes)) << 32
    shifts, offsets, gradient = firsts.repeat(MANY.batch), MANY.offsets(), MANY.gradient()
    by_bag = np.concatenate(np.split(gradient, len(MANY.sizes), axis=1))
    merged_config = TRAINED | {"dim": MANY.dim} | on_ssd(folder / "merged", budget)
    with (
        MANY.filled(**on_ssd(folder / "collection", budget)) as group,
        embertier.Table(merged_config) as merged,
    ):
        for first, rows in zip(firsts, MANY.sizes, strict=True):
            fill(merged, rows, first)
        ours, theirs = MANY.batches(0), MANY.batches(0)

        def train(who: str) -> None:
            for _ in range(5):
                if who == "commit":
                    numpy_step(group, offsets, gradient, next(ours))
                else:
                    numpy_step(merged, offsets, by_bag, next(theirs) + shifts)
            await_quiet()

        commits = {"commit": lambda _: group.commit(), "merged_commit": lambda _: merged.commit()}
        seconds = interleave(commits, scaled(15), train, warm_ups=2)
    report(
        name,
        seconds,
        commit_over_merged=ratio(seconds["commit"], seconds["merged_commit"]),
        descriptors=descriptors,
        memory_mib=memory / MIB,
        budget_mib=budget / MIB,
        ssd_index_mib=index_bytes_per_key(folder) * sum(MANY.sizes) / MIB,
    )


def ssd_reads(tables: embertier.Collection | embertier.Table) -> int:
    """The misses of the host tier, where every key is stored."""
    return tables.stats()["tiers"]["ssd"]["hits"]


def swap(name: str, folder: Path) -> None:
    """Nine tenths of the lookups go to the narrow table, then the wide one, then the narrow again.

    Misses count in the last third of a phase. The peers are two tables that split the same budget.
    The best split is found anew for each phase, which no split that stays fixed can beat.
    """
    dims, rows, budget = {"narrow": 8, "wide": 128}, scaled(500_000), scaled(8 * MIB, MIB // 4)
    random, length = np.random.default_rng(0), scaled(240)
    phases = {
        f"to_{busy}" if number else "first": [
            {each: draw(random, rows, 9000 if each == busy else 1000) for each in dims}
            for _ in range(length)
        ]
        for number, busy in enumerate(["narrow", "wide", "narrow"])
    }

    def replay(tables: embertier.Collection | embertier.Table, pick: Callable) -> np.ndarray:
        settled = []
        for phase in phases.values():
            for done, batch in enumerate(phase):
                if done == length * 2 // 3:
                    before = ssd_reads(tables)
                tables.lookup(pick(batch))
            settled.append(ssd_reads(tables) - before)
        return np.array(settled)

    def alone(table: str, capacity: int) -> embertier.Table:
        return embertier.Table({"dim": dims[table]} | on_ssd(folder / table, capacity))

    config = on_ssd(folder / "both", budget) | {"tables": {t: {"dim": d} for t, d in dims.items()}}
    with embertier.Collection(config) as group:
        for each in dims:
            fill(group[each], rows)
            with alone(each, budget) as table:
                fill(table, rows)
    with embertier.Collection(config) as group:
        shared = replay(group, lambda batch: batch)

    percents = [2, 5, 10, 15, 20, 30, 50, 70, 80, 90, 95]  # For the narrow table.
    split = np.zeros((len(percents), len(phases)), int)
    for i, percent in enumerate(percents):
        for each, share in zip(dims, (percent, 100 - percent), strict=True):
            with alone(each, budget * share // 100) as table:
                split[i] += replay(table, lambda batch, each=each: batch[each])
    for i, phase in list(enumerate(phases))[1:]:
        report(
            f"{name}/{phase}",
            {},
            misses=int(shared[i]),
            best_split_misses=int(split[:, i].min()),
            best_narrow_percent=percents[split[:, i].argmin()],
            over_best_split=shared[i] / split[:, i].min(),
        )
    report(f"{name}/both", {}, over_one_split=shared[1:].sum() / split[:, 1:].sum(axis=1).min())


class Trainer:
    """DLRM on one collection, with ids that never repeat a batch. A turn is several steps."""

    WORK, STEPS = Workload(CRITEO_SIZES, dlrm.DIM, batch=2048), 6

    def __init__(self, group: embertier.Collection) -> None:
        self.group, self.tiered = group, "ssd" in group.stats()["tiers"]
        self.layer = embertier.torch.EmbeddingBagCollection(group)
        torch.manual_seed(0)
        self.model = dlrm.DLRM(self.layer)
        self.dense = torch.optim.SGD(self.model.parameters(), lr=0.01)
        self.sparse = embertier.torch.Optimizer(self.model)
        self.counts = torch.rand(self.WORK.batch, len(criteo.COUNTS))
        self.labels = torch.rand(self.WORK.batch).round()
        self.offsets = torch.from_numpy(self.WORK.offsets())
        self.gradient = torch.from_numpy(self.WORK.gradient())
        self.source = map(torch.from_numpy, self.WORK.batches(0))
        self.batches = [next(self.source)]

    def draw(self) -> None:
        """The first batch of a turn is the one that the last turn prefetched."""
        self.batches = [self.batches[-1], *itertools.islice(self.source, self.STEPS)]

    def turn(self, step: Callable[["Trainer", torch.Tensor], None]) -> None:
        for ids, following in itertools.pairwise(self.batches):
            if self.tiered:
                self.layer.prefetch(following, self.offsets)
            step(self, ids)
        if self.tiered:  # Prefetches finish in order, so this one outlasts the turn's.
            self.group.prefetch({self.WORK.names[0]: following[:1]}).wait()

    def whole_step(self, ids: torch.Tensor) -> None:
        logits = self.model(self.counts, ids, self.offsets)
        torch.nn.functional.binary_cross_entropy_with_logits(logits, self.labels).backward()
        self.dense.step()
        self.sparse.step()
        self.model.zero_grad()

    def embedding_step(self, ids: torch.Tensor) -> None:
        torch_step(self.layer, self.sparse, self.gradient, ids, self.offsets)


def read_into_page_cache(folder: Path) -> None:
    with open(os.devnull, "wb") as sink:
        for path in filter(Path.is_file, folder.rglob("*")):
            with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
                while os.sendfile(sink.fileno(), file.fileno(), None, 1 << 30):
                    pass


def tiered_dlrm(name: str, folder: Path, direct: bool, percent: int) -> None:
    """The peer has only a host tier, with all the rows, and does not prefetch."""
    work, rows = Trainer.WORK, sum(CRITEO_SIZES)
    tiers = {"host": {"rows": rows * percent // 100}, "ssd": {"path": folder, "direct_io": direct}}
    with work.filled(host=room_for(rows)) as in_memory, work.filled(**tiers) as tiered:
        tiered.commit()
        trainers = {"tiered": Trainer(tiered), "memory": Trainer(in_memory)}

        def prepare(who: str) -> None:
            trainers[who].draw()
            await_quiet()
            if who == "tiered" and not direct:  # Some machines take idle pages back.
                read_into_page_cache(folder)

        # Until the traffic has replaced the rows that the fill left in memory.
        prepare("tiered")
        enough = ssd_reads(tiered) + 1.5 * tiers["host"]["rows"]
        while ssd_reads(tiered) < enough:
            trainers["tiered"].draw()
            trainers["tiered"].turn(Trainer.embedding_step)

        for part, step in (("whole", Trainer.whole_step), ("embedding", Trainer.embedding_step)):
            turns, before = scaled(12), ssd_reads(tiered)
            contenders = {
                who: lambda _, t=t, step=step: t.turn(step) for who, t in trainers.items()
            }
            seconds = interleave(contenders, turns, prepare, warm_ups=1)
            reads = ssd_reads(tiered) - before
            report(
                f"{name}/{part}",
                {who: [turn / Trainer.STEPS for turn in each] for who, each in seconds.items()},
                of_memory=ratio(seconds["memory"], seconds["tiered"]),
                ssd_reads_per_step=reads // ((turns + 1) * Trainer.STEPS),
            )


def dlrm_threads(name: str) -> None:
    """The whole step with all rows in memory, where our helpers meet torch's threads."""
    work, host = Trainer.WORK, room_for(sum(CRITEO_SIZES))
    with work.filled(host=host) as default, work.filled(host=host, threads=1) as one:
        trainers = {"default": Trainer(default), "one_thread": Trainer(one)}
        turns = {who: lambda _, t=t: t.turn(Trainer.whole_step) for who, t in trainers.items()}
        seconds = interleave(turns, scaled(30), lambda who: trainers[who].draw(), warm_ups=1)
    steps = {who: [turn / Trainer.STEPS for turn in each] for who, each in seconds.items()}
    report(name, steps, speedup=ratio(seconds["one_thread"], seconds["default"]))


def in_new_folder(case: Callable[..., None], name: str, **options: object) -> None:
    with tempfile.TemporaryDirectory(prefix="embertier-bench-") as folder:
        case(name, Path(folder), **options)


def main() -> None:
    cases = {
        "collection/step/criteo": partial(step, work=CRITEO),
        "collection/step/many": partial(step, work=MANY),
        "collection/ssd/many": partial(in_new_folder, many_on_ssd),
        "collection/swap": partial(in_new_folder, swap),
        "collection/dlrm/threads": dlrm_threads,
    }
    for reads, percent in itertools.product(("warm", "direct"), (10, 1)):
        case = partial(in_new_folder, tiered_dlrm, direct=reads == "direct", percent=percent)
        cases[f"collection/dlrm/{reads}/{percent}%"] = case
    run_chosen(cases)


if __name__ == "__main__":
    main()
