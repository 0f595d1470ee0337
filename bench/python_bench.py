"""What Python adds to a lookup, a PyTorch step beside torch's own and FBGEMM's, and hash_ids.

Arguments pick cases by a part of their name. EMBERTIER_BENCH_SCALE shrinks tables and turns.
"""

import ctypes
import importlib
import os
import platform
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import embertier
from embertier import _paths

SCALE = float(os.environ.get("EMBERTIER_BENCH_SCALE", 1))
ROWS, TURNS = max(1000, int(1_000_000 * SCALE)), max(3, int(200 * SCALE))
BATCH, DIM, BAG = 16_384, 64, 16


def interleave(
    contenders: dict[str, Callable[[int], object]],
    turns: int,
    prepare: Callable[[str], object] = lambda name: None,
    warm_ups: int = 3,
) -> dict[str, list[float]]:
    """Seconds for each turn. The order rotates, and every contender gets its own batch number.

    `prepare` gets a contender's name before each of its turns, and is not timed.
    """
    names = list(contenders)
    seconds: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(-warm_ups, turns):
        for place in range(len(names)):
            name = names[(turn + place) % len(names)]
            prepare(name)
            start = time.perf_counter()
            contenders[name](turn * len(names) + place)
            if turn >= 0:
                seconds[name].append(time.perf_counter() - start)
    return seconds


def ratio(top: list[float], bottom: list[float]) -> float:
    return statistics.median(a / b for a, b in zip(top, bottom, strict=True))


def report(name: str, seconds: dict[str, list[float]], **ratios: float) -> None:
    figures = {f"{who}_ms": 1000 * statistics.median(each) for who, each in seconds.items()}
    shown = (f"{label}={round(value, 3)}" for label, value in (figures | ratios).items())
    print(name, *shown, flush=True)


def run_chosen(cases: dict[str, Callable[[str], None]]) -> None:
    """Runs those that the command line picks. Each gets its own name."""
    for name, case in cases.items():
        if any(part in name for part in sys.argv[1:] or [""]):
            case(name)


