"""Checks the arguments, so that no kernel sees a wrong one."""

from collections.abc import Sequence

import torch
from torch import Tensor

from moe_plugin.backends.engine import check_counts
from moe_plugin.backends.interface import Factors, Problem, Weights, stacked
from moe_plugin.backends.step import Batch, Routing
from moe_plugin.backends.storage import Packed

_WIDE_UNSIGNED = (torch.uint16, torch.uint32, torch.uint64)  # few of PyTorch's kernels take them
_INTEGER_DTYPES = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


def checked_batch(problem: Problem, batch: Batch) -> Batch:
    """Return the batch as the kernels take it.

    Counts and indices on the host are checked here. On a GPU, that would cost a synchronisation, so
    the step makes a device-side assertion instead.
    """
    x, probs, assignment = batch
    if isinstance(assignment, Routing):
        return _checked_routes(problem, x, assignment, probs)
    x, probs = _checked_rows(problem, x, probs)
    return Batch(x, probs, _checked_counts(assignment, problem.num_experts, x.shape[0]))


def counts_as_tensor(counts: Tensor | Sequence[int] | None) -> Tensor:
    if isinstance(counts, Tensor):
        return counts
    try:
        return torch.tensor(counts, device="cpu")
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(
            f"tokens_per_expert={counts!r} is not valid; pass a tensor or a list of integers."
        ) from error


def _checked_rows(problem: Problem, x: Tensor, probs: Tensor) -> tuple[Tensor, Tensor]:
    _check_places(problem, x=x, probs=probs)
    x = _checked_matrix(problem, "x", x, "[rows, {}], sorted by expert")
    if probs.shape != x.shape[:1]:
        raise ValueError(
            f"probs has shape {tuple(probs.shape)}; pass one probability for each row of x, "
            f"with shape ({len(x)},)."
        )
    if not probs.is_floating_point():
        raise TypeError(f"probs is {probs.dtype}; pass floating-point probabilities.")
    return x, probs.contiguous()


def _checked_routes(problem: Problem, tokens: Tensor, routing: Routing, weights: Tensor) -> Batch:
    indices, top_k = routing.indices, routing.top_k
    _check_places(problem, tokens=tokens, indices=indices, weights=weights)
    tokens = _checked_matrix(problem, "tokens", tokens, "[tokens, {}]")
    if indices.dim() != 2 or len(indices) != len(tokens) or weights.shape != indices.shape:
        raise ValueError(
            f"indices has shape {tuple(indices.shape)} and weights {tuple(weights.shape)}; pass "
            f"both as [{len(tokens)}, top_k], with a row for each token."
        )
    if not weights.is_floating_point():
        raise TypeError(f"weights is {weights.dtype}; pass floating-point weights.")
    if top_k is None:
        routing = routing._replace(indices=_checked_indices(problem, indices))
    elif indices.dtype != torch.bool or indices.shape[1] != problem.num_experts or top_k < 1:
        raise ValueError(
            f"The routing map is {indices.dtype} of shape {tuple(indices.shape)}, with top_k="
            f"{top_k}; pass booleans for {problem.num_experts} experts, and a positive top_k."
        )
    return Batch(tokens, weights.contiguous(), routing)


def _checked_indices(problem: Problem, indices: Tensor) -> Tensor:
    if indices.dtype not in (*_INTEGER_DTYPES, *_WIDE_UNSIGNED):
        raise TypeError(f"indices is {indices.dtype}; pass integers, such as torch.int64.")
    indices = indices.long().contiguous()
    is_readable = indices.is_cpu and indices.numel()
    for extreme in torch.stack(indices.aminmax()).tolist() if is_readable else ():
        if not -1 <= extreme < problem.num_experts:
            raise ValueError(
                f"indices holds {extreme}; use 0 to {problem.num_experts - 1} for this layer's "
                "experts, and -1 for a dropped slot."
            )
    return indices


def _check_places(problem: Problem, **tensors: Tensor) -> None:
    for name, value in tensors.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} is a {type(value).__name__}; pass a tensor.")
        if value.device != problem.device:
            raise ValueError(
                f"{name} is on {value.device} but the layer is on {problem.device}; "
                "move one of them with .to()."
            )


def _checked_matrix(problem: Problem, name: str, rows: Tensor, expected: str) -> Tensor:
    if rows.dim() != 2 or rows.shape[1] != problem.hidden_size:
        shape = tuple(rows.shape)
        raise ValueError(f"{name} has shape {shape}; pass {expected.format(problem.hidden_size)}.")
    if rows.dtype == problem.dtype:
        return rows.contiguous()
    if not (rows.is_floating_point() and _autocast_dtype(rows) == problem.dtype):
        raise TypeError(
            f"{name} is {rows.dtype} but the layer computes in {problem.dtype}; "
            "convert one of them with .to(), or use torch.autocast."
        )
    return rows.to(problem.dtype).contiguous()


