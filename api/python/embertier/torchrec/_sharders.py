"""The sharders, and the one collection that a model's modules share."""

import weakref
from collections.abc import Iterable
from typing import Any, ClassVar

import torch
import torchrec
from torchrec.distributed import embedding, embeddingbag
from torchrec.distributed.types import ShardingEnv, ShardingEnv2D

from embertier import _config, _saved_configs
from embertier._collection import Collection
from embertier._errors import Error
from embertier.torch._shards import position
from embertier.torch._tables import Tables
from embertier.torchrec import _modules
from embertier.torchrec._settings import HostTable, collection_config

_PLANNED_ROWS = 1024  # What the planner hears of a table that takes none of its memory.


class _Group:
    """The modules that are sharded with equal configs before any of them is used."""

    waiting: ClassVar["weakref.WeakSet[_Group]"] = weakref.WeakSet()

    def __init__(self, written: dict[str, Any], env: ShardingEnv) -> None:
        self._written, self._process_group = written, env.process_group
        self._modules: dict[str | None, weakref.ref[_modules.Sharded]] = {}  # By their paths.
        self._tables: list[HostTable] = []
        self._wanted: dict[str, None] = {}
        self._opened: Tables | None = None
        self.waiting.add(self)

    @classmethod
    def join(cls, written: dict[str, Any], env: ShardingEnv, path: str | None) -> "_Group":
        for group in list(cls.waiting):
            if (group._written, group._process_group) == (written, env.process_group):
                if not path or path not in group._modules:
                    return group
                cls.waiting.discard(group)  # It is of a model whose sharding failed.
        return cls(written, env)

    def add(
        self, path: str | None, module: _modules.Sharded, tables: list[HostTable], wanted: Any
    ) -> None:
        self._modules[path or str(id(module))] = weakref.ref(module)
        self._tables += tables
        self._wanted |= dict.fromkeys(wanted or ())

    def open(self) -> Collection:
        if self._opened is None:
            self.waiting.discard(self)
            names = {table.config.name for table in self._tables}
            if unknown := [name for name in self._wanted if name not in names]:
                raise ValueError(f"`tables` has {unknown[0]!r}, which the sharder met in no module")
            config = collection_config(self._written, self._tables)
            self._opened, self._tables = Tables.of(config, Collection, self._process_group), []
            for reference in self._modules.values():
                if (module := reference()) is not None:
                    module.attach(self.open(), self._process_group)
        assert isinstance(self._opened.source, Collection)
        return self._opened.source


class _Sharder:
    """Comes before one of TorchRec's sharders, which plans all tables and shards the rest."""

    _sharded: ClassVar[type[_modules.Sharded]]
    fused_params: dict[str, Any] | None

    def __init__(
        self, config: _config.Config, *, tables: Iterable[str] | None = None, **options: Any
    ) -> None:
        if isinstance(tables, str):
            raise TypeError(f"tables must be a list of names, such as [{tables!r}]")
        self._chosen = None if tables is None else list(tables)
        if self._chosen == []:
            raise ValueError("tables is empty; leave it out for all, or use TorchRec's own sharder")
        super().__init__(**options)
        self._written = _saved_configs.as_written(config)
        self._group: _Group | None = None

    @property
    def collection(self) -> Collection:
        """This rank's shard of the tables of the last model. Close it when you are done."""
        if self._group is None:
            raise Error("this sharder has not sharded a module yet", "FAILED_PRECONDITION")
        return self._group.open()

    def shardable_parameters(self, module: torch.nn.Module) -> dict[str, torch.nn.Parameter]:
        parameters = super().shardable_parameters(module)  # type: ignore[misc]
        for config in filter(self._is_ours, self._sharded.configs_of(module)):
            small = torch.empty(_PLANNED_ROWS, config.embedding_dim, device="meta")
            parameters[config.name] = torch.nn.Parameter(small)
        return parameters

    def shard(
        self,
        module: torch.nn.Module,
        params: dict[str, Any],
        env: ShardingEnv,
        device: torch.device | None = None,
        module_fqn: str | None = None,
    ) -> torch.nn.Module:
        place = env.rank, env.world_size
        if isinstance(env, ShardingEnv2D) or position(env.process_group) != place:
            raise ValueError(
                "Embertier's tables are spread over one process group, with no replicas; use "
                "DistributedModelParallel with ShardingEnv.from_process_group()"
            )
        configs, holder = self._sharded.configs_of(module), self._sharded.holder
        layers, rest = getattr(module, holder), None
        if theirs := [config for config in configs if not self._is_ours(config)]:
            part = self._module_of(module, theirs)
            getattr(part, holder).update({each.name: layers[each.name] for each in theirs})
            part._device = torch.device(module.device)
            plan = type(params)({each.name: params[each.name] for each in theirs})
            rest = super().shard(part, plan, env, device, module_fqn)  # type: ignore[misc]
        ours = [
            HostTable(config, layers[config.name].weight, self.fused_params or {})
            for config in filter(self._is_ours, configs)
        ]
        group = self._group = _Group.join(self._written, env, module_fqn)
        names = [table.config.name for table in ours]
        sharded = self._sharded(module, names, rest, device, group.open)
        group.add(module_fqn, sharded, ours, self._chosen)
        return sharded

    def reshard(self, *args: Any, **kwargs: Any) -> torch.nn.Module:
        raise Error(
            "a module with Embertier's tables cannot be resharded in place; save it with "
            "embertier.torch.Checkpointer, and load that into a new model",
            "FAILED_PRECONDITION",
        )

    def _is_ours(self, config: Any) -> bool:
        return self._chosen is None or config.name in self._chosen

    def _module_of(self, like: Any, configs: list[Any]) -> torch.nn.Module:
        """One like `like`, with other tables and no weights."""
        raise NotImplementedError


class EmbeddingBagCollectionSharder(_Sharder, embeddingbag.EmbeddingBagCollectionSharder):
    """TorchRec's sharder of that name, with the rows in Embertier's tiers. Any int64 is an id.

    The modules of a model that are sharded with equal configs are one collection, with one budget.

    Args:
        config: A collection's config, which needs no tables or dims. What it leaves open of a
            table's dtype, initializer and optimizer is taken from the model.
        tables: The names of the tables to take; all by default. TorchRec keeps the others.
        options: For TorchRec's sharder, such as `fused_params`.
    """

    _sharded = _modules.ShardedEmbeddingBagCollection

    def _module_of(self, like: Any, configs: list[Any]) -> torch.nn.Module:
        return torchrec.EmbeddingBagCollection(configs, like.is_weighted(), torch.device("meta"))


class EmbeddingCollectionSharder(_Sharder, embedding.EmbeddingCollectionSharder):
    """The same as `EmbeddingBagCollectionSharder`, for TorchRec's `EmbeddingCollection`."""

    _sharded = _modules.ShardedEmbeddingCollection

    def _module_of(self, like: Any, configs: list[Any]) -> torch.nn.Module:
        return torchrec.EmbeddingCollection(configs, torch.device("meta"), like.need_indices())
