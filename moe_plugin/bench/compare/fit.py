"""Refuses a layer that would not fit in memory, and says what to lower."""

import dataclasses
import os

import psutil
import torch

from moe_plugin.bench.model import Model
from moe_plugin.bench.worker import largest_of_ranks, world_size
from moe_plugin.errors import SettingError
from moe_plugin.installed import current_device

FEWEST_TOKENS = 64  # With fewer, chance would decide which of two right layers is more accurate.


def require_fit(model: Model) -> None:
    """Every rank must call this. A CPU has no error for it: the system would end some process."""
    free = _free_bytes()
    if (needed := needed_bytes(model)) <= free:
        return
    raise SettingError(
        f"The comparison needs about {needed / 2**30:.3g} GiB, and {free / 2**30:.3g} GiB is free; "
        f"{_remedy(model, free)}."
    )


def out_of_memory(model: Model) -> SettingError:
    return SettingError(
        f"The comparison ran out of memory; {_remedy(model, needed_bytes(model) * 0.6)}."
    )


def needed_bytes(model: Model) -> int:
    """An estimate on the high side, for one rank."""
    (shape, top_k), itemsize = model.share(world_size()), model.dtype.itemsize
    parameters = shape.forward_flops // (2 * shape.rows) * shape.num_experts
    # The weights, their copies and gradients in transformers, fp32 gradients, and the reference's.
    for_weights = parameters * (5 * itemsize + 8)
    for_one_expert = parameters // shape.num_experts * 32  # in float64
    for_rows = shape.rows * (shape.hidden_size + 2 * shape.ffn_hidden_size) * 8 * itemsize
    for_tokens = world_size() * shape.rows // top_k * shape.hidden_size * 24  # in the reference
    return for_weights + for_one_expert + for_rows + for_tokens


def _remedy(model: Model, free: float) -> str:
    experts, tokens = model.layer.num_experts, model.tokens
    while tokens >= FEWEST_TOKENS:
        for ep in range(model.ep, experts + 1, world_size()):
            smaller = dataclasses.replace(model, ep=ep).with_tokens(tokens)
            if experts % ep == 0 and needed_bytes(smaller) <= free:
                changes = [f"the experts on each rank with --ep {ep}"] * (ep != model.ep)
                changes += [f"the tokens with --tokens {tokens}"] * (tokens != model.tokens)
                return f"lower {', and '.join(changes)}"
        tokens //= 2
    return "even one expert would not fit, so free some memory or use a larger device"


def _free_bytes() -> float:
    if (device := current_device()).type == "cuda":
        free = torch.cuda.mem_get_info(device)[0]
    else:
        free = psutil.virtual_memory().available // int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return -largest_of_ranks(-float(free), device)