def _checked_counts(counts: Tensor, num_experts: int, num_rows: int) -> Tensor:
    if counts.dtype in _WIDE_UNSIGNED:
        counts = counts.long()
    elif counts.dtype not in _INTEGER_DTYPES:
        raise TypeError(f"tokens_per_expert is {counts.dtype}; pass integers, such as torch.int64.")
    if counts.shape != (num_experts,):
        raise ValueError(
            f"tokens_per_expert has shape {tuple(counts.shape)}; pass one count for each local "
            f"expert, with shape ({num_experts},)."
        )
    if counts.is_cpu:
        check_counts(counts.tolist(), num_rows)
    return counts


def check_weights(problem: Problem, weights: Weights) -> None:
    """Kernels reach them by address, so an odd one out would be misread, not refused."""
    if problem.storage is not None:
        _check_stored(problem, weights)
        return
    first = weights.first
    dtype, device = first.dtype, first.device
    for (weight, bias, factors), matrix in zip(weights, problem.weight_shapes(), strict=True):
        if factors is not None:
            _check_factors(problem, factors, *matrix)
        for kind, tensors, shape in (("weight", weight, matrix), ("bias", bias, matrix[:1])):
            if isinstance(tensors, tuple):
                for expert, each in enumerate(tensors):
                    if each.shape != shape or each.dtype != dtype or each.device != device:
                        raise _mismatch(f"{kind}{expert}", each, shape, first)
            elif tensors is not None:
                stack = (problem.num_experts, *shape)
                if tensors.shape != stack or tensors.dtype != dtype or tensors.device != device:
                    raise _mismatch(kind, tensors, stack, first)


def _mismatch(name: str, tensor: Tensor, shape: tuple[int, ...], first: Tensor) -> Exception:
    if tensor.shape != shape:
        return ValueError(f"{name} has shape {tuple(tensor.shape)}; it must be {shape}.")
    return TypeError(
        f"The experts' parameters mix {first.dtype} on {first.device} with {tensor.dtype} on "
        f"{tensor.device}; call .to() on the whole layer."
    )


def _check_stored(problem: Problem, weights: Weights) -> None:
    """Decoders convert from whatever dtype they find, so only codes need a particular one."""
    for name, (weight, bias, factors) in zip(("fc1", "fc2"), weights, strict=True):
        layout = problem.layout(is_fc1=name == "fc1")
        if factors is not None:
            _check_factors(problem, factors, *layout.shape)
        data, scales = weight if isinstance(weight, Packed) else (stacked(weight), None)
        if layout.codes and data.itemsize != 1:
            raise TypeError(
                f"{name}'s packed weight has been cast to {data.dtype}, which loses its codes; "
                "load it again, and keep it out of any mixed-precision policy."
            )
        for kind, tensor, shape in (
            ("weight", data.flatten(2), layout.data_shape),
            ("scales", scales, layout.scales_shape),
            ("bias", None if bias is None else stacked(bias), (layout.rows,)),
        ):
            if tensor is None:
                continue
            _check_places(problem, **{f"{name}'s {kind}": tensor})
            if tensor.shape != (wanted := (problem.num_experts, *shape)):
                found = tuple(tensor.shape)
                raise ValueError(f"{name}'s {kind} has shape {found}; it must be {wanted}.")


def _check_factors(problem: Problem, factors: Factors, out: int, in_: int) -> None:
    _check_places(problem, **{"LoRA's A": factors.a, "LoRA's B": factors.b})
    rank, experts = factors.rank, problem.num_experts
    for name, factor, matrix in zip("AB", factors, ((rank, in_), (out, rank)), strict=True):
        if factor.shape not in (matrix, (experts, *matrix)):
            raise ValueError(
                f"LoRA's {name} has shape {tuple(factor.shape)}; for a weight of {(out, in_)} and "
                f"rank {rank}, pass {(experts, *matrix)}, or {matrix} if the experts share it."
            )
        if not factor.is_floating_point():
            raise TypeError(f"LoRA's {name} is {factor.dtype}; pass floating-point factors.")


def dtype_source(batch: Batch, weights: Weights) -> Tensor:
    """The tensor whose dtype is the layer's. Packed weights are decoded to that of the tokens."""
    return batch.x if isinstance(weights.fc1.weight, Packed) else weights.first


def compute_dtype(tensor: Tensor) -> torch.dtype:
    """The tensor's own, or autocast's. As elsewhere, autocast leaves float64 alone."""
    asked = _autocast_dtype(tensor)
    return tensor.dtype if asked is None or tensor.dtype == torch.float64 else asked


def _autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    # `device.type` formats a new string at each call.
    kind = "cuda" if tensor.is_cuda else "cpu" if tensor.is_cpu else tensor.device.type
    is_on = kind != "meta" and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_on else None
