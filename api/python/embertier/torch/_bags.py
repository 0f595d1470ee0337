"""Batches of keys and their gradients, as tensors."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from embertier import _native
from embertier._table import Combiner
from embertier.torch._layout import NO_FEATURES, Ints, Layout, Mask, put, starts, take


class Bags(NamedTuple):
    """Flat keys, in bags as `Table.lookup_pooled` takes them; without offsets, each on its own."""

    keys: Tensor
    offsets: Tensor | None = None
    weights: Tensor | None = None
    mode: Combiner = "sum"

    def to(self, device: torch.device, copy: bool = False) -> "Bags":
        keys, offsets, weights = (
            None if each is None else each.to(device, copy=copy) for each in self[:3]
        )
        return Bags(keys, offsets, weights, self.mode)

    def check(self) -> None:
        """For bags that go to torch's kernels, which trust their offsets."""
        offsets = self.offsets
        if offsets is not None and (
            len(offsets) == 0
            or offsets[0] != 0
            or offsets[-1] != len(self.keys)
            or (offsets.diff() < 0).any()
        ):
            raise ValueError(f"offsets must rise from 0 to the number of ids, {len(self.keys)}")

    def select(self, kept: Tensor) -> "Bags":
        """The same bags with only the keys where `kept` is true."""
        self.check()
        offsets = self.offsets
        if offsets is not None:
            offsets = _offsets_of(kept)[offsets]
        weights = None if self.weights is None else self.weights[kept]
        return Bags(self.keys[kept], offsets, weights, self.mode)

    def by_key(self, layout: Layout) -> Layout:
        """The layout of the keys, given that of the bags."""
        if self.offsets is None:
            return layout
        edges = self.offsets[torch.from_numpy(starts(layout.counts))]
        return Layout(layout.tables, layout.dims, edges.diff().cpu().numpy())

    def of_features(self, layout: Layout, chosen: Mask) -> "Bags":
        if chosen.all():
            return self
        counts, offsets, weights = self.by_key(layout).counts, self.offsets, self.weights
        if offsets is not None:
            offsets = _offsets_of(take(offsets.diff(), layout.counts, chosen))
        if weights is not None:
            weights = take(weights, counts, chosen)
        return Bags(take(self.keys, counts, chosen), offsets, weights, self.mode)

    def bag_of_each_key(self) -> Tensor:
        positions = torch.arange(self.keys.shape[0], device=self.keys.device)
        if self.offsets is None:
            return positions
        return torch.bucketize(positions, self.offsets, right=True) - 1

    def factors(self) -> Tensor:
        """What each key's row is multiplied by before its bag is summed."""
        weights = self.weights
        if weights is None:
            weights = torch.ones_like(self.keys, dtype=torch.float32)
        if self.offsets is None or self.mode == "sum":
            return weights
        bag = self.bag_of_each_key()
        terms = weights if self.mode == "mean" else weights * weights
        total = weights.new_zeros(self.offsets.shape[0] - 1).index_add(0, bag, terms)[bag]
        safe = torch.where(total == 0, 1.0, total)
        return torch.where(
            total == 0, 0.0, weights / (safe if self.mode == "mean" else safe.sqrt())
        )

    def pool(self, rows: Tensor, places: Tensor) -> Tensor:
        """The result of a lookup, where key i's row is `rows[places[i]]`."""
        if self.offsets is None:
            return rows.index_select(0, places)
        return _weighted_sums(rows, places, self.offsets, self.factors())


class Routes(NamedTuple):
    """The distinct keys of each table of a batch, by owner and then by table."""

    keys: Tensor
    layout: Layout  # A feature for each owner and table.
    places: Tensor  # Where each key of the batch is in `keys`.

    @classmethod
    def of(cls, keys: Tensor, layout: Layout, shards: int) -> Self:
        # By dim first, so that an owner's rows of one width lie together.
        ranks = layout.dims << 32 | layout.tables
        _, first, groups = np.unique(ranks, return_index=True, return_inverse=True)
        distinct, places, counts = _native.route(
            keys.cpu().contiguous().numpy(), shards, groups, layout.counts
        )
        first = np.tile(first, shards)
        routed = Layout(layout.tables[first], layout.dims[first], counts)
        return cls(torch.from_numpy(distinct), routed, torch.from_numpy(places))

    def pool(self, bags: Bags, layout: Layout, rows: Tensor, spare: Ints | int = 0) -> Tensor:
        """The result of a lookup, from the rows of `keys`. After those of a feature lie `spare`."""
        held = self.layout.counts + spare
        result = None
        for dim, chosen, some, places in self.by_dim(bags, layout, held):
            matrix = take(rows, held * self.layout.dims, self.layout.dims == dim).view(-1, dim)
            part = some.pool(matrix, places)
            if bags.offsets is None:
                part, sizes = part.view(-1), layout.floats
            else:
                count = int(chosen.sum())
                part = part.view(count, -1, dim).transpose(0, 1).reshape(-1, count * dim)
                sizes = layout.dims
            if chosen.all():
                return part
            if result is None:
                result = part.new_empty(*part.shape[:-1], sizes.sum())
            put(result, sizes, chosen, part, axis=-1)
        return result

    def by_dim(
        self, bags: Bags, layout: Layout, held: Ints
    ) -> Iterator[tuple[int, Mask, Bags, Tensor]]:
        """Each dim, its features, their bags, and where their keys are among the rows of that dim.

        Each feature of `self.layout` has `held` rows, which start with those of its keys.
        """
        dims, (_, widths, counts) = layout.distinct_dims(), self.layout
        shifts = -starts(counts)[:-1]
        for dim in dims:
            shifts[widths == dim] += starts(held[widths == dim])[:-1]
        places = self.places
        if shifts.any():
            places = places + torch.from_numpy(shifts.repeat(counts)).index_select(0, places)
        places, sizes = places.to(bags.keys.device), bags.by_key(layout).counts
        for dim in dims:
            chosen = layout.dims == dim
            some = places if len(dims) == 1 else take(places, sizes, chosen)
            yield dim, chosen, bags.of_features(layout, chosen), some


