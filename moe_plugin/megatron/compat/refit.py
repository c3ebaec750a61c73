"""0.16 to 0.21: `swap_model_weights` tells experts apart only by numbers in their names."""

import functools
import re
from typing import Any

from moe_plugin.errors import SettingError

_STACKED = re.compile(r"\.experts\.linear_fc\d\.(weight|bias)$")


@functools.cache
def explain_stacked_refits() -> None:
    """Across EP sizes it would end in a bare size mismatch, half way through the copy."""
    from megatron.core.resharding import planner

    select = planner.select_src_metadata_balanced

    def select_if_alike(sources: list[Any], target: Any, *args: Any, **kwargs: Any) -> Any:
        if _STACKED.search(target.name) and sources[0].shape[0] != target.shape[0]:
            raise SettingError(
                f"swap_model_weights cannot copy {target.name} from {sources[0].shape[0]} stacked "
                f"experts a rank to {target.shape[0]}; build both models with "
                "layout='per_expert', or with one expert_model_parallel_size."
            )
        return select(sources, target, *args, **kwargs)

    planner.select_src_metadata_balanced = select_if_alike
