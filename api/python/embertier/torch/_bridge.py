"""A table as autograd sees it. Layers over the same table share one Bridge."""

import os
import tomllib
import uuid
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from embertier import _config
from embertier._errors import Error
from embertier._table import Table
from embertier.torch import _notices
from embertier.torch._anchor import Anchor
from embertier.torch._bags import Bags, Gradient
from embertier.torch._pending import Collector
from embertier.torch._shards import Reduction, Shards, position

# Compiled and exported graphs name a bridge by its handle.
by_handle: "weakref.WeakValueDictionary[str, Bridge]" = weakref.WeakValueDictionary()
_NO_UPDATE_RULE = (None, "none", "external")


@dataclass
class Update:
    """One optimizer step of one table, with how far a failed attempt got."""

    gradient: Gradient
    lr: float
    step: int
    applied: NDArray[np.bool_] | None = None


class Bridge:
    """Reads a table or its shards, and applies the gradients that `collector` gathers."""

    def __init__(self, table: Table, group: dist.ProcessGroup | None, reduction: Reduction) -> None:
        config = table.config
        self.table = table
        self.group = group
        self.shards = _shards_of(table, group, reduction)
        self.read_only: bool = config.get("read_only", False)
        optimizer = config.get("optimizer", {})
        self.trainable = not self.read_only and optimizer.get("kind") not in _NO_UPDATE_RULE
        self.default_lr: float | None = optimizer.get("lr")
        self.copy_was_edited = False  # A tensor of state_dict(), since the last load.
        self._gpu = _gpu_of(table)
        self.collector = Collector(table.name, self.shards, self.trainable)
        self.anchor = Anchor.of(self.collector)
        # A name means the same table in another process. Without one, no other may match.
        self.handle = f"{table.name}#"
        if not table.name or self.handle in by_handle:
            self.handle += uuid.uuid4().hex
        by_handle[self.handle] = self

    @classmethod
    def of(
        cls,
        table: Table | _config.Config,
        group: dist.ProcessGroup | None,
        reduction: Reduction | None,
    ) -> "Bridge":
        """The bridge of an open table, or of this rank's shard of a config."""
        if reduction not in (None, "mean", "sum"):
            raise ValueError(f"reduction is {reduction!r}; it must be 'mean' or 'sum'")
        has_initializer = _has_initializer(table)
        if not isinstance(table, Table):
            rank, count = position(group)
            if count > 1:
                table = _config.to_toml(table, shard={"rank": rank, "count": count})
            table = Table(table)
        bridge = next((each for each in by_handle.values() if each.table is table), None)
        if bridge is None:
            bridge = cls(table, group, reduction or "mean")
            if bridge.trainable and not has_initializer:
                _notices.warn(
                    table.name,
                    "has no [initializer], so its rows start as zeros, and a product of two such "
                    'rows never learns; set kind = "normal", or "constant" if zeros are meant',
                )
            return bridge
        if bridge.shards is not None and (
            group not in (None, bridge.group or dist.group.WORLD)
            or reduction not in (None, bridge.shards.reduction)
        ):
            raise ValueError(
                f"layers that share table {table.name!r} must have one process_group and reduction"
            )
        return bridge

    def lookup(self, bags: Bags) -> Tensor:
        if self.copy_was_edited:
            self.copy_was_edited = False
            _notices.warn(
                self.table.name,
                "did not change when a tensor of its state_dict() was written to, since that is a "
                "copy; pass the dict to load_state_dict()",
            )
        if self.shards is not None:
            rows, places = self.shards.fetch(bags.keys, self._read)
            bags.check()
            device = self.anchor.device
            return bags.to(device).pool(rows.to(device), places.to(device))
        if bags.offsets is None:
            return self._read(bags.keys)
        bags = bags.to(self._device_for(bags.keys))
        pooled = self.table.lookup_pooled(bags.keys, bags.offsets, bags.mode, bags.weights)
        return torch.as_tensor(pooled)

    def prefetch(self, keys: Tensor) -> None:
        self.table.prefetch((keys if self.shards is None else self.shards.send_keys(keys)).cpu())

    def stand_by(self, action: str, lr: float, others_hold: bool) -> None:
        """Takes part in one collective for a rank that has no batches left."""
        assert self.shards is not None
        if action == "lookup":
            self.shards.fetch(torch.empty(0, dtype=torch.int64), self._read)
        elif action == "gather":
            self.shards.gather(torch.zeros((), dtype=torch.float32))
        else:
            held = self.collector.pending.hand_over()
            # If the active ranks hold no share any more, they have zeroed that gradient.
            gradient = self.shards.send_gradient(
                [], held if others_hold else [], lr if action == "step" else None
            )
            if gradient is not None and action == "step":
                self.apply(Update(gradient, lr, self.table.step + 1))

    def take_update(self, lr: float) -> Update | None:
        """Uses up the pending gradient. With shards, a collective."""
        gradient = self.collector.take(lr)
        return None if gradient is None else Update(gradient, lr, self.table.step + 1)

    def apply(self, update: Update) -> None:
        """After an Error, applying the same update again does only what is left."""
        device = self._device_for(update.gradient.values)
        keys, offsets, weights, mode = update.gradient.bags.to(device)
        values = update.gradient.values.detach().to(device)
        lr, step, skip = update.lr, update.step, update.applied
        try:
            if offsets is None:
                self.table.apply_gradients(keys, values, lr, step, skip=skip)
            else:
                self.table.apply_pooled_gradients(
                    keys, offsets, values, mode, weights, lr, step, skip=skip
                )
        except Error as error:
            if error.applied is not None:
                update.applied = error.applied
            raise

    def _read(self, keys: Tensor) -> Tensor:
        return torch.as_tensor(self.table.lookup(keys.to(self._device_for(keys))))

    def _device_for(self, batch: Tensor) -> torch.device:
        """Batches stay on the GPU that holds the table's GPU tier, and otherwise go to the host."""
        return batch.device if batch.device == self._gpu else torch.device("cpu")


def _has_initializer(table: Table | _config.Config) -> bool:
    """Whether the user wrote the section. An open table knows only whether it is the default."""
    if isinstance(table, Table):
        return table.config["initializer"]["kind"] != "zeros"
    if isinstance(table, Mapping):
        return table.get("initializer") is not None
    source, is_path = _config.source(table)
    try:
        text = Path(os.fsdecode(source)).read_bytes() if is_path else source
        return "initializer" in tomllib.loads(text.decode())
    except (OSError, ValueError):  # Opening it gives the better error.
        return True


def _shards_of(
    table: Table, group: dist.ProcessGroup | None, reduction: Reduction
) -> Shards | None:
    shard = table.config.get("shard", {})
    stated = shard.get("rank", 0), shard.get("count", 1)
    if stated[1] == 1 and group is None:
        return None
    rank, count = position(group)
    if stated != (rank, count):
        raise ValueError(
            f"table {table.name!r} is shard {stated[0]} of {stated[1]}, but this process is rank "
            f"{rank} of {count}; call init_process_group first, and give the layer the config"
        )
    return Shards(group, table.name, table.dim, reduction) if count > 1 else None


def _gpu_of(table: Table) -> torch.device | None:
    device = table.config.get("gpu", {}).get("device", "emulated")
    if device == "emulated" or "gpu" not in table.stats()["tiers"]:
        return None
    index = int(os.environ.get("LOCAL_RANK", 0)) if device == "local_rank" else device
    return torch.device("cuda", index)
