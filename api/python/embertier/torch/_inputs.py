"""The forms in which layers take ids, brought to flat keys and offsets. All of it compiles."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nested._internal.nested_tensor import nested_view_from_values_offsets_lengths
from torch.nn import functional

# Keys, the bags + 1 offsets that a table takes, and a weight for each key.
Flat: TypeAlias = tuple[Tensor, Tensor, Tensor | None]

_OUT_OF_PLACE = 2**62  # An offset that the lookup refuses, in the name of its feature.


def flat_integers(tensor: Tensor, name: str) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool:
        raise TypeError(f"{name} must hold integers, not {tensor.dtype}")
    if tensor.is_nested and tensor.layout != torch.jagged:
        raise TypeError(f"{name} is nested, so it must have layout=torch.jagged")
    return _flat(tensor).to(torch.int64)


def shaped_like(input: Tensor, rows: Tensor) -> Tensor:
    """Rows for flat ids, in the shape of the ids."""
    if not input.is_nested:
        return rows.view(*input.shape, rows.shape[1])
    return nested_view_from_values_offsets_lengths(
        rows.view(*input.values().shape, rows.shape[1]),
        input.offsets(),
        input.lengths(),
        input._ragged_idx,
        input._maybe_min_seqlen,
        input._maybe_max_seqlen,
    )


def bags(
    input: Tensor,
    offsets: Tensor | None = None,
    per_sample_weights: Tensor | None = None,
    *,
    include_last_offset: bool = False,
) -> Flat:
    """From the arguments of a `torch.nn.EmbeddingBag`."""
    keys = flat_integers(input, "input")
    offsets = _all_offsets(input, offsets, include_last_offset)
    if per_sample_weights is None:
        return keys, offsets, None
    if not isinstance(per_sample_weights, Tensor):
        raise TypeError(
            f"per_sample_weights must be a tensor, not {type(per_sample_weights).__name__}"
        )
    if per_sample_weights.shape != input.shape:
        raise ValueError(
            f"per_sample_weights has shape {tuple(per_sample_weights.shape)}; it must have the "
            f"shape of input, {tuple(input.shape)}"
        )
    return keys, offsets, _flat(per_sample_weights).to(input.device, torch.float32)


def bags_of_features(
    features: Mapping[str, str], input: Any, offsets: Tensor | None, weights: Tensor | None
) -> Flat:
    """From the arguments of an `EmbeddingBagCollection`: one feature after another."""
    if isinstance(input, Tensor):
        if input.dim() != 1 or offsets is None:
            raise ValueError("a tensor of ids must be 1-D, with offsets; or pass a dict by feature")
        keys, offsets, weights = bags(input, offsets, weights, include_last_offset=True)
        _check_count(offsets, len(features))
        return keys, offsets, weights
    if not isinstance(input, Mapping) and not is_keyed_jagged(input):
        raise TypeError(
            f"input must be a tensor, a dict or a KeyedJaggedTensor, not {type(input).__name__}"
        )
    if offsets is not None or weights is not None:
        raise ValueError(
            "offsets and per_sample_weights go with a flat tensor of ids; in a dict, give a "
            "feature as (ids, offsets, per_sample_weights)"
        )
    if isinstance(input, Mapping):
        check_known(features, input)
        _check_given(features, input)
        return _from_dict(list(features), input)
    names, flat = _from_keyed_jagged(input)
    if names == list(features):
        return flat
    places = {name: place for place, name in enumerate(names)}
    _check_given(features, places)
    return _reordered(flat, len(names), [places[name] for name in features])


def is_keyed_jagged(input: Any) -> bool:
    has_bags = hasattr(input, "offsets") or hasattr(input, "lengths")
    return has_bags and hasattr(input, "keys") and hasattr(input, "values")


def jagged_by_feature(features: Mapping[str, str], input: Any) -> dict[str, Tensor]:
    """Those of the features that a KeyedJaggedTensor has, as nested tensors."""
    names, (keys, offsets, _) = _from_keyed_jagged(input)
    samples = (offsets.shape[0] - 1) // len(names)
    edges = offsets[torch.arange(len(names) + 1, device=offsets.device) * samples]
    parts = keys.split(edges.diff().tolist())
    return {
        name: torch.nested.nested_tensor_from_jagged(
            parts[i], offsets[i * samples : (i + 1) * samples + 1] - edges[i]
        )
        for i, name in enumerate(names)
        if name in features
    }


def check_known(features: Mapping[str, str], input: Mapping[str, Any]) -> None:
    for name in input:
        if name not in features:
            raise ValueError(f"the layer has no feature {name!r}; it has {_listed(list(features))}")


def _check_given(features: Mapping[str, str], input: Mapping[str, Any]) -> None:
    if absent := [name for name in features if name not in input]:
        raise ValueError(
            f"input lacks feature {_listed(absent)}; give it empty bags if it has no ids"
        )


def _check_count(offsets: Tensor, features: int) -> None:
    if offsets.shape[0] == 0 or (offsets.shape[0] - 1) % features != 0:
        raise ValueError(
            f"offsets has {offsets.shape[0]} entries; {features} features of B samples need "
            f"{features} * B + 1"
        )


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names[:8])) + ", ..." * (len(names) > 8)


def _all_offsets(input: Tensor, offsets: Tensor | None, include_last_offset: bool) -> Tensor:
    if input.is_nested:
        if input.dim() != 2 or input.lengths() is not None:
            raise ValueError("jagged input must be 2-D, with no gaps between its bags")
        return input.offsets().to(torch.int64)
    if input.dim() == 2 and offsets is None:
        return torch.arange(input.shape[0] + 1, device=input.device) * input.shape[1]
    if input.dim() != 1 or offsets is None:
        raise ValueError("input must be 2-D without offsets, or 1-D with offsets")
    flat = flat_integers(offsets, "offsets").to(input.device)
    if offsets.dim() != 1:
        raise ValueError(f"offsets must be 1-D, not {offsets.dim()}-D")
    if include_last_offset:
        return flat
    return torch.cat([flat, flat.new_full((1,), input.shape[0])])


def _from_dict(names: list[str], input: Mapping[str, Any]) -> Flat:
    parts: list[Flat] = []
    for name in names:
        given = input[name]
        try:
            if not isinstance(given, tuple | list):
                given = (given,)
            elif not 1 <= len(given) <= 3:
                raise TypeError("give a tensor, or (ids, offsets, per_sample_weights)")
            parts.append(bags(*given))
        except TypeError as error:
            raise TypeError(f"feature {name!r}: {error}") from None
        except ValueError as error:
            raise ValueError(f"feature {name!r}: {error}") from None
        if parts[-1][1].shape[0] != parts[0][1].shape[0]:
            raise ValueError(
                f"feature {name!r} has {parts[-1][1].shape[0] - 1} bags, and {names[0]!r} has "
                f"{parts[0][1].shape[0] - 1}; each needs one bag for each sample"
            )
    keys = torch.cat([part[0] for part in parts])
    own = torch.stack([part[1] for part in parts])
    sizes = torch.tensor([part[0].shape[0] for part in parts], device=keys.device)[:, None]
    # Joined up, a feature whose bags missed its first ids would hand them to the one before.
    is_whole = (own[:, :1] == 0) & (own[:, -1:] == sizes)
    offsets = torch.where(is_whole, own[:, :-1] + (sizes.cumsum(0) - sizes), _OUT_OF_PLACE)
    offsets = torch.cat([offsets.view(-1), offsets.new_full((1,), keys.shape[0])])
    if all(part[2] is None for part in parts):
        return keys, offsets, None
    weights = [torch.ones_like(k, dtype=torch.float32) if w is None else w for k, _, w in parts]
    return keys, offsets, torch.cat(weights)


def _from_keyed_jagged(input: Any) -> tuple[list[str], Flat]:
    if hasattr(input, "variable_stride_per_key") and input.variable_stride_per_key():
        raise ValueError("each feature of a KeyedJaggedTensor needs one bag for each sample")
    if hasattr(input, "offsets"):
        offsets = input.offsets()
    else:
        offsets = functional.pad(input.lengths().cumsum(0), (1, 0))
    weights = input.weights_or_none() if hasattr(input, "weights_or_none") else None
    names, flat = (
        list(input.keys()),
        bags(input.values(), offsets, weights, include_last_offset=True),
    )
    if not names:
        raise ValueError("the KeyedJaggedTensor has no features")
    _check_count(flat[1], len(names))
    return names, flat


def _reordered(flat: Flat, count: int, order: list[int]) -> Flat:
    """Some of `count` features."""
    keys, offsets, weights = flat
    firsts = offsets[:-1].view(count, -1)[order].view(-1)
    sizes = offsets.diff().view(count, -1)[order].view(-1)
    offsets = functional.pad(sizes.cumsum(0), (1, 0))
    total = keys.shape[0] if len(order) == count else None
    shifts = (firsts - offsets[:-1]).repeat_interleave(sizes, output_size=total)
    places = torch.arange(shifts.shape[0], device=keys.device) + shifts
    return keys[places], offsets, None if weights is None else weights[places]


def _flat(tensor: Tensor) -> Tensor:
    return (tensor.values() if tensor.is_nested else tensor).reshape(-1)
