"""Carries a table's snapshot in checkpoints, SavedModels and Keras's weight files."""

import contextlib
import json
import os
import re
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

import numpy as np
from tensorflow.python.saved_model import registration

from embertier.keras._framework import Tensor, tf
from embertier.keras._ops import ops
from embertier.keras._placement import Local, Shard

# TensorFlow adds this, the saver's name, to the prefix that it gives `_save`.
_SUFFIX = "-Embertier.tables"
_CHUNK_BYTES = 32 << 20


@registration.register_serializable(package="Embertier", name="Rows")
class Rows(tf.__internal__.tracking.Trackable):
    """Stands for a table's contents in the object graph. A model that refers to Redis has none."""

    def __init__(self, table: Any) -> None:
        # The table holds this object, and should close as soon as it is dropped.
        self._table = weakref.ref(table)

    def placement(self) -> Local:
        table: Any = self._table()
        if hasattr(table, "_placement"):
            return table._placement()
        # What tf.saved_model.load made. Snapshots do not need the dim.
        return Local([Shard(table.resource_handle)], dim=0)

    def _deserialization_dependencies(self, children: Any) -> dict[str, Any]:
        return {"table": self._table()}

    @classmethod
    def _deserialize_from_proto(cls, dependencies: Mapping[str, Any], **_: Any) -> Self:
        return cls(dependencies["table"])


def _folder(tables: Tensor, name: str) -> Tensor:
    return tf.strings.join([tables, "/", quote(name.replace("/", "."), safe="")])


def _save(trackables: Mapping[str, Rows], file_prefix: Tensor) -> list[Tensor]:
    if (prefix := tf.get_static_value(file_prefix)) is not None:
        _sweep(Path(os.fsdecode(np.asarray(prefix).item())))
    for name, rows in trackables.items():
        placement = rows.placement()
        # Each synchronous worker saves under a prefix of its own, and only the chief's is kept.
        folder = _folder(placement.chiefs(file_prefix), name)
        placement.together(ops.embertier_save, folder, False)
    return []


def _restore(trackables: Mapping[str, Rows], merged_prefix: Tensor) -> None:
    for name, rows in trackables.items():
        folder = _folder(tf.strings.join([merged_prefix, _SUFFIX]), name)
        rows.placement().each(ops.embertier_load, folder)


def _sweep(tables: Path) -> None:
    """Deletes the tables of the earlier checkpoints of this series that have been deleted.

    tf.train.CheckpointManager knows only TensorFlow's own files.
    """
    numbered = re.compile(r"(.*)-(\d+)" + re.escape(_SUFFIX))
    if (newest := numbered.fullmatch(tables.name)) is None:
        return
    for folder in tables.parent.glob(f"*{_SUFFIX}"):
        other = numbered.fullmatch(folder.name)
        earlier = other and other[1] == newest[1] and int(other[2]) < int(newest[2])
        if earlier and not os.path.exists(f"{str(folder).removesuffix(_SUFFIX)}.index"):
            shutil.rmtree(folder, ignore_errors=True)


registration.register_checkpoint_saver(
    package="Embertier",
    name="tables",
    predicate=lambda trackable: isinstance(trackable, Rows),
    save_fn=_save,
    restore_fn=_restore,
)


def write_to_store(placement: Local, store: Any) -> None:
    """Puts a snapshot's files in the HDF5 group of a layer.

    Keras's assets would be leaner, but `save_weights` and `load_weights` leave them out.
    """
    with _scratch_folder() as own:
        shared = placement.chiefs(own)
        placement.together(ops.embertier_save, shared, False)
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
            _put(store, "files", json.dumps(chunks).encode())
        finally:
            # The chief's folder must outlast the other workers' reads.
            placement.together(ops.embertier_step)


def read_from_store(placement: Local, store: Any, layer_name: str) -> None:
    if "files" not in store.keys():  # noqa: SIM118  (not every store has __contains__)
        raise ValueError(
            f"the file holds no table for layer {layer_name!r}; save as .keras or .weights.h5, or "
            "with tf.train.Checkpoint"
        )
    with _scratch_folder() as folder:
        for name, chunks in json.loads(_get(store, "files")).items():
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
