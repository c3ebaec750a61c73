"""Routes that reinforcement learning replays from its rollouts."""

from collections.abc import Callable

from megatron.core.transformer.moe.token_dispatcher import MoEAlltoAllTokenDispatcher
from torch import Tensor

from moe_plugin.megatron.compat.registry import Scope, wrap


def _replays(dispatcher: MoEAlltoAllTokenDispatcher) -> bool:
    return dispatcher.config.moe_enable_routing_replay and not dispatcher.drop_and_pad


@wrap(Scope.ANY_JOB, MoEAlltoAllTokenDispatcher, "preprocess", when=_replays)
def _count_the_rows(original: Callable, self: MoEAlltoAllTokenDispatcher, routes: Tensor) -> Tensor:
    """A replayed token can name one expert twice, and then has fewer rows than the top-k."""
    tokens_per_expert = original(self, routes)
    self.num_out_tokens = routes.sum()
    self._maybe_update_cuda_sync_point("before_permutation_1")
    return tokens_per_expert
