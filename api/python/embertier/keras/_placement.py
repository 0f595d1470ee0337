"""How keys reach the shards that own them: in this process, on servers or on other workers."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import embertier
from embertier.keras import _ops
from embertier.keras._framework import Tensor, tf
from embertier.keras._ops import ops

CPU = "/device:CPU:0"


@dataclasses.dataclass(frozen=True, eq=False)
class Shard:
    handle: Tensor
    device: str = CPU
    # Held over a read, a computation and a write, where several workers may come at once.
    lock: Any = None


class Local:
    """The whole table is in this process. The other placements refine this one."""

    def __init__(self, shards: Sequence[Shard], dim: int) -> None:
        self.shards = list(shards)
        self.dim = dim

    def lookup(self, keys: Tensor) -> Tensor:
        with tf.device(CPU):
            return self._read(self.shards[0], keys)

    def lookup_pooled(self, keys: Tensor, offsets: Tensor, combiner: str) -> Tensor:
        with tf.device(CPU):
            number = _ops.COMBINERS.index(combiner)
            pooled = ops.embertier_lookup_pooled(self.shards[0].handle, keys, offsets, number)
            return tf.ensure_shape(pooled, [None, self.dim])

    def send(self, write: Callable[..., Tensor], keys: Tensor, *rows: Tensor) -> None:
        """Calls `write(shard, keys, *rows)` once on every shard, with what that shard owns."""
        with tf.device(CPU):
            write(self.shards[0], keys, *rows)

    def each(self, op: Callable[..., Tensor], *arguments: Any) -> list[Tensor]:
        """Calls `op(handle, *arguments)` on each shard that this process drives."""
        results = []
        for shard in self.shards:
            with tf.device(shard.device):
                results.append(op(shard.handle, *arguments))
        return wait(results)

    def one_copy(self) -> "Local":
        """A placement whose shards hold each row once."""
        return self

    def together(self, op: Callable[..., Tensor], *arguments: Any) -> None:
        """Like `each`, and returns when the shards of the other workers are done too."""
        self.each(op, *arguments)

    def save(self, folder: Tensor, delta: bool = False) -> None:
        self.together(ops.embertier_save, folder, delta, "")

    def total(self, counts: Sequence[Tensor]) -> Tensor:
        """The sum over all shards of what `each` gave."""
        return tf.add_n(counts)

    def chiefs(self, text: Tensor) -> Tensor:
        """The text that the first worker passed."""
        return tf.convert_to_tensor(text)

    def _read(self, shard: Shard, keys: Tensor) -> Tensor:
        return tf.ensure_shape(ops.embertier_lookup(shard.handle, keys), [None, self.dim])


class Sharded(Local):
    """Each id crosses the network once a batch, and is pooled where it was asked for."""

    def lookup(self, keys: Tensor) -> Tensor:
        with tf.device(CPU):
            unique, index = tf.unique(keys)
            rows, places = self._fetch(unique)
            return tf.ensure_shape(tf.gather(rows, tf.gather(places, index)), [None, self.dim])

    def lookup_pooled(self, keys: Tensor, offsets: Tensor, combiner: str) -> Tensor:
        return _ops.pool(self.lookup(keys), offsets, combiner)

    def save(self, folder: Tensor, delta: bool = False) -> None:
        # All shards save at once, so each save can be a run of its own. Then it mixes neither with
        # a killed job's save nor with one of this job that was cut short.
        with tf.device(CPU):
            run_id = self.chiefs(ops.embertier_new_run_id())
        self.together(ops.embertier_save, folder, delta, run_id)

    def _fetch(self, keys: Tensor) -> tuple[Tensor, Tensor]:
        """Rows in any order, and the place of each key's row among them."""
        raise NotImplementedError


class Servers(Sharded):
    """One shard on each parameter server, which every worker calls."""

    def send(self, write: Callable[..., Tensor], keys: Tensor, *rows: Tensor) -> None:
        count = len(self.shards)
        with tf.device(CPU):
            owners, _, _ = ops.embertier_route(keys, count)
            parts = [tf.dynamic_partition(each, owners, count) for each in (keys, *rows)]
        results = []
        for shard, *owned in zip(self.shards, *parts, strict=True):
            with tf.device(shard.device):
                results.append(write(shard, *owned))
        wait(results)

    def _fetch(self, keys: Tensor) -> tuple[Tensor, Tensor]:
        owners, places, counts = ops.embertier_route(keys, len(self.shards))
        parts = tf.dynamic_partition(keys, owners, len(self.shards))
        rows = []
        for shard, owned in zip(self.shards, parts, strict=True):
            with tf.device(shard.device):
                rows.append(self._read(shard, owned))
        return tf.concat(rows, 0), tf.gather(tf.cumsum(counts, exclusive=True), owners) + places


class Copies(Servers):
    """The whole of a read-only table on each parameter server. They share out the lookups."""

    def one_copy(self) -> Local:
        return Local(self.shards[:1], self.dim)


