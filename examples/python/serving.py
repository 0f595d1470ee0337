"""From a trainer to two replicas.

    python serving.py [--redis redis://127.0.0.1:6379/0]

The trainer publishes int8 versions to a root. One replica loads them into its own memory. The other
reads through a small cache from Redis, which `embertier load --follow` keeps current. Without
--redis, the example starts a private redis-server.
"""

import argparse
import contextlib
import multiprocessing
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

import embertier

ITEMS, DIM = 2000, 8
MODEL = {"name": "serving-example", "dim": DIM, "initializer": {"kind": "normal"}}
REPLICA = MODEL | {"dtype": "int8", "read_only": True}


def serve_from_memory(root: Path, requests: Connection) -> None:
    table = embertier.Table(REPLICA)
    table.load(root)

    def keep_current() -> None:
        while True:
            time.sleep(0.1)
            with contextlib.suppress(
                embertier.Error
            ):  # The stats have it, and the next load mends.
                table.load(root)

    threading.Thread(target=keep_current, daemon=True).start()
    answer(table, requests)


def serve_from_redis(url: str, requests: Connection) -> None:
    tiers = {"host": {"rows": 500}, "redis": {"url": url, "timeout": "30s"}}
    while True:
        try:
            table = embertier.Table(REPLICA | tiers | {"max_staleness": "100ms"})
            if table.version is not None:
                return answer(table, requests)
        except embertier.Error as error:
            if error.code != "NOT_FOUND":  # The follower has yet to make the table.
                raise
        time.sleep(0.1)


def answer(table: embertier.Table, requests: Connection) -> None:
    while True:
        keys = requests.recv()
        requests.send((table.version, table.lookup(keys)))


def train(folder: Path, url: str, stack: contextlib.ExitStack) -> None:
    random, root, everything = np.random.default_rng(0), folder / "root", np.arange(ITEMS)
    targets = random.normal(size=(ITEMS, DIM))
    trainer = embertier.Table(MODEL | {"optimizer": {"kind": "adagrad", "lr": 0.5}})
    trainer.publish(root, dtype="int8")

    (folder / "redis.toml").write_text(
        f'name = "{MODEL["name"]}"\ndim = {DIM}\ndtype = "int8"\n'
        f'initializer.kind = "normal"\nredis = {{ url = "{url}", timeout = "30s" }}\n'
    )
    command = [sys.executable, "-m", "embertier", "load", "redis.toml", "root", "--follow"]
    stack.enter_context(running(command, folder))
    replicas = [start(serve_from_memory, root, stack), start(serve_from_redis, url, stack)]

    def all_serve(version: int) -> bool:
        for replica in replicas:
            replica.send(everything)
        (first, rows), (second, cached_rows) = (replica.recv() for replica in replicas)
        if done := first == second == version and np.array_equal(rows, cached_rows):
            print(f"version {version}: mean squared error {np.mean((rows - targets) ** 2):.3f}")
        return done

    for _ in range(5):
        for _ in range(10):
            keys = random.integers(0, ITEMS, 256)
            trainer.apply_gradients(keys, trainer.lookup(keys) - targets[keys])
        wait_until(all_serve, trainer.publish(root, dtype="int8"))


def start(serve: Callable[..., None], source: object, stack: contextlib.ExitStack) -> Connection:
    """Starts a replica, and gives the line on which to ask it for rows."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=serve, args=(source, theirs))
    process.start()
    theirs.close()
    stack.callback(process.terminate)
    return ours


@contextlib.contextmanager
def running(command: list[str], folder: Path) -> Iterator[None]:
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL) as process:
        try:
            yield
        finally:
            process.terminate()


def wait_until(condition: Callable[..., bool], *arguments: Any) -> None:
    deadline = time.monotonic() + 120
    while not condition(*arguments):
        if time.monotonic() > deadline:
            raise TimeoutError("gave up after two minutes")
        time.sleep(0.05)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--redis", metavar="URL", help="a server that does not evict")
    url = parser.parse_args().redis
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if url is None:
            url = f"unix://{folder}/redis.sock"
            command = ["redis-server", "--port", "0", "--unixsocket", "redis.sock", "--save", ""]
            stack.enter_context(running(command, folder))
            wait_until((folder / "redis.sock").exists)
        train(folder, url, stack)


if __name__ == "__main__":
    main()
