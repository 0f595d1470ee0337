"""The lookup and its backward as custom operators, so that torch.compile keeps them in its graph.

Backward only pushes the gradient. Applying it there would update a row twice when a table is used
twice, and would rule out accumulation, clipping and loss scaling.
"""

from typing import Any, cast

import torch
from torch import Tensor
from torch._library.effects import EffectType

from embertier._table import Combiner
from embertier.torch import _bridge, _notices
from embertier.torch._bags import Bags, Gradient

# As a mode: one row for each key, with offsets that are only to be checked.
UNPOOLED = "none"


def _bags(keys: Tensor, offsets: Tensor | None, weights: Tensor | None, mode: str) -> Bags:
    return Bags(keys) if mode == UNPOOLED else Bags(keys, offsets, weights, cast(Combiner, mode))


def _name_in(handle: str) -> str:
    return handle.rpartition("#")[0]


@torch.library.custom_op("embertier::lookup", mutates_args=())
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
    bridge = _bridge.by_handle.get(handle)
    if bridge is None or bridge.table.dim != dim:
        raise _notices.refusal(
            _name_in(handle),
            f"of dim {dim} is not open here, and this graph reads it; give the table a name that "
            "no other has before you export, and keep a layer over it while the graph runs",
        )
    if mode == UNPOOLED:
        Bags(keys, offsets).check()
    bags = _bags(keys, offsets, weights, mode)
    if padding is None:
        rows = bridge.lookup(bags).to(anchor.device)
    else:
        kept = keys != padding
        rows = bridge.lookup(bags.select(kept)).to(anchor.device)
        if mode == UNPOOLED:
            rows = rows.new_zeros(len(keys), dim).index_put_((kept.to(rows.device),), rows)
    # NumPy gives an empty array other strides than the compiler expects.
    return rows if len(rows) else rows.new_empty(0, dim)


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
    # Callers and compiled graphs both reuse their buffers before the optimizer's step.
    bags = _bags(keys, offsets, weights, mode).to(keys.device, copy=True)
    values = grad.clone(memory_format=torch.contiguous_format)
    if padding is not None:
        kept = keys != padding
        bags = bags.select(kept)
        if mode == UNPOOLED:
            values = values[kept.to(values.device)]
    if bridge := _bridge.by_handle.get(handle):
        bridge.collector.push(Gradient(bags, values))
    return grad.new_zeros(1)


push = torch.library.custom_op("embertier::push", _push, mutates_args=())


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
    count = keys.shape[0] if mode == UNPOOLED else offsets.shape[0] - 1
    return anchor.new_empty((count, dim), dtype=torch.float32)


@push.register_fake
def _push_shape(grad: Tensor, *_: Any) -> Tensor:
    return grad.new_empty(1)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    anchor, keys, offsets, weights, handle, _, mode, padding = inputs
    ctx.save_for_backward(keys, offsets, weights)
    ctx.set_materialize_grads(False)  # A gradient of zeros would still move Adam's rows.
    ctx.arguments = handle, mode, padding
    ctx.is_copy = type(anchor) is torch.nn.Parameter


def _backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
    if ctx.is_copy:
        _notices.warn(
            _name_in(ctx.arguments[0]),
            "does not train through a graph that was saved or copied; train the model itself",
        )
    if grad is None or ctx.is_copy:
        return (None,) * 8
    # With create_graph the gradient has a history, which an operator would cut off.
    send = _push if torch.is_grad_enabled() else push
    return send(grad, *ctx.saved_tensors, *ctx.arguments), *[None] * 7


lookup.register_autograd(_backward, setup_context=_remember)
# Otherwise the compiler merges equal calls, and may reorder the collectives in them.
lookup.register_effect(EffectType.ORDERED)
push.register_effect(EffectType.ORDERED)
