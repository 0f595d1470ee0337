"""The gradient of an anchor's tables between backward and step."""

import copy
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from embertier.torch import _notices
from embertier.torch._bags import NO_GRADIENT, Bags, Gradient, Routes, concatenate
from embertier.torch._layout import NO_FEATURES, Layout
from embertier.torch._shards import Rates, Shards


class Pending:
    """The sum of what backward passes have pushed.

    With shards, `take`, `summed`, `norm` and `unscale` are collectives.
    """

    def __init__(self, shards: Shards | None, pushed: Sequence[Gradient] = ()) -> None:
        self.shards = shards
        self._pushed = list(pushed)
        self._owned: list[Gradient] = []  # Already reduced over the ranks.
        self._is_summed = False  # `_owned` is one Gradient, with a row for each distinct key.
        self.is_derived = False  # Computed from summed rows, so there is nothing to exchange.
        self._is_spent = False  # Applied, and kept only to be read, as a dense gradient can be.
        self._is_unscaled = False

    @classmethod
    def of_rows(cls, rows: Gradient, shards: Shards | None) -> "Pending":
        pending = cls(shards)
        pending.set_rows(rows)
        pending.is_derived = True
        return pending

    def __bool__(self) -> bool:
        return bool(self._pushed or (self._owned and not self._is_spent))

    def parts(self) -> list[Gradient]:
        return self._owned + self._pushed

    def add(self, gradients: Sequence[Gradient]) -> None:
        if self._is_spent:
            self.clear()
        self._pushed += gradients
        self._is_unscaled = False

    def clear(self) -> None:
        self._pushed, self._owned = [], []
        self._is_summed = self._is_spent = False

    def copy(self, as_floats: bool = False) -> "Pending":
        def copied(parts: list[Gradient]) -> list[Gradient]:
            dtype = torch.float32 if as_floats else None
            return [part.with_values(part.values.to(dtype=dtype, copy=True)) for part in parts]

        other = copy.copy(self)
        other._pushed, other._owned = copied(self._pushed), copied(self._owned)
        other._is_spent = False
        return other

    def assign(self, other: "Pending") -> None:
        shards, is_derived = self.shards, self.is_derived and other.is_derived
        vars(self).update(vars(other.copy()))
        self.become_gradient_of(shards)
        self.is_derived = is_derived

    def become_gradient_of(self, shards: Shards | None) -> None:
        if self.shards is not shards:  # So far it was this rank's alone.
            self.shards, self._pushed, self._owned = shards, self.parts(), []
            self._is_summed = False
        self.is_derived = False

    def set_rows(self, rows: Gradient) -> None:
        self._owned = [rows] if len(rows.layout.tables) else []
        self._pushed, self._is_summed = [], True

    def take(self, rates: Rates) -> Gradient | None:
        """What this process must apply. It is given only once."""
        if self._is_spent:
            self.clear()
        self._send(rates)
        gradient = concatenate(self._owned) if self._owned else None
        self._is_spent = True
        if self.shards is not None and self.shards.join is not None:
            self.clear()  # Part of it is now with ranks that no longer take part in a norm.
        return gradient

    def scale(self, factor: Tensor | float) -> None:
        for *_, values in self.parts():
            values.mul_(factor.to(values.device) if isinstance(factor, Tensor) else factor)

    def summed(self) -> Gradient:
        """One row for each distinct key, as a dense gradient would hold them."""
        if not self.is_derived:
            self._send()
        if not self._owned:
            return NO_GRADIENT.with_values(torch.empty(0))
        if not self._is_summed:
            with torch.enable_grad():  # Keeps the history that create_graph gave it.
                whole = concatenate(self._owned)
                self._owned = [whole.by_key(whole.routes(1))]
            self._is_summed = True
        return self._owned[0]

    def norm(self, order: float) -> Tensor:
        return self._norm_of([self.summed().values], order)

    def unscale(self, factor: Tensor) -> bool:
        """Undoes loss scaling, and tells whether the gradient is finite."""
        if self.shards is not None and self.shards.join is not None:
            self._send()  # A rank that has joined would not scale its share.
        finite = bool(self._norm_of([values for *_, values in self.parts()], math.inf).isfinite())
        # A scaler comes twice if the dense optimizer also holds the anchor. With 1 it only looks.
        if not self._is_unscaled and factor.item() != 1:
            self.scale(factor)
            self._is_unscaled = True
        return finite

    def hand_over(self) -> list[Gradient]:
        """Removes this rank's share of what was reduced and is yet to be applied."""
        held = [] if self._is_spent else self._owned
        self._owned, self._is_summed, self._is_spent = [], False, False
        return held

    def send_home(self) -> None:
        """When a join context ends: moves what the active ranks held to its keys' owners."""
        assert self.shards is not None
        if received := self.shards.send_home(self.hand_over()):
            self._owned = [received]

    def _send(self, rates: Rates | None = None) -> None:
        arrived, self._pushed = self._pushed, []
        if self.shards is not None:
            # In a join context, who holds a key depends on who is still active.
            held = [] if self.shards.join is None else self.hand_over()
            received = self.shards.send_gradient(arrived, held, rates)
            arrived = [received] if received else []
        if arrived:
            self._owned = arrived if self._is_spent else self._owned + arrived
            self._is_summed = self._is_spent = False

    def _norm_of(self, parts: list[Tensor], order: float) -> Tensor:
        norms = [torch.linalg.vector_norm(part, order).cpu() for part in parts if part.numel()]
        zero = torch.zeros((), dtype=torch.float32, device="cpu")
        order = order or 1  # Order 0 gives counts, which add up.
        norm = torch.linalg.vector_norm(torch.stack([zero, *norms]), order)
        if self.shards is None:
            return norm
        return torch.linalg.vector_norm(self.shards.gather(norm), order)


