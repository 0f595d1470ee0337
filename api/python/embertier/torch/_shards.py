"""Sends keys to their owners and back, over torch.distributed. Every method is a collective.

All tables of a batch travel together, in up to three exchanges: of sizes, of keys, and of rows or
gradients. The keys are left out if the owners have them from a prefetch or from the last lookup.
"""

import collections
import contextlib
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from embertier._errors import Error
from embertier.torch._bags import NO_GRADIENT, Bags, Gradient, Routes, concatenate
from embertier.torch._layout import Ints, Layout, starts

if TYPE_CHECKING:
    from embertier.torch._join import JoinHook

Reduction: TypeAlias = Literal["mean", "sum"]
Rates: TypeAlias = NDArray[np.float64]  # The learning rate of each table of an anchor.

ACTIONS = ("lookup", "sum", "step", "gather")  # What a rank that has joined takes part in.
_AHEAD = 8  # Prefetches whose keys are remembered.


def position(group: dist.ProcessGroup | None) -> tuple[int, int]:
    """This process's rank in the group, and the group's size."""
    if not (dist.is_available() and dist.is_initialized()):
        return 0, 1
    rank = dist.get_rank(group)
    if rank < 0:
        raise ValueError("this process is not a member of process_group")
    return rank, dist.get_world_size(group)


