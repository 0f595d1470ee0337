"""Uneven inputs under `DistributedDataParallel.join()`.

A rank that has run out of batches still owns rows. So inside the context, the active ranks announce
each collective of a table, and a thread on each joined rank answers it. They use a process group of
their own, since torch fixes the order of all collectives on the model's.
"""

import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from embertier.torch import _notices
from embertier.torch._shards import ACTIONS, Rates, Shards, reaching_peers

if TYPE_CHECKING:
    from embertier.torch._bridge import Bridge

_JOINED = -1  # Announced in place of a bridge's number.
_groups: "weakref.WeakKeyDictionary[dist.ProcessGroup, dist.ProcessGroup]" = (
    weakref.WeakKeyDictionary()
)


@functools.cache
def watch_wrappers(bridges_of: Callable[[torch.nn.Module], list["Bridge"]]) -> None:
    """From now on, the join hook of a wrapper around sharded tables serves them too."""

    def join_hook(reference: Any, **options: Any) -> Any:
        model = reference()
        hook = type(model).join_hook(model, **options)
        ranks = _ranks(model.process_group)
        bridges = []
        for bridge in bridges_of(model):
            if bridge.shards is not None and _ranks(bridge.shards.group) == ranks:
                bridges.append(bridge)
            elif bridge.shards is not None:
                _notices.warn(
                    bridge.label,
                    "is sharded over other ranks than the model, so join() cannot serve it; give "
                    "every rank as many batches, with empty ids where it has none",
                )
        by_all = options.get("divide_by_initial_world_size", True)
        return JoinHook(model, hook, bridges, by_all) if bridges else hook

    def on_new_child(parent: torch.nn.Module, name: str, child: torch.nn.Module | None) -> None:
        wraps = isinstance(parent, DistributedDataParallel) and child is not None
        if wraps and any(bridge.shards for bridge in bridges_of(child)):
            parent.join_hook = functools.partial(join_hook, weakref.ref(parent))

    torch.nn.modules.module.register_module_module_registration_hook(on_new_child)


class JoinHook:
    """The wrapper's own hook, and this rank's part in the tables for one join context."""

    def __init__(
        self, model: DistributedDataParallel, hook: Any, bridges: Sequence["Bridge"], by_all: bool
    ) -> None:
        self._model, self._hook, self._bridges = model, hook, bridges
        self._shards = [bridge.shards for bridge in bridges if bridge.shards is not None]
        self._most_tables = max(len(bridge.members) for bridge in bridges)
        self.divides_by_all = by_all
        self.group = _side_group(model.process_group)
        self._active: list[int] = []
        self._server: threading.Thread | None = None
        self._failure: Exception | None = None
        self._is_over = False
        for shards in self._shards:
            shards.last_join = self

    def is_on(self) -> bool:
        config = self._model._join_config
        return not self._is_over and config.enable and not config.throw_on_early_termination

    def announce(self, shards: Shards, action: str, rates: Rates | None, holds: bool) -> list[int]:
        """Tells the joined ranks what comes next, and gives the active ones."""
        if self._server is None:
            self._meet(self._shards.index(shards), ACTIONS.index(action), holds, rates)
        return self._active

    def main_hook(self) -> None:
        """Torch calls it on a joined rank, for each batch that the others still have."""
        if self._is_over:
            raise _notices.refusal(self._bridges[0].label, "needs a new model.join() for each loop")
        if self._server is None:
            self._server = threading.Thread(target=self._serve, name="embertier-join", daemon=True)
            self._server.start()
        if self._failure is not None:
            raise self._failure
        self._hook.main_hook()

    def post_hook(self, is_last_joiner: bool) -> None:
        if not self._is_over:
            if self._server is None:
                self._serve()
            else:
                self._server.join()
            self._is_over = True
            for shards in self._shards:
                shards.last_join = None
            if self._failure is not None:
                raise self._failure
            for bridge in self._bridges:
                bridge.collector.pending.send_home()
        self._hook.post_hook(is_last_joiner)

    def _serve(self) -> None:
        try:
            while request := self._meet(_JOINED, 0, False, None):
                number, action, holds, *rates = request
                bridge = self._bridges[int(number)]
                try:
                    bridge.stand_by(ACTIONS[int(action)], np.array(rates), bool(holds))
                except Exception as error:  # The others still need this rank, to hear of it.
                    self._failure = self._failure or error
        except Exception as error:
            self._failure = self._failure or error

    def _meet(
        self, number: int, action: int, holds: bool, rates: Rates | None
    ) -> list[float] | None:
        """What the first active rank announces; None once all have joined."""
        mine = np.concatenate([[number, action, holds], [] if rates is None else rates])
        sent = torch.from_numpy(np.pad(mine, (0, 3 + self._most_tables - len(mine))))
        with reaching_peers("join"):
            heard = [torch.empty_like(sent) for _ in range(self.group.size())]
            dist.all_gather(heard, sent, self.group)
        self._active = [rank for rank, each in enumerate(heard) if each[0] != _JOINED]
        return heard[self._active[0]].tolist() if self._active else None


def _side_group(group: dist.ProcessGroup) -> dist.ProcessGroup:
    """The same ranks over gloo, which a second thread may use beside NCCL."""
    if group not in _groups:
        ranks = _ranks(group)
        some = len(ranks) < dist.get_world_size()
        _groups[group] = dist.new_group(ranks, backend="gloo", use_local_synchronization=some)
    return _groups[group]


def _ranks(group: dist.ProcessGroup | None) -> list[int]:
    return dist.get_process_group_ranks(group or dist.group.WORLD)
