"""A table as autograd sees it. Layers over the same table share one Store."""

import itertools
import os
import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from embertier import _config
from embertier._errors import Error
from embertier._table import Table
from embertier.torch._bags import Bags, Gradient
from embertier.torch._pending import AnchorGradient, Pending
from embertier.torch._shards import Reduction, Shards, position

# Compiled graphs name a store by its handle.
by_handle: "weakref.WeakValueDictionary[int, Store]" = weakref.WeakValueDictionary()
_handles = itertools.count()
_NO_UPDATE_RULE = (None, "none", "external")


@dataclass
class Update:
    """One optimizer step of one table, with how far a failed attempt got."""

    gradient: Gradient
    lr: float
    step: int
    applied: NDArray[np.bool_] | None = None


class Store:
    """Reads a table or its shards, and collects gradients for it.

    `anchor` is a one-element parameter. It makes autograd visit the lookups, and its `.grad` stands
    for the table's gradient.
    """

    def __init__(self, table: Table, group: dist.ProcessGroup | None, reduction: Reduction) -> None:
        config = table.config
        self.table = table
        self.group = group
        self.shards = _shards_of(table, group, reduction)
        self.read_only: bool = config.get("read_only", False)
        optimizer = config.get("optimizer", {})
        self.trainable = not self.read_only and optimizer.get("kind") not in _NO_UPDATE_RULE
        self.default_lr: float | None = optimizer.get("lr")
        self.has_optimizer = False
        self._gpu = _gpu_of(table)

        self._pending = Pending(self.shards)
        self._arriving: dict[int, list[Gradient]] = {}  # By backward pass.
        self._backward_passes = 0
        self._discarded = False

        self.anchor = torch.nn.Parameter(torch.zeros(1, device="cpu"))
        self.anchor.register_hook(_weakly(self._notice_zero_grad))
        self.anchor.register_post_accumulate_grad_hook(_weakly(self._accumulate))
        self.anchor.requires_grad_(self.trainable)
        self.handle = next(_handles)
        by_handle[self.handle] = self

    @classmethod
    def of(
        cls,
        table: Table | _config.Config,
        group: dist.ProcessGroup | None,
        reduction: Reduction | None,
    ) -> "Store":
        """The store of an open table, or of this rank's shard of a config."""
        if reduction not in (None, "mean", "sum"):
            raise ValueError(f"reduction is {reduction!r}; it must be 'mean' or 'sum'")
        if not isinstance(table, Table):
            rank, count = position(group)
            if count > 1:
                table = _config.to_toml(table, shard={"rank": rank, "count": count})
            table = Table(table)
        store = next((each for each in by_handle.values() if each.table is table), None)
        if store is None:
            return cls(table, group, reduction or "mean")
        if store.shards is not None and (
            group not in (None, store.group or dist.group.WORLD)
            or reduction not in (None, store.shards.reduction)
        ):
            raise ValueError(
                f"layers that share table {table.name!r} must have one process_group and reduction"
            )
        return store

    def lookup(self, bags: Bags) -> Tensor:
        self._notice_zero_grad()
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

    def push(self, gradient: Gradient) -> None:
        """Called in backward. It counts only if that pass goes on to accumulate into the anchor."""
        if self.trainable:
            self._arriving.setdefault(torch._C._current_graph_task_id(), []).append(gradient)

    def has_gradient(self) -> bool:
        self._notice_zero_grad()
        return bool(self._pending)

    def zero_grad(self) -> None:
        self._pending.clear()
        self._arriving.clear()
        self._discarded = False

    def take_update(self, lr: float) -> Update | None:
        """Removes the pending gradient. With shards, a collective."""
        self._notice_zero_grad()
        gradient = self._pending.take()
        if gradient is None and self._discarded:
            warnings.warn(
                f"table {self.table.name!r} lost its gradient between backward() and step(); call "
                "zero_grad() on the model and on other optimizers only after all have stepped",
                stacklevel=4,
            )
        self.zero_grad()
        return None if gradient is None else Update(gradient, lr, self.table.step + 1)

    def apply(self, update: Update) -> None:
        """After an Error, applying the same update again does only what is left."""
        device = self._device_for(update.gradient.values)
        keys, offsets, weights, mode = update.gradient.bags.to(device)
        values = update.gradient.values.to(device)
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

    def _notice_zero_grad(self) -> None:
        if self._pending and self.anchor.grad is None:
            self._pending.clear()
            self._discarded = True

    def _accumulate(self) -> None:
        self._pending.add(self._arriving.pop(torch._C._current_graph_task_id(), []))
        self._discarded = False
        self._backward_passes += 1
        if self._backward_passes == 2 and self.trainable and not self.has_optimizer:
            warnings.warn(
                f"table {self.table.name!r} gets gradients that nothing applies; make an "
                "embertier.torch.Optimizer, or freeze the layer with requires_grad_(False)",
                stacklevel=2,
            )
        # Last, because DistributedDataParallel may still replace the anchor's gradient.
        torch.autograd.Variable._execution_engine.queue_callback(self._expose)

    def _expose(self) -> None:
        grad = self.anchor.grad
        if grad is not None and not isinstance(grad, AnchorGradient):
            self.anchor.grad = AnchorGradient.wrap(grad, self._pending)


def _weakly(method: Callable[[], None]) -> Callable[[Any], None]:
    """A tensor hook that does not keep the table open."""
    reference = weakref.WeakMethod(method)

    def hook(_: Any) -> None:
        if alive := reference():
            alive()

    return torch.utils.hooks.unserializable_hook(hook)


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
