"""Sends keys to their owners and back, over torch.distributed. Every method is a collective."""

import contextlib
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Literal, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor

from embertier._errors import Error
from embertier.torch._bags import Bags, Gradient, Routes, concatenate

if TYPE_CHECKING:
    from embertier.torch._join import JoinHook

Reduction: TypeAlias = Literal["mean", "sum"]

ACTIONS = ("lookup", "sum", "step", "gather")  # What a rank that has joined takes part in.
_NOTHING = -1  # Sent in place of a count by a rank that has no gradient.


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


class Shards:
    """One table's place in a process group."""

    def __init__(
        self, group: dist.ProcessGroup | None, name: str, dim: int, reduction: Reduction
    ) -> None:
        self.group = group
        self.rank, self.count = position(group)
        self.reduction = reduction
        self._what = f"Embertier table {name!r}"
        self._dim = dim
        self.last_join: JoinHook | None = None
        self._device = torch.device("cpu")
        if "nccl" in dist.get_backend_config(group) and torch.cuda.is_available():
            self._device = torch.device("cuda", torch.cuda.current_device())

    @property
    def join(self) -> "JoinHook | None":
        """The join context that the ranks are in."""
        return self.last_join if self.last_join and self.last_join.is_on() else None

    def fetch(self, keys: Tensor, read: Callable[[Tensor], Tensor]) -> tuple[Tensor, Tensor]:
        """The rows of the distinct keys, and where each key's row is. Owners call `read`."""
        self._announce("lookup")
        routes = Routes.of(keys, self.count)
        asked = self._swap_counts("lookup", routes.counts)
        owned = self._swap(routes.keys, routes.counts, asked)
        failure = None
        try:
            rows = read(owned)
        except Error as error:
            failure, rows = error, torch.zeros(len(owned), self._dim)
        # Every rank must hear of a failure, or it would train on these zeros.
        group, device = self._channel()
        failed = torch.tensor([-1 if failure is None else self.rank], device=device)
        with reaching_peers(self._what):
            report = dist.all_reduce(failed, dist.ReduceOp.MAX, group, async_op=True)
        rows = self._swap(rows, asked, routes.counts)
        with reaching_peers(self._what):
            report.wait()
        if failure is not None:
            raise failure
        if failed.item() >= 0:
            raise Error(f"{self._what}: the lookup failed on rank {failed.item()}", "ABORTED")
        return rows, routes.places

    def send_keys(self, keys: Tensor) -> Tensor:
        """The keys that this rank owns, from all ranks."""
        routes = Routes.of(keys, self.count)
        if self.join is not None:  # Ranks that read ahead run out of batches at different steps.
            return routes.keys.split(routes.counts)[self.rank]
        return self._swap(routes.keys, routes.counts, self._swap_counts("prefetch", routes.counts))

    def send_gradient(
        self, pushed: Sequence[Gradient], held: Sequence[Gradient], lr: float | None
    ) -> Gradient | None:
        """This rank's share of the ranks' reduced gradient; None if no rank has a gradient.

        `held` is reduced already. `lr` is given for a step, in which each key goes to its owner.
        Otherwise it goes to a rank that is active, where a clip or a scale will reach it.
        """
        active = self._announce("sum" if lr is None else "step", lr or 0, bool(held))
        ranks = self.count if self.join is None or self.join.divides_by_all else len(active)
        divisor = ranks if self.reduction == "mean" else 1
        parts = [*pushed, *(Gradient(bags, values * divisor) for bags, values in held)]
        share = self._spread(parts, active if lr is None else range(self.count))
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

    def _announce(self, action: str, lr: float = 0, holds: bool = False) -> Sequence[int]:
        """The ranks that have not joined."""
        join = self.join
        return range(self.count) if join is None else join.announce(self, action, lr, holds)

    def _channel(self) -> tuple[dist.ProcessGroup | None, torch.device]:
        join = self.join
        return (self.group, self._device) if join is None else (join.group, torch.device("cpu"))

    def _spread(self, parts: Sequence[Gradient], ranks: Sequence[int]) -> Gradient | None:
        if not parts:
            keys, values = torch.empty(0, dtype=torch.int64), torch.empty(0, self._dim)
            sent = [_NOTHING] * self.count
        else:
            gradient = concatenate(parts)
            routes = Routes.of(gradient.bags.keys, len(ranks))
            keys, values = routes.keys, gradient.by_key(routes).values.detach()
            counts = dict(zip(ranks, routes.counts, strict=True))
            sent = [counts.get(rank, 0) for rank in range(self.count)]
        received = self._swap_counts("gradient", sent)
        if all(count == _NOTHING for count in received):
            return None
        sent, received = ([max(count, 0) for count in counts] for counts in (sent, received))
        keys = self._swap(keys, sent, received)
        return Gradient(Bags(keys), self._swap(values.float(), sent, received))

    def _swap_counts(self, action: str, counts: list[int]) -> list[int]:
        # Ranks that are out of step would otherwise take one table's rows for another's.
        mark = zlib.crc32(f"{action} {self._dim} {self._what}".encode())
        ones = [1] * self.count
        pairs = self._swap(torch.tensor([[count, mark] for count in counts]), ones, ones).tolist()
        if any(other != mark for _, other in pairs):
            raise Error(
                f"{self._what}: this rank is at a {action}, and another is not; all ranks must "
                "call the same sharded layers and optimizers in the same order",
                "FAILED_PRECONDITION",
            )
        return [count for count, _ in pairs]

    def _swap(self, data: Tensor, sent: list[int], received: list[int]) -> Tensor:
        group, device = self._channel()
        data = data.to(device).contiguous()
        result = data.new_empty((sum(received), *data.shape[1:]))
        with reaching_peers(self._what):
            dist.all_to_all_single(result, data, received, sent, group)
        return result
