"""The update in backward, and the `fused_optimizer` that sets its learning rates."""

import weakref
from typing import Any

import torch
from torchrec.optim.fused import EmptyFusedOptimizer, FusedOptimizer

from embertier.torch import Optimizer
from embertier.torch._layers import Layer, bridges_of


class InBackward(FusedOptimizer):
    """Updates a layer's tables in each backward pass, as TorchRec's fused tables are.

    As with those, a group's "lr" takes effect at the next `step()` or `zero_grad()`.
    """

    def __init__(self, layer: Layer, holder: str) -> None:
        self._inner = Optimizer(layer)
        self._has_failed = False
        params, groups = {}, []
        for inner in self._inner.param_groups:
            # TorchRec tells parameter groups apart by the names of their tensors.
            name = params[f"{holder}.{inner['table']}.weight"] = torch.empty(0)
            groups.append({"params": [name], "lr": inner["lr"]})
        super().__init__(params, {}, groups)

        # The anchor must not own the layer, or only the collector would close the collection.
        update = weakref.WeakMethod(self._update)

        def after_backward(anchor: torch.Tensor) -> None:
            if alive := update():
                alive()
                anchor.grad = None  # Clipping the model's gradients sees none of a fused table's.

        for group in self._inner.param_groups:
            for anchor in group["params"]:
                anchor.register_post_accumulate_grad_hook(after_backward)

    def step(self, closure: Any = None) -> None:
        """Also completes an update that a tier failed."""
        if self._has_failed:
            self._update()
        self._take_rates()

    def zero_grad(self, set_to_none: bool = False) -> None:
        self._take_rates()

    def _take_rates(self) -> None:
        for group, inner in zip(self.param_groups, self._inner.param_groups, strict=True):
            inner["lr"] = group["lr"]

    def _update(self) -> None:
        self._has_failed = True
        self._inner.step()
        self._has_failed = False


def fuse(layer: Layer, holder: str) -> FusedOptimizer:
    bridges = bridges_of(layer)
    for bridge in bridges:  # What `in_backward_optimizer_filter` goes by.
        bridge.anchor._in_backward_optimizers = [EmptyFusedOptimizer()]
    trains = any(bridge.trainable for bridge in bridges)
    return InBackward(layer, holder) if trains else EmptyFusedOptimizer()
