"""The optimizer of a model's tables."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from embertier.torch import _notices
from embertier.torch._bridge import Bridge, by_anchor
from embertier.torch._layers import bridges_of
from embertier.torch._shards import Rates, position
from embertier.torch._tables import Update

# What a dense optimizer reads from a parameter group, and a table takes only from its config.
_FIXED = ("momentum", "betas", "eps", "weight_decay", "maximize", "nesterov")


class Optimizer(torch.optim.Optimizer):
    """Applies each table's own optimizer, the one in its config, to the gradients since last time.

    There is one parameter group for each table, with its name under "table" and an "lr" that a
    scheduler may change. `step()` uses up the gradients. Dense parameters need an optimizer of
    their own.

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
        self._warned: set[Bridge] = set()
        self._rates: dict[Bridge, Rates] = {}
        self._groups_read: list[dict[str, Any]] | None = None  # What `_rates` came from.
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
        given = {"lr": self.defaults["lr"], **param_group}
        if all(len(bridge.members) == 1 for bridge in bridges):
            groups = [_group(given, anchors, [(bridge, bridge.members[0]) for bridge in bridges])]
        else:  # An anchor is in the group of its first table, and those of the others follow it.
            groups = [
                _group(given, [] if place else [bridge.anchor], [(bridge, index)])
                for bridge in bridges
                for place, index in enumerate(bridge.members)
            ]
        for group in groups:
            if group["params"]:
                super().add_param_group(group)
            else:  # Torch would search all groups each time.
                self.param_groups.append(group)
        for bridge in bridges:
            self._bridges[bridge.anchor] = bridge
            bridge.collector.has_optimizer = True
            if bridge.shards is None and bridge.group is None and position(None)[1] > 1:
                _notices.warn(
                    bridge.label,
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
        for bridge, rates in self._read_groups().items():
            frozen_late = bridge.shards is None and bool(bridge.collector.pending)
            if (frozen_late or bridge.anchor.requires_grad) and (
                update := bridge.take_update(rates)
            ):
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
        saved, ours = state_dict["param_groups"], self.state_dict()["param_groups"]
        if len(saved) == len(ours):  # Which tables share an anchor may have changed.
            places = places_by_name([group.get("table") for group in saved], ours)
            if places is not None and None not in places:
                saved = [saved[place] for place in places]
            saved = [
                {**theirs, **{key: mine[key] for key in ("params", "table") if key in mine}}
                for theirs, mine in zip(saved, ours, strict=True)
            ]
        super().load_state_dict({**state_dict, "param_groups": saved})
        self.zero_grad()

    def _read_groups(self) -> dict[Bridge, Rates]:
        """The learning rates. Only a step after a change visits the group of every table."""
        if self.param_groups == self._groups_read:
            return self._rates
        rates: dict[Bridge, list[float]] = {}
        bridges: list[Bridge] = []
        for group in self.param_groups:
            bridges = [self._bridges[anchor] for anchor in group["params"]] or bridges
            for bridge in bridges:
                own = rates.setdefault(bridge, [])
                if len(own) < len(bridge.members):
                    self._check_settings(group, bridge, bridge.members[len(own)])
                own.append(_rate(group))
        for bridge, own in rates.items():
            if len(own) != len(bridge.members):
                raise _notices.refusal(
                    bridge.label,
                    "needs one parameter group for each table, in the order that they were made; "
                    "to freeze some tables, give them a layer of their own",
                )
        self._rates = {bridge: np.array(own) for bridge, own in rates.items()}
        changes_unseen = any(isinstance(group["lr"], torch.Tensor) for group in self.param_groups)
        self._groups_read = None if changes_unseen else [dict(g) for g in self.param_groups]
        return self._rates

    def _check_settings(self, group: dict[str, Any], bridge: Bridge, index: int) -> None:
        settings = _settings(bridge, index)
        ignored = [k for k in _FIXED if k in group and group[k] not in (None, settings.get(k, 0))]
        if ignored and bridge not in self._warned:
            self._warned.add(bridge)
            _notices.warn(
                bridge.tables.label([index]),
                f"follows only 'lr' of its parameter group, and not {ignored[0]!r}; set the rest "
                "in [optimizer], and give a cyclic scheduler cycle_momentum=False",
            )

    def _finish(self) -> None:
        while self._unfinished:
            bridge, update = self._unfinished[0]
            bridge.tables.apply(update)
            del self._unfinished[0]


def places_by_name(saved: list[str | None], groups: list[dict[str, Any]]) -> list[Any] | None:
    """Where the table of each group is in `saved`, or None. None for all, if names cannot tell."""
    ours = [group.get("table") for group in groups]
    if any(not all(names) or len(set(names)) < len(names) for names in (saved, ours)):
        return None
    places = {name: place for place, name in enumerate(saved)}
    return [places.get(name) for name in ours]


def _group(
    given: dict[str, Any], anchors: list[torch.Tensor], tables: list[tuple[Bridge, int]]
) -> dict[str, Any]:
    """A parameter group, with what `given` leaves open taken from its tables."""
    settings = [_settings(*table) for table in tables]
    momenta = {each.get("momentum", 0.0) for each in settings}
    group = {"momentum": momenta.pop() if len(momenta) == 1 else None, **given, "params": anchors}
    if group["lr"] is None:
        group["lr"] = settings[0].get("lr")
    _rate(group)
    if len(tables) == 1:
        bridge, index = tables[0]
        group["table"] = bridge.tables.names[index]
    return group


def _find_bridges(model: Any) -> list[Bridge]:
    found: list[Bridge] = []
    for each in [model] if isinstance(model, torch.nn.Module) else model:
        if isinstance(each, torch.nn.Module):
            found += bridges_of(each)
        elif not isinstance(each, torch.Tensor):
            raise TypeError(f"expected modules or parameters, not {type(each).__name__}")
        elif bridge := by_anchor.get(id(each)):
            found.append(bridge)
    return list(dict.fromkeys(found))


def _settings(bridge: Bridge, index: int) -> dict[str, Any]:
    """A table's [optimizer], under the names that a parameter group has for it."""
    settings = bridge.tables.optimizers[index]
    if "beta1" in settings:
        betas = settings["beta1"], settings["beta2"]
        return {**settings, "momentum": betas[0], "betas": betas}
    return settings


def _rate(group: dict[str, Any]) -> float:
    lr = float(group["lr"])
    if not 0 <= lr < math.inf:
        raise ValueError(f"lr is {lr}; it must be finite and not negative")
    return lr
