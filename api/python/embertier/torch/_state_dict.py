"""A table's rows in `state_dict()`, so that the ordinary way to save never leaves them out."""

import contextlib
import contextvars
import json
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from embertier._arrays import HOST
from embertier._errors import check_version
from embertier._table import Table, shard_of
from embertier.torch import _notices
from embertier.torch._bridge import Bridge
from embertier.torch._stand_in import COPIES, Call, as_plain_copy

_VERSION = 1
_NAMES = ("keys", "weights", "steps", "step", "initializer", "version")
_STATE = "state."
_dense_only = contextvars.ContextVar("dense_only", default=False)


@contextlib.contextmanager
def dense_only() -> Iterator[None]:
    """Inside, state dicts neither save nor load tables."""
    token = _dense_only.set(True)
    try:
        yield
    finally:
        _dense_only.reset(token)


def dense_state_dict(model: torch.nn.Module) -> dict[str, Any]:
    """`model.state_dict()` without the tables. Load it with `strict=False`."""
    with dense_only():
        return model.state_dict()


class RowsCopy(Tensor):
    """An entry of a state dict. A dense layer's is its weight itself, so writes are noticed."""

    _bridge: "weakref.ref[Bridge]"

    @classmethod
    def wrap(cls, tensor: Tensor, bridge: "weakref.ref[Bridge]") -> "RowsCopy":
        wrapped = tensor.as_subclass(cls)
        wrapped._bridge = bridge
        return wrapped

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            call = Call(func, args, kwargs or {})
            if call.name in COPIES:
                return as_plain_copy(call)
            if call.target is None:
                result = call.run()
                is_view = call.name in ("data", "detach", "getitem") and isinstance(args[0], cls)
                if is_view and result.untyped_storage() is args[0].untyped_storage():
                    return cls.wrap(result, args[0]._bridge)
                return result
            targets = args[0] if call.name.startswith("foreach_") else [call.target]
            bridges = [s for each in targets if isinstance(each, cls) and (s := each._bridge())]
            for bridge in bridges:
                bridge.copy_was_edited = True
            try:
                return call.run()
            except RuntimeError as error:
                if not bridges:
                    raise
                raise _notices.refusal(
                    bridges[0].table.name,
                    f"has a row in its state_dict() only for each id that it stores ({error}); "
                    "copy a table with load_state_dict()",
                ) from error

    def __create_write_items__(self, name: str, _: Any) -> list[Any]:
        """For torch.distributed.checkpoint, which loads bytes whatever their size was."""
        from torch.distributed.checkpoint import metadata, planner

        return [planner.WriteItem(metadata.MetadataIndex(name), planner.WriteItemType.BYTE_IO)]


def save(bridge: Bridge, destination: dict[str, Any], prefix: str, limit: int) -> None:
    table = bridge.table
    if _dense_only.get() or bridge.read_only:
        return
    size = len(table) * (16 + 4 * (table.dim + sum(table.slots.values())))
    if bridge.shards is not None or size > limit:
        why = "is sharded" if bridge.shards else f"has {size} bytes, above state_dict_limit"
        raise _notices.refusal(
            table.name,
            f"{why}, so state_dict() cannot hold it; save the model with "
            "embertier.torch.Checkpointer",
        )
    batches = list(table.export())

    def join(parts: list[Any], *width: int, dtype: type = np.float32) -> Tensor:
        return torch.from_numpy(np.concatenate([np.empty((0, *width), dtype), *parts]))

    entries = {
        "keys": join([batch.keys for batch in batches], dtype=np.int64),
        "weights": join([batch.weights for batch in batches], table.dim),
        "steps": join([batch.steps for batch in batches], dtype=np.int64),
    }
    for slot, width in table.slots.items():
        entries[_STATE + slot] = join([batch.state[slot] for batch in batches], width)
    # Equal tables give equal dicts, whatever their tiers.
    order = entries["keys"].argsort()
    for name, values in entries.items():
        destination[prefix + name] = RowsCopy.wrap(values[order], weakref.ref(bridge))
    destination[prefix + "step"] = torch.tensor(table.step)
    destination[prefix + "initializer"] = _initializer(table)
    # An entry, because formats such as safetensors drop a state dict's metadata.
    destination[prefix + "version"] = torch.tensor(_VERSION)


def load(
    bridge: Bridge,
    state_dict: dict[str, Any],
    prefix: str,
    missing: list[str],
    unexpected: list[str],
) -> None:
    """Replaces the table's contents, once everything has been checked."""
    table = bridge.table
    entries = {k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)}
    if _dense_only.get() or (bridge.read_only and not entries):
        return
    if "weight" in entries and "keys" not in entries:
        entries = _from_dense_layer(table, entries.pop("weight")) | entries
    check_version(f"the state of table {table.name!r}", int(entries.get("version", 0)), _VERSION)
    unexpected += [prefix + k for k in entries if k not in _NAMES and not k.startswith(_STATE)]
    if absent := [prefix + name for name in _NAMES if name not in entries]:
        missing += absent
        return

    keys = HOST.ints(entries["keys"].cpu(), "keys").reshape(-1)
    weights = HOST.floats(entries["weights"].cpu(), "weights", (len(keys), table.dim))
    steps = HOST.ints(entries["steps"].cpu(), "steps", keys.shape)
    step = int(entries["step"])
    if step < 0 or (steps < 0).any():
        raise ValueError("steps cannot be negative")
    saved_slots = {k.removeprefix(_STATE) for k in entries if k.startswith(_STATE)}
    if saved_slots and table.slots and saved_slots != set(table.slots):
        raise ValueError(
            f"the optimizer state has slots {sorted(saved_slots)}, and table {table.name!r} has "
            f"{sorted(table.slots)}"
        )
    state = {
        slot: HOST.floats(entries[_STATE + slot].cpu(), _STATE + slot, (len(keys), width))
        for slot, width in table.slots.items()
        if saved_slots
    }
    if not torch.equal(entries["initializer"].cpu(), _initializer(table)):
        _notices.warn(
            table.name,
            "has another seed or initializer than the one that was saved, so ids that were never "
            "trained will read differently",
        )

    mine: Any = slice(None)
    if bridge.shards is not None:
        mine = shard_of(keys, bridge.shards.count) == bridge.shards.rank
    table.clear()
    table.upsert(keys[mine], weights[mine], {k: v[mine] for k, v in state.items()}, steps[mine])
    table.step = step
    bridge.copy_was_edited = False


def _from_dense_layer(table: Table, weight: Tensor) -> dict[str, Tensor]:
    """What a torch.nn.Embedding saved: row i becomes key i."""
    keys = torch.arange(len(weight))
    return {
        "keys": keys,
        "weights": weight,
        "steps": torch.zeros_like(keys),
        "step": torch.tensor(0),
        "initializer": _initializer(table),
        "version": torch.tensor(_VERSION),
    }


def _initializer(table: Table) -> Tensor:
    """What decides the rows of absent keys, as a tensor, which every file format can hold."""
    config = table.config
    rule = config.get("initializer", {})
    if rule.get("kind", "zeros") not in ("zeros", "constant"):
        rule["seed"] = config.get("seed")
    return torch.tensor(list(json.dumps(rule, sort_keys=True).encode()), dtype=torch.uint8)
