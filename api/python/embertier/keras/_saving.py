"""Carries the snapshot of a table or a collection in checkpoints and SavedModels."""

import os
import re
import shutil
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

import numpy as np
from tensorflow.python.saved_model import registration

from embertier import _saved_configs
from embertier.keras._framework import Tensor, tf
from embertier.keras._ops import ops
from embertier.keras._placement import Local, Shard

# TensorFlow adds this, the saver's name, to the prefix that it gives `_save`.
SUFFIX = "-Embertier.tables"


@registration.register_serializable(package="Embertier", name="Rows")
class Rows(tf.__internal__.tracking.Trackable):
    """Stands for stored rows in the object graph. A model that refers to Redis has none."""

    def __init__(self, table: Any) -> None:
        # The table holds this object, and should close as soon as it is dropped.
        self._table = weakref.ref(table)

    def placement(self) -> Local:
        table: Any = self._table()
        if hasattr(table, "_placement"):
            return table._placement()
        # What tf.saved_model.load made. Snapshots do not need the dims.
        return Local([Shard(table.resource_handle)], dims=())

    def _deserialization_dependencies(self, children: Any) -> dict[str, Any]:
        return {"table": self._table()}

    @classmethod
    def _deserialize_from_proto(cls, dependencies: Mapping[str, Any], **_: Any) -> Self:
        return cls(dependencies["table"])


def _folder(tables: Tensor, name: str) -> Tensor:
    return tf.strings.join([tables, "/", quote(name.replace("/", "."), safe="")])


def _save(trackables: Mapping[str, Rows], file_prefix: Tensor) -> list[Tensor]:
    if (prefix := tf.get_static_value(file_prefix)) is not None:
        path = os.fsdecode(np.asarray(prefix).item())
        if not _saved_configs.is_url(path):
            _sweep(Path(path))
    for name, rows in trackables.items():
        placement = rows.placement()
        # Each synchronous worker saves under a prefix of its own, and only the chief's is kept.
        folder = _folder(placement.chiefs(file_prefix), name)
        placement.save(folder)
    return []


def _restore(trackables: Mapping[str, Rows], merged_prefix: Tensor) -> None:
    for name, rows in trackables.items():
        folder = _folder(tf.strings.join([merged_prefix, SUFFIX]), name)
        rows.placement().each(ops.embertier_load, folder)


def _sweep(tables: Path) -> None:
    """Deletes the tables of the earlier checkpoints of this series that have been deleted.

    tf.train.CheckpointManager knows only TensorFlow's own files.
    """
    numbered = re.compile(r"(.*)-(\d+)" + re.escape(SUFFIX))
    if (newest := numbered.fullmatch(tables.name)) is None:
        return
    for folder in tables.parent.glob(f"*{SUFFIX}"):
        other = numbered.fullmatch(folder.name)
        earlier = other and other[1] == newest[1] and int(other[2]) < int(newest[2])
        if earlier and not os.path.exists(f"{str(folder).removesuffix(SUFFIX)}.index"):
            shutil.rmtree(folder, ignore_errors=True)


registration.register_checkpoint_saver(
    package="Embertier",
    name="tables",
    predicate=lambda trackable: isinstance(trackable, Rows),
    save_fn=_save,
    restore_fn=_restore,
)
