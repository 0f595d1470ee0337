"""Tables as autograd sees them.

The tables that the same layers read share one Bridge, and so one anchor: autograd then visits a
model's hundreds of tables once, and freezing or clipping a layer still reaches just its own.
"""

import weakref
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from embertier.torch import _notices
from embertier.torch._anchor import Anchor
from embertier.torch._bags import Bags, Gradient
from embertier.torch._layout import Ints, Layout
from embertier.torch._pending import Collector
from embertier.torch._shards import Rates, Reduction, Shards, position
from embertier.torch._tables import Tables, Update

if TYPE_CHECKING:
    from embertier.torch._layers import Layer

by_anchor: "weakref.WeakValueDictionary[int, Bridge]" = weakref.WeakValueDictionary()  # By its id.


class Bridge:
    """Reads tables or their shards, and applies what `collector` gathers for its own tables."""

    def __init__(
        self,
        tables: Tables,
        members: list[int],
        group: dist.ProcessGroup | None,
        reduction: Reduction,
    ) -> None:
        self.tables = tables
        self.group, self.reduction = group, reduction
        self.trainable = tables.is_trainable(members[0])
        self.layers: weakref.WeakSet[Layer] = weakref.WeakSet()
        label = tables.label(members)
        self.shards = _shards_of(tables, label, group, reduction)
        self.collector = Collector(label, self.shards, self.trainable)
        self.anchor = Anchor.of(self.collector)
        by_anchor[id(self.anchor)] = self
        self._own(members)

    @property
    def members(self) -> Ints:
        """The indexes of its tables, rising."""
        return self.collector.tables

    @property
    def label(self) -> str:
        return self.collector.label

    def lookup(self, bags: Bags, layout: Layout) -> Tensor:
        while self.tables.edited:
            _notices.warn(
                repr(self.tables.edited.pop()),
                "did not change when a tensor of its state_dict() was written to, since that is a "
                "copy; pass the dict to load_state_dict()",
            )
        if self.shards is None:
            return self.tables.read(bags, layout)
        try:
            bags.check()
        except ValueError:
            self._serve_lookup()  # The other ranks are waiting.
            raise
        rows, routes, spare = self.shards.fetch(bags.keys, bags.by_key(layout), self.tables.read)
        device = self.anchor.device
        return routes.pool(bags.to(device), layout, rows.to(device), spare)

    def prefetch(self, keys: Tensor, layout: Layout) -> None:
        if self.shards is not None:
            keys, layout = self.shards.send_ahead(keys, layout)
        self.tables.prefetch(keys, layout)

    def stand_by(self, action: str, rates: Rates, others_hold: bool) -> None:
        """Takes part in one collective for a rank that has no batches left."""
        assert self.shards is not None
        if action == "lookup":
            self._serve_lookup()
        elif action == "gather":
            self.shards.gather(torch.zeros((), dtype=torch.float32))
        else:
            held, rates = self.collector.pending.hand_over(), rates[: len(self.members)]
            # If the active ranks hold no share any more, they have zeroed that gradient.
            gradient = self.shards.send_gradient(
                [], held if others_hold else [], rates if action == "step" else None
            )
            if gradient is not None and action == "step":
                self.tables.apply(Update(gradient, self.members, rates))

    def take_update(self, rates: Rates) -> Update | None:
        """Uses up the pending gradient. With shards, a collective."""
        gradient = self.collector.take(rates)
        return None if gradient is None else Update(gradient, self.members, rates)

    def narrowed(self, members: list[int]) -> "Bridge":
        """The bridge for some of its tables. Once it trains, others may have noted its anchor."""
        if len(members) == len(self.members) or self.collector.is_in_use:
            return self
        part = Bridge(self.tables, members, self.group, self.reduction)
        with torch._C.DisableTorchFunctionSubclass():
            part.anchor.data = torch.zeros_like(self.anchor.data)
        part.anchor.requires_grad_(self.anchor.requires_grad)
        self._own(np.setdiff1d(self.members, members).tolist())
        for layer in self.layers:
            layer._hold(part)
        return part

    def _own(self, members: list[int]) -> None:
        tables, collector = self.tables, self.collector
        collector.tables, collector.dims = np.array(members, np.int64), tables.dims[members]
        collector.label = self.anchor._label = tables.label(members)
        tables.leaders[members] = members[0]
        tables.bridges.update({i: self for i in members if tables.bridges.get(i) is not self})

    def _serve_lookup(self) -> None:
        assert self.shards is not None
        layout = Layout(self.members[:1], self.collector.dims[:1], np.zeros(1, np.int64))
        self.shards.fetch(torch.empty(0, dtype=torch.int64), layout, self.tables.read)


def bridges_for(
    tables: Tables, wanted: list[int], group: dist.ProcessGroup | None, reduction: Reduction | None
) -> list[Bridge]:
    """The bridges that cover some tables, for a new layer."""
    shared: dict[Bridge, list[int]] = {}
    new: dict[bool, list[int]] = {True: [], False: []}  # By whether they train.
    for index in sorted(set(wanted)):
        if bridge := tables.bridges.get(index):
            shared.setdefault(bridge, []).append(index)
        else:
            new[tables.is_trainable(index)].append(index)
    for bridge, members in shared.items():
        if bridge.shards is not None and (
            group not in (None, bridge.group or dist.group.WORLD)
            or reduction not in (None, bridge.reduction)
        ):
            raise ValueError(
                f"layers that share table {tables.label(members)} must have one process_group and "
                "reduction"
            )
    if first := next((bridge for bridge in shared if bridge.shards is not None), None):
        group, reduction = first.group, reduction or first.reduction
    bridges = [Bridge(tables, each, group, reduction or "mean") for each in new.values() if each]
    if zeros := [index for index in new[True] if tables.lacks_initializer[index]]:
        _notices.warn(
            tables.label(zeros),
            "has no [initializer], so its rows start as zeros, and a product of two such rows "
            'never learns; set kind = "normal", or "constant" if zeros are meant',
        )
    return bridges + [bridge.narrowed(members) for bridge, members in shared.items()]


def push(tables: Tables, gradient: Gradient) -> None:
    """Gives each bridge its part of a gradient, whose buffers the caller may then use again."""
    leaders = tables.leaders[gradient.layout.tables]
    parts = [gradient]
    if len(leaders) > 1 and (leaders != leaders[0]).any():
        parts = [gradient.of_features(leaders == leader) for leader in np.unique(leaders)]
    for bags, layout, values in parts:
        bridge = tables.bridges.get(int(layout.tables[0]))
        if bridge is not None and bridge.anchor.requires_grad:
            bags = bags.to(bags.keys.device, copy=True)
            bridge.collector.push(Gradient(bags, layout, tables.blocks.keep(values)))


def _shards_of(
    tables: Tables, label: str, group: dist.ProcessGroup | None, reduction: Reduction
) -> Shards | None:
    stated = tables.shard
    if stated[1] == 1 and group is None:
        return None
    rank, count = position(group)
    if stated != (rank, count):
        raise ValueError(
            f"table {label} is shard {stated[0]} of {stated[1]}, but this process is rank {rank} "
            f"of {count}; call init_process_group first, and give the layer the config"
        )
    return Shards(group, label, tables.dims, tables.checksum, reduction) if count > 1 else None
