"""The step of Criteo's 26 tables on CUDA tensors, beside torch.nn with all rows on that GPU.

A step is the pooled lookup, backward and Adagrad: 8,192 samples of dim 64, Zipf 1.05. With
EMBERTIER_GPU=emulated it runs on the CPU, which shows only that the program works.
"""

import os
import statistics
import time
from collections.abc import Callable

import criteo
import numpy as np
import torch

import embertier.torch

SCALE = float(os.environ.get("EMBERTIER_BENCH_SCALE", "1"))
EMULATED = os.environ.get("EMBERTIER_GPU") == "emulated"
DEVICE = torch.device("cpu" if EMULATED else "cuda:0")
SIZES = [max(3, int(min(rows, 1_000_000) * SCALE)) for rows in criteo.SIZES]
DIM, SAMPLES, WARM_UPS, ROUNDS = 64, max(8, int(8192 * SCALE)), 10, 21
Step = Callable[[torch.Tensor], None]


def draw_batches() -> list[torch.Tensor]:
    random, count = np.random.default_rng(0), WARM_UPS + ROUNDS
    features = []
    for rows in SIZES:
        chances = np.cumsum(np.arange(1, rows + 1) ** -1.05)
        features.append(chances.searchsorted(random.random((count, SAMPLES)) * chances[-1]))
    return list(torch.from_numpy(np.concatenate(features, axis=1)).to(DEVICE))


def stepping(
    layer: Callable[[torch.Tensor], torch.Tensor], optimizer: torch.optim.Optimizer
) -> Step:
    gradient = torch.randn(SAMPLES, len(SIZES) * DIM, device=DEVICE) / SAMPLES

    def step(ids: torch.Tensor) -> None:
        layer(ids).backward(gradient)
        optimizer.step()
        optimizer.zero_grad()

    return step


def plain_step() -> Step:
    bags = [
        torch.nn.EmbeddingBag(rows, DIM, mode="sum", sparse=True, device=DEVICE) for rows in SIZES
    ]

    def pool(ids: torch.Tensor) -> torch.Tensor:
        parts = zip(bags, ids.view(len(SIZES), SAMPLES, 1), strict=True)
        return torch.cat([bag(part) for bag, part in parts], dim=1)

    return stepping(pool, torch.optim.Adagrad([bag.weight for bag in bags], lr=0.05))


def filled(gpu_rows: int) -> embertier.Collection:
    group = embertier.Collection(
        {
            "dim": DIM,
            "initializer": {"kind": "normal"},
            "optimizer": {"kind": "adagrad", "lr": 0.05},
            "gpu": {"rows": gpu_rows, "device": "emulated" if EMULATED else 0},
            "host": {"rows": sum(SIZES) * 5 // 4},
            "tables": {f"t{i}": {} for i in range(len(SIZES))},
        }
    )
    for name, rows in zip(group, SIZES, strict=True):
        for keys in torch.arange(rows - 1, -1, -1, device=DEVICE).split(131_072):
            group[name].lookup(keys, insert=True)
    return group


def milliseconds(step: Step, ids: torch.Tensor) -> float:
    start = time.perf_counter()
    step(ids)
    if not EMULATED:
        torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1e3


def main() -> None:
    batches, plain = draw_batches(), plain_step()
    offsets = torch.arange(len(SIZES) * SAMPLES + 1, device=DEVICE)
    print(f"| On the GPU ({DEVICE}) | Embertier, ms | torch.nn, ms |\n|---|---|---|")
    for name, share in (("all", 1.25), ("a tenth", 0.1), ("a hundredth", 0.01)):
        with filled(int(sum(SIZES) * share)) as group:
            layer = embertier.torch.EmbeddingBagCollection(group).to(DEVICE)
            ours = stepping(
                lambda ids, layer=layer: layer(ids, offsets), embertier.torch.Optimizer(layer)
            )
            rounds = [[milliseconds(step, ids) for step in (ours, plain)] for ids in batches]
        medians = [statistics.median(each) for each in zip(*rounds[WARM_UPS:], strict=True)]
        print(f"| {name} | {medians[0]:.2f} | {medians[1]:.2f} |", flush=True)


if __name__ == "__main__":
    main()