class Group:
    """All-to-all between the CPUs of a MultiWorkerMirroredStrategy's workers.

    TensorFlow's all-to-all takes equal parts only, binds an instance key to one shape for good, and
    never frees a key. So parts are padded to one of a few lengths, and a key is made of the kind of
    message and its length. Calls are ordered by `token`, so that a key is never in use twice.
    """

    RANKS, COUNTS, KEYS, ROWS, TOTAL, TEXT = range(6)
    # Eight lengths to each doubling: at most an eighth of a long message is padding.
    LENGTHS = tuple(eighths << shift for shift in range(28) for eighths in range(8, 16))

    # Workers make their tables in the same order. TensorFlow's own group keys are small.
    _keys = itertools.count(0x45540000)

    def __init__(self, size: int, timeout: float) -> None:
        self.size = size
        self.token: Tensor | None = None
        self._key = next(self._keys)
        self._timeout = timeout
        self.rank = int(self.exchange(tf.range(size), self.RANKS)[0])

    def exchange(self, parts: Tensor, kind: int, length_index: Tensor = 0) -> Tensor:
        """Sends parts[i] to worker i, and gives what each worker sent here."""
        with tf.device(CPU):
            return tf.raw_ops.CollectiveAllToAllV2(
                input=parts,
                group_size=self.size,
                group_key=self._key,
                instance_key=kind * len(self.LENGTHS) + length_index + 1,
                ordering_token=[] if self.token is None else [self.token],
                timeout_seconds=self._timeout,
            )

    def gather(self, value: Tensor, kind: int) -> Tensor:
        return self.exchange(tf.stack([value] * self.size), kind)


class _Route:
    """Where the keys of one batch go, as the workers have agreed."""

    def __init__(self, group: Group, keys: Tensor) -> None:
        owners, places, counts = ops.embertier_route(keys, group.size)
        longest = tf.fill([group.size], tf.reduce_max(counts))
        heard = group.exchange(tf.stack([counts, longest], axis=1), Group.COUNTS)
        lengths = tf.constant(Group.LENGTHS, tf.int64)
        self._group = group
        self._index = tf.searchsorted(lengths, [tf.reduce_max(heard[:, 1])])[0]
        self._length = tf.gather(lengths, self._index)
        # Places in a padded message: of this worker's keys, and of the keys that it owns.
        self.asked = tf.cast(owners, tf.int64) * self._length + places
        self.owned = tf.where(tf.reshape(tf.sequence_mask(heard[:, 0], self._length), [-1]))[:, 0]

    def to_owners(self, values: Tensor) -> Tensor:
        return tf.gather(self.exchange(values, self.asked), self.owned)

    def exchange(self, values: Tensor, places: Tensor) -> Tensor:
        """Sends `values` at `places` of a padded message, and gives the message received."""
        size, width = self._group.size, values.shape[1:].as_list()
        padded = tf.scatter_nd(places[:, None], values, [size * self._length, *width])
        kind = Group.ROWS if width else Group.KEYS
        received = self._group.exchange(tf.reshape(padded, [size, -1]), kind, self._index)
        return tf.reshape(received, [-1, *width])


class Workers(Sharded):
    """One shard on each synchronous worker. All workers make the same calls, in the same order."""

    _PATH_BYTES = 4096

    def __init__(self, shard: Shard, dim: int, group: Group) -> None:
        super().__init__([shard], dim)
        self._group = group
        group.token = shard.handle

    def send(self, write: Callable[..., Tensor], keys: Tensor, *rows: Tensor) -> None:
        with tf.device(CPU):
            route = _Route(self._group, keys)
            write(self.shards[0], *(route.to_owners(each) for each in (keys, *rows)))

    def together(self, op: Callable[..., Tensor], *arguments: Any) -> None:
        try:
            self.each(op, *arguments)
        except tf.errors.OpError:
            self.total([tf.constant(1, tf.int64)])
            raise
        failures = self.total([tf.constant(0, tf.int64)])
        if tf.executing_eagerly() and failures > 0:
            raise embertier.Error(f"the call failed on {failures} other workers; see their errors")

    def total(self, counts: Sequence[Tensor]) -> Tensor:
        return tf.reduce_sum(self._group.gather(counts[0], Group.TOTAL))

    def chiefs(self, text: Tensor) -> Tensor:
        codes = tf.io.decode_raw(text, tf.uint8, fixed_length=self._PATH_BYTES)
        codes = self._group.gather(tf.cast(codes, tf.int32), Group.TEXT)[0]
        characters = [b"", *(bytes([code]) for code in range(1, 256))]
        return tf.strings.reduce_join(tf.gather(characters, codes))

    def _fetch(self, keys: Tensor) -> tuple[Tensor, Tensor]:
        route = _Route(self._group, keys)
        rows = self._read(self.shards[0], route.to_owners(keys))
        return route.exchange(rows, route.owned), route.asked


def wait(results: list[Tensor]) -> list[Tensor]:
    """An eager op on another machine returns at once, and fails only when its result is read."""
    if tf.executing_eagerly():
        for result in tf.nest.flatten(results):
            result.numpy()
    return results