@contextlib.contextmanager
def reaching_peers(what: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:
        raise Error(f"{what}: another rank is dead or late: {error}", "UNAVAILABLE") from error


class _Request(NamedTuple):
    """One exchange of keys, as this rank saw it."""

    keys: Tensor  # Its own batch.
    layout: Layout
    routes: Routes
    sent: list[int]  # The floats in the rows that it named to each rank.
    owned: Tensor  # What all ranks named to it, one rank after another.
    owned_layout: Layout
    features: Ints  # For each rank, how many of `owned_layout` are its own.

    def is_for(self, keys: Tensor, layout: Layout) -> bool:
        return all(map(np.array_equal, self.layout, layout)) and torch.equal(self.keys, keys)

    def received(self) -> list[int]:
        """The floats in the rows that each rank named to it."""
        return np.diff(starts(self.owned_layout.floats)[starts(self.features)]).tolist()


class Shards:
    """The place of an anchor's tables in a process group."""

    def __init__(
        self,
        group: dist.ProcessGroup | None,
        label: str,
        dims: Ints,
        checksum: int,
        reduction: Reduction,
    ) -> None:
        """`dims` and `checksum` are of the whole collection, whose tables go by their indexes."""
        self.group = group
        self.rank, self.count = position(group)
        self.reduction = reduction
        self._what = f"Embertier table {label}"
        self._dims, self._checksum = dims, checksum
        # Only collectives change these two, so an entry is the same exchange on every rank.
        self._ahead: collections.deque[_Request] = collections.deque(maxlen=_AHEAD)
        self._last_lookup: list[_Request] = []
        self.last_join: JoinHook | None = None
        self._device = torch.device("cpu")
        if "nccl" in dist.get_backend_config(group) and torch.cuda.is_available():
            self._device = torch.device("cuda", torch.cuda.current_device())

    @property
    def join(self) -> "JoinHook | None":
        """The join context that the ranks are in."""
        return self.last_join if self.last_join and self.last_join.is_on() else None

    def fetch(
        self, keys: Tensor, layout: Layout, read: Callable[[Bags, Layout], Tensor]
    ) -> tuple[Tensor, Routes, Ints]:
        """The `rows`, routes and `spare` for `Routes.pool`. Owners call `read`."""
        self._announce("lookup")
        request = self._request("lookup", keys, layout, range(self.count))
        self._ahead = collections.deque((r for r in self._ahead if r is not request), _AHEAD)
        self._last_lookup = [request]
        asked, failure = request.received(), None
        try:
            rows = read(Bags(request.owned), request.owned_layout)
        except Error as error:
            failure, rows = error, torch.zeros(sum(asked), dtype=torch.float32)

        # Every rank must hear of a failure, or it would train on these zeros. So each answer ends
        # with a flag, as one more row of its last feature.
        widths = request.owned_layout.dims[request.features.cumsum() - 1]
        flag = rows.new_full((widths.max(),), failure is not None)
        answers = zip(rows.split(asked), widths, strict=True)
        rows = torch.cat([each for part, width in answers for each in (part, flag[:width])])
        routes = request.routes
        received = np.add(request.sent, routes.layout.dims[-1])
        rows = self._swap(rows, np.add(asked, widths).tolist(), received.tolist())
        if failure is not None:
            raise failure
        if 1 in (flags := rows[torch.from_numpy(received.cumsum() - 1)].tolist()):
            raise Error(f"{self._what}: the lookup failed on rank {flags.index(1)}", "ABORTED")
        spare = np.zeros_like(routes.layout.counts)
        spare.reshape(self.count, -1)[:, -1] = 1
        return rows, routes, spare

    def send_ahead(self, keys: Tensor, layout: Layout) -> tuple[Tensor, Layout]:
        """The keys that this rank owns, from all ranks. Their lookup need not send them again."""
        if self.join is not None:  # Ranks that read ahead run out of batches at different steps.
            keys, layout, _ = Routes.of(keys, layout, self.count)
            mine = np.arange(self.count).repeat(len(layout.tables) // self.count) == self.rank
            return Bags(keys).of_features(layout, mine).keys, layout.only(mine)
        request = self._request("prefetch", keys, layout, range(self.count))
        self._ahead.append(request._replace())  # A copy, which outlasts the lookup of an equal one.
        return request.owned, request.owned_layout

    def send_gradient(
        self, pushed: Sequence[Gradient], held: Sequence[Gradient], rates: Rates | None
    ) -> Gradient | None:
        """This rank's share of the ranks' reduced gradient; None if no rank has a gradient.

        `held` is reduced already. `rates` is given for a step, in which each key goes to its owner.
        Otherwise it goes to a rank that is active, where a clip or a scale will reach it.
        """
        active = self._announce("sum" if rates is None else "step", rates, bool(held))
        ranks = self.count if self.join is None or self.join.divides_by_all else len(active)
        divisor = ranks if self.reduction == "mean" else 1
        parts = [*pushed, *(part.with_values(part.values * divisor) for part in held)]
        share = self._spread(parts, active if rates is None else range(self.count))
        if share is not None and divisor > 1:
            share.values.div_(divisor)
        return share

    def send_home(self, held: Sequence[Gradient]) -> Gradient | None:
        """Moves a reduced gradient to its keys' owners."""
        return self._spread(held, range(self.count))

    def gather(self, number: Tensor) -> Tensor:
        """Each active rank's number."""
        active = self._announce("gather")
        ones = [1] * self.count
        return self._swap(number.detach().expand(self.count), ones, ones)[list(active)]

    def _announce(
        self, action: str, rates: Rates | None = None, holds: bool = False
    ) -> Sequence[int]:
        """The ranks that have not joined."""
        join = self.join
        return range(self.count) if join is None else join.announce(self, action, rates, holds)

    def _channel(self) -> tuple[dist.ProcessGroup | None, torch.device]:
        join = self.join
        return (self.group, self._device) if join is None else (join.group, torch.device("cpu"))

    def _spread(self, parts: Sequence[Gradient], ranks: Sequence[int]) -> Gradient | None:
        bags, layout, values = gradient = concatenate(parts or [NO_GRADIENT])
        request = self._request("gradient", bags.keys, bags.by_key(layout), ranks)
        if not request.features.any():
            return None
        if parts:
            values = gradient.by_key(request.routes).values.detach()
        values = self._swap(values.float(), request.sent, request.received())
        return Gradient(Bags(request.owned), request.owned_layout, values)

    def _request(self, action: str, keys: Tensor, layout: Layout, ranks: Sequence[int]) -> _Request:
        """Gives each distinct key to its owner among `ranks`, unless all ranks have done so."""
        keys = keys.cpu()
        known = [*self._ahead, *self._last_lookup] if len(ranks) == self.count else []
        equal = [i for i, request in enumerate(known) if request.is_for(keys, layout)]
        routes = known[equal[0]].routes if equal else Routes.of(keys, layout, len(ranks))
        features = len(routes.layout.tables) // len(ranks)
        counts = np.zeros((self.count, features), np.int64)
        counts[list(ranks)] = routes.layout.counts.reshape(len(ranks), features)
        sizes = counts.sum(axis=1)
        heard = self._swap_sizes(action, sizes, features, sum(1 << i for i in equal))
        if common := int(np.bitwise_and.reduce(heard[:, 2])):
            return known[next(i for i in equal if common >> i & 1)]

        # A message has the features' tables, their numbers of keys, and the keys.
        tables = torch.from_numpy(routes.layout.tables[:features])
        parts = zip(torch.from_numpy(counts), routes.keys.split(sizes.tolist()), strict=True)
        messages = torch.cat([each for part in parts for each in (tables, *part)])
        lengths = heard[:, [1, 1, 0]]
        if lengths.any():
            sent = sizes + 2 * features
            messages = self._swap(messages, sent.tolist(), lengths.sum(axis=1).tolist())
        pieces = messages.split(lengths.ravel().tolist())
        named, numbers = (torch.cat(pieces[i::3]).cpu().numpy() for i in (0, 1))
        return _Request(
            keys.clone(),
            layout,
            routes,
            (counts @ routes.layout.dims[:features]).tolist(),
            torch.cat(pieces[2::3]),
            Layout(named, self._dims[named], numbers),
            heard[:, 1],
        )

    def _swap_sizes(self, action: str, keys: Ints, features: int, equal: int) -> Ints:
        """What each rank gave for the last three arguments."""
        # Ranks that are out of step would otherwise take one table's rows for another's.
        mark = zlib.crc32(f"{action} {self._what}".encode(), self._checksum)
        mine = torch.tensor([[count, features, equal, mark] for count in keys.tolist()])
        ones = [1] * self.count
        heard = self._swap(mine, ones, ones).cpu().numpy()
        if (heard[:, 3] != mark).any():
            raise Error(
                f"{self._what}: this rank is at a {action}, and another is not; all ranks must "
                "call the same sharded layers and optimizers in the same order",
                "FAILED_PRECONDITION",
            )
        return heard

    def _swap(self, data: Tensor, sent: list[int], received: list[int]) -> Tensor:
        group, device = self._channel()
        data = data.to(device).contiguous()
        result = data.new_empty((sum(received), *data.shape[1:]))
        with reaching_peers(self._what):
            dist.all_to_all_single(result, data, received, sent, group)
        return result
