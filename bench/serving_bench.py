"""What a load does to a replica's requests, and how soon a published row is served.

26 tables of Criteo's sizes and dim 64, published as int8. A request is 128 candidates of each,
drawn by Zipf 1.05, and a version changes 1% of the rows.
"""

import contextlib
import dataclasses
import itertools
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from collection_bench import CRITEO, fill, room_for, scaled
from python_bench import run_chosen

import embertier
from embertier import _config, _paths

CANDIDATES, EVERY = 128, 0.1
MODEL = {"name": "bench", "dim": CRITEO.dim, "tables": {name: {} for name in CRITEO.names}}
IN_MEMORY = {"host": room_for(sum(CRITEO.sizes))}
REPLICA = MODEL | {"dtype": "int8", "initializer": {"kind": "normal"}}


class Trainer:
    def __init__(self, root: Path) -> None:
        self.root, self._random = root, np.random.default_rng(0)
        self._group = embertier.Collection(MODEL | IN_MEMORY | {"initializer": {"kind": "normal"}})
        for name, rows in zip(CRITEO.names, CRITEO.sizes, strict=True):
            fill(self._group[name], rows)
        self.publish()

    def train(self, mark: int) -> None:
        """Changes 1% of the rows. Row 0 of the last table, which is loaded last, gets `mark`."""
        for name, rows in zip(CRITEO.names, CRITEO.sizes, strict=True):
            keys = self._random.choice(rows, -(-rows // 100), replace=False)
            self._group[name].accumulate(keys, np.full((len(keys), CRITEO.dim), 0.01, np.float32))
        self._group[CRITEO.names[-1]].upsert([0], np.full((1, CRITEO.dim), mark))

    def publish(self) -> None:
        self._group.publish(self.root, "int8")


def show(name: str, **figures: float) -> None:
    print(name, *(f"{label}={round(value, 3)}" for label, value in figures.items()), flush=True)


def during_a_load(name: str) -> None:
    """Requests follow each other without a pause. Each load is followed by as many without one."""
    work = dataclasses.replace(CRITEO, batch=CANDIDATES)
    requests, offsets = itertools.cycle(itertools.islice(work.batches(0), 1999)), work.offsets()
    with tempfile.TemporaryDirectory() as folder:
        trainer = Trainer(Path(folder))
        replica = embertier.Collection(REPLICA | IN_MEMORY | {"read_only": True})
        replica.load(folder)

        def request() -> float:
            ids, start = next(requests), time.perf_counter()
            replica.lookup_pooled(ids, offsets)
            return time.perf_counter() - start

        busy: list[float] = []
        idle: list[float] = []
        loads = []
        for turn in range(scaled(60)):
            trainer.train(turn)
            trainer.publish()
            for _ in range(
                200
            ):  # The trainer has pushed the replica out of the processor's caches.
                request()
            loader, start = (
                threading.Thread(target=replica.load, args=(folder,)),
                time.perf_counter(),
            )
            loader.start()
            while loader.is_alive():
                busy.append(request())
            loads.append(time.perf_counter() - start)
            idle += [request() for _ in range(len(busy) - len(idle))]
        assert replica.version == len(loads) + 1
    (idle_p50, idle_p99), (busy_p50, busy_p99) = (
        np.percentile([idle, busy], [50, 99], axis=1).T * 1e3
    )
    show(
        name,
        idle_p50_ms=idle_p50,
        idle_p99_ms=idle_p99,
        loading_p50_ms=busy_p50,
        loading_p99_ms=busy_p99,
        p99_ratio=busy_p99 / idle_p99,
        load_ms=1e3 * float(np.median(loads)),
        requests=len(busy),
    )


@contextlib.contextmanager
def in_memory(folder: Path) -> Iterator[embertier.Collection]:
    replica, stop = (
        embertier.Collection(REPLICA | IN_MEMORY | {"read_only": True}),
        threading.Event(),
    )
    replica.load(folder / "root")

    def follow() -> None:
        while not stop.wait(EVERY):
            replica.load(folder / "root")

    (follower := threading.Thread(target=follow)).start()
    try:
        yield replica
    finally:
        stop.set()
        follower.join()


@contextlib.contextmanager
def through_redis(folder: Path) -> Iterator[embertier.Collection]:
    home = REPLICA | {"redis": {"url": f"unix://{folder}/socket", "timeout": "60s"}}
    (folder / "home.toml").write_text(_config.to_toml(home))
    with contextlib.ExitStack() as stack:

        def start(*command: Any) -> None:
            process = subprocess.Popen(
                command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
            )
            stack.enter_context(process)
            stack.callback(process.kill)

        start("redis-server", "--port", "0", "--unixsocket", "socket", "--save", "")
        wait_until((folder / "socket").exists)
        with embertier.Collection(home) as first:
            first.load(folder / "root")
        start(_paths.command_path(), "load", "home.toml", "root", "--follow")
        yield embertier.Collection(home | {"read_only": True, "max_staleness": "100ms"})


def wait_until(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.001)


def freshness(name: str, follower: Callable[[Path], Any]) -> None:
    """From the call of `publish` until a lookup gives the new row. Followers look every 100 ms."""
    random, publishing, in_all = np.random.default_rng(0), [], []
    with tempfile.TemporaryDirectory() as folder:
        trainer = Trainer(Path(folder, "root"))
        with follower(Path(folder)) as replica:
            table = replica[CRITEO.names[-1]]
            for mark in range(1, scaled(20) + 1):
                trainer.train(mark)
                time.sleep(random.uniform(0, EVERY))  # Out of step with the follower.
                start = time.perf_counter()
                trainer.publish()
                publishing.append(time.perf_counter() - start)
                wait_until(lambda mark=mark: table.lookup([0])[0, 0] == mark)
                in_all.append(time.perf_counter() - start)
                wait_until(lambda mark=mark: replica.version == mark + 1)
    show(
        name,
        publish_ms=1e3 * float(np.median(publishing)),
        served_ms=1e3 * float(np.median(in_all)),
        served_max_ms=1e3 * max(in_all),
    )


if __name__ == "__main__":
    run_chosen(
        {
            "serving/during_a_load": during_a_load,
            "serving/freshness/in_memory": partial(freshness, follower=in_memory),
            "serving/freshness/through_redis": partial(freshness, follower=through_redis),
        }
    )
