"""Snapshots and roots in object stores."""

import itertools
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import fsspec
import numpy as np
import pytest
from object_store import ObjectStore
from support import contents, numbered_rows

import embertier
from embertier import Collection, Table

GROUP = {"dim": 4, "optimizer": {"kind": "adagrad"}, "tables": {"a": {}, "b/c": {"dim": 2}}}


@pytest.fixture(autouse=True)
def nothing_stays_on_disk(tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    monkeypatch.chdir(scratch)
    yield
    assert not list(scratch.iterdir())


@pytest.fixture
def objects(tmp_path, monkeypatch):
    monkeypatch.setattr(ObjectStore, "calls", [])
    monkeypatch.setattr(ObjectStore, "fails", None)
    return ObjectStore.url(tmp_path / "objects")


def train(group, keys):
    group.apply_gradients({n: (keys, np.ones((len(keys), group[n].dim))) for n in group})


def weights(group):
    return {n: {key: row[0] for key, row in contents(group[n]).items()} for n in group}


def files_at(url):
    store, path = fsspec.core.url_to_fs(url)
    store.invalidate_cache()
    return sorted(name.removeprefix(path + "/") for name in store.find(path))


def test_snapshots_and_deltas_make_the_round_trip(url):
    with Collection(GROUP) as saver, Collection(GROUP) as loader:
        train(saver, range(50))
        saver.save(f"{url}/full")
        train(saver, range(100))
        saver.save(f"{url}/full")
        assert len(files_at(f"{url}/full")) == 4
        saver["a"].erase([3])
        with pytest.raises(embertier.Error, match=f"{url}/full/a holds the full snapshot"):
            saver.save(f"{url}/full", delta=True)
        saver.save(f"{url}/delta", delta=True)
        loader.load(f"{url}/full")
        loader.load(f"{url}/delta")
        assert [contents(loader[name]) for name in loader] == [contents(saver[n]) for n in saver]
        with pytest.raises(embertier.Error, match=f"{url}/none") as raised:
            loader.load(f"{url}/none")
        assert raised.value.code == "NOT_FOUND"


def test_shards_publish_and_prune_side_by_side(url):
    shards = [Collection(GROUP | {"shard": {"rank": rank, "count": 2}}) for rank in range(2)]
    whole, replica = Collection(GROUP), Collection(GROUP | {"read_only": True})
    with ThreadPoolExecutor() as threads:
        for version, count in enumerate([40, 25, 25, 5, 5], 1):
            keys = np.arange(count)
            train(whole, keys)
            for rank, shard in enumerate(shards):
                train(shard, keys[embertier.shard_of(keys, 2) == rank])
            assert set(threads.map(lambda shard: shard.publish(url, keep=1), shards)) == {version}
            replica.load(url)
            assert replica.version == version and weights(replica) == weights(whole)
    assert {name.partition("/")[0] for name in files_at(url)} == {"4", "5"}


def test_a_part_of_many_megabytes_goes_through(url):
    rows = numbered_rows(30_000, 64)
    with Table({"dim": 64}) as saver, Table({"dim": 64}) as loader:
        saver.upsert(range(len(rows)), rows)
        saver.save(url)
        loader.load(url)
        np.testing.assert_array_equal(loader.lookup(range(len(rows))), rows)


def test_parts_go_first_then_manifests_and_then_the_record(objects):
    with Collection(GROUP) as group:
        group.publish(objects + "/root")
    put = [Path(key).name[:5] for operation, key in ObjectStore.calls if operation == "put"]
    assert put == [".vers", "part-", "part-", "manif", "manif", "versi"]


def test_a_shard_downloads_its_own_parts_and_each_once(objects):
    for rank in range(4):
        Table({"dim": 1, "shard": {"rank": rank, "count": 4}}).save(objects)
    ObjectStore.calls.clear()
    Table({"dim": 1, "shard": {"rank": 1, "count": 2}}).load(objects)
    assert [key[:10] for _, key in ObjectStore.calls if "part" in key] == [
        "part-00002",
        "part-00003",
    ]


def test_whichever_request_fails_nothing_is_lost(objects):
    trainer, replica = Collection(GROUP), Collection(GROUP | {"read_only": True})
    train(trainer, range(500))
    trainer.publish(objects + "/root")
    trainer.save(objects + "/0")
    restored, saves = Collection(GROUP), itertools.count(1)
    restored.load(objects + "/0")

    def save():
        trainer.save(folder := f"{objects}/{next(saves)}", delta=True)
        return folder

    def despite_a_failure(call, at):
        requests = itertools.count()
        ObjectStore.fails = lambda *_: next(requests) == at
        try:
            return call(), next(requests) > at
        except embertier.Error as error:
            assert error.code == "UNAVAILABLE" and "the store is away" in str(error)
            return call(), True

    for at in itertools.count():
        train(trainer, [at])
        _, publish_met_it = despite_a_failure(lambda: trainer.publish(objects + "/root"), at)
        _, load_met_it = despite_a_failure(lambda: replica.load(objects + "/root"), at)
        folder, _ = despite_a_failure(save, at)
        despite_a_failure(lambda folder=folder: restored.load(folder), at)
        assert weights(replica) == weights(restored) == weights(trainer)
        if not (publish_met_it or load_met_it):
            break
    assert at > 10


def test_ctrl_c_in_a_request_ends_the_call(objects):
    def interrupt(operation, key):
        if operation == "put":
            raise KeyboardInterrupt

    ObjectStore.fails = interrupt
    with pytest.raises(KeyboardInterrupt):
        Table({"dim": 1}).save(objects)


def test_a_url_that_cannot_be_used_is_never_taken_for_a_folder(tmp_path):
    table = Table({"dim": 1})
    for call in (table.save, table.load, table.publish):
        with pytest.raises(ValueError, match="^nowhere://host/x is a URL"):
            call("nowhere://user:secret@host/x")
        with pytest.raises(ValueError, match="as a str"):
            call(Path("objects://bucket/x"))
    table.save(f"file://{tmp_path}/local")
    assert (tmp_path / "local/manifest.json").exists()
