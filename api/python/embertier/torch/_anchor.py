"""The parameter that stands for a table in a model, or for several tables of a collection."""

import contextlib
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from embertier.torch import _notices
from embertier.torch._gradient import AnchorGradient
from embertier.torch._pending import Collector, Pending
from embertier.torch._stand_in import CONVERSIONS, Call, StandIn, called_by_machinery

_GRAD = torch._C.TensorBase.grad


class AnchorData(StandIn):
    """An anchor, or its `.data`. It can be moved and cast, but has none of the table's values."""

    _collector: Collector

    def _support(self, call: Call) -> Any:
        if called_by_machinery():
            return NotImplemented
        if call.name == "grad":
            return _autograd_grad(call)
        if call.name == "zeros_like":
            return self._gradient(Pending(self._collector.shards), call.run())
        if call.name in CONVERSIONS and call.target is None:
            result = call.run()
            if not call.is_on(self) or result is self or not isinstance(result, Tensor):
                return result
            data = result.as_subclass(AnchorData)
            data._label, data._collector = self._label, self._collector
            return data
        sources = [each._collector for each in call.stand_ins[1:] if isinstance(each, AnchorData)]
        if call.target is self and call.name == "data" and sources == [self._collector]:
            return call.run()
        if call.target is self and any(s is not self._collector and s.trainable for s in sources):
            raise _notices.refusal(
                self._label,
                f"cannot take another table's rows by {call.name}() on its anchor; copy them with "
                "load_state_dict(). To average a model, let both copies share the table, and leave "
                "out the parameters named 'anchor'",
            )
        return NotImplemented

    @staticmethod
    def _advice(call: Call) -> str:
        if isinstance(call.target, AnchorData):
            way = (
                "set its first rows with [initializer] or layer.table.upsert(), and train them "
                "with embertier.torch.Optimizer"
            )
        else:
            way = (
                "read them with layer(ids), copy them with state_dict(), and decay them with "
                "weight_decay in [optimizer]"
            )
        return (
            f"keeps its rows outside its anchor parameter, so {call.name}() misses them; {way}. "
            "Leave out the parameters named 'anchor' here"
        )

    @classmethod
    def _is_traced(cls, func: Any, args: Sequence[Any]) -> bool:
        # A penalty on all parameters must not break a full graph.
        if not (torch.is_grad_enabled() and args and isinstance(args[0], Anchor)):
            return False
        return _warn_while_tracing(func, args[0]._label)

    def _gradient(self, pending: Pending, like: Tensor) -> AnchorGradient:
        return AnchorGradient.wrap(like, pending, self._label)

    def __repr__(self) -> str:
        return f"<the anchor of Embertier table {self._label}>"


class Anchor(AnchorData, torch.nn.Parameter):
    """Makes autograd visit a table's lookups. Its `.grad` stands for the table's gradient."""

    @classmethod
    def of(cls, collector: Collector) -> "Anchor":
        anchor = cls(torch.zeros(1, device="cpu"))
        anchor._label, anchor._collector = collector.label, collector
        quiet = torch.utils.hooks.unserializable_hook
        Tensor.register_hook(anchor, quiet(lambda grad: collector.reach_anchor(grad)))
        anchor.register_post_accumulate_grad_hook(quiet(lambda _: collector.accumulate()))
        return anchor.requires_grad_(collector.trainable)

    @property
    def grad(self) -> Tensor | None:
        # Autograd and DistributedDataParallel put plain tensors there, at any time.
        with torch._C.DisableTorchFunctionSubclass():
            grad, pending = _GRAD.__get__(self), self._collector.pending
            if grad is not None and getattr(grad, "_pending", None) is not pending:
                grad = self._gradient(pending, grad)
                with contextlib.suppress(RuntimeError):  # If the anchor was cast without it.
                    _GRAD.__set__(self, grad)
            return grad

    @grad.setter
    def grad(self, grad: Tensor | None) -> None:
        collector = self._collector
        with torch._C.DisableTorchFunctionSubclass():
            if grad is None:
                collector.discard()
            elif isinstance(grad, AnchorGradient) and grad._fits(collector.shards, collector):
                mine = grad._label == self._label
                collector.adopt(grad._pending if mine else grad._pending.copy())
            elif collector.pending or grad.any():
                _notices.warn(
                    self._label,
                    "ignores a tensor that is assigned to its anchor's .grad, unless it came from "
                    "a .grad or from autograd.grad; to drop the gradient, call zero_grad()",
                )
                grad = torch.zeros_like(grad)
            _GRAD.__set__(self, grad)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    _grad = grad

    def register_hook(self, hook: Callable[[Tensor], Tensor | None]) -> Any:
        """The hook gets the table's gradient of one backward pass, and may replace it."""
        collector = self._collector

        def on_the_table(zero: Tensor | None) -> None:
            if zero is None:
                return
            given = AnchorGradient.wrap(
                torch.zeros_like(zero), collector.take_pass(), collector.label
            )
            with torch._C._EnableTorchFunction():
                result = hook(given)
            if isinstance(result, AnchorGradient) and result._fits(None, collector):
                given = result
            elif result is not None:
                _notices.warn(
                    collector.label,
                    "ignores what a hook on its anchor returned; build the result from the "
                    "gradient that the hook is given",
                )
            for gradient in given._pending.parts():
                collector.push(gradient)

        return Tensor.register_hook(self, torch.utils.hooks.unserializable_hook(on_the_table))

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return memo.setdefault(id(self), torch.nn.Parameter(self.data.clone(), self.requires_grad))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__deepcopy__({}).__reduce_ex__(protocol)


@torch.compiler.assume_constant_result
def _warn_while_tracing(func: Any, label: str) -> bool:
    call = Call(func, [torch.empty(0)], {})
    if call.target is not None:
        return False
    _notices.warn(label, AnchorData._advice(call))
    return True


def _autograd_grad(call: Call) -> tuple[Tensor | None, ...]:
    """`torch.autograd.grad`, whose result for an anchor holds the table's gradient."""
    inputs = call.args[1]
    collectors = {each._collector for each in inputs if isinstance(each, Anchor)}
    for collector in collectors:
        collector.last_pass = None
    results = call.run()
    taken = {collector: collector.take_pass(collector.last_pass) for collector in collectors}
    return tuple(
        each._gradient(taken[each._collector], grad)
        if isinstance(each, Anchor) and grad is not None
        else grad
        for each, grad in zip(inputs, results, strict=True)
    )


# Or one anchor would put all the parameters of a dense optimizer on its slow path.
importlib.import_module("torch.optim.optimizer")._foreach_supported_types.append(Anchor)
