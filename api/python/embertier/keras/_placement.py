"""How keys reach the shards that own them: in this process, on servers or on other workers."""

import copy
import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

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


class Request(NamedTuple):
    """One feature of a lookup. With a combiner, its keys are pooled in bags."""

    table: int
    keys: Tensor
    offsets: Tensor | None = None
    combiner: str | None = None


# Takes a shard, the keys that it owns of each table, and their rows if any were sent.
Write: TypeAlias = Callable[[Shard, Sequence[Tensor], Sequence[Tensor]], Any]
Layout: TypeAlias = dict[str, list[int]]


class Local:
    """All rows are in this process. The other placements refine this one.

    A table is named by its index in `dims`, which is 0 for a plain one.
    """

    def __init__(self, shards: Sequence[Shard], dims: Sequence[int]) -> None:
        self.shards = list(shards)
        self.dims = dims
        self._member: dict[str, int] = {}

    def member(self, table: int) -> Self:
        """A placement whose `each` reaches that table alone."""
        narrowed = copy.copy(self)
        narrowed._member = {"member": table}
        return narrowed

    def layout(self, tables: Sequence[int]) -> Layout:
        """The attributes of an op that takes keys for each of `tables`."""
        return {"tables": list(tables), "dims": [self.dims[table] for table in tables]}

    def lookup(self, requests: Sequence[Request]) -> list[Tensor]:
        """For each request, the row of each key or of each bag."""
        with tf.device(CPU):
            return ops.embertier_lookup_features(
                self.shards[0].handle,
                [each.keys for each in requests],
                [each.offsets for each in requests if each.combiner],
                combiners=[
                    _ops.COMBINERS.index(each.combiner) if each.combiner else -1
                    for each in requests
                ],
                **self.layout([each.table for each in requests]),
            )

    def send(
        self,
        write: Write,
        tables: Sequence[int],
        keys: Sequence[Tensor],
        rows: Sequence[Tensor] = (),
    ) -> None:
        """Calls `write` once on every shard, with what that shard owns of `keys` and `rows`."""
        with tf.device(CPU):
            write(self.shards[0], keys, rows)

    def prefetch(self, tables: Sequence[int], keys: Sequence[Tensor]) -> None:
        def write(shard: Shard, owned: Sequence[Tensor], _: Any) -> Tensor:
            return ops.embertier_prefetch_features(shard.handle, owned, **self.layout(tables))

        self.send(write, tables, keys)

    def each(self, op: Callable[..., Tensor], *arguments: Any) -> list[Tensor]:
        """Calls `op(handle, *arguments)` on each shard that this process drives."""
        results = []
        for shard in self.shards:
            with tf.device(shard.device):
                results.append(op(shard.handle, *arguments, **self._member))
        return wait(results)

    def one_copy(self) -> "Local":
        """A placement whose shards hold each row once."""
        return self

    def together(self, op: Callable[..., Tensor], *arguments: Any) -> list[Tensor]:
        """Like `each`, and returns when the shards of the other workers are done too."""
        return self.each(op, *arguments)

    def new_run_id(self) -> Tensor:
        return ""

    def save(self, folder: Tensor, delta: bool = False) -> None:
        self.together(ops.embertier_save, folder, delta, self.new_run_id())

    def total(self, counts: Sequence[Tensor]) -> Tensor:
        """The sum over all shards of what `each` gave."""
        return tf.add_n(counts)

    def chiefs(self, text: Tensor) -> Tensor:
        """The text that the first worker passed."""
        return tf.convert_to_tensor(text)


class Sharded(Local):
    """Each id crosses the network once a batch, and is pooled where it was asked for.

    What a process has for a shard, of any tables, travels as one parcel: see op_kernels/parcels.h.
    """

    def lookup(self, requests: Sequence[Request]) -> list[Tensor]:
        by_table: dict[int, list[Tensor]] = {}
        for each in requests:
            by_table.setdefault(each.table, []).append(each.keys)
        distinct, places = [], {}
        with tf.device(CPU):
            for table, parts in by_table.items():
                unique, index = tf.unique(tf.concat(parts, 0))
                distinct.append(unique)
                shared = len(parts) > 1
                places[table] = iter(tf.split(index, [*map(tf.size, parts)]) if shared else [index])
            layout = self.layout(list(by_table))
            parcels, answer_length = ops.embertier_pack(distinct, [], shards=self._count, **layout)
            answers = self._ask(parcels, answer_length, layout)
            collected = ops.embertier_collect(distinct, answers, shards=self._count, **layout)
            fetched = dict(zip(by_table, collected, strict=True))
            found = [tf.gather(fetched[each.table], next(places[each.table])) for each in requests]
        return [
            _ops.pool(rows, each.offsets, each.combiner) if each.combiner else rows
            for each, rows in zip(requests, found, strict=True)
        ]

    def send(
        self,
        write: Write,
        tables: Sequence[int],
        keys: Sequence[Tensor],
        rows: Sequence[Tensor] = (),
    ) -> None:
        layout = self.layout(tables)
        with tf.device(CPU):
            parcels, _ = ops.embertier_pack(keys, list(rows), shards=self._count, **layout)
            delivered = self._deliver(parcels)
        results = []
        for shard, received in zip(self.shards, delivered, strict=True):
            with tf.device(shard.device):
                owned = ops.embertier_unpack(received, N=len(keys), M=len(rows), **layout)
                results.append(write(shard, *owned))
        wait(results)

    def new_run_id(self) -> Tensor:
        # All shards save at once, so each save can be a run of its own. Then it mixes neither with
        # a killed job's save nor with one of this job that was cut short.
        with tf.device(CPU):
            return self.chiefs(ops.embertier_new_run_id())

    @property
    def _count(self) -> int:
        return len(self.shards)

    def _deliver(self, parcels: Tensor) -> list[Tensor]:
        """Takes a parcel for each shard, and gives those that each of `self.shards` received."""
        raise NotImplementedError

    def _ask(self, parcels: Tensor, answer_length: Tensor, layout: Layout) -> Tensor:
        """Each shard's answer to its parcel."""
        raise NotImplementedError


