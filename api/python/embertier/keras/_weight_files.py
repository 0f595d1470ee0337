"""Carries a table's snapshot inside .keras and .weights.h5 files."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from embertier._errors import check_version
from embertier.keras._ops import FORMAT_VERSION, ops
from embertier.keras._placement import Local

_CHUNK_BYTES = 32 << 20


def write_to_store(placement: Local, store: Any) -> None:
    """Puts a snapshot's files in the HDF5 group of a layer.

    Keras's assets would be leaner, but `save_weights` and `load_weights` leave them out.
    """
    with _scratch_folder() as own:
        shared = placement.chiefs(own)
        placement.save(shared)
        folder = Path(os.fsdecode(shared.numpy()))
        try:
            if not (folder / "manifest.json").exists():
                raise FileNotFoundError(
                    f"the shards did not all save to {folder}; set TMPDIR to a folder that every "
                    "machine shares"
                )
            chunks = {}
            for number, path in enumerate(sorted(filter(Path.is_file, folder.iterdir()))):
                chunks[path.name] = [
                    _put(store, f"file{number}_{index}", chunk)
                    for index, chunk in enumerate(_chunks(path))
                ]
            _put(store, "index", json.dumps({"version": FORMAT_VERSION, "files": chunks}).encode())
        finally:
            # The chief's folder must outlast the other workers' reads.
            placement.together(ops.embertier_step)


def read_from_store(placement: Local, store: Any, layer_name: str) -> None:
    if "index" not in store.keys():  # noqa: SIM118  (not every store has __contains__)
        raise ValueError(
            f"the file holds no table for layer {layer_name!r}; save as .keras or .weights.h5, or "
            "with tf.train.Checkpoint"
        )
    index = json.loads(_get(store, "index"))
    check_version(f"the table of layer {layer_name!r}", index["version"], FORMAT_VERSION)
    with _scratch_folder() as folder:
        for name, chunks in index["files"].items():
            if Path(name).name != name:
                raise ValueError(f"the table of layer {layer_name!r} has a file named {name!r}")
            with Path(os.fsdecode(folder), name).open("wb") as file:
                file.writelines(_get(store, chunk) for chunk in chunks)
        placement.each(ops.embertier_load, folder)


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
