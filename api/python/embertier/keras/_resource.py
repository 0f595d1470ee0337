"""A table or a collection as a TensorFlow resource, wherever its shards live."""

import contextlib
import dataclasses
import json
import math
import os
import warnings
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Self

from tensorflow.python.eager import context
from tensorflow.python.saved_model import save_context
from tensorflow.python.trackable.resource import RestoredResource

import embertier
from embertier import _arrays, _config, _saved_configs, _urls
from embertier._errors import check_version
from embertier.keras import _ops, _saving, _strategies
from embertier.keras._framework import Tensor, plain_python, tf
from embertier.keras._ops import ops
from embertier.keras._placement import CPU, Local, Servers, Shard


@dataclasses.dataclass
class TableSettings:
    """Of one table, alone or in a collection."""

    index: int
    opened: dict[str, Any]
    # The sections that the user wrote. The config of an open table does not tell.
    chosen: set[str]
    has_met_an_optimizer: bool = False

    @property
    def read_only(self) -> bool:
        return self.opened.get("read_only", False)

    @property
    def optimizer(self) -> dict[str, Any]:
        return {"kind": "none", **self.opened.get("optimizer", {})}

    @property
    def has_a_rule(self) -> bool:
        return self.optimizer["kind"] != "none"

    @property
    def has_stream_rules(self) -> bool:
        admission, expiry = (self.opened.get(each, {}) for each in ("admission", "expiry"))
        return admission.get("min_count", 1) > 1 or expiry.get("after_steps", 0) > 0

    @property
    def initial_rows(self) -> dict[str, Any]:
        """What decides the row of an absent key."""
        rule = self.opened["initializer"]
        if rule["kind"] in ("zeros", "constant"):
            return {"value": rule.get("value", 0.0)}
        return {**rule, "seed": self.opened.get("seed", self.opened.get("name"))}


@dataclasses.dataclass
class _Shared:
    """Kept out of the resource's own attributes, which Keras would track."""

    opened: dict[str, Any]
    written: dict[str, Any]
    tables: dict[str, TableSettings]
    serving: dict[str, Any] | None = None
    layers: int = 0

    @property
    def read_only(self) -> bool:
        return self.opened.get("read_only", False)


class Stored:
    """What can be done to a table and to a collection alike."""

    @plain_python
    def size(self) -> Tensor:
        """The number of rows in all shards."""
        placement = self._placement().one_copy()
        return placement.total(placement.each(ops.embertier_size))

    @plain_python
    def step(self) -> Tensor:
        """The number of updates so far; of a collection, the most among its tables."""
        return tf.reduce_max(self._placement().each(ops.embertier_step))

    def stats(self) -> list[dict[str, Any]]:
        """The stats of each shard, or of a synchronous worker's own. Eager only."""
        return [json.loads(text.numpy()) for text in self._placement().each(ops.embertier_stats)]

    def save(self, folder: str | os.PathLike[str], delta: bool = False) -> None:
        """Writes a snapshot, in a folder that every shard can reach, or at an fsspec URL."""
        with _reached(folder, self._placement()) as path:
            self._placement().one_copy().save(path, bool(delta))

    def publish(
        self,
        root: str | os.PathLike[str],
        dtype: str | None = None,
        keep: int = 2,
        *,
        full: bool = False,
    ) -> Tensor:
        """As `embertier.Table.publish`, on all shards."""
        shards = self._placement().one_copy()
        options = _arrays.optional_text(dtype, "dtype"), keep, bool(full), shards.new_run_id()
        with _reached(root, self._placement()) as path:
            return shards.together(ops.embertier_publish, path, *options)[0]

    def load(self, folder: str | os.PathLike[str], state: bool = True) -> None:
        """Reads a snapshot, a delta or a root, whatever number of shards wrote it.

        Without `state` it takes the weights alone, so the optimizer may differ.
        """
        op = ops.embertier_load if state else ops.embertier_load_weights
        with _reached(folder, self._placement()) as path:
            self._placement().together(op, path)

    def flush(self) -> None:
        """Returns when the last tier has every earlier write."""
        self._placement().together(ops.embertier_flush)

    def commit(self, tag: str | None = None) -> None:
        """Makes a durable point in each shard's SSD directory."""
        self._placement().together(ops.embertier_commit, _arrays.optional_text(tag, "tag"))

    def rollback(self, tag: str) -> None:
        """Returns each shard to its newest commit with this tag."""
        self._placement().together(ops.embertier_rollback, tag)

    def close(self, commit: bool = True) -> None:
        """Closes every shard. What is just dropped never commits."""
        self._placement().together(ops.embertier_close, commit)

    def __deepcopy__(self, memo: Any) -> Self:
        warnings.warn(
            f"this copy shares {self._label} with the original; for rows of its own, copy a whole "
            "built model, or make a new layer and use save and load",
            stacklevel=2,
        )
        return self

    @property
    def _label(self) -> str:
        raise NotImplementedError

    def _placement(self) -> Local:
        raise NotImplementedError

    def _prometheus_pages(self) -> list[bytes]:
        return [page.numpy() for page in self._placement().each(ops.embertier_prometheus)]


