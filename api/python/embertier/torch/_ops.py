"""Lookups and their backward as custom operators, so that torch.compile keeps them in its graph.

Backward only pushes the gradient. Applying it there would update a row twice when a table is used
twice, and would rule out accumulation, clipping and loss scaling.
"""

from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch._library.effects import EffectType

from embertier._table import Combiner
from embertier.torch import _bridge, _handles, _notices, _programs, _tables
from embertier.torch._bags import Bags, Gradient
from embertier.torch._bridge import Bridge
from embertier.torch._layout import Layout
from embertier.torch._tables import Features

# As a mode: one row for each key, padded with zeros to the widest feature's. The offsets are
# checked, and tell where each feature starts.
UNPOOLED = "none"
# A CUDA graph cannot hold a call that may need the CPU, so the compiler captures around ours.
_TAGS = (torch.Tag.cudagraph_unsafe,)


@torch.library.custom_op("embertier::lookup", mutates_args=(), tags=_TAGS)
def lookup(
    anchor: Tensor,
    keys: Tensor,
    offsets: Tensor | None,
    weights: Tensor | None,
    handle: str,
    dim: int,
    mode: str,
    padding: int | None,
) -> Tensor:
    bridge, features = _find_anywhere(handle)
    if dim != (own := features.widest if mode == UNPOOLED else features.width):
        raise _notices.refusal(
            _handles.label_in(handle), f"has dim {own} here, and this program reads dim {dim}"
        )
    kept = None if padding is None else keys != padding
    try:
        if mode == UNPOOLED:
            Bags(keys, offsets).check()
        bags, layout = batch_of(features, keys, offsets, weights, mode, kept)
        rows = bridge.lookup(bags, layout).to(anchor.device)
    except ValueError:
        check_offsets(features, keys, offsets)
        raise
    if mode == UNPOOLED:
        if features.width == dim * len(features.tables):
            rows = rows.view(-1, dim).detach()  # Autograd forbids writes to an operator's view.
        else:
            rows = rows.new_zeros(len(keys), dim).masked_scatter_(_filled(layout, rows), rows)
        if kept is not None:
            rows = rows.new_zeros(len(keys), dim).index_put_((kept.to(rows.device),), rows)
    elif bridge.shards is not None:
        rows = rows.detach()
    # NumPy gives an empty array other strides than the compiler expects.
    return rows if rows.shape[0] else rows.new_empty(0, dim)


def _push(
    grad: Tensor,
    keys: Tensor,
    offsets: Tensor | None,
    weights: Tensor | None,
    handle: str,
    mode: str,
    padding: int | None,
) -> Tensor:
    """Returns the anchor's gradient: the compiler would drop a call whose result is unused."""
    if tables := _tables.by_handle.get(handle):
        features, values = tables.features[handle], grad
        kept = None if padding is None else keys != padding
        bags, layout = batch_of(features, keys, offsets, weights, mode, kept)
        if mode == UNPOOLED:
            if kept is not None:
                values = values[kept.to(values.device)]
            is_padded = features.width != features.widest * len(features.tables)
            values = values[_filled(layout, values)] if is_padded else values.reshape(-1)
        _bridge.push(tables, Gradient(bags, layout, values))
    return grad.new_zeros(1)


@torch.library.custom_op("embertier::lookup_each", mutates_args=(), tags=_TAGS)
def lookup_each(
    anchor: Tensor, keys: list[Tensor], handle: str, chosen: list[int], dims: list[int]
) -> list[Tensor]:
    """The rows of some features, each in a tensor of its own, which may get no gradient."""
    bridge, features = _find_anywhere(handle)
    bags, layout = batch_of_each(features, keys, chosen)
    rows = bridge.lookup(bags, layout).to(anchor.device).split(layout.floats.tolist())
    return [part.view(-1, dim).clone() for part, dim in zip(rows, dims, strict=True)]


def _push_each(grads: list[Tensor], keys: list[Tensor], handle: str, chosen: list[int]) -> Tensor:
    if tables := _tables.by_handle.get(handle):
        values = torch.cat([grad.reshape(-1) for grad in grads])
        _bridge.push(
            tables, Gradient(*batch_of_each(tables.features[handle], keys, chosen), values)
        )
    return grads[0].new_zeros(1)


@torch.library.custom_op("embertier::tie", mutates_args=(), tags=_TAGS)
def tie(anchor: Tensor, other: Tensor, handle: str) -> Tensor:
    """Stands for two anchors, so that backward reaches both."""
    return anchor.new_zeros(1)


push = torch.library.custom_op("embertier::push", _push, mutates_args=(), tags=_TAGS)
push_each = torch.library.custom_op("embertier::push_each", _push_each, mutates_args=(), tags=_TAGS)


def find(handle: str) -> tuple[Bridge, Features]:
    """A layer's features, and the bridge that reads them."""
    bridge, features = _find_anywhere(handle)
    assert isinstance(bridge, Bridge)
    return bridge, features


def _find_anywhere(handle: str) -> tuple[Bridge | _programs.Served, Features]:
    """The same for a graph, which may have come from another process."""
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise _notices.refusal(
            _handles.label_in(handle),
            "cannot be captured in a CUDA graph; call it before the captured part, or let "
            'torch.compile(mode="reduce-overhead") capture around it',
        )
    if tables := _tables.by_handle.get(handle):
        features = tables.features[handle]
        if bridge := tables.bridges.get(int(features.tables[0])):
            return bridge, features
    served = _programs.find(handle)
    return served, served.features


