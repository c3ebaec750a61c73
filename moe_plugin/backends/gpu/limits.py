"""What the `cuda` and `triton` backends both ask of a problem, and both do on the host."""

import os

import torch
from torch import Tensor

from moe_plugin.backends import UnavailableError
from moe_plugin.backends.gpu import capture
from moe_plugin.backends.interface import Destination, Problem
from moe_plugin.errors import SettingError, require_choice

MAX_ROWS = 2**30  # the reach of a ragged tensor map
MAX_RANK = 256
# Ours first. Jobs that overlap communication often set Transformer Engine's already.
_SM_MARGINS = ("MOE_PLUGIN_SM_MARGIN", "NVTE_EXT_MARGIN_SM")
_FUSED_GATHER = "MOE_PLUGIN_FUSED_GATHER"


def check_sizes(problem: Problem) -> None:
    for name in ("hidden_size", "ffn_hidden_size"):
        if (size := getattr(problem, name)) % 8:
            raise UnavailableError(f"needs {name} to be a multiple of 8, not {size}")
    if (rank := max(problem.ranks)) > MAX_RANK:
        raise UnavailableError(f"needs LoRA's rank to be at most {MAX_RANK}, not {rank}")
    elements = problem.activation.halves * problem.ffn_hidden_size * problem.hidden_size
    if elements >= 2**31:
        raise UnavailableError(f"needs one expert's weight under 2^31 elements, not {elements}")


def chip_of(device: torch.device) -> tuple[str, int]:
    """A GPU's architecture, and its number of SMs."""
    gpu = torch.cuda.get_device_properties(device)
    arch = gpu.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"
    return arch, gpu.multi_processor_count


def usable_sms(num_sms: int) -> int:
    """The SMs that persistent kernels take. The others stay free for communication."""
    name = next((name for name in _SM_MARGINS if os.environ.get(name)), None)
    margin = "0" if name is None else os.environ[name]
    if not margin.isdecimal() or int(margin) >= num_sms:
        raise SettingError(f"{name}={margin!r} is not valid; use 0 to {num_sms - 1}.")
    return num_sms - int(margin)


def forced_fused_gather() -> bool | None:
    """Whether the GEMMs must gather or must not, or None if the user has not said."""
    if not (switch := os.environ.get(_FUSED_GATHER)):
        return None
    require_choice(_FUSED_GATHER, switch, ("0", "1"))
    return switch == "1"


def device_counts(counts: Tensor, num_rows: int, device: torch.device) -> Tensor:
    """The counts as a planning kernel reads them."""
    if num_rows > MAX_ROWS:
        raise ValueError(f"x has {num_rows} rows; pass at most {MAX_ROWS} in one call.")
    if counts.device == device and counts.dtype == torch.int64:
        return counts.contiguous()
    if counts.device != device and capture.is_capturing(device):  # as under drop-and-pad
        return capture.constant(counts.tolist(), device)
    # Host counts are copied first: the caller may reuse a pinned buffer before the upload.
    counts = counts.to(torch.int64, copy=True).contiguous()
    return counts.to(device, non_blocking=True)


def wgrad_of_no_rows(*destinations: Destination | None) -> None:
    for destination in destinations:
        if destination is not None and not destination.accumulate:
            torch._foreach_zero_(list(destination.tensors))
