"""Ends the FP8 weight cache when the gradients are read, because an update is then near."""

from collections.abc import Collection, Sequence

from torch import Tensor

from moe_plugin.backends.interface import Weights
from moe_plugin.backends.weight_cache import WeightCache
from moe_plugin.functional.gradients import Backward, Delivered, Demand, GradientPolicy, Nodes
from moe_plugin.layer.guard import GradientGuard
from moe_plugin.layer.main_grad import MainGradPolicy


class WatchingPolicy:
    """Follows `policy`, and then guards the gradients for the cache's sake."""

    def __init__(self, policy: GradientPolicy, owner: MainGradPolicy, cache: WeightCache) -> None:
        self._policy, self._owner, self._cache = policy, owner, cache

    def graph_inputs(self, weights: Weights) -> Sequence[Tensor]:
        return self._policy.graph_inputs(weights)

    def backward(self, run: Backward, weights: Weights, nodes: Nodes) -> Delivered:
        dgrads, gradients = self._policy.backward(run, weights, nodes)
        if self._cache.promise is not None:
            returned = [index for index, each in enumerate(gradients) if each is not None]
            if Demand.at([nodes[index] for index in returned]).is_returned:
                self._cache.end()  # The caller has the gradients, so nothing can guard them.
            else:
                watch(weights, self._owner, self._cache, {*returned})
        return dgrads, gradients


def watch(
    weights: Weights, owner: MainGradPolicy, cache: WeightCache, arriving: Collection[int] = ()
) -> None:
    """Guard the gradients that exist, and those at the indices that autograd is bringing."""
    for index, parameter in enumerate(owner.graph_inputs(weights)):
        if owner.lends_buffers or not parameter.is_leaf:
            continue
        attribute = owner.attribute_for(parameter)
        if type(getattr(parameter, attribute)) in (Tensor, GradientGuard) or index in arriving:
            guard = GradientGuard.on(parameter, attribute)
            if cache not in guard.caches:
                guard.caches += (cache,)


def unwatch(parameters: Sequence[Tensor], cache: WeightCache) -> None:
    cache.end()
    for parameter in parameters:
        for gradient in (parameter.grad, getattr(parameter, "main_grad", None)):
            if isinstance(gradient, GradientGuard):
                gradient.leave_if_idle()
