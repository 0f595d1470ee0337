"""What all layers share, and Embedding and EmbeddingBag."""

from collections.abc import Callable, Mapping
from typing import Any, Literal, NoReturn, Self, TypeAlias

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import functional

from embertier import _arrays, _config
from embertier._collection import Collection
from embertier._table import Table
from embertier.torch import _inputs, _join, _notices, _ops, _state_dict
from embertier.torch._bags import Bags
from embertier.torch._bridge import Bridge, bridges_for
from embertier.torch._shards import Reduction
from embertier.torch._tables import Tables

Mode: TypeAlias = Literal["sum", "mean", "sqrtn", "max"]

_MODES = ("sum", "mean", "sqrtn", "max")
# What torch's layers have, and what torch.distributed.checkpoint looks for by a state dict's keys.
_ROW_ATTRIBUTES = ("weight", "num_embeddings", "keys")


class Layer(torch.nn.Module):
    """Reads some features, each from one table of a collection. A plain table has one."""

    #: `state_dict()` copies the rows, and refuses to copy more bytes than this.
    state_dict_limit = 2**30

    def __init__(
        self,
        tables: Tables,
        features: Mapping[str, int],
        prefixes: Mapping[int, str],
        process_group: dist.ProcessGroup | None,
        reduction: Reduction | None,
    ) -> None:
        """`prefixes` has, for each table that it reads, the start of its keys in a state dict."""
        super().__init__()
        self._tables, self._prefixes = tables, prefixes
        self._label = tables.label(prefixes)
        self._bridges: dict[str, Bridge] = {}  # By the name of their anchor.
        self._other_anchors: tuple[str, ...] = ()
        for bridge in bridges_for(tables, list(prefixes), process_group, reduction):
            self._hold(bridge)
        self._handle = tables.handle_of(features)
        self._dims: list[int] = tables.features[self._handle].dims.tolist()
        self._widest = max(self._dims)
        self.embedding_dim = sum(self._dims)
        if self._bridges["anchor"].shards is not None:
            _join.watch_wrappers(bridges_of)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freezes or thaws the layer's tables, for every layer that reads them."""
        for bridge in self._bridges.values():
            others = [index for index in bridge.members.tolist() if index not in self._prefixes]
            if others and bridge.anchor.requires_grad != requires_grad:
                _notices.warn(
                    self._tables.label(others),
                    f"is frozen or thawed along with {self._label}; to keep them apart, make all "
                    "layers over a collection before its optimizer and its first backward pass",
                )
        return super().requires_grad_(requires_grad)

    def __getattr__(self, name: str) -> Any:
        if name in _ROW_ATTRIBUTES and name not in self._parameters | self._buffers | self._modules:
            raise AttributeError(
                _notices.about(
                    self._label,
                    f"has no {name!r} in its layer; read rows with layer(ids), write them with "
                    "its table's upsert(), and save them with embertier.torch.Checkpointer",
                )
            )
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight" and isinstance(value, Tensor):
            _notices.warn(
                self._label,
                "does not read a weight that is assigned to its layer; store rows with "
                "load_state_dict({'weight': rows}), and share them by giving layer.table to "
                "another layer",
            )
        super().__setattr__(name, value)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            _notices.about(
                self._label,
                "cannot be pickled or copied with its layer; use state_dict() or "
                "embertier.torch.Checkpointer, or build a second model over the same tables",
            )
        )

    def _hold(self, bridge: Bridge) -> None:
        name = f"anchor_{len(self._bridges)}" if self._bridges else "anchor"
        self._bridges[name] = bridge
        self._other_anchors = tuple(self._bridges)[1:]
        bridge.layers.add(self)
        # Not through register_parameter, which Accelerate patches to make a copy on "meta".
        self._parameters[name] = bridge.anchor

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Moves or casts the anchors, where torch might replace them. They never go to "meta"."""
        anchors = {
            name: bridge.anchor
            for name, bridge in self._bridges.items()
            if self._parameters[name] is bridge.anchor
        }
        self._parameters.update(dict.fromkeys(anchors))
        try:
            super()._apply(fn, recurse)
        finally:
            self._parameters.update(anchors)
        with torch.no_grad(), torch._C.DisableTorchFunctionSubclass():
            for anchor in anchors.values():
                if not (moved := fn(anchor.detach())).is_meta:
                    grad, anchor.data = anchor.grad, moved.zero_()
                    if grad is not None:
                        grad.data = torch.zeros_like(moved)
        return self

    def _anchor(self) -> Tensor:
        """What a lookup must depend on for its tables to train."""
        if not torch.compiler.is_compiling():
            for name, bridge in self._bridges.items():
                if self._parameters.get(name) is not bridge.anchor:
                    raise _notices.refusal(
                        bridge.label,
                        "would not train, since its anchor parameter was replaced; keep this layer "
                        "out of FSDP, DataParallel and the parameters given to torch.func",
                    )
        anchor = self.anchor
        for name in self._other_anchors:
            anchor = _ops.tie(anchor, getattr(self, name), self._handle)
        return anchor

    def _lookup(
        self,
        keys: Tensor,
        offsets: Tensor | None,
        weights: Tensor | None,
        mode: str,
        padding: int | None,
    ) -> Tensor:
        dim = self._widest if mode == _ops.UNPOOLED else self.embedding_dim
        return _ops.lookup(self._anchor(), keys, offsets, weights, self._handle, dim, mode, padding)

    def _pool(
        self,
        keys: Tensor,
        offsets: Tensor,
        weights: Tensor | None,
        mode: Mode,
        padding: int | None = None,
    ) -> Tensor:
        if mode == "max" and weights is not None:
            raise ValueError("mode 'max' takes no per_sample_weights")
        if mode != "max" and (weights is None or not weights.requires_grad):
            return self._lookup(keys, offsets, weights, mode, padding).to(self.anchor.dtype)
        # The backward pass needs the rows themselves.
        rows = self._lookup(keys, offsets, None, _ops.UNPOOLED, padding)
        pooled = _pool_in_torch(rows, Bags(keys, offsets, weights).to(rows.device), mode, padding)
        if len(self._dims) > 1:
            each = pooled.view(len(self._dims), -1, self._widest).unbind()
            pooled = torch.cat([p[:, :dim] for p, dim in zip(each, self._dims, strict=True)], dim=1)
        return pooled.to(self.anchor.dtype)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, _: bool) -> None:
        _state_dict.save(self._tables, self._prefixes, destination, prefix, self.state_dict_limit)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        entries = {k.removeprefix(prefix): v for k, v in state_dict.items() if k.startswith(prefix)}
        outcome = _state_dict.load(self._tables, self._prefixes, entries)
        missing_keys += [prefix + key for key in outcome.missing]
        unexpected_keys += [prefix + key for key in outcome.unexpected]
        error_msgs += [f"{prefix}: {text}" for text in outcome.errors]


class TableLayer(Layer):
    """What Embedding and EmbeddingBag share."""

    def __init__(
        self,
        table: Table | _config.Config,
        padding_idx: int | None,
        process_group: dist.ProcessGroup | None,
        reduction: Reduction | None,
    ) -> None:
        if isinstance(table, Collection):
            raise TypeError(
                "this layer takes one table; give it collection[name], or use "
                "EmbeddingBagCollection or EmbeddingCollection"
            )
        if padding_idx is not None:
            padding_idx = _arrays.integer(padding_idx, "padding_idx")
        check_reduction(reduction)
        tables = Tables.of(table, Table, process_group)
        self._index = tables.indexes[table.name] if isinstance(table, Table) else 0
        super().__init__(tables, {"": self._index}, {self._index: ""}, process_group, reduction)
        self.padding_idx = padding_idx

    @property
    def table(self) -> Table:
        """The table, or this rank's shard of it."""
        return self._tables.each[self._index]

    def prefetch(self, input: Tensor) -> None:
        """Starts to bring these ids' rows to the fastest tier. With shards, all ranks call it."""
        keys = _inputs.flat_integers(input, "input")
        kept = None if self.padding_idx is None else keys != self.padding_idx
        bridge, features = _ops.find(self._handle)
        bags, layout = _ops.batch_of(features, keys, None, None, _ops.UNPOOLED, kept)
        bridge.prefetch(bags.keys, layout)

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{self.table!r}{padding}"


