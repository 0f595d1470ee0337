"""Embedding and EmbeddingBag."""

from collections.abc import Callable
from typing import Any, Literal, NoReturn, Self

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nested._internal.nested_tensor import nested_view_from_values_offsets_lengths
from torch.nn import functional

from embertier import _arrays, _config
from embertier._table import Table
from embertier.torch import _join, _notices, _ops, _state_dict
from embertier.torch._bags import Bags
from embertier.torch._bridge import Bridge
from embertier.torch._shards import Reduction

_MODES = ("sum", "mean", "sqrtn", "max")
# What torch's layers have, and what torch.distributed.checkpoint looks for by a state dict's keys.
_ROW_ATTRIBUTES = ("weight", "num_embeddings", "keys")


class Layer(torch.nn.Module):
    """What Embedding and EmbeddingBag share."""

    #: `state_dict()` copies the table's rows, and refuses to copy more bytes than this.
    state_dict_limit = 2**30

    def __init__(
        self,
        table: Table | _config.Config,
        padding_idx: int | None,
        process_group: dist.ProcessGroup | None,
        reduction: Reduction | None,
    ) -> None:
        super().__init__()
        if padding_idx is not None:
            padding_idx = _arrays.integer(padding_idx, "padding_idx")
        self.padding_idx = padding_idx
        self._bridge = Bridge.of(table, process_group, reduction)
        self._handle = self._bridge.handle
        self.embedding_dim = self.table.dim
        # Not through register_parameter, which Accelerate patches to make a copy on "meta".
        self._parameters["anchor"] = self._bridge.anchor
        if self._bridge.shards is not None:
            _join.watch_wrappers(bridges_of)

    @property
    def table(self) -> Table:
        """The table, or this rank's shard of it."""
        return self._bridge.table

    def prefetch(self, input: Tensor) -> None:
        """Starts to bring these ids' rows to the fastest tier. With shards, all ranks call it."""
        keys = _flat_integers(input, "input")
        self._bridge.prefetch(keys if self.padding_idx is None else keys[keys != self.padding_idx])

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{self.table!r}{padding}"

    def __getattr__(self, name: str) -> Any:
        if name in _ROW_ATTRIBUTES and name not in self._parameters | self._buffers | self._modules:
            raise AttributeError(
                _notices.about(
                    self.table.name,
                    f"has no {name!r} in its layer; read rows with layer(ids), write them with "
                    "layer.table.upsert(), and save them with embertier.torch.Checkpointer",
                )
            )
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight" and isinstance(value, Tensor):
            _notices.warn(
                self.table.name,
                "does not read a weight that is assigned to its layer; store rows with "
                "load_state_dict({'weight': rows}), and share them by giving layer.table to "
                "another layer",
            )
        super().__setattr__(name, value)

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            _notices.about(
                self.table.name,
                "cannot be pickled or copied with its layer; use state_dict() or "
                "embertier.torch.Checkpointer, or build a second model over layer.table",
            )
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Moves or casts the anchor, where torch might replace it. It never goes to "meta"."""
        anchor = self._bridge.anchor
        if self._parameters["anchor"] is not anchor:
            return super()._apply(fn, recurse)
        self._parameters["anchor"] = None
        try:
            super()._apply(fn, recurse)
        finally:
            self._parameters["anchor"] = anchor
        with torch.no_grad(), torch._C.DisableTorchFunctionSubclass():
            if not (moved := fn(anchor.detach())).is_meta:
                grad, anchor.data = anchor.grad, moved.zero_()
                if grad is not None:
                    grad.data = torch.zeros_like(moved)
        return self

    def _lookup(
        self, keys: Tensor, offsets: Tensor | None, weights: Tensor | None, mode: str
    ) -> Tensor:
        if not torch.compiler.is_compiling() and self.anchor is not self._bridge.anchor:
            raise _notices.refusal(
                self.table.name,
                "would not train, since its anchor parameter was replaced; keep this layer out of "
                "FSDP, DataParallel and the parameters given to torch.func",
            )
        dim, padding = self.embedding_dim, self.padding_idx
        return _ops.lookup(self.anchor, keys, offsets, weights, self._handle, dim, mode, padding)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, _: bool) -> None:
        _state_dict.save(self._bridge, destination, prefix, self.state_dict_limit)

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
        try:
            _state_dict.load(self._bridge, state_dict, prefix, missing_keys, unexpected_keys)
        except (TypeError, ValueError) as error:
            way = "load a state dict as it was saved, or write rows with layer.table.upsert()"
            text = _notices.about(self.table.name, f"cannot take this state ({error}); {way}")
            error_msgs.append(f"{prefix}: {text}")


class Embedding(Layer):
    """`torch.nn.Embedding` over a table: any int64 is an id, and lookups change nothing.

    Args:
        table: An open table, or a config. Once torch.distributed is initialised, each rank opens
            its own shard of a config.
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
        rows = self._lookup(_flat_integers(input, "input"), None, None, _ops.UNPOOLED)
        rows = rows.to(self.anchor.dtype)
        if not input.is_nested:
            return rows.view(*input.shape, self.embedding_dim)
        return nested_view_from_values_offsets_lengths(
            rows.view(*input.values().shape, self.embedding_dim),
            input.offsets(),
            input.lengths(),
            input._ragged_idx,
            input._maybe_min_seqlen,
            input._maybe_max_seqlen,
        )

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *rest)
        weight, padding = state_dict.get(prefix + "weight"), self.padding_idx
        has_row = weight is not None and padding is not None and 0 <= padding < len(weight)
        if has_row and state_dict[prefix + "weight"][padding].any():
            _notices.warn(
                self.table.name,
                f"reads padding_idx {padding} as zeros, and the loaded weight has another row "
                "there; to read that row, make the layer without padding_idx",
            )


