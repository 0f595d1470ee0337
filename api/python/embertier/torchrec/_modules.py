"""What takes the place of a TorchRec collection in a sharded model."""

import abc
import collections
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import torch
import torch.distributed as dist
import torchrec
from torch import Tensor
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torchrec.distributed.comm_ops import get_gradient_division
from torchrec.distributed.embedding_sharding import KJTListSplitsAwaitable
from torchrec.distributed.embedding_types import KJTList
from torchrec.distributed.types import (
    LazyAwaitable,
    LazyNoWait,
    NoWait,
    NullShardedModuleContext,
    ShardedModule,
)
from torchrec.modules.embedding_configs import PoolingType
from torchrec.modules.embedding_modules import get_embedding_names_by_table
from torchrec.optim.fused import FusedOptimizerModule
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizer
from torchrec.sparse.jagged_tensor import JaggedTensor, KeyedJaggedTensor, KeyedTensor
from torchrec.sparse.tensor_dict import maybe_td_to_kjt

import embertier.torch
from embertier._collection import Collection
from embertier.torch import _notices
from embertier.torch._collection_layers import CollectionLayer
from embertier.torchrec import _optimizer


class Sharded(ShardedModule, FusedOptimizerModule):
    """One of our layers for the tables that we keep, and TorchRec's own module for the rest.

    Either may be absent. The layer comes once `open_tables` has been called, which waits for the
    first use, so that all modules of a model are in one collection.
    """

    holder: ClassVar[str]  # What TorchRec's module calls its dict of tables.

    def __init__(
        self,
        module: torch.nn.Module,
        ours: Sequence[str],
        rest: ShardedModule | None,
        device: torch.device | None,
        open_tables: Callable[[], object],
    ) -> None:
        super().__init__()
        self._type, self._device, self._open_tables = type(module), device, open_tables
        self._label = _notices.label(ours or [""])
        self.layer: Any = None
        self.rest = rest
        self._optimizer = CombinedOptimizer([] if rest is None else [rest.fused_optimizer])

        configs = self.configs_of(module)
        names = get_embedding_names_by_table(configs)
        # The name of each result, with its feature and table. Both may occur more than once.
        self._results = {
            name: (feature, config)
            for config, own in zip(configs, names, strict=True)
            for name, feature in zip(own, config.feature_names, strict=True)
            if config.name in ours
        }
        self._features = [feature for feature, _ in self._results.values()]
        # The rest does not know which of its features our tables read too.
        self._renamed = {
            feature: name
            for config, own in zip(configs, names, strict=True)
            for name, feature in zip(own, config.feature_names, strict=True)
            if config.name not in ours and name != feature
        }
        # TorchRec starts afresh from a module on the CPU, and takes over one on an accelerator.
        weights = getattr(module, self.holder).state_dict().items()
        self._first_rows = {
            key: rows
            for key, rows in weights
            if key.partition(".")[0] in ours and rows.device.type not in ("cpu", "meta")
        }

    @staticmethod
    @abc.abstractmethod
    def configs_of(module: torch.nn.Module) -> list[Any]: ...

    @abc.abstractmethod
    def _layer_over(self, tables: Any, features: dict[str, str], **options: Any) -> Any: ...

    @abc.abstractmethod
    def _prefetch(self, batch: KeyedJaggedTensor) -> None: ...

    @abc.abstractmethod
    def _lookup(self, batch: KeyedJaggedTensor) -> Any: ...

    @abc.abstractmethod
    def _merge(self, theirs: Any, ours: Any) -> Any: ...

    def attach(self, tables: Collection, group: dist.ProcessGroup | None) -> None:
        if not self._results:
            return
        features = {name: config.name for name, (_, config) in self._results.items()}
        reduction = "mean" if get_gradient_division() else "sum"
        layer: CollectionLayer = self._layer_over(
            tables, features, process_group=group, reduction=reduction
        )
        self.layer = layer.to(self._device)
        fused = _optimizer.fuse(layer, self.holder)
        self._optimizer = CombinedOptimizer([*self._optimizer.optimizers, fused])
        if self._first_rows:
            layer.load_state_dict(self._first_rows, strict=False)
            self._first_rows = {}

    @property
    def fused_optimizer(self) -> KeyedOptimizer:
        self._open_tables()
        return self._optimizer

    @property
    def unsharded_module_type(self) -> type[torch.nn.Module]:
        return self._type

    def create_context(self) -> Any:
        self._open_tables()
        return NullShardedModuleContext() if self.rest is None else self.rest.create_context()

    def forward(self, features: KeyedJaggedTensor) -> LazyAwaitable[Any]:
        ctx = self.create_context()
        batches = self._distribute(ctx, features, is_ahead=False).wait().wait()
        return self.compute_and_output_dist(ctx, batches)

    def input_dist(self, ctx: Any, features: KeyedJaggedTensor) -> KJTListSplitsAwaitable[Any]:
        """A pipeline calls this a batch ahead."""
        return self._distribute(ctx, features, is_ahead=True)

    def prefetch(self, dist_input: KJTList, forward_stream: Any = None, ctx: Any = None) -> None:
        if self.rest is not None:
            self.rest.prefetch(self._theirs(dist_input), forward_stream, ctx)

    def compute(self, ctx: Any, dist_input: KJTList) -> tuple[Any, Any]:
        """Our layer's exchange of rows is part of its lookup, so the rest's starts here too."""
        theirs = None
        if self.rest is not None:
            theirs = self.rest.compute_and_output_dist(ctx, self._theirs(dist_input))
        return theirs, None if self.layer is None else self._lookup(dist_input[-1])

    def output_dist(self, ctx: Any, output: tuple[Any, Any]) -> LazyAwaitable[Any]:
        theirs, ours = output
        if theirs is None:
            return LazyNoWait(ours)
        if ours is not None:
            theirs.callbacks.append(lambda result: self._merge(result, ours))
        return theirs

    def _distribute(self, ctx: Any, features: Any, is_ahead: bool) -> KJTListSplitsAwaitable[Any]:
        """Our batch stays on this rank, and follows the rest's in the list."""
        features = maybe_td_to_kjt(features)
        requests = []
        if self.layer is not None:
            batch = self._pick(features)
            if is_ahead:
                self._prefetch(batch)
            requests = [NoWait(NoWait(batch))]
        if self.rest is not None:
            requests = [*self.rest.input_dist(ctx, features).awaitables, *requests]
        return KJTListSplitsAwaitable(requests, ctx)

    def _theirs(self, batches: KJTList) -> KJTList:
        return batches if self.layer is None else KJTList(batches.features[:-1])

    def _pick(self, features: KeyedJaggedTensor) -> KeyedJaggedTensor:
        """A feature for each of our results, in their order."""
        if features.keys() == self._features:
            return features
        places = {name: place for place, name in enumerate(features.keys())}
        for feature, config in self._results.values():
            if feature not in places:
                text = f"reads feature {feature!r}, which the batch lacks; give it empty bags"
                raise ValueError(_notices.about(repr(config.name), text))
        return features.permute([places[name] for name in self._features])

    def named_modules(self, *args: Any, **kwargs: Any) -> Iterator[tuple[str, torch.nn.Module]]:
        self._open_tables()
        return super().named_modules(*args, **kwargs)

    def state_dict(
        self, destination: Any = None, prefix: str = "", keep_vars: bool = False
    ) -> dict[str, Any]:
        """With TorchRec's names for the tables, whoever keeps them."""
        self._open_tables()
        destination = collections.OrderedDict() if destination is None else destination
        for part, own in ((self.rest, prefix), (self.layer, f"{prefix}{self.holder}.")):
            if part is not None:
                part.state_dict(destination=destination, prefix=own, keep_vars=keep_vars)
        return destination

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Renames the entries for the two parts, which torch loads next."""
        self._open_tables()
        start = f"{prefix}{self.holder}."
        ours = tuple(self.layer._prefixes.values()) if self.layer is not None else ()
        for key in [key for key in state_dict if key.startswith(start)]:
            if (name := key.removeprefix(start)).startswith(ours):
                state_dict[f"{prefix}layer.{name}"] = _whole(state_dict.pop(key))
            elif self.rest is not None:
                state_dict[f"{prefix}rest.{self.holder}.{name}"] = state_dict.pop(key)
        super()._load_from_state_dict(state_dict, prefix, *rest)

    def __getattr__(self, name: str) -> Any:
        if name == self.holder:
            text = f"has no weight in {name!r}; read and write its rows by the sharder's collection"
            raise AttributeError(_notices.about(self._label, text))
        return super().__getattr__(name)


class ShardedEmbeddingBagCollection(Sharded):
    holder = "embedding_bags"

    def __init__(self, module: torchrec.EmbeddingBagCollection, *arguments: Any) -> None:
        super().__init__(module, *arguments)
        self._names = list(self._results)
        self._dims = [config.embedding_dim for _, config in self._results.values()]
        self._means = [config.pooling == PoolingType.MEAN for _, config in self._results.values()]

    @staticmethod
    def configs_of(module: torchrec.EmbeddingBagCollection) -> list[Any]:
        return module.embedding_bag_configs()

    def _layer_over(self, tables: Any, features: dict[str, str], **options: Any) -> Any:
        return embertier.torch.EmbeddingBagCollection(tables, features, "sum", **options)

    def _pick(self, features: KeyedJaggedTensor) -> KeyedJaggedTensor:
        if features.variable_stride_per_key():
            text = "needs one bag for each sample; make the batch without stride_per_key_per_rank"
            raise ValueError(_notices.about(self._label, text))
        return super()._pick(features)

    def _prefetch(self, batch: KeyedJaggedTensor) -> None:
        self.layer.prefetch(batch.values(), batch.offsets())

    def _lookup(self, batch: KeyedJaggedTensor) -> KeyedTensor:
        # TorchRec's sharded tables use a batch's weights, whatever `is_weighted` says.
        weights = batch.weights_or_none()
        if weights is not None and not weights.is_floating_point():
            weights = None
        if any(self._means):  # As weights, so that all tables are in one call.
            sizes = batch.lengths().view(len(self._means), batch.stride())
            means = torch.tensor(self._means, device=sizes.device)[:, None]
            shares = torch.where(means, 1 / sizes, 1.0).view(-1).repeat_interleave(sizes.view(-1))
            weights = shares if weights is None else weights * shares
        pooled = self.layer(batch.values(), batch.offsets(), weights)
        return KeyedTensor(self._names, self._dims, pooled)

    def _merge(self, theirs: KeyedTensor, ours: KeyedTensor) -> KeyedTensor:
        return KeyedTensor(
            [self._renamed.get(name, name) for name in theirs.keys()] + ours.keys(),  # noqa: SIM118
            theirs.length_per_key() + ours.length_per_key(),
            torch.cat([theirs.values(), ours.values()], dim=1),
        )


class ShardedEmbeddingCollection(Sharded):
    holder = "embeddings"

    def __init__(self, module: torchrec.EmbeddingCollection, *arguments: Any) -> None:
        super().__init__(module, *arguments)
        self._needs_ids = module.need_indices()

    @staticmethod
    def configs_of(module: torchrec.EmbeddingCollection) -> list[Any]:
        return module.embedding_configs()

    def _layer_over(self, tables: Any, features: dict[str, str], **options: Any) -> Any:
        return embertier.torch.EmbeddingCollection(tables, features, **options)

    def _ids_of(self, batch: KeyedJaggedTensor) -> dict[str, Tensor]:
        return dict(zip(self._results, batch.values().split(batch.length_per_key()), strict=True))

    def _prefetch(self, batch: KeyedJaggedTensor) -> None:
        self.layer.prefetch(self._ids_of(batch))

    def _lookup(self, batch: KeyedJaggedTensor) -> dict[str, JaggedTensor]:
        ids = self._ids_of(batch)
        rows, lengths = self.layer(ids), batch.lengths().split(batch.stride_per_key())
        return {
            name: JaggedTensor(rows[name], ids[name] if self._needs_ids else None, own)
            for name, own in zip(ids, lengths, strict=True)
        }

    def _merge(self, theirs: dict[str, Any], ours: dict[str, Any]) -> dict[str, Any]:
        return {self._renamed.get(name, name): rows for name, rows in theirs.items()} | ours


def _whole(entry: Any) -> Any:
    """Gathers a table that TorchRec had sharded, since its rows have other owners here."""
    if not isinstance(entry, ShardedTensor):
        return entry
    group = entry._process_group
    whole = torch.zeros(entry.size(), device="cuda" if dist.get_backend(group) == "nccl" else "cpu")
    for shard in entry.local_shards():
        (row, column), (rows, columns) = shard.metadata.shard_offsets, shard.metadata.shard_sizes
        whole[row : row + rows, column : column + columns] = shard.tensor.detach()
    dist.all_reduce(whole, group=group)
    return whole
