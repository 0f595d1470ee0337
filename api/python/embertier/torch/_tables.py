"""A collection as the layers call it. A plain table is a collection of one."""

import dataclasses
import json
import os
import tomllib
import weakref
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from embertier import _config
from embertier._collection import Collection
from embertier._errors import Error
from embertier._table import Table
from embertier.torch import _handles, _notices
from embertier.torch._bags import Bags, Gradient
from embertier.torch._layout import Ints, Layout, Mask
from embertier.torch._memory import Blocks, for_reading
from embertier.torch._shards import Rates, position

if TYPE_CHECKING:
    from embertier.torch._bridge import Bridge

# Compiled and exported graphs name the features of a layer by a handle.
by_handle: "weakref.WeakValueDictionary[str, Tables]" = weakref.WeakValueDictionary()
_by_source: "weakref.WeakValueDictionary[int, Tables]" = weakref.WeakValueDictionary()
_NO_UPDATE_RULE = (None, "none", "external")
_CPU = torch.device("cpu")


class Features(NamedTuple):
    """What a layer reads."""

    names: list[str]
    tables: Ints
    dims: Ints
    width: int  # Of a pooled result.
    widest: int

    @classmethod
    def of(cls, names: list[str], tables: Ints, dims: Ints) -> "Features":
        return cls(names, tables, dims, int(dims.sum()), int(dims.max()))


class Reader:
    """Looks up tensors in one table or collection, which it does not hold on to."""

    def __init__(self, source: Table | Collection) -> None:
        self.blocks = Blocks()
        self._gpu = _gpu_of(source)

    def read(self, source: Table | Collection, bags: Bags, layout: Layout) -> Tensor:
        device = self.device_for(bags.keys)
        keys, offsets, weights, mode = bags.to(device)
        if isinstance(source, Table):
            if offsets is None:
                return torch.as_tensor(source.lookup(keys).reshape(-1))
            return torch.as_tensor(source.lookup_pooled(keys, offsets, mode, weights))
        tables, dims, counts = layout
        shape = (int(counts @ dims),) if offsets is None else (int(counts[0]), int(dims.sum()))
        out = self.blocks.empty(*shape) if device == _CPU else None
        if offsets is None:
            return source._lookup_flat(keys, tables, counts, out)
        return source.lookup_pooled(keys, offsets, mode, weights, tables=tables, out=out)

    def device_for(self, batch: Tensor) -> torch.device:
        """Batches stay on the GPU that holds the GPU tier, and otherwise go to the host."""
        return batch.device if batch.device == self._gpu else _CPU


@dataclasses.dataclass
class Update:
    """One optimizer step of some tables, with how far a failed attempt got."""

    gradient: Gradient
    members: Ints
    rates: Rates  # For each of `members`.
    steps: dict[str, int] | None = None
    applied: Mask | None = None