class EmbeddingBag(Layer):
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
        mode: Literal["sum", "mean", "sqrtn", "max"] = "mean",
        *,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
        process_group: dist.ProcessGroup | None = None,
        reduction: Reduction | None = None,
    ) -> None:
        if mode not in _MODES:
            raise ValueError(f"mode is {mode!r}; it must be one of {_MODES}")
        super().__init__(table, padding_idx, process_group, reduction)
        self.mode = mode
        self.include_last_offset = include_last_offset

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        keys = _flat_integers(input, "input")
        offsets = self._all_offsets(input, offsets)
        weights = None
        if per_sample_weights is not None:
            if self.mode == "max":
                raise ValueError("mode 'max' takes no per_sample_weights")
            if per_sample_weights.shape != input.shape:
                raise ValueError(
                    f"per_sample_weights has shape {tuple(per_sample_weights.shape)}; it must "
                    f"have the shape of input, {tuple(input.shape)}"
                )
            weights = _flat(per_sample_weights).to(input.device, torch.float32)
        if self.mode == "max" or (weights is not None and weights.requires_grad):
            pooled = self._pool_in_torch(keys, offsets, weights)
        else:
            pooled = self._lookup(keys, offsets, weights, self.mode)
        return pooled.to(self.anchor.dtype)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, mode={self.mode!r}"

    def _all_offsets(self, input: Tensor, offsets: Tensor | None) -> Tensor:
        """The bags + 1 offsets that a table takes."""
        if input.is_nested:
            if input.dim() != 2 or input.lengths() is not None:
                raise ValueError("jagged input must be 2-D, with no gaps between its bags")
            return input.offsets().to(torch.int64)
        if input.dim() == 2 and offsets is None:
            return torch.arange(input.shape[0] + 1, device=input.device) * input.shape[1]
        if input.dim() != 1 or offsets is None:
            raise ValueError("input must be 2-D without offsets, or 1-D with offsets")
        flat = _flat_integers(offsets, "offsets").to(input.device)
        if offsets.dim() != 1:
            raise ValueError(f"offsets must be 1-D, not {offsets.dim()}-D")
        if self.include_last_offset:
            return flat
        return torch.cat([flat, flat.new_full((1,), input.shape[0])])

    def _pool_in_torch(self, keys: Tensor, offsets: Tensor, weights: Tensor | None) -> Tensor:
        """For when the backward pass needs the rows themselves."""
        rows = self._lookup(keys, offsets, None, _ops.UNPOOLED)
        keys, offsets, weights, _ = Bags(keys, offsets, weights).to(rows.device)
        places = torch.arange(keys.shape[0], device=rows.device)
        if self.mode == "max":
            if self.padding_idx is not None:
                places = torch.where(keys == self.padding_idx, -1, places)
            rows = functional.pad(rows, (0, 0, 1, 0))
            return functional.embedding_bag(
                places + 1, rows, offsets, mode="max", include_last_offset=True, padding_idx=0
            )
        if self.padding_idx is not None:
            weights = torch.where(keys == self.padding_idx, 0.0, weights)
        return Bags(keys, offsets, weights, self.mode).pool(rows, places)


def bridges_of(model: torch.nn.Module) -> dict[str, Bridge]:
    """Each table of a model, by the name of its first layer."""
    names: dict[Bridge, str] = {}
    for name, module in model.named_modules():
        if isinstance(module, Layer):
            names.setdefault(module._bridge, name)
    return {name: bridge for bridge, name in names.items()}


def _flat_integers(tensor: Tensor, name: str) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool:
        raise TypeError(f"{name} must hold integers, not {tensor.dtype}")
    if tensor.is_nested and tensor.layout != torch.jagged:
        raise TypeError(f"{name} is nested, so it must have layout=torch.jagged")
    return _flat(tensor).to(torch.int64)


def _flat(tensor: Tensor) -> Tensor:
    return (tensor.values() if tensor.is_nested else tensor).reshape(-1)
