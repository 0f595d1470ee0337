"""Opens the shards of a table or a collection where the current strategy wants them."""

import contextlib
import functools
import uuid
from collections.abc import Callable, Sequence
from typing import Any

from tensorflow.python.eager import context

import embertier
from embertier import _config
from embertier.keras import _ops
from embertier.keras._framework import private, tf
from embertier.keras._ops import ops
from embertier.keras._placement import CPU, Copies, Group, Local, Servers, Shard, Workers, wait


def spans_processes(strategy: Any) -> bool:
    return _servers(strategy) > 0 or _workers(strategy) > 1


def local_replicas(strategy: Any) -> int:
    return strategy.num_replicas_in_sync // _workers(strategy)


def adopt(kind: str, source: embertier.Table | embertier.Collection, dims: list[int]) -> Local:
    """A placement that shares an open table or collection."""
    if spans_processes(tf.distribute.get_strategy()):
        raise ValueError(
            f"an open embertier.{kind.title()} lives in one process; under this strategy pass its "
            "config, and each shard is opened where it belongs"
        )
    name = _new_name()
    _ops.offer(kind, name, source._c_handle())
    with tf.device(CPU):
        return Local([Shard(_ops.resource(kind, name))], dims)


def place(kind: str, config: dict[str, Any], dims: list[int]) -> Local:
    """Opens the table or collection where the current strategy wants it."""
    strategy = tf.distribute.get_strategy()
    # A table that is only read is not sharded: each shard would look for a namespace of its own.
    whole = config.get("read_only", False)

    def open_shard(device: str, rank: int = 0, count: int = 1) -> Shard:
        shard = {} if whole or count == 1 else {"shard": {"rank": rank, "count": count}}
        text = _config.to_toml(config, **shard)
        with tf.device(device):
            handle = _ops.resource(kind, _new_name(), text)
            if device == CPU:
                return Shard(handle)
            wait([ops.embertier_step(handle)])
            return Shard(handle, device, tf.CriticalSection(shared_name=_new_name()))

    if count := _servers(strategy):
        devices = [f"/job:ps/replica:0/task:{rank}{CPU}" for rank in range(count)]
        with contextlib.ExitStack() as undo:
            shards = []
            for rank, device in enumerate(devices):
                shards.append(_on_server(functools.partial(open_shard, device, rank, count)))
                undo.callback(destroy, shards[-1])
            undo.pop_all()
        return (Copies if whole else Servers)(shards, dims)
    if (count := _workers(strategy)) > 1 and not whole:
        options = private.get(strategy.extended, "_communication_options")
        group = Group(count, options.timeout_seconds or 0)
        return Workers(open_shard(CPU, group.rank, count), dims, group)
    return Local([open_shard(CPU)], dims)


def destroy(shard: Shard) -> None:
    with tf.device(shard.device):
        tf.raw_ops.DestroyResourceOp(resource=shard.handle, ignore_lookup_error=True)


def destroy_all(shards: Sequence[Shard]) -> None:
    """For the garbage collector, which may come while a function is being traced."""
    with contextlib.suppress(tf.errors.OpError), context.eager_mode():
        for shard in shards:
            destroy(shard)


def _on_server(open_shard: Callable[[], Shard]) -> Shard:
    try:
        return open_shard()
    except tf.errors.NotFoundError as error:
        if "not registered" not in error.message:
            raise
        raise embertier.Error(
            "a parameter server lacks Embertier's ops; import embertier.keras in every server and "
            "worker before it starts"
        ) from error


def _servers(strategy: Any) -> int:
    if not isinstance(strategy, tf.distribute.ParameterServerStrategy):
        return 0
    return private.get(strategy.extended, "_num_ps")


def _workers(strategy: Any) -> int:
    if not isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
        return 1
    return strategy.num_replicas_in_sync // len(strategy.extended.worker_devices)


def _new_name() -> str:
    return f"embertier_{uuid.uuid4().hex}"
