"""EmbeddingBagCollection and EmbeddingCollection."""

from collections.abc import Mapping
from typing import Any

import torch.distributed as dist
from torch import Tensor

from embertier import _config
from embertier._collection import Collection
from embertier._table import Table
from embertier.torch import _inputs, _ops
from embertier.torch._bags import Bags
from embertier.torch._layers import Layer, Mode, check_mode, check_reduction
from embertier.torch._shards import Reduction
from embertier.torch._tables import Tables


class CollectionLayer(Layer):
    """What the layers over several tables share."""

    def __init__(
        self,
        collection: Collection | _config.Config,
        features: Mapping[str, str] | None,
        process_group: dist.ProcessGroup | None,
        reduction: Reduction | None,
    ) -> None:
        if isinstance(collection, Table):
            raise TypeError(
                "this layer takes a Collection; for a Table, use EmbeddingBag or Embedding"
            )
        check_reduction(reduction)
        _check_features(features)
        tables = Tables.of(collection, Collection, process_group)
        self._features = (
            {name: name for name in tables.names} if features is None else dict(features)
        )
        for feature, table in self._features.items():
            if table not in tables.indexes:
                if tables.source is not collection:
                    tables.source.close(commit=False)
                raise ValueError(
                    f"feature {feature!r} names table {table!r}, which the collection lacks"
                )
        indexes = {feature: tables.indexes[table] for feature, table in self._features.items()}
        # A dot would read as a submodule.
        prefixes = {
            index: tables.names[index].replace("%", "%25").replace(".", "%2E") + "."
            for index in indexes.values()
        }
        super().__init__(tables, indexes, prefixes, process_group, reduction)

    @property
    def collection(self) -> Collection:
        """The collection, or this rank's shard of it."""
        assert isinstance(self._tables.source, Collection)
        return self._tables.source

    @property
    def features(self) -> dict[str, str]:
        """The table of each feature, in the order of the flat layout and of the columns."""
        return dict(self._features)

    def extra_repr(self) -> str:
        return f"{self.collection!r}, {len(self._features)} features"


class EmbeddingBagCollection(CollectionLayer):
    """An `EmbeddingBag` for each feature of a model, in one call and one exchange.

    Args:
        collection: An open collection, or a config. Once torch.distributed is initialised, each
            rank opens its own shard of a config.
        features: The table of each feature. Features may share a table. By default each table is
            one feature, of the same name.
        mode: "sum", "mean", "sqrtn" or "max", as in `EmbeddingBag`.
        process_group: The ranks that share the collection; all of them by default.
        reduction: Whether the ranks' gradients are averaged ("mean", the default) or summed.
    """

    def __init__(
        self,
        collection: Collection | _config.Config,
        features: Mapping[str, str] | None = None,
        mode: Mode = "sum",
        *,
        process_group: dist.ProcessGroup | None = None,
        reduction: Reduction | None = None,
    ) -> None:
        check_mode(mode)
        super().__init__(collection, features, process_group, reduction)
        self.mode = mode

    def forward(
        self, input: Any, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """Pools F features of B samples into (B, `embedding_dim`), one feature beside another.

        Args:
            input: The ids of the B bags of the first feature, then those of the next. Or a dict
                with each feature as `torch.nn.EmbeddingBag` takes it: a 2-D or jagged tensor, or a
                tuple of its arguments. Or a KeyedJaggedTensor, with its weights if it has any.
            offsets: For a tensor of ids, F * B + 1 offsets.
            per_sample_weights: For a tensor of ids, one for each.
        """
        flat = _inputs.bags_of_features(self._features, input, offsets, per_sample_weights)
        return self._pool(*flat, self.mode)

    def prefetch(
        self, input: Any, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> None:
        """Starts to bring a later call's rows to the fastest tier. With shards, a collective."""
        keys, offsets, _ = _inputs.bags_of_features(self._features, input, offsets, None)
        bridge, features = _ops.find(self._handle)
        try:
            Bags(keys, offsets).check()
        except ValueError:
            _ops.check_offsets(features, keys, offsets)
            raise
        bridge.prefetch(keys, _ops.batch_of(features, keys, offsets, None, _ops.UNPOOLED)[1])

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"


class EmbeddingCollection(CollectionLayer):
    """An `Embedding` for each feature of a model. The arguments are `EmbeddingBagCollection`'s."""

    def __init__(
        self,
        collection: Collection | _config.Config,
        features: Mapping[str, str] | None = None,
        *,
        process_group: dist.ProcessGroup | None = None,
        reduction: Reduction | None = None,
    ) -> None:
        super().__init__(collection, features, process_group, reduction)
        self._places = {name: place for place, name in enumerate(self._features)}

    def forward(self, input: Any) -> dict[str, Tensor]:
        """The rows of each feature that is given, in the shape of its ids plus its dim.

        Args:
            input: A dict with the ids of some or all features. Or a KeyedJaggedTensor, whose rows
                come as jagged nested tensors.
        """
        ids, keys = self._keys_of(input)
        if not ids:
            return {}
        chosen = [self._places[name] for name in keys]
        dims = [self._dims[place] for place in chosen]
        parts = _ops.lookup_each(self._anchor(), list(keys.values()), self._handle, chosen, dims)
        rows, dtype = dict(zip(keys, parts, strict=True)), self.anchor.dtype
        return {name: _inputs.shaped_like(ids[name], rows[name].to(dtype)) for name in ids}

    def prefetch(self, input: Any) -> None:
        """Starts to bring a later call's rows to the fastest tier. With shards, a collective."""
        if keys := self._keys_of(input)[1]:
            bridge, features = _ops.find(self._handle)
            chosen = [self._places[name] for name in keys]
            bags, layout = _ops.batch_of_each(features, list(keys.values()), chosen)
            bridge.prefetch(bags.keys, layout)

    def _keys_of(self, input: Any) -> tuple[Mapping[str, Tensor], dict[str, Tensor]]:
        """The ids by feature, and the same as flat keys. Their order decides that of the sums."""
        if not isinstance(input, Mapping):
            if not _inputs.is_keyed_jagged(input):
                raise TypeError(
                    f"input must be a dict or a KeyedJaggedTensor, not {type(input).__name__}"
                )
            input = _inputs.jagged_by_feature(self._features, input)
        _inputs.check_known(self._features, input)
        names = [name for name in self._features if name in input]
        return input, {
            name: _inputs.flat_integers(input[name], f"feature {name!r}") for name in names
        }


def _check_features(features: Any) -> None:
    if features is None:
        return
    if not isinstance(features, Mapping):
        raise TypeError(
            f"features must be a dict from feature to table, not {type(features).__name__}"
        )
    if not features:
        raise ValueError("features is empty; leave it out for one feature for each table")
    for feature, table in features.items():
        if not isinstance(feature, str) or not isinstance(table, str):
            raise TypeError(f"features must map names to names, not {feature!r} to {table!r}")