def full_table(**settings: object) -> embertier.Table:
    table = embertier.Table({"dim": DIM, "host": {"rows": ROWS + ROWS // 4}} | settings)
    for start in range(0, ROWS, BATCH):
        table.lookup(np.arange(start, min(start + BATCH, ROWS)), insert=True)
    return table


def key_batches(distribution: str) -> list[np.ndarray]:
    random = np.random.default_rng(0)
    chances = 1 / np.arange(1, ROWS + 1) ** (1.05 if distribution == "zipf" else 0)
    ranks = random.choice(ROWS, (61, BATCH), p=chances / chances.sum())
    return list(random.permutation(ROWS)[ranks])


def lookup(name: str, distribution: str) -> None:
    """The native side is the library's C entry point, with its arguments and buffer ready-made."""
    batches = key_batches(distribution)
    out, native_out = (np.empty((BATCH, DIM), np.float32) for _ in range(2))
    call = ctypes.CDLL(str(_paths.library_path())).embertier_lookup
    pointer, size = ctypes.c_void_p, ctypes.c_size_t
    call.restype = pointer
    with full_table() as table:
        rest = size(BATCH), pointer(native_out.ctypes.data), size(out.size), None
        ready = [(pointer(table._c_handle()), pointer(keys.ctypes.data), *rest) for keys in batches]

        def native(i: int) -> None:
            if call(*ready[i % len(ready)]):
                sys.exit("the native lookup failed")

        seconds = interleave(
            {
                "native": native,
                "python": lambda i: table.lookup(batches[i % len(batches)]),
                "python_out": lambda i: table.lookup(batches[i % len(batches)], out=out),
            },
            5 * TURNS,
        )
    report(
        name,
        seconds,
        python_over_native=ratio(seconds["python"], seconds["native"]),
        python_out_over_native=ratio(seconds["python_out"], seconds["native"]),
    )


def training_step(name: str, distribution: str) -> None:
    """Forward, backward and an Adagrad update of summed bags."""
    import torch

    batches = [torch.from_numpy(keys) for keys in key_batches(distribution)]
    offsets = torch.arange(0, BATCH + 1, BAG)
    gradient = torch.randn(BATCH // BAG, DIM)

    def stepper(layer: torch.nn.Module, optimizer: torch.optim.Optimizer | None) -> Callable:
        return lambda i: torch_step(layer, optimizer, gradient, batches[i % len(batches)], offsets)

    adagrad = {"kind": "adagrad", "lr": 0.05}
    with full_table(initializer={"kind": "normal"}, optimizer=adagrad) as table:
        ours = embertier.torch.EmbeddingBag(table, "sum", include_last_offset=True)
        theirs = torch.nn.EmbeddingBag(ROWS, DIM, mode="sum", sparse=True, include_last_offset=True)
        contenders = {
            "embertier": stepper(ours, embertier.torch.Optimizer(ours)),
            "torch": stepper(theirs, torch.optim.Adagrad(theirs.parameters(), lr=0.05)),
        }
        if fbgemm := fbgemm_layer(name, [ROWS], DIM, "EXACT_ADAGRAD"):
            contenders["fbgemm"] = stepper(fbgemm, None)
        with torch.sparse.check_sparse_tensor_invariants(False):
            seconds = interleave(contenders, TURNS)
    peers = [peer for peer in seconds if peer != "embertier"]
    speedups = {f"speedup_vs_{p}": ratio(seconds[p], seconds["embertier"]) for p in peers}
    report(name, seconds, **speedups, torch_threads=torch.get_num_threads())


def torch_step(layer: Callable, optimizer: Any, gradient: object, *inputs: object) -> None:
    layer(*inputs).backward(gradient)
    if optimizer is not None:
        optimizer.step()
        optimizer.zero_grad()


def fbgemm_ops(case: str, kind: str) -> Any:
    """FBGEMM's module for "training" or "inference", or None if it does not load."""
    import torch

    # Torch has two copies of cpuinfo, and fills in only this one. FBGEMM would link to the other,
    # see no AVX2, and run its reference loops.
    ctypes.CDLL(str(Path(torch.__file__).parent / "lib/libtorch.so"), ctypes.RTLD_GLOBAL)
    try:
        ops = importlib.import_module(f"fbgemm_gpu.split_table_batched_embeddings_ops_{kind}")
    except (ImportError, OSError) as error:  # Each build of it loads with only some of torch.
        print(f"{case}: without FBGEMM: {error}", file=sys.stderr)
        return None
    library = ctypes.CDLL(str(Path(str(ops.__file__)).with_name("fbgemm.so")))
    if platform.machine() == "x86_64" and library._ZN6fbgemm20fbgemmInstructionSetEv() == 0:
        sys.exit(f"{case}: FBGEMM finds no vector instructions, so it would be no fair peer")
    return ops


def fbgemm_layer(case: str, sizes: list[int], dim: int, optimizer: str) -> Any:
    """FBGEMM's CPU kernel, which applies the update in backward. None if it does not load."""
    if (ops := fbgemm_ops(case, "training")) is None:
        return None
    return ops.SplitTableBatchedEmbeddingBagsCodegen(
        [(rows, dim, ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU) for rows in sizes],
        optimizer=ops.OptimType[optimizer],
        learning_rate=0.05,
        bounds_check_mode=ops.BoundsCheckMode.NONE,  # Its fastest.
    )


def hash_ids(name: str) -> None:
    """Ids of 6 to 16 bytes, beside a loop over the xxhash package."""
    import pandas
    import pyarrow
    import xxhash

    random = np.random.default_rng(0)
    texts = [f"user_{int(number)}" for number in 10 ** random.uniform(0, 11, ROWS)]
    forms = {
        "arrow": pyarrow.array(texts),
        "pandas": pandas.Series(texts),
        "list": texts,
        "numpy": np.array(texts),
    }
    contenders = {who: lambda _, ids=ids: embertier.hash_ids(ids) for who, ids in forms.items()}
    contenders["xxhash"] = lambda _: [xxhash.xxh3_64_intdigest(text.encode()) for text in texts]
    seconds = interleave(contenders, max(3, TURNS // 20), warm_ups=1)
    rates = {f"{who}_M_per_s": ROWS / 1e6 / statistics.median(s) for who, s in seconds.items()}
    report(name, seconds, **rates)


def main() -> None:
    run_chosen(
        {
            f"python/{kind}/{distribution}": partial(case, distribution=distribution)
            for kind, case in (("lookup", lookup), ("torch_step", training_step))
            for distribution in ("zipf", "uniform")
        }
        | {"python/hash_ids": hash_ids}
    )


if __name__ == "__main__":
    main()
