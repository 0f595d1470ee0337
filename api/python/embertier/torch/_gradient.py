"""What can be done to a table's gradient through the `.grad` of its anchor."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from embertier.torch._pending import Collector, Pending, line_up
from embertier.torch._shards import Shards
from embertier.torch._stand_in import CONVERSIONS, Call, StandIn, called_by_machinery, words

_MULTIPLY = words("mul multiply imul rmul")
_DIVIDE = words("div divide true_divide truediv idiv itruediv")
_NORMS = words("norm linalg_norm linalg_vector_norm")
_ELEMENTWISE = (
    _MULTIPLY
    | _DIVIDE
    | words(
        """clamp clip clamp_min clamp_max nan_to_num isfinite isinf isnan isposinf isneginf where
        masked_fill setitem fill eq ne lt le gt ge invert and or iand ior logical_not logical_and
        logical_or add iadd radd sub isub rsub neg lerp sign"""
    )
)
# Often called on one rank alone, for a log, where a collective would hang. Not for sharded tables.
_UNSHARDED = words("abs pow square sqrt sum max min amax amin count_nonzero")
# For each reduction, the one that combines the results of its parts.
_REDUCTIONS = {name: name for name in words("any all sum max min amax amin")}
_REDUCTIONS["count_nonzero"] = "sum"


class AnchorGradient(StandIn):
    """A table's gradient, or something computed from it.

    `_pending` has the rows that were looked up. The tensor's own element is the value in all other
    rows: zero in a gradient, True in its `isfinite()`.
    """

    _pending: Pending
    _is_detached = False  # From the history that create_graph gives the rows.

    @classmethod
    def wrap(cls, element: Tensor, pending: Pending, label: str) -> "AnchorGradient":
        with torch._C.DisableTorchFunctionSubclass():
            wrapped = element.as_subclass(cls)
        wrapped._pending, wrapped._label = pending, label
        return wrapped

    def _fits(self, shards: Shards | None, collector: Collector | None = None) -> bool:
        """Whether tables with these shards, and this collector, can take it as their gradient."""
        if collector is not None and not collector.covers(self._pending):
            return False
        return self._pending.shards in (None, shards) and not self._plain().any()

    def _support(self, call: Call) -> Any:
        if all(getattr(each, "_is_detached", False) for each in call.stand_ins):
            with torch.no_grad():
                return self._perform(call)
        return self._perform(call)

    def _perform(self, call: Call) -> Any:
        name = call.name
        if name == "amp_foreach_non_finite_check_and_unscale":
            return _unscale(call)
        if name == "zero":
            self._pending.clear()
            return call.run()
        if name in CONVERSIONS and call.target is None:
            return self._convert(call)
        if name == "detach":
            return self
        if name in _NORMS:
            return self._norm(call)
        if called_by_machinery() or any(type(s) is not AnchorGradient for s in call.stand_ins):
            return NotImplemented
        if name in ("clone", "deepcopy"):
            return self._like(self.clone(), self._pending.copy())
        if name == "zeros_like":
            return self._like(call.run(), Pending(self._pending.shards))
        if name in ("copy", "data"):
            return self._assign(call)
        if name == "all_reduce":
            return self._all_reduce(call)
        if name in _UNSHARDED and self._pending.shards is not None:
            return NotImplemented
        if name in _REDUCTIONS:
            return self._reduce(call)
        if (name in _MULTIPLY or name in _DIVIDE) and self._is_scaled_by(call):
            return self._scale(call)
        if name in _ELEMENTWISE or name in _UNSHARDED:
            return self._map(call)
        return NotImplemented

    @staticmethod
    def _advice(call: Call) -> str:
        return (
            f"has a gradient only for the ids that were looked up, and this {call.name}() misses "
            "it; its anchor's .grad supports zeroing, norm(), scaling, clamping and nan_to_num(). "
            "For anything else, register a hook on the layer's output"
        )

    def _miss(self, call: Call) -> Any:
        if not isinstance(call.target, AnchorGradient):
            return call.run()
        call.run(lambda each: each.clone())  # Its own element must stay true of the other rows.
        return call.target

    def __repr__(self) -> str:
        return f"<a gradient of Embertier table {self._label}>"

    def _like(self, element: Tensor, pending: Pending) -> "AnchorGradient":
        return self.wrap(element, pending, self._label)

    def _convert(self, call: Call) -> Any:
        result = call.run()
        if not call.is_on(self) or result is self or not isinstance(result, Tensor):
            return result
        if result.dtype != self.dtype and not result.is_floating_point():
            return NotImplemented
        if result.data_ptr() == self.data_ptr():
            alias = self._like(result, self._pending)
            alias._is_detached = self._is_detached or call.name in ("data", "detach")
            return alias
        return self._like(result, self._pending.copy(result.is_floating_point()))

    def _assign(self, call: Call) -> Any:
        source, shards = call.stand_ins[-1], self._pending.shards
        if call.target is not self or len(call.stand_ins) != 2 or not source._fits(shards):
            return NotImplemented
        self._pending.assign(source._pending)
        return call.run()

    def _all_reduce(self, call: Call) -> Any:
        """Data parallelism by hand. A sharded gradient is already reduced, as its layer says."""
        shards, op = self._pending.shards, call.kwargs.get("op")
        if dist.get_world_size(call.kwargs.get("group")) == 1:
            return call.run()
        if shards is None or op not in (dist.ReduceOp.SUM, dist.ReduceOp.AVG):
            return NotImplemented
        if (call.kwargs.get("group") or dist.group.WORLD) != (shards.group or dist.group.WORLD):
            return NotImplemented
        if op == dist.ReduceOp.SUM and shards.reduction == "mean":
            self._pending.scale(shards.count)
        return call.run()

    def _norm(self, call: Call) -> Any:
        order = call.args[1] if call.args[1:] else call.kwargs.get("ord", call.kwargs.get("p"))
        order = 2.0 if order in (None, "fro") else float(order)
        if not order >= 0 or call.kwargs.get("dim") is not None or call.args[2:]:
            return NotImplemented
        other_rows = call.run()
        if self._pending.is_derived and other_rows > 0:
            return NotImplemented
        return self._pending.norm(order).to(other_rows).view_as(other_rows)

    def _reduce(self, call: Call) -> Any:
        if len(call.args) > 1 or call.kwargs:
            return NotImplemented
        other_rows, rows = call.run(), self._pending.summed().values
        if call.name == "sum" and other_rows != 0:
            return NotImplemented
        combine = getattr(torch, _REDUCTIONS[call.name])
        result = other_rows
        if rows.numel():
            result = combine(torch.stack([call.func(rows).to(other_rows), other_rows]))
        shards = self._pending.shards
        return result if shards is None else combine(shards.gather(result.float()).to(result))

    def _is_scaled_by(self, call: Call) -> bool:
        if len(call.args) != 2 or call.kwargs or len(call.stand_ins) != 1:
            return False
        factor = call.args[1]
        is_number = not isinstance(factor, Tensor) or factor.numel() == 1
        return is_number and call.args[0] is self and self.is_floating_point()

    def _scale(self, call: Call) -> Tensor:
        """Needs no sum for each key, and so no collective."""
        factor, element = call.args[1], call.run()
        element.detach().nan_to_num_(0.0)  # An infinite factor must not reach the other rows.
        result = self if call.target is self else self._like(element, self._pending.copy())
        result._pending.scale(factor if call.name in _MULTIPLY else 1 / factor)
        return result

    def _map(self, call: Call) -> Any:
        """Runs an elementwise operation on the rows, and once for all other rows."""
        target, operands = call.target, call.stand_ins
        if target is not None and not isinstance(target, AnchorGradient):
            return NotImplemented
        if any(each.numel() != 1 for each in call.tensors):
            return NotImplemented
        if call.name == "setitem" and not isinstance(call.args[1], AnchorGradient):
            return NotImplemented
        if len({each._pending.shards for each in operands}) > 1:
            return NotImplemented
        elements = {id(each): each.clone() for each in operands}
        element = call.run(lambda each: elements[id(each)])
        if target is not None:
            element = elements[id(target)]
            if element.is_floating_point() and element.any() and not target.any():
                return NotImplemented  # It would give a gradient to every possible id.
        elif not isinstance(element, Tensor):
            return NotImplemented

        like, parts = line_up([(each._pending, each._plain()) for each in operands])
        rows = {
            id(each): part.detach() if each._is_detached else part
            for each, part in zip(operands, parts, strict=True)
        }
        result = call.run(lambda each: rows[id(each)])
        if target is None:
            return self._like(
                element, Pending.of_rows(like.with_values(result), self._pending.shards)
            )
        target._pending.set_rows(like.with_values(rows[id(target)]))
        return target.copy_(element)


def _unscale(call: Call) -> Any:
    """GradScaler's one operation."""
    grads, found_inf, factor = call.args
    for grad in grads:
        if isinstance(grad, AnchorGradient) and not grad._pending.unscale(factor):
            found_inf.fill_(1)
    return call.run()