def line_up(operands: Sequence[tuple[Pending, Tensor]]) -> tuple[Gradient, list[Tensor]]:
    """A gradient with the keys of all, and each one's rows for them. Its tensor fills the gaps."""
    summed = {pending: pending.summed() for pending in dict.fromkeys(p for p, _ in operands)}
    parts = [summed[pending] for pending, _ in operands]
    if not any(len(part.layout.tables) for part in parts):
        return parts[0], [fill.new_empty(0) for _, fill in operands]
    if all(part.bags.keys is parts[0].bags.keys for part in parts):
        return parts[0], [part.values for part in parts]
    layouts = [part.layout for part in parts]
    union = Routes.of(torch.cat([part.bags.keys for part in parts]), Layout.joined(layouts), 1)
    bags, layout = Bags(union.keys), union.layout
    found = union.places.split([len(part.bags.keys) for part in parts])
    device = max((part.values for part in parts), key=len).device
    lined_up = []
    for (_, fill), part, at in zip(operands, parts, found, strict=True):
        # A lookup in the part's own rows, followed by a row of the fill for each key.
        places = torch.arange(len(at), len(at) + len(bags.keys), device="cpu")
        places[at] = torch.arange(len(at), device="cpu")
        keys = torch.cat([part.bags.keys, bags.keys])
        routes = Routes(keys, Layout.joined([part.layout, layout]), places)
        dtype = torch.float32 if fill.is_floating_point() else fill.dtype
        fills = fill.to(device, dtype).reshape(1).expand(layout.floats.sum())
        rows = torch.cat([part.values.to(fills), fills])
        lined_up.append(routes.pool(bags.to(device), layout, rows))
    return Gradient(bags, layout, lined_up[0]), lined_up


class Collector:
    """Gathers what backward passes push for an anchor, and decides what becomes its gradient."""

    def __init__(self, label: str, shards: Shards | None, trainable: bool) -> None:
        self.label, self.shards, self.trainable = label, shards, trainable
        self.tables, self.dims, _ = NO_FEATURES  # Its bridge sets them.
        self.pending = Pending(shards)
        self.has_optimizer = False
        self.last_pass: int | None = None  # The last backward pass to reach the anchor.
        self._arriving: dict[int | None, list[Gradient]] = {}  # By backward pass.
        self._passes = 0
        self._discarded = False

    @property
    def is_in_use(self) -> bool:
        return self.has_optimizer or self._passes > 0

    def covers(self, pending: Pending) -> bool:
        """Whether a gradient, which may be another anchor's, is for tables like its own."""
        tables, dims, _ = Layout.joined([NO_FEATURES, *(part.layout for part in pending.parts())])
        at = np.searchsorted(self.tables, tables).clip(max=len(self.tables) - 1)
        return bool(((self.tables[at] == tables) & (self.dims[at] == dims)).all())

    def push(self, gradient: Gradient) -> None:
        """Called in backward. It counts only if that pass goes on to accumulate into the anchor."""
        self._arriving.setdefault(torch._C._current_graph_task_id(), []).append(gradient)

    def reach_anchor(self, grad: Tensor | None) -> Tensor | None:
        """The anchor's own gradient stays zero, even under a penalty on all parameters."""
        self.last_pass = torch._C._current_graph_task_id()
        return None if grad is None else torch.zeros_like(grad)

    def take_pass(self, number: int | None = None) -> Pending:
        """Removes what a backward pass has pushed; by default the running one."""
        number = torch._C._current_graph_task_id() if number is None else number
        return Pending(None, self._arriving.pop(number, []))

    def accumulate(self) -> None:
        arrived = self.take_pass().parts()
        self._discarded = False
        self._passes += 1
        if self.trainable:
            self.pending.add(arrived)
        elif self._passes == 1:
            _notices.warn(
                self.label,
                "was unfrozen, but cannot train; give it an [optimizer] and do not open it "
                "read_only, or freeze the layer with requires_grad_(False)",
            )
        if self._passes == 2 and self.trainable and not self.has_optimizer:
            _notices.warn(
                self.label,
                "gets gradients that nothing applies; make an embertier.torch.Optimizer, or "
                "freeze the layer with requires_grad_(False)",
            )

    def discard(self) -> None:
        """For `anchor.grad = None`. Whoever kept the old `.grad` keeps its values."""
        self._discarded |= bool(self.pending)
        self.pending = Pending(self.shards)

    def adopt(self, pending: Pending) -> None:
        pending.become_gradient_of(self.shards)
        self.pending, self._discarded = pending, False

    def reset(self) -> None:
        self.pending.clear()
        self._arriving.clear()
        self._discarded = False

    def take(self, rates: Rates) -> Gradient | None:
        """The gradient for a step. With shards, a collective."""
        gradient = self.pending.take(rates)
        if gradient is None and self._discarded:
            _notices.warn(
                self.label,
                "lost its gradient between backward() and step(); call zero_grad() on the model "
                "and on other optimizers only after all have stepped",
            )
        self._arriving.clear()
        self._discarded = False
        return gradient