def batch_of(
    features: Features,
    keys: Tensor,
    offsets: Tensor | None,
    weights: Tensor | None,
    mode: str,
    kept: Tensor | None = None,
) -> tuple[Bags, Layout]:
    count = len(features.tables)
    is_pooled = mode != UNPOOLED
    bags = Bags(keys, offsets, weights, cast(Combiner, mode)) if is_pooled else Bags(keys)
    if kept is not None:
        bags = bags.select(kept)
    if offsets is None or (count == 1 and not is_pooled):
        return bags, Layout(features.tables, features.dims, np.array(bags.keys.shape))
    layout = Layout(features.tables, features.dims, np.full(count, (offsets.shape[0] - 1) // count))
    return bags, layout if is_pooled else Bags(keys, offsets).by_key(layout)


def batch_of_each(features: Features, keys: list[Tensor], chosen: list[int]) -> tuple[Bags, Layout]:
    counts = np.array([each.shape[0] for each in keys])
    return Bags(torch.cat(keys)), Layout(features.tables[chosen], features.dims[chosen], counts)


def check_offsets(features: Features, keys: Tensor, offsets: Tensor | None) -> None:
    """Names the first feature whose bags are out of place, if the layer has names for them."""
    if offsets is None or features.names == [""] or len(offsets) < 2:
        return
    wrong = (offsets[:-1] > offsets[1:]) | (offsets[:-1] > len(keys))
    wrong[0] |= offsets[0] != 0
    wrong[-1] |= offsets[-1] != len(keys)
    if wrong.any():
        name = features.names[int(wrong.nonzero()[0]) * len(features.names) // len(wrong)]
        raise ValueError(
            f"feature {name!r}: offsets must rise from 0 to the number of ids"
        ) from None


def _filled(layout: Layout, like: Tensor) -> Tensor:
    """Which elements of padded rows are not padding."""
    dims = torch.from_numpy(layout.dims.repeat(layout.counts)).to(like.device)
    return torch.arange(layout.dims.max(), device=like.device) < dims[:, None]


@lookup.register_fake
def _lookup_shape(
    anchor: Tensor,
    keys: Tensor,
    offsets: Any,
    weights: Tensor | None,
    handle: str,
    dim: int,
    mode: str,
    padding: int | None,
) -> Tensor:
    count = (
        keys.shape[0] if mode == UNPOOLED else (offsets.shape[0] - 1) // _handles.count_in(handle)
    )
    return anchor.new_empty((count, dim), dtype=torch.float32)


@lookup_each.register_fake
def _lookup_each_shapes(
    anchor: Tensor, keys: list[Tensor], handle: str, chosen: list[int], dims: list[int]
) -> list[Tensor]:
    shapes = [(each.shape[0], dim) for each, dim in zip(keys, dims, strict=True)]
    return [anchor.new_empty(shape, dtype=torch.float32) for shape in shapes]


tie.register_fake(lambda anchor, *_: anchor.new_empty(1))
push.register_fake(lambda grad, *_: grad.new_empty(1))
push_each.register_fake(lambda grads, *_: grads[0].new_empty(1))


def _note(ctx: Any, handle: str, *anchors: Tensor) -> None:
    ctx.set_materialize_grads(False)  # A gradient of zeros would still move Adam's rows.
    ctx.handle = handle
    ctx.is_copy = any(type(anchor) is torch.nn.Parameter for anchor in anchors)


def _trains(ctx: Any) -> bool:
    if ctx.is_copy:
        _notices.warn(
            _handles.label_in(ctx.handle),
            "does not train through a graph that was saved or copied; train the model itself",
        )
    return not ctx.is_copy


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    anchor, keys, offsets, weights, handle, _, ctx.mode, ctx.padding = inputs
    ctx.save_for_backward(keys, offsets, weights)
    _note(ctx, handle, anchor)


def _backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
    if not _trains(ctx) or grad is None:
        return (None,) * 8
    # With create_graph the gradient has a history, which an operator would cut off.
    send = _push if torch.is_grad_enabled() else push
    keys, offsets, weights = ctx.saved_tensors
    return send(grad, keys, offsets, weights, ctx.handle, ctx.mode, ctx.padding), *[None] * 7


def _remember_each(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    anchor, keys, handle, ctx.chosen, _ = inputs
    ctx.save_for_backward(*keys)
    _note(ctx, handle, anchor)


def _backward_each(ctx: Any, grads: list[Tensor | None]) -> tuple[Any, ...]:
    parts = zip(grads, ctx.saved_tensors, ctx.chosen, strict=True)
    used, result = [part for part in parts if part[0] is not None], None
    if _trains(ctx) and used:
        values, keys, chosen = map(list, zip(*used, strict=True))
        send = _push_each if torch.is_grad_enabled() else push_each
        result = send(values, keys, ctx.handle, chosen)
    return result, [None] * len(grads), None, None, None


def _remember_tie(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _note(ctx, inputs[2], *inputs[:2])


def _backward_tie(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
    return (grad, grad, None) if _trains(ctx) else (None,) * 3


lookup.register_autograd(_backward, setup_context=_remember)
lookup_each.register_autograd(_backward_each, setup_context=_remember_each)
tie.register_autograd(_backward_tie, setup_context=_remember_tie)
# Otherwise the compiler merges equal calls, and may reorder the collectives in them.
for _operator in (lookup, lookup_each, push, push_each):
    _operator.register_effect(EffectType.ORDERED)