class Embedding(TableLayer):
    """`torch.nn.Embedding` over a table: any int64 is an id, and lookups change nothing.

    Args:
        table: An open table, which may be one of a collection, or a config. Once torch.distributed
            is initialised, each rank opens its own shard of a config.
        padding_idx: An id that reads as zeros and is never stored.
        process_group: The ranks that share the table; all of them by default.
        reduction: Whether the ranks' gradients are averaged ("mean", the default) or summed.
    """

    def __init__(
        self,
        table: Table | _config.Config,
        padding_idx: int | None = None,
        *,
        process_group: dist.ProcessGroup | None = None,
        reduction: Reduction | None = None,
    ) -> None:
        super().__init__(table, padding_idx, process_group, reduction)

    def forward(self, input: Tensor) -> Tensor:
        keys = _inputs.flat_integers(input, "input")
        rows = self._lookup(keys, None, None, _ops.UNPOOLED, self.padding_idx)
        return _inputs.shaped_like(input, rows.to(self.anchor.dtype))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *rest)
        weight, padding = state_dict.get(prefix + "weight"), self.padding_idx
        has_row = weight is not None and padding is not None and 0 <= padding < len(weight)
        if has_row and state_dict[prefix + "weight"][padding].any():
            _notices.warn(
                self._label,
                f"reads padding_idx {padding} as zeros, and the loaded weight has another row "
                "there; to read that row, make the layer without padding_idx",
            )