class Tables:
    """Makes one call for each batch. All layers over one table or collection share it."""

    def __init__(self, source: Table | Collection) -> None:
        self.source = source
        self.each = [source] if isinstance(source, Table) else [source[name] for name in source]
        self.names = [table.name for table in self.each]
        self.indexes = {name: index for index, name in enumerate(self.names)}
        self.dims = np.array([table.dim for table in self.each], np.int64)
        self.checksum = zlib.crc32(json.dumps([self.names, self.dims.tolist()]).encode())
        configs = [table.config for table in self.each]
        self.optimizers: list[dict[str, Any]] = [each.get("optimizer", {}) for each in configs]
        self.lacks_initializer = [each["initializer"]["kind"] == "zeros" for each in configs]
        config = source.config
        self.read_only: bool = config.get("read_only", False)
        shard = config.get("shard", {})
        self.shard: tuple[int, int] = shard.get("rank", 0), shard.get("count", 1)
        self.features: dict[str, Features] = {}  # By handle.
        self.bridges: weakref.WeakValueDictionary[int, Bridge] = weakref.WeakValueDictionary()
        self.leaders = np.arange(len(self.each))  # For each table, the first one of its bridge.
        self.edited: set[str] = set()  # Had a tensor of their state_dict() written to.
        self._reader = Reader(source)
        self.blocks = self._reader.blocks
        self._handles: dict[str, str] = {}
        self._default_rates = np.array([each.get("lr", np.nan) for each in self.optimizers])

    @classmethod
    def of(
        cls,
        given: Table | Collection | _config.Config,
        kind: type[Table] | type[Collection],
        group: dist.ProcessGroup | None,
    ) -> "Tables":
        """Those of an open table or collection, or of this rank's shard of a config."""
        if isinstance(given, Table | Collection):
            source = given
            if isinstance(given, Table) and given._collection is not None:
                source = given._collection
            return _by_source.get(id(source)) or _by_source.setdefault(id(source), cls(source))
        rank, count = position(group)
        shard = _config.to_toml(given, shard={"rank": rank, "count": count}) if count > 1 else given
        tables, written = cls.of(kind(shard), kind, group), _as_written(given)
        # An open table knows only whether its initializer is the default.
        for index, name in enumerate(tables.names):
            own = (written.get("tables") or {}).get(name) or {}
            if any(each.get("initializer") is not None for each in (written, own)):
                tables.lacks_initializer[index] = False
        return tables

    def label(self, indexes: Iterable[int]) -> str:
        return _notices.label([self.names[index] for index in dict.fromkeys(indexes)])

    def is_trainable(self, index: int) -> bool:
        return not self.read_only and self.optimizers[index].get("kind") not in _NO_UPDATE_RULE

    def handle_of(self, features: Mapping[str, int]) -> str:
        """The same names give the same handle in another process, unless it is taken there."""
        names = [self.names[index] for index in features.values()]
        tables = np.array(list(features.values()), np.int64)
        named = _handles.Named(self.source.name, list(features), names, self.dims[tables].tolist())
        wanted = _handles.of(named, isinstance(self.source, Collection))
        if wanted not in self._handles:
            is_free = wanted != "#" and wanted not in by_handle
            handle = self._handles[wanted] = wanted if is_free else _handles.made_unique(wanted)
            self.features[handle] = Features.of(named.features, tables, self.dims[tables])
            by_handle[handle] = self
        return self._handles[wanted]

    def read(self, bags: Bags, layout: Layout) -> Tensor:
        return self._reader.read(self.source, bags, layout)

    def prefetch(self, keys: Tensor, layout: Layout) -> None:
        keys = keys.to(self._reader.device_for(keys))
        if isinstance(self.source, Table):
            self.source.prefetch(keys)
        else:
            self.source._prefetch_flat(keys, layout.tables, layout.counts)

    def apply(self, update: Update) -> None:
        """After a failure, applying the same update again does only what is left."""
        named = update.gradient.layout.tables
        first = self.each[named[0]]
        step = first.step
        try:
            self._apply(update)
        except BaseException as error:
            if first.step != step:  # A call raises the steps of all its tables, or of none.
                update.steps = {self.names[i]: self.each[i].step for i in named.tolist()}
            if isinstance(error, Error) and error.applied is not None:
                update.applied = error.applied
            raise

    def _apply(self, update: Update) -> None:
        bags, (tables, _, counts), values = update.gradient
        device, source, skip = self._reader.device_for(values), self.source, update.applied
        keys, offsets, weights, mode = bags.to(device)
        values = values.detach().to(device)
        if isinstance(source, Table):
            lr, step = float(update.rates[0]), (update.steps or {}).get(self.names[0])
            rows = for_reading(values.view(-1, source.dim))
            if offsets is None:
                source.apply_gradients(keys, rows, lr, step, skip=skip)
            else:
                source.apply_pooled_gradients(
                    keys, offsets, rows, mode, weights, lr, step, skip=skip
                )
            return
        grads, rates, steps = for_reading(values), self._rates_of(update), update.steps
        if offsets is None:
            source._apply_flat(keys, tables, counts, grads, rates, steps, skip=skip)
        else:
            source.apply_pooled_gradients(
                keys, offsets, grads, mode, weights, rates, steps, tables=tables, skip=skip
            )

    def _rates_of(self, update: Update) -> float | dict[str, float]:
        """In the shortest form, since each entry of a dict costs time."""
        members, rates = update.members, update.rates
        if (rates == rates[0]).all():
            return float(rates[0])
        listed = rates != self._default_rates[members]
        if listed.any():
            listed &= np.isin(members, update.gradient.layout.tables)
        names = map(self.names.__getitem__, members[listed].tolist())
        return dict(zip(names, rates[listed].tolist(), strict=True))


def _as_written(config: _config.Config) -> Mapping[str, Any]:
    if isinstance(config, Mapping):
        return config
    source, is_path = _config.source(config)
    try:
        return tomllib.loads(
            (Path(os.fsdecode(source)).read_bytes() if is_path else source).decode()
        )
    except (OSError, ValueError):  # The library has read it, and all that is lost is a warning.
        return {"initializer": {}}


def _gpu_of(source: Table | Collection) -> torch.device | None:
    device = source.config.get("gpu", {}).get("device", "emulated")
    if device == "emulated" or "gpu" not in source.stats()["tiers"]:
        return None
    index = int(os.environ.get("LOCAL_RANK", 0)) if device == "local_rank" else device
    return torch.device("cuda", index)
