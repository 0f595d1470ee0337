"""The optimizer of a model's tables."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import torch

from embertier.torch import _bridge, _notices
from embertier.torch._bridge import Bridge, Update
from embertier.torch._layers import bridges_of
from embertier.torch._shards import position

# What a dense optimizer reads from a parameter group, and a table takes only from its config.
_FIXED = ("momentum", "betas", "eps", "weight_decay", "maximize", "nesterov")


class Optimizer(torch.optim.Optimizer):
    """Applies each table's own optimizer, the one in its config, to the gradients since last time.

    There is one parameter group for each table, whose "lr" a scheduler may change. `step()` uses
    up the gradients. Dense parameters need an optimizer of their own.

    Args:
        model: A module, or several modules or parameters. All but Embertier's are ignored.
        lr: Replaces the learning rates in the tables' configs.
    """

    _steps_tables = True  # Tells it from a dense optimizer, in _stand_in.py.

    def __init__(
        self,
        model: torch.nn.Module | Iterable[torch.nn.Module | torch.Tensor],
        lr: float | None = None,
    ) -> None:
        bridges = [bridge for bridge in _find_bridges(model) if bridge.trainable]
        if not bridges:
            raise ValueError(
                "the model has no Embertier layer to train; its table needs an [optimizer] "
                "section, and must not be read_only"
            )
        self._bridges: dict[torch.Tensor, Bridge] = {}
        self._checked: dict[Bridge, list[Any] | None] = {}  # None once it has warned.
        self._unfinished: list[tuple[Bridge, Update]] = []
        super().__init__([{"params": [bridge.anchor]} for bridge in bridges], {"lr": lr})
        self.defaults["momentum"] = 0.0  # OneCycleLR and CyclicLR refuse an optimizer without it.

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Adds layers, as in `{"params": layer.parameters(), "lr": 0.1}`."""
        given = param_group["params"]
        anchors = [given] if isinstance(given, torch.Tensor) else list(given)
        bridges = _find_bridges(anchors)
        if not bridges or len(bridges) != len(anchors) or not all(s.trainable for s in bridges):
            raise ValueError(
                "this optimizer takes only the parameters of trainable Embertier layers"
            )
        lr = param_group.get("lr", self.defaults["lr"])
        group = {
            **param_group,
            "params": anchors,
            "lr": bridges[0].default_lr if lr is None else lr,
        }
        _rate(group)
        momenta = {_settings(bridge).get("momentum", 0.0) for bridge in bridges}
        group.setdefault("momentum", momenta.pop() if len(momenta) == 1 else None)
        super().add_param_group(group)
        for bridge in bridges:
            self._bridges[bridge.anchor] = bridge
            bridge.collector.has_optimizer = True
            if bridge.shards is None and bridge.group is None and position(None)[1] > 1:
                _notices.warn(
                    bridge.table.name,
                    "is not sharded, so each rank trains a copy of its own; call "
                    "init_process_group first, and give the layer the config",
                )

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates the tables. With shards, all ranks call it.

        If a tier fails, the gradients are kept: calling `step()` again, on that rank alone,
        completes the step, and `zero_grad()` gives it up.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        retrying = bool(self._unfinished)
        self._finish()
        if retrying and not any(bridge.collector.pending for bridge in self._bridges.values()):
            return loss
        # Every exchange comes before any write, so that a failed write leaves no rank waiting.
        for group, lr in [(group, _rate(group)) for group in self.param_groups]:
            for anchor in group["params"]:
                bridge = self._bridges[anchor]
                self._check_settings(group, bridge)
                frozen_late = bridge.shards is None and bool(bridge.collector.pending)
                if (frozen_late or anchor.requires_grad) and (update := bridge.take_update(lr)):
                    self._unfinished.append((bridge, update))
        self._finish()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        super().zero_grad(set_to_none)
        self._unfinished.clear()
        for bridge in self._bridges.values():
            bridge.collector.reset()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restores the learning rates. The rest of the optimizer's state is in the rows."""
        super().load_state_dict(state_dict)
        self.zero_grad()

    def _check_settings(self, group: dict[str, Any], bridge: Bridge) -> None:
        asked = [group.get(key) for key in _FIXED]
        if self._checked.get(bridge, []) in (asked, None):
            return
        self._checked[bridge] = asked
        settings = _settings(bridge)
        for key, value in zip(_FIXED, asked, strict=True):
            if value is not None and value != settings.get(key, 0):
                self._checked[bridge] = None
                _notices.warn(
                    bridge.table.name,
                    f"follows only 'lr' of its parameter group, and not {key!r}; set the rest in "
                    "[optimizer], and give a cyclic scheduler cycle_momentum=False",
                )

    def _finish(self) -> None:
        while self._unfinished:
            bridge, update = self._unfinished[0]
            bridge.apply(update)
            del self._unfinished[0]


def _find_bridges(model: Any) -> list[Bridge]:
    by_anchor = {bridge.anchor: bridge for bridge in _bridge.by_handle.values()}
    found: list[Bridge] = []
    for each in [model] if isinstance(model, torch.nn.Module) else model:
        if isinstance(each, torch.nn.Module):
            found += bridges_of(each).values()
        elif not isinstance(each, torch.Tensor):
            raise TypeError(f"expected modules or parameters, not {type(each).__name__}")
        elif each in by_anchor:
            found.append(by_anchor[each])
    return list(dict.fromkeys(found))


def _settings(bridge: Bridge) -> dict[str, Any]:
    """The table's [optimizer], under the names that a parameter group has for it."""
    settings: dict[str, Any] = bridge.table.config["optimizer"]
    if "beta1" in settings:
        settings.update(momentum=settings["beta1"], betas=(settings["beta1"], settings["beta2"]))
    return settings


def _rate(group: dict[str, Any]) -> float:
    lr = float(group["lr"])
    if not 0 <= lr < math.inf:
        raise ValueError(f"lr is {lr}; it must be finite and not negative")
    return lr