class EmbeddingBag(TableLayer):
    """`torch.nn.EmbeddingBag` over a table. See `Embedding` for the arguments that both have.

    Args:
        mode: "sum", "mean", "sqrtn" or "max". All but "max" take per-sample weights, as
            `Table.lookup_pooled` does.
        include_last_offset: Whether `offsets` ends with the number of ids.
        padding_idx: An id that is left out of its bag.
    """

    def __init__(
        self,
        table: Table | _config.Config,
        mode: Mode = "mean",
        *,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        process_group: dist.ProcessGroup | None = None,
        reduction: Reduction | None = None,
    ) -> None:
        check_mode(mode)
        super().__init__(table, padding_idx, process_group, reduction)
        self.mode = mode
        self.include_last_offset = include_last_offset

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        flat = _inputs.bags(
            input, offsets, per_sample_weights, include_last_offset=self.include_last_offset
        )
        return self._pool(*flat, self.mode, self.padding_idx)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"


def check_mode(mode: str) -> None:
    if mode not in _MODES:
        raise ValueError(f"mode is {mode!r}; it must be one of {_MODES}")


def check_reduction(reduction: str | None) -> None:
    if reduction not in (None, "mean", "sum"):
        raise ValueError(f"reduction is {reduction!r}; it must be 'mean' or 'sum'")


def bridges_of(model: torch.nn.Module) -> list[Bridge]:
    layers = [module for module in model.modules() if isinstance(module, Layer)]
    return list(dict.fromkeys(bridge for layer in layers for bridge in layer._bridges.values()))


def tables_of(model: torch.nn.Module) -> dict[str, Tables]:
    """Each collection and plain table of a model, by the name of its first layer."""
    names: dict[Tables, str] = {}
    for name, module in model.named_modules():
        if isinstance(module, Layer):
            names.setdefault(module._tables, name)
    return {name: tables for tables, name in names.items()}


def _pool_in_torch(rows: Tensor, bags: Bags, mode: Mode, padding: int | None) -> Tensor:
    keys, offsets, weights, _ = bags
    places = torch.arange(keys.shape[0], device=rows.device)
    if mode == "max":
        if padding is not None:
            places = torch.where(keys == padding, -1, places)
        rows = functional.pad(rows, (0, 0, 1, 0))
        return functional.embedding_bag(
            places + 1, rows, offsets, mode="max", include_last_offset=True, padding_idx=0
        )
    if padding is not None:
        weights = torch.where(keys == padding, 0.0, weights)
    return Bags(keys, offsets, weights, mode).pool(rows, places)