class Servers(Sharded):
    """One shard on each parameter server, which every worker calls."""

    def _deliver(self, parcels: Tensor) -> list[Tensor]:
        return tf.split(parcels, self._count)

    def _ask(self, parcels: Tensor, answer_length: Tensor, layout: Layout) -> Tensor:
        answers = []
        for shard, parcel in zip(self.shards, self._deliver(parcels), strict=True):
            with tf.device(shard.device):
                answers.append(ops.embertier_answer(shard.handle, parcel, answer_length, **layout))
        return tf.concat(answers, 0)


class Copies(Servers):
    """The whole of a read-only table on each parameter server. They share out the lookups."""

    def one_copy(self) -> Local:
        first = Local(self.shards[:1], self.dims)
        first._member = self._member
        return first


class Group:
    """All-to-all between the CPUs of a MultiWorkerMirroredStrategy's workers.

    TensorFlow's all-to-all takes equal parts only, binds an instance key to one shape for good, and
    never frees a key. So parts are padded to one of a few lengths, and a key is made of the kind of
    message and its length. Calls are ordered by `token`, so that a key is never in use twice.
    """

    RANKS, SIZES, PARCELS, ANSWERS, TOTAL, TEXT = range(6)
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

    def agree(self, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
        """For two messages, lengths that suit every worker, and their indexes in LENGTHS."""
        longest = tf.reduce_max(self.gather(tf.stack([first, second]), self.SIZES), axis=0)
        lengths = tf.constant(self.LENGTHS, tf.int64)
        indexes = tf.searchsorted(lengths, longest)
        return tf.gather(lengths, indexes), indexes


class Workers(Sharded):
    """One shard on each synchronous worker. All workers make the same calls, in the same order.

    A lookup takes three exchanges: of sizes, parcels and answers. A write takes the first two.
    """

    _PATH_BYTES = 4096

    def __init__(self, shard: Shard, dims: Sequence[int], group: Group) -> None:
        super().__init__([shard], dims)
        self._group = group
        group.token = shard.handle

    def together(self, op: Callable[..., Tensor], *arguments: Any) -> list[Tensor]:
        try:
            results = self.each(op, *arguments)
        except tf.errors.OpError:
            self.total([tf.constant(1, tf.int64)])
            raise
        failures = self.total([tf.constant(0, tf.int64)])
        if tf.executing_eagerly() and failures > 0:
            raise embertier.Error(f"the call failed on {failures} other workers; see their errors")
        return results

    def total(self, counts: Sequence[Tensor]) -> Tensor:
        return tf.reduce_sum(self._group.gather(counts[0], Group.TOTAL))

    def chiefs(self, text: Tensor) -> Tensor:
        codes = tf.io.decode_raw(text, tf.uint8, fixed_length=self._PATH_BYTES)
        codes = self._group.gather(tf.cast(codes, tf.int32), Group.TEXT)[0]
        characters = [b"", *(bytes([code]) for code in range(1, 256))]
        return tf.strings.reduce_join(tf.gather(characters, codes))

    @property
    def _count(self) -> int:
        return self._group.size

    def _deliver(self, parcels: Tensor) -> list[Tensor]:
        return [self._exchange(parcels, tf.constant(0, tf.int64))[0]]

    def _ask(self, parcels: Tensor, answer_length: Tensor, layout: Layout) -> Tensor:
        received, length, index = self._exchange(parcels, answer_length)
        answers = ops.embertier_answer(self.shards[0].handle, received, length, **layout)
        return self._group.exchange(answers, Group.ANSWERS, index)

    def _exchange(self, parcels: Tensor, answer_length: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The parcels for this shard, and the agreed length of an answer with its index."""
        own = tf.shape(parcels, tf.int64)[1]
        lengths, indexes = self._group.agree(own, answer_length)
        padded = tf.pad(parcels, [[0, 0], [0, lengths[0] - own]])
        return self._group.exchange(padded, Group.PARCELS, indexes[0]), lengths[1], indexes[1]


def wait(results: list[Any]) -> list[Any]:
    """An eager op on another machine returns at once, and fails only when its result is read."""
    if tf.executing_eagerly():
        for result in tf.nest.flatten(results):
            result.numpy()
    return results
