"""`GroupedMLP`, the expert layer as a PyTorch module."""

import pickle
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from moe_plugin.backends import Needs, takes_factors
from moe_plugin.backends.activation import Activation, Softcaps
from moe_plugin.backends.engine import Engine
from moe_plugin.backends.interface import Projection, Weights
from moe_plugin.backends.step import Batch, Routing
from moe_plugin.backends.weight_cache import WeightCache
from moe_plugin.errors import SettingError, require_choice, require_positive_int
from moe_plugin.functional import experts
from moe_plugin.functional.choice import EngineChoice, EngineMemo
from moe_plugin.functional.gradients import GradientPolicy
from moe_plugin.functional.inputs import counts_as_tensor
from moe_plugin.functional.tracing import are_temporary, prefers_op, through_op
from moe_plugin.layer.cache_watch import WatchingPolicy, unwatch, watch
from moe_plugin.layer.delay import DelayingPolicy
from moe_plugin.layer.grouped_linear import LAYOUTS, GroupedLinear, unwrapped
from moe_plugin.layer.guard import incomplete_gradient
from moe_plugin.layer.main_grad import MAIN_GRAD, MainGradPolicy
from moe_plugin.layer.options import Options
from moe_plugin.layer.wgrad_queue import WgradQueue, visit

_DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
# Raise it, and migrate in `__setstate__`, whenever the attributes of the layer's modules change.
PICKLE_FORMAT = 2