# A TrackableResource would do, but this is the only kind of one that tf-keras's export keeps.
class Resource(Stored, RestoredResource):
    """The tables in one set of tiers."""

    _kind: ClassVar[str]  # "table" or "collection".

    def __init__(self, source: embertier.Table | embertier.Collection | _config.Config) -> None:
        super().__init__(device=CPU)
        if isinstance(source, embertier.Table | embertier.Collection):
            opened, chosen = source.config, {}
            written = _saved_configs.as_written(_config.to_toml(opened))
            # Held, so that `_for` never meets another object at its address.
            self._source: embertier.Table | embertier.Collection | None = source
        else:
            opened, written = _config.to_dict(source), _saved_configs.as_written(source)
            chosen = written
            self._source = None
        self._check_kind(opened)
        own, said = _saved_configs.of_each_table(opened), _saved_configs.of_each_table(chosen)
        tables = {}
        for index, (name, config) in enumerate(own.items()):
            sections = {key for key, value in said.get(name, chosen).items() if value}
            tables[name] = TableSettings(index, config, sections)
        dims = [config["dim"] for config in own.values()]
        with tf.init_scope():
            if self._source is None:
                self._opened_at = _strategies.place(self._kind, opened, dims)
            else:
                self._opened_at = _strategies.adopt(self._kind, self._source, dims)
        self._shared = _Shared(opened, written, tables)
        self._resource_handle = self._opened_at.shards[0].handle
        self._rows = _saving.Rows(self)
        weakref.finalize(self, _strategies.destroy_all, self._opened_at.shards).atexit = False

    def serve_from(self, config: _config.Config | None) -> None:
        """Chooses the tiers that a SavedModel exported from now on opens when it is loaded.

        The name, dim, dtype, seed and initializer of each table default to its own, and `${NAME}`
        is read by the serving process. With `read_only = true` the model only refers to what the
        config names; otherwise it carries a snapshot, and loads it into those tiers. With None, the
        default, it loads the snapshot into host memory.
        """
        self._shared.serving = (
            None
            if config is None
            else _saved_configs.for_serving(self._shared.opened, _saved_configs.as_written(config))
        )

    def get_config(self) -> dict[str, Any]:
        written = _saved_configs.without_password(self._shared.written)
        return {"version": _ops.FORMAT_VERSION, self._kind: written}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        check_version(f"the saved {cls._kind}", config["version"], _ops.FORMAT_VERSION)
        return cls(config[cls._kind])

    @classmethod
    def _for(cls, source: Any) -> Self:
        """The same one each time for what is open, so that its layers make one update a step."""
        if isinstance(source, cls):
            return source
        if not isinstance(source, embertier.Table | embertier.Collection):
            return cls(source)
        if not isinstance(adopted := _adopted.get(id(source)), cls):
            adopted = _adopted[id(source)] = cls(source)
        return adopted

    def _check_kind(self, config: dict[str, Any]) -> None:
        if "tables" in config and self._kind == "table":
            raise ValueError(
                "this is a collection, not a table; use embertier.keras.EmbeddingCollection, or "
                "pass one of its tables, as in embertier.keras.Collection(config)[name]"
            )
        if "tables" not in config and self._kind == "collection":
            raise ValueError(
                "this is a table, not a collection; give the config a [tables.NAME] for each "
                "table, or use embertier.keras.Embedding"
            )

    @property
    def _label(self) -> str:
        name = self._shared.opened.get("name")
        return f"Embertier {self._kind} {name!r}" if name else f"the unnamed Embertier {self._kind}"

    def _placement(self) -> Local:
        """How ops reach the tables. In a SavedModel they are whole, and in the serving process."""
        if save_context.in_save_context():
            return Local([Shard(self.resource_handle)], self._opened_at.dims)
        return self._opened_at

    def _serving_config(self) -> dict[str, Any]:
        if self._shared.serving is not None:
            return self._shared.serving
        if self._shared.read_only:
            return _saved_configs.without_password(self._shared.written)
        # A tier counts in its widest rows, so a narrower one takes a part of one.
        widths = [_row_bytes(table.opened) for table in self._shared.tables.values()]
        placement = self._opened_at
        with context.eager_mode():
            own = sum(
                width * int(size)
                for index, width in enumerate(widths)
                for size in placement.member(index).each(ops.embertier_size)
            )
            rows = math.ceil(int(placement.total([tf.constant(own, tf.int64)])) / max(widths))
        # Training may go on between this count and the snapshot.
        tiers = {"host": {"rows": rows + rows // 4 + 4096}}
        return _saved_configs.for_serving(self._shared.opened, tiers)

    # TensorFlow calls the methods below.

    def _create_resource(self) -> Tensor:
        # It was opened at the start, so this only ever makes the op of a SavedModel.
        text = _saved_configs.to_text(self._serving_config())
        name = f"embertier_served_{id(self._shared):x}"
        return _ops.resource(self._kind, name, text)

    def _destroy_resource(self) -> None:
        _strategies.destroy(Shard(self.resource_handle))

    def _trackable_children(self, save_type: str = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        children = super()._trackable_children(save_type, **kwargs)
        serving = self._shared.serving if save_type == "savedmodel" else None
        if not (self._shared.read_only if serving is None else serving.get("read_only")):
            children["rows"] = self._rows
        return children

    def _lookup_dependency(self, name: str, cached_dependencies: Any = None) -> Any:
        return self._rows if name == "rows" and not self._shared.read_only else None

    def __del__(self) -> None:
        # The base class would also destroy the rows when an export drops its copy of this object.
        pass


_adopted: weakref.WeakValueDictionary[int, Resource] = weakref.WeakValueDictionary()


def in_words(labels: Sequence[str], word: str = "and") -> str:
    """Names a few tables, and counts the rest."""
    if len(labels) <= 3:
        return f" {word} ".join(labels)
    return f"{labels[0]}, {labels[1]} {word} {len(labels) - 2} other tables"


def _row_bytes(table: dict[str, Any]) -> int:
    """Roughly, with no optimizer state. Too large a header errs towards more room."""
    return 64 + table["dim"] * (4 if table.get("dtype", "float32") == "float32" else 2)


@contextlib.contextmanager
def _reached(folder: str | os.PathLike[str], placement: Local) -> Iterator[bytes]:
    """Only ops that run in this process, and at once, can have Python reach a URL for them."""
    if (
        "://" in os.fsdecode(folder)
        and tf.executing_eagerly()
        and not isinstance(placement, Servers)
    ):
        with _urls.for_library(folder) as path:
            yield path
    else:
        yield _absolute(folder)


def _absolute(folder: str | os.PathLike[str]) -> bytes:
    path = _config.encode_path(folder)
    # The library refuses a URL, which abspath would disguise.
    return path if _saved_configs.is_url(os.fsdecode(path)) else os.path.abspath(path)