class Gradient(NamedTuple):
    """The gradient of a lookup's result."""

    bags: Bags
    layout: Layout
    values: Tensor

    def with_values(self, values: Tensor) -> "Gradient":
        return Gradient(self.bags, self.layout, values)

    def of_features(self, chosen: Mask) -> "Gradient":
        bags = self.bags.of_features(self.layout, chosen)
        return Gradient(bags, self.layout.only(chosen), self._values_of(chosen))

    def routes(self, shards: int) -> Routes:
        return Routes.of(self.bags.keys, self.bags.by_key(self.layout), shards)

    def by_key(self, routes: Routes) -> "Gradient":
        """The same gradient with one row for each key of `routes`."""
        layout, target = self.layout, routes.layout
        bags, result = self.bags.to(self.values.device), None
        for dim, chosen, some, places in routes.by_dim(bags, layout, target.counts):
            rows = some.bag_of_each_key()
            if bags.offsets is not None and (features := int(chosen.sum())) > 1:
                samples = max(int(layout.counts[0]), 1)
                rows = rows % samples * features + rows // samples
            order = places.argsort(stable=True)
            sizes = places.bincount(minlength=int(target.counts[target.dims == dim].sum()))
            matrix = self._values_of(chosen).reshape(-1, dim)
            part = _weighted_sums(matrix, rows[order], _offsets_of(sizes), some.factors()[order])
            if chosen.all():
                return Gradient(Bags(routes.keys), target, part.view(-1))
            if result is None:
                result = part.new_empty(target.floats.sum())
            put(result, target.floats, target.dims == dim, part.view(-1))
        return Gradient(Bags(routes.keys), target, result)

    def unpooled(self) -> "Gradient":
        """The same gradient with one row for each key."""
        keys = self.bags.keys
        if self.bags.offsets is None:
            return self
        places = torch.arange(len(keys), device="cpu")
        return self.by_key(Routes(keys, self.bags.by_key(self.layout), places))

    def _values_of(self, chosen: Mask) -> Tensor:
        sizes = self.layout.floats if self.bags.offsets is None else self.layout.dims
        return self.values if chosen.all() else take(self.values, sizes, chosen, axis=-1)


NO_GRADIENT = Gradient(
    Bags(torch.empty(0, dtype=torch.int64, device="cpu")), NO_FEATURES, torch.empty(0, device="cpu")
)


def concatenate(gradients: Sequence[Gradient]) -> Gradient:
    """The sum of gradients, as one batch in which each table's keys keep their order."""
    if len(gradients) == 1:
        return gradients[0]
    device = gradients[0].values.device
    batches = [gradient.bags.to(device) for gradient in gradients]
    values = [gradient.values.to(device) for gradient in gradients]
    layout = Layout.joined([gradient.layout for gradient in gradients])
    pooled = [bags.offsets is not None for bags in batches]
    if not any(pooled):
        return Gradient(Bags(torch.cat([bags.keys for bags in batches])), layout, torch.cat(values))
    if (layout.tables == layout.tables[0]).all():
        dim = int(layout.dims[0])
        rows = [
            each.unflatten(1, (-1, dim)).transpose(0, 1) if is_pooled else each
            for each, is_pooled in zip(values, pooled, strict=True)
        ]
        one = Layout(layout.tables[:1], layout.dims[:1], layout.counts.sum(keepdims=True))
        return Gradient(_chained(batches), one, torch.cat([r.reshape(-1, dim) for r in rows]))
    if all(pooled) and (layout.counts == layout.counts[0]).all():
        return Gradient(_chained(batches), layout, torch.cat(values, dim=1))
    # A pooled call takes only features with equal numbers of bags.
    return concatenate([gradient.unpooled() for gradient in gradients])


def _chained(batches: Sequence[Bags]) -> Bags:
    keys = torch.cat([bags.keys for bags in batches])
    sizes = [torch.ones_like(b.keys) if b.offsets is None else b.offsets.diff() for b in batches]
    weights = None
    if any(bags.mode != "sum" or bags.weights is not None for bags in batches):
        weights = torch.cat([bags.factors() for bags in batches])
    return Bags(keys, _offsets_of(torch.cat(sizes)), weights)


def _offsets_of(sizes: Tensor) -> Tensor:
    return functional.pad(sizes.cumsum(0), (1, 0))


def _weighted_sums(rows: Tensor, places: Tensor, offsets: Tensor, weights: Tensor) -> Tensor:
    return functional.embedding_bag(
        places, rows, offsets, mode="sum", per_sample_weights=weights, include_last_offset=True
    )
