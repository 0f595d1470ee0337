"""The processes of test_serving.py's fault test: python serving_roles.py ROLE FOLDER REDIS_URL.

Before each publish the trainer stores its rows under the number that the version will get. Each of
its lives trains differently, so a row that was never published matches none of those files.
"""

import collections
import contextlib
import functools
import os
import sys
import threading
import time
from pathlib import Path

import numpy as np

import embertier

KEYS = np.arange(1500)
MODEL = {"name": "m", "dim": 4, "tables": {"user": {}, "item": {}}}


def rows_of(group):
    """[tables, keys, dim], with infinity for what is absent."""
    return np.stack([group[name].lookup(KEYS, default=np.full(4, np.inf)) for name in group])


def newest(folder):
    records = (folder / "root").glob("*/version.json")
    while True:
        with contextlib.suppress(FileNotFoundError):  # Pruned under the listing.
            return max((int(record.parent.name) for record in records), default=0)
        records = (folder / "root").glob("*/version.json")


def store(path, rows):
    np.save(partial := path.with_name("partial.npy"), rows)
    partial.replace(path)


def train(folder, _):
    tiers = {"host": {"rows": 512}, "ssd": {"path": folder / "trainer"}}
    rules = {"admission": {"min_count": 2}, "expiry": {"after_steps": 8, "every_steps": 3}}
    config = (
        MODEL | tiers | {"optimizer": {"kind": "adagrad"}, "tables": {"user": {}, "item": rules}}
    )
    random = np.random.default_rng(os.getpid())
    with embertier.Collection(config) as group:
        group["user"].lookup(KEYS, insert=True)
        saves = 0
        while True:
            is_last = (folder / "stop").exists()
            keys = random.choice(KEYS, (2, 300))
            grads = random.normal(size=(2, 300, 4))
            group.apply_gradients(dict(zip(group, zip(keys, grads, strict=True), strict=True)))
            number = newest(folder) + 1
            store(folder / "published" / f"{number}.npy", rows_of(group))
            assert group.publish(folder / "root", keep=1) == number
            if random.random() < 0.3:
                group.commit()
            if random.random() < 0.2:
                group.save(folder / "checkpoints" / f"{os.getpid()}-{saves}", delta=saves > 0)
                saves += 1
            (folder / "alive" / str(os.getpid())).touch()
            if is_last:
                return store(folder / "last.npy", rows_of(group))
            time.sleep(0.01)


def keep_current(group, folder):
    while True:
        before = group.version
        group.load(folder / "root")
        if "ssd" in group.config and group.version != before:
            group.commit()
        time.sleep(0.005)


def read(group, folder, lags):
    """`lags`: its rows may be cached from before the version that it reports."""
    published = functools.lru_cache(256)(lambda number: np.load(folder / f"published/{number}.npy"))
    while group.version is None:
        time.sleep(0.01)
    versions = collections.deque([(time.monotonic(), group.version)])
    while True:
        versions.append((time.monotonic(), group.version))
        while len(versions) > 1 and versions[1][0] <= versions[-1][0] - lags:
            versions.popleft()
        rows = rows_of(group)
        matched = np.zeros(rows.shape[:2], bool)
        number = versions[0][1]
        while not matched.all():
            assert number <= newest(folder), f"unpublished: {np.argwhere(~matched)[:5]}"
            matched |= (rows == published(number)).all(axis=2)
            number += 1
        (folder / "alive" / str(os.getpid())).touch()
        if (folder / "last.npy").exists() and np.array_equal(rows, np.load(folder / "last.npy")):
            return
        time.sleep(0.005)


def load_and_read(tiers, folder):
    def fail(arguments):
        sys.__excepthook__(*arguments[:3])
        os._exit(1)

    threading.excepthook = fail
    group = embertier.Collection(MODEL | tiers)
    threading.Thread(target=keep_current, args=(group, folder), daemon=True).start()
    read(group, folder, lags=0)


def read_redis(folder, url):
    tiers = {"read_only": True, "max_staleness": "20ms", "redis": {"url": url, "timeout": "300s"}}
    read(embertier.Collection(MODEL | tiers), folder, lags=0.05)


ROLES = {
    "trainer": train,
    "in memory": lambda folder, _: load_and_read({"read_only": True}, folder),
    "on SSD": lambda folder, _: load_and_read(
        {"host": {"rows": 512}, "ssd": {"path": folder / "replica"}}, folder
    ),
    "through Redis": read_redis,
}

if __name__ == "__main__":
    ROLES[sys.argv[1]](Path(sys.argv[2]), sys.argv[3])
    os._exit(0)