class GroupedMLP(nn.Module):
    """All the expert MLPs of one MoE layer, computed together by fused grouped GEMMs.

    Call `routed` with unsorted tokens and the router's choices, or call the layer itself with rows
    that are sorted by expert. A row is one token assigned to one expert. For a row x of expert e
    with router probability p, the layer computes:

        y = (act(x · W1[e]ᵀ + b1[e]) * p) · W2[e]ᵀ + p * b2[e]

    If a parameter has a `main_grad` attribute, its gradient is added there instead of to `.grad`.

    Args:
        num_experts: The number of experts on this rank.
        hidden_size: The width of the input and the output.
        ffn_hidden_size: The inner width of each expert.
        activation: "swiglu", "post_clamp_swiglu", "geglu", "tanh_geglu", "quick_geglu" or
            "situ_glu", which split fc1's output into a gate half and an up half; or the ungated
            "gelu", "tanh_gelu" or "squared_relu".
        clamp: Limits gate from above and up on both sides. "post_clamp_swiglu" clamps the gate
            after SiLU instead of before.
        linear_offset: A constant that is added to up, after the clamp.
        bias: Whether both projections have a bias.
        delay_wgrad: Whether backward leaves the parameters' gradients to `backward_dw()`.
        fp8: An FP8 recipe for the GEMMs: "blockwise", or "blockwise_hybrid" for E5M2 gradients.
            The "te" backend also has "tensorwise", "tensorwise_hybrid", "mxfp8", "mxfp8_hybrid"
            and "nvfp4".
        backend: The kernels to run: "cuda", "triton", "te" or "torch". "auto" chooses for the
            layer's device and dtype.
        layout: "stacked" gives each projection one `weight` and one `bias` for all experts.
            "per_expert" gives it `weight0`, `bias0`, `weight1` and so on.
        dtype: The parameters' dtype.
        device: The parameters' device.
        glu_interleave_size: Stores fc1's gate and up rows in alternating blocks of this size,
            instead of all gate rows first. Transformer Engine's fused MLP needs 32. It slows the
            other backends.
        softcaps: The soft caps of "situ_glu" for gate and up. The default is Kimi K3's (4, 25).
            If the second is None, up is not capped.
    """

    _interleave: int | None = None

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        ffn_hidden_size: int,
        activation: str = "swiglu",
        clamp: float | None = None,
        linear_offset: float = 0.0,
        bias: bool = False,
        delay_wgrad: bool = False,
        fp8: str | None = None,
        backend: str = "auto",
        layout: str = "stacked",
        dtype: torch.dtype | None = None,
        device: torch.device | str | int | None = None,
        glu_interleave_size: int | None = None,
        softcaps: Softcaps | None = None,
    ) -> None:
        super().__init__()
        require_positive_int("num_experts", num_experts)
        require_positive_int("hidden_size", hidden_size)
        require_positive_int("ffn_hidden_size", ffn_hidden_size)
        require_choice("bias", bias, (True, False))
        require_choice("dtype", dtype, (*_DTYPES, None))
        require_choice("layout", layout, LAYOUTS)
        Options(backend, layout, delay_wgrad, fp8)
        self.num_experts = num_experts
        self.hidden_size = hidden_size
        self.ffn_hidden_size = ffn_hidden_size
        self._activation = Activation.named(activation, clamp, linear_offset, softcaps)
        if glu_interleave_size is not None:
            _check_interleave(glu_interleave_size, self._activation, ffn_hidden_size)
            self._interleave = glu_interleave_size
        self._requested_backend = backend
        self._fp8 = fp8
        self._needs = self._needs_for(bool(bias), bool(delay_wgrad))
        self._queue = WgradQueue() if delay_wgrad else None
        self._weight_cache = WeightCache()
        self._engine = EngineMemo()
        self._graphs: Engine | None = None  # which `make_graphed` puts in every other's place
        self._description = (
            f"activation={activation!r}, clamp={clamp}, linear_offset={linear_offset}, "
            f"delay_wgrad={delay_wgrad}, backend={backend!r}, layout={layout!r}"
        )
        if softcaps:
            self._description += f", softcaps={softcaps}"
        if glu_interleave_size:
            self._description += f", glu_interleave_size={glu_interleave_size}"

        fc1_size = self._activation.halves * ffn_hidden_size
        shared = (bias, layout, dtype, device)
        self.linear_fc1 = self._make_linear(num_experts, hidden_size, fc1_size, *shared)
        self.linear_fc2 = self._make_linear(num_experts, ffn_hidden_size, hidden_size, *shared)
        self._check_backend()
        self.reset_parameters()

    def reset_parameters(self) -> None:
        self.linear_fc1.reset_parameters()
        self.linear_fc2.reset_parameters()

    def forward(
        self,
        x: Tensor,
        tokens_per_expert: Tensor | Sequence[int] | None,
        probs: Tensor,
        routing: Routing | None = None,
    ) -> Tensor:
        """Run each expert on its rows, and return a tensor of the same shape as `x`.

        Args:
            x: `[rows, hidden_size]`, sorted by expert. Rows beyond the sum of the counts are
                padding. They may hold anything, and their outputs and gradients are zero.
            tokens_per_expert: Each expert's number of rows, as a list or a tensor on any device.
            probs: `[rows]`, each row's router probability.
            routing: For internal use. To pass unsorted tokens, call `routed`.
        """
        batch = Batch(x, probs, routing or counts_as_tensor(tokens_per_expert))
        if not prefers_op(weights := self._weights()):
            return self._eagerly(batch, weights)
        if self._fp8:
            self._weight_cache.end()  # Nothing watches the gradients that the op returns.
        obstacle = self._owners_policy(weights).obstacle_to_tracing(weights)
        if self._queue is not None:
            obstacle = "with delay_wgrad, its gradients arrive after backward"
        if self._graphs is not None:
            obstacle = "it replays CUDA graphs"
        return through_op(self._choice(weights.ranks), batch, weights, obstacle, self._eagerly)

    def routed(self, tokens: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
        """Run each token on its experts, and return the weighted sums, `[tokens, hidden_size]`.

        Args:
            tokens: `[tokens, hidden_size]`, in any order.
            indices: `[tokens, top_k]`, the experts that each token chose. -1 drops a choice.
            weights: `[tokens, top_k]`, the router probabilities. A dropped choice's is ignored.
        """
        return self(tokens, None, weights, Routing(indices))  # as a call, for the module's hooks

    def need_backward_dw(self) -> bool:
        """Whether each backward pass must be followed by a call of `backward_dw()`."""
        if self._queue is None:
            return False
        # Not the parameters of LoRA's wrappers, whose gradients never wait.
        return bool(self._queue) or any(
            parameter.requires_grad and not parameter.is_meta
            for linear in (self.linear_fc1, self.linear_fc2)
            for parameter in unwrapped(linear).parameters()
        )

    def backward_dw(self) -> None:
        """Compute the parameters' gradients for the oldest backward pass that still lacks them.

        This does nothing unless the layer has `delay_wgrad`.
        """
        if (queue := self._queue) is None:
            return
        announcements = queue.run_oldest()
        if announcements is None and self.need_backward_dw():
            queue.take_idle_call()
        # Megatron reduces a gradient as soon as it is announced, so none may still wait.
        if announcements and not queue:
            visit(announcements)

    def discard_wgrads(self) -> None:
        """Drop the weight gradients that are waiting for `backward_dw()`, to skip a batch."""
        if self._queue is not None:
            self._queue.discard()

    def cache_fp8_weights(self) -> None:
        """Quantise the weights once, and reuse them for all of this step's micro-batches.

        Call this before each step's first micro-batch. The cache ends when the gradients are read,
        as by an optimizer. If you write to the weights through `.data` or a shared buffer before
        then, call this again.
        """
        if self._fp8:
            weights = self._held_weights()
            self._weight_cache.start()
            watch(weights, self._owners_policy(weights), self._weight_cache)

    def train(self, mode: bool = True) -> Self:
        self._end_caching()
        return super().train(mode)

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.discard_wgrads()
        super().zero_grad(set_to_none)

    @property
    def backend_name(self) -> str:
        """The backend that the next call will use. With "auto", `.to()` can change it."""
        return self._choice().engine_for(unwrapped(self.linear_fc1).first_weight()).name

    def extra_repr(self) -> str:
        return f"{self._description}, fp8={self._fp8!r}"

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__() | {"_pickle_format": PICKLE_FORMAT, "_engine": None}
        del state["_weight_cache"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (found := state.pop("_pickle_format", 1)) > PICKLE_FORMAT:
            raise pickle.UnpicklingError(
                f"This GroupedMLP has the newer format {found}; upgrade moe_plugin."
            )
        if found == 1:
            state["_graphs"] = state.pop("_replace_passes")
            for linear in ("linear_fc1", "linear_fc2"):
                vars(state["_modules"][linear]).pop("_weight_shape", None)
        super().__setstate__(state | {"_weight_cache": WeightCache(), "_engine": EngineMemo()})

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._end_caching()
        super()._load_from_state_dict(*args, **kwargs)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        if self._queue:
            self._queue.run_all()
        self._end_caching()
        if (engine := self._engine.last) is not None:
            engine.release(unwrapped(self.linear_fc1).first_weight())
        return super()._apply(*args, **kwargs)

    def _eagerly(self, batch: Batch, weights: Weights) -> Tensor:
        engine = self._engine.for_call(self._choice(weights.ranks), weights.first)
        owner, queue, cache = self._owners_policy(weights), self._queue, None
        policy: GradientPolicy = owner if queue is None else DelayingPolicy(owner, queue)
        if self._fp8 and not are_temporary(weights):
            cache = self._weight_cache
            policy = WatchingPolicy(policy, owner, cache)
        return experts(self._graphs or engine, batch, weights, policy, cache)

    def _choice(self, ranks: tuple[int, int] = (0, 0)) -> EngineChoice:
        return EngineChoice(
            self._requested_backend,
            (self.num_experts, self.hidden_size, self.ffn_hidden_size),
            self._activation,
            self._needs,
            self._fp8,
            self._interleave,
            ranks,
        )

    def _projection(self, linear: nn.Module) -> Projection:
        """Unless it is asked for LoRA's factors, peft's wrapper merges them into the weight."""
        is_plain = isinstance(linear, GroupedLinear)
        if is_plain or not takes_factors(self._requested_backend, self._fp8):
            return linear(None)
        from moe_plugin.layer.peft_lora import projection_with_factors  # It imports the compiler.

        return projection_with_factors(linear)

    def _held_weights(self) -> Weights:
        """As `_weights`, without running the projections' hooks."""
        fc1, fc2 = unwrapped(self.linear_fc1), unwrapped(self.linear_fc2)
        return Weights(fc1.projection(), fc2.projection())

    def _end_caching(self) -> None:
        if self._fp8:
            unwatch([*self.parameters()], self._weight_cache)

    def _end_step(self, event: str) -> None:
        """For a wrapper that is about to take the gradients from the buffers behind them."""
        if self._queue:
            raise incomplete_gradient(event, len(self._queue))
        self._end_caching()

    # What a subclass for some framework may change.

    def _needs_for(self, bias: bool, delay_wgrad: bool) -> Needs:
        return Needs(bias, delay_wgrad)

    def _make_linear(self, *arguments: Any) -> GroupedLinear:
        return GroupedLinear(*arguments)

    def _weights(self) -> Weights:
        linears: Any = self._modules  # `getattr` is slow on a module.
        fc1, fc2 = linears["linear_fc1"], linears["linear_fc2"]
        return Weights(self._projection(fc1), self._projection(fc2))

    def _owners_policy(self, weights: Weights) -> MainGradPolicy:
        return MAIN_GRAD

    def _check_backend(self) -> None:
        """Fail at construction, unless the layer may yet be moved to a GPU."""
        weight = unwrapped(self.linear_fc1).first_weight()
        may_fail = self._requested_backend != "auto"
        if (may_fail or self._fp8) and (weight.is_cuda or not torch.cuda.is_available()):
            self._choice().engine_for(weight)


def _check_interleave(size: int, activation: Activation, ffn_hidden_size: int) -> None:
    require_positive_int("glu_interleave_size", size)
    if not activation.gated or ffn_hidden_size % size:
        raise SettingError(
            f"glu_interleave_size={size} needs a gated activation and a width that is a multiple "
            f"of it, not {activation.name!r} and {ffn_hidden_size}; change them, or unset it."
        )
