"""How GPU kernels find each expert's tensor, in either layout and wherever it lies."""

import functools
import math
import warnings
from typing import NamedTuple

import torch
from torch import Tensor

from moe_plugin.backends.gpu import capture
from moe_plugin.backends.interface import ExpertTensors, ProjectionDestinations
from moe_plugin.backends.rows import PlainRows

ALIGNMENT = 16  # bytes, for TMA and for vector loads
# What a tensor map can express.
_MAX_EXTENT = 2**31 - 1
_MAX_STRIDE = 2**40 - 1


def aligned(tensor: Tensor) -> Tensor:
    """The tensor, or a copy if it is a view that starts between two aligned addresses."""
    return tensor.clone() if tensor.data_ptr() % ALIGNMENT else tensor


def located(rows: PlainRows) -> tuple[Tensor, Tensor | None]:
    """The matrix that a GEMM reads, and through which map if any."""
    if isinstance(rows, Tensor):
        return aligned(rows), None
    return aligned(rows.tokens), rows.row_map.source


class Slots(NamedTuple):
    """Expert e's tensor starts `distances[e]` bytes after `base`: the stack, or the lowest."""

    base: Tensor
    distances: Tensor
    # The same as `coordinates[e] * step`, which is how a tensor map can say it.
    coordinates: Tensor
    step: int
    extent: int
    is_copy: bool = False  # of tensors that the kernels cannot reach


# The fields of `Slots` after its base, and whether a tensor map can express them.
_Tables = tuple[Tensor, Tensor, int, int, bool]
# E, then the bytes from each expert to the next or each one's distance, and the device.
_Placement = tuple[int, int | tuple[int, ...], torch.device]


def locate(tensors: ExpertTensors, matrices: bool) -> Slots | None:
    """Find every expert's tensor, or return None if the kernels cannot use them where they lie."""
    if isinstance(tensors, tuple):
        lowest, uneven = _from_lowest(*map(Tensor.data_ptr, tensors))
        base = tensors[lowest]
        tables = _tables((len(tensors), uneven, base.device))
        contiguous = all(map(Tensor.is_contiguous, tensors))
    else:
        base, spacing = tensors, tensors.stride()[0] * tensors.itemsize
        tables = _tables((base.shape[0], spacing, base.device))
        contiguous = tensors.is_contiguous() or tensors[0].is_contiguous()
    distances, coordinates, step, extent, mappable = tables
    reachable = not matrices or (mappable and base.data_ptr() % ALIGNMENT == 0)
    return Slots(base, distances, coordinates, step, extent) if contiguous and reachable else None


def weight_slots(weight: ExpertTensors) -> Slots:
    return locate(weight, matrices=True) or _of_copy(weight, matrices=True)


def bias_slots(bias: ExpertTensors | None) -> Slots | None:
    return None if bias is None else locate(bias, matrices=False) or _of_copy(bias, matrices=False)


class Writable:
    """Gives a wgrad the slots of its destinations, or of copies that it writes back on exit."""

    def __init__(self, into: ProjectionDestinations) -> None:
        self._into = into
        self._weight = into.weight and weight_slots(into.weight.tensors)
        self._bias = into.bias and bias_slots(into.bias.tensors)

    def __enter__(self) -> tuple[Slots | None, Slots | None]:
        return self._weight, self._bias

    def __exit__(self, error: object, *_: object) -> None:
        for destination, slots in (self._into.weight, self._weight), (self._into.bias, self._bias):
            if destination and slots and slots.is_copy and error is None:
                torch._foreach_copy_(list(destination.tensors), list(slots.base))


# Keyed by distances, not addresses: a stacked tensor needs no upload wherever it is allocated,
# and storage that moves gets the right table with nothing to invalidate.
_known: dict[_Placement, _Tables] = {}
_MOST_KNOWN = 4096  # FSDP can place the experts anew at every step
_held_by_graphs: dict[int, _Tables] = {}  # a replay may read these after they have left `_known`


@functools.lru_cache(_MOST_KNOWN)
def _from_lowest(*addresses: int) -> tuple[int, tuple[int, ...]]:
    """Which is the lowest, and each one's distance from it."""
    lowest = min(addresses)
    return addresses.index(lowest), tuple(address - lowest for address in addresses)


def _tables(placement: _Placement) -> _Tables:
    tables, device = _known.get(placement), placement[2]
    if capture.is_capturing(device):
        if tables is None:
            # Each replay writes these before it reads them. Like any other temporary they belong
            # to the graph's memory pool, so they must not be kept.
            return _new_tables(*placement)
        _held_by_graphs[id(tables)] = tables
    elif tables is None:
        if len(_known) == _MOST_KNOWN:
            del _known[next(iter(_known))]
        make = functools.partial(_new_tables, *placement)
        tables = _known[placement] = capture.outside_graph_pools(make, device)
    return tables


def _new_tables(experts: int, spacing: int | tuple[int, ...], device: torch.device) -> _Tables:
    distances = [e * spacing for e in range(experts)] if isinstance(spacing, int) else spacing
    step = math.gcd(*distances) or ALIGNMENT
    coordinates = [distance // step for distance in distances]
    extent = max(coordinates) + 1
    mappable = step % ALIGNMENT == 0 and step <= _MAX_STRIDE and extent <= _MAX_EXTENT
    on_device = capture.constant(distances, device), capture.constant(coordinates, device)
    return *on_device, step, extent, mappable


def _of_copy(tensors: ExpertTensors, matrices: bool) -> Slots:
    warnings.warn(
        "Expert parameters or their main_grad are not contiguous and 16-byte aligned, so they "
        "are copied at every call. Results are right, but slower.",
        stacklevel=1,
    )
    slots = locate(torch.stack(tuple(tensors)).contiguous(), matrices)
    assert slots is not None, "a fresh stacked tensor is contiguous and aligned"
    return slots._replace(is_copy=True)
