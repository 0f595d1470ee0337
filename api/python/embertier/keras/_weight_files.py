"""Carries snapshots inside .keras and .weights.h5 files, and finds those in a saved model."""

import contextlib
import json
import os
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from embertier._errors import check_version
from embertier.keras._ops import FORMAT_VERSION, ops
from embertier.keras._placement import Local
from embertier.keras._saving import SUFFIX

_CHUNK_BYTES = 32 << 20
_MANIFEST = "manifest.json"


class Snapshot(NamedTuple):
    """Of one table."""

    folder: Path
    dim: int
    checksums: list[Any]


def write_to_store(placement: Local, store: Any) -> None:
    """Puts a snapshot's files in the HDF5 group of a layer.

    Keras's assets would be leaner, but `save_weights` and `load_weights` leave them out.
    """
    with _scratch_folder() as own:
        shared = placement.chiefs(own)
        placement.save(shared)
        folder = Path(os.fsdecode(shared.numpy()))
        try:
            tables = list(filter(Path.is_dir, folder.glob("*"))) or [folder]
            if not all((each / _MANIFEST).exists() for each in tables):
                raise FileNotFoundError(
                    f"the shards did not all save to {folder}; set TMPDIR to a folder that every "
                    "machine shares"
                )
            chunks = {}
            for number, path in enumerate(sorted(filter(Path.is_file, folder.rglob("*")))):
                chunks[str(path.relative_to(folder))] = [
                    _put(store, f"file{number}_{index}", chunk)
                    for index, chunk in enumerate(_chunks(path))
                ]
            _put(store, "index", json.dumps({"version": FORMAT_VERSION, "files": chunks}).encode())
        finally:
            # The chief's folder must outlast the other workers' reads.
            placement.together(ops.embertier_step)


def read_from_store(placement: Local, store: Any, layer_name: str, advice: str = "") -> None:
    if "index" not in store.keys():  # noqa: SIM118  (not every store has __contains__)
        raise ValueError(
            f"the file holds no table for layer {layer_name!r}; save as .keras or .weights.h5, or "
            f"with tf.train.Checkpoint{advice}"
        )
    with _scratch_folder() as folder:
        _extract(store, Path(os.fsdecode(folder)), f"the table of layer {layer_name!r}")
        placement.each(ops.embertier_load, folder)


@contextlib.contextmanager
def snapshots(path: str | os.PathLike[str]) -> Iterator[dict[str, list[Snapshot]]]:
    """By table name, the snapshots in a Keras file, a checkpoint or a folder."""
    with _scratch_folder() as scratch:
        root = Path(f"{os.fspath(path)}{SUFFIX}")
        if os.path.isfile(path):
            root = Path(os.fsdecode(scratch))
            _extract_all(path, root)
        elif os.path.isdir(path):
            root = Path(path)
        elif not root.is_dir():
            raise FileNotFoundError(f"{path} is no file, no folder and no checkpoint with tables")
        found: dict[str, list[Snapshot]] = {}
        for file in sorted(root.rglob(_MANIFEST)):
            manifest = json.loads(file.read_bytes())
            if isinstance(manifest, dict) and manifest.get("format") == "embertier-snapshot":
                sums = [part["xxh3"] for share in manifest["shares"] for part in share["parts"]]
                snapshot = Snapshot(file.parent, manifest["dim"], sums)
                found.setdefault(manifest.get("name", ""), []).append(snapshot)
        yield found


def _extract_all(path: str | os.PathLike[str], root: Path) -> None:
    with contextlib.ExitStack() as stack:
        source: Any = path
        if os.fspath(path).endswith(".keras"):
            archive = stack.enter_context(zipfile.ZipFile(path))
            source = stack.enter_context(archive.open("model.weights.h5"))
        file = stack.enter_context(h5py.File(source, "r"))
        names: list[str] = []
        file.visit(names.append)
        for number, name in enumerate(names):
            if name.endswith("vars/index") and "file0_0" in file[name].parent:
                _extract(file[name].parent, root / str(number), f"{name} in {path}")


def _extract(store: Any, folder: Path, what: str) -> None:
    index = json.loads(_get(store, "index"))
    check_version(what, index["version"], FORMAT_VERSION)
    for name, chunks in index["files"].items():
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise ValueError(f"{what} has a file named {name!r}")
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with (folder / name).open("wb") as file:
            file.writelines(_get(store, chunk) for chunk in chunks)


@contextlib.contextmanager
def _scratch_folder() -> Iterator[bytes]:
    with tempfile.TemporaryDirectory(prefix="embertier-") as folder:
        yield os.fsencode(folder)


def _chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK_BYTES):
            yield chunk


def _put(store: Any, key: str, data: bytes) -> str:
    store[key] = np.frombuffer(data, np.uint8)
    return key


def _get(store: Any, key: str) -> bytes:
    return np.asarray(store[key]).tobytes()
