"""Binds each kernel to a problem's sizes and tiles, so that a launch has only tensors to pass."""

import functools
from dataclasses import replace
from typing import Any

from moe_plugin.backends.fp8 import BLOCK, blocks_in
from moe_plugin.backends.interface import Problem
from moe_plugin.backends.low_rank import padded_rank
from moe_plugin.backends.triton import descriptors
from moe_plugin.backends.triton.kernel import Gemm, Kernel
from moe_plugin.backends.triton.kernels import fp8_gemms, fp8_quantisers, moves, row_gemms, sort
from moe_plugin.backends.triton.kernels.probs_grad import probs_grad_kernel
from moe_plugin.backends.triton.kernels.schedule import plan_kernel
from moe_plugin.backends.triton.kernels.wgrad import wgrad_kernel
from moe_plugin.backends.triton.tiles import Tile, Tiles

RANK_MULTIPLE = 16  # the narrowest operand of `tl.dot`
# `debug` keeps a kernel's assertions, and by default would add one to every integer sum.
_ASSERTING = {"debug": True, "sanitize_overflow": False}


class Bindings:
    """The kernels that FP8 and the other precisions share."""

    def __init__(self, problem: Problem, tiles: Tiles, partials: int) -> None:
        """The fc2 dgrad leaves that many `partials` of each row's dp."""
        self.problem, self.tiles, self.partials = problem, tiles, partials
        self.hidden, self.width = problem.hidden_size, problem.ffn_hidden_size
        self.halves = problem.activation.halves
        self._sizes: dict[str, Any] = {"H": self.hidden, "F": self.width, "ACT": problem.activation}
        self._rows = functools.partial(descriptors.of_rows, problem.dtype)

        shared = {"E": problem.num_experts, "TILE_M": tiles.linear.m}
        padded = 1 << (problem.num_experts - 1).bit_length()
        self.plan = Kernel("plan", plan_kernel, PADDED_E=padded, **shared, **_ASSERTING)
        self.probs_grad = Kernel(
            "probs_grad", probs_grad_kernel, H=self.hidden, PARTIALS=partials, num_warps=8, **shared
        )

    @staticmethod
    @functools.cache
    def move(name: str, top_k: int, hidden: int) -> Kernel:
        function = {"gather": moves.gather_kernel, "combine": moves.combine_kernel}[name]
        return Kernel(name, function, K=top_k, H=hidden, COLUMNS=1024, num_warps=4)

    @staticmethod
    @functools.cache
    def sort(name: str, experts: int, top_k: int) -> Kernel:
        """`count_slots`, `place_slots` or `unsort`."""
        function = getattr(sort, f"{name}_kernel")
        return Kernel(name, function, E=experts, K=top_k, num_warps=8, **_ASSERTING)

    def _gate_and_up(self, tile: Tile) -> dict[str, type[descriptors.Descriptor]]:
        """As two matrices, so that a tile is clipped at the edge of each."""
        half = self._rows(self.width, tile.epilogue, self.halves)
        return {"h_gate": half, "h_up": half}


class PlainBindings(Bindings):
    def __init__(self, problem: Problem, tiles: Tiles) -> None:
        tile = tiles.fc2_dgrad.narrowed(problem.ffn_hidden_size)
        linear = tiles.linear.narrowed(problem.hidden_size)
        super().__init__(problem, tiles, -(-problem.ffn_hidden_size // tile.n) * tile.slices)
        self._fc1_rank, self._fc2_rank = (padded_rank(r, RANK_MULTIPLE) for r in problem.ranks)
        fc1_shape, fc2_shape = problem.weight_shapes()
        self.fc1_forward = self._fc1_forward()
        self.fc2_forward = self._linear("fc2_forward", linear, *fc2_shape, self._fc2_rank)
        self.fc2_dgrad = self._fc2_dgrad(tile)
        self.fc1_dgrad = self._linear("fc1_dgrad", linear, *fc1_shape[::-1], self._fc1_rank)
        self.wgrad = functools.cache(self._wgrad)
        self.narrow = functools.cache(self._narrow)

    def _fc1_forward(self) -> Gemm:
        tile, halves = self.tiles.fc1_forward.narrowed(self.halves * self.width), self.halves
        x, a = self._rows(self.hidden, (tile.m, tile.k)), self._rows(self.width, tile.epilogue)
        return Gemm(
            "fc1_forward",
            row_gemms.fc1_forward_kernel,
            tile,
            rows={"x": x, "a": a, **self._gate_and_up(tile), **self._term(self._fc1_rank, tile)},
            # A block takes half of its rows from gate and half from up.
            expert_block=(2, tile.n // 2, tile.k) if halves == 2 else (tile.n, tile.k),
            halves=halves,
            RANK=self._fc1_rank,
            **self._sizes,
        )

    def _linear(self, name: str, tile: Tile, outputs: int, inputs: int, rank: int) -> Gemm:
        forward = name != "fc1_dgrad"
        left, out = self._rows(inputs, (tile.m, tile.k)), self._rows(outputs, tile.epilogue)
        return Gemm(
            name,
            row_gemms.linear_kernel,
            tile,
            rows={"rows": left, "out": out, **self._term(rank, tile)},
            expert_block=(tile.n, tile.k) if forward else (tile.k, tile.n),
            E=self.problem.num_experts,
            N=outputs,
            K=inputs,
            RANK=rank,
            FORWARD=forward,
        )

    def _narrow(self, rank: int, inputs: int) -> Gemm:
        tile = self.tiles.linear.narrowed(rank, least=RANK_MULTIPLE)
        return self._linear("narrow", tile, rank, inputs, rank=0)

    def _term(self, rank: int, tile: Tile) -> dict[str, type[descriptors.Descriptor]]:
        return {"term_rows": self._rows(rank, (tile.m, tile.k))} if rank else {}

    def _fc2_dgrad(self, tile: Tile) -> Gemm:
        dy = self._rows(self.hidden, (tile.m, tile.k))
        return Gemm(
            "fc2_dgrad",
            row_gemms.fc2_dgrad_kernel,
            tile,
            rows={"dy": dy, **self._term(self._fc2_rank, tile)},
            expert_block=(tile.k, tile.n),
            RANK=self._fc2_rank,
            **self._sizes,
        )

    def _wgrad(self, name: str, out: int, in_: int, add_to_weight: bool, add_to_bias: bool) -> Gemm:
        tile = self.tiles.wgrad.narrowed(in_)
        if name == "narrow_wgrad" and out <= 64:  # the fewest rows that Hopper's instruction takes
            tile = replace(tile, m=min(tile.m, 64), warps=min(tile.warps, 4))
        left, right = self._rows(out, (tile.k, tile.m)), self._rows(in_, (tile.k, tile.n))
        return Gemm(
            name,
            wgrad_kernel,
            tile,
            rows={"grad_output": left, "inputs": right},
            expert_block=tile.epilogue,
            E=self.problem.num_experts,
            OUT=out,
            IN=in_,
            ADD_TO_WEIGHT=add_to_weight,
            ADD_TO_BIAS=add_to_bias,
        )


class Fp8Bindings(Bindings):
    def __init__(self, problem: Problem, tiles: Tiles) -> None:
        super().__init__(problem, tiles, blocks_in(problem.ffn_hidden_size))
        h = self._gate_and_up(tiles.fc1_forward)
        self.fc1_forward = Gemm(
            "fc1_forward", fp8_gemms.fc1_forward_kernel, tiles.fc1_forward, rows=h, **self._sizes
        )
        self.fc2_forward = self._linear("fc2_forward", halves=1)
        self.fc2_dgrad = Gemm(
            "fc2_dgrad", fp8_gemms.fc2_dgrad_kernel, tiles.fc2_dgrad, rows={}, **self._sizes
        )
        self.fc1_dgrad = self._linear("fc1_dgrad", self.halves)
        self.wgrad = functools.cache(self._wgrad)

    @staticmethod
    @functools.cache
    def quantise_rows(name: str, width: int) -> Kernel:
        return Kernel(name, fp8_quantisers.quantise_rows_kernel, WIDTH=width, num_warps=8)

    @staticmethod
    @functools.cache
    def quantise_weights(halves: int, out: int, in_: int, transpose: bool) -> Kernel:
        return Kernel(
            "quantise_weights_t" if transpose else "quantise_weights",
            fp8_quantisers.quantise_weights_kernel,
            HALVES=halves,
            OUT=out,
            IN=in_,
            TRANSPOSE=transpose,
            num_warps=8,
        )

    def _linear(self, name: str, halves: int) -> Gemm:
        return Gemm(
            name,
            fp8_gemms.linear_kernel,
            self.tiles.linear,
            rows={"out": self._rows(self.hidden, (BLOCK, BLOCK))},
            E=self.problem.num_experts,
            N=self.hidden,
            STEPS=halves * blocks_in(self.width),
        )

    def _wgrad(
        self, name: str, halves: int, out: int, blocks: int, add_to_weight: bool, add_to_bias: bool
    ) -> Gemm:
        """Each half of the gradient has `out` rows, and that many `blocks` of columns."""
        tile = self.tiles.wgrad
        return Gemm(
            name,
            fp8_gemms.wgrad_kernel,
            tile,
            rows={},
            expert_block=(1, BLOCK, tile.n // tile.slices),  # within one half
            halves=halves,
            E=self.problem.num_experts,
            HALVES=halves,
            OUT=out,
            BLOCKS_IN=blocks,
            ADD_TO_WEIGHT=add_to_weight,
            ADD_TO_BIAS=add_to_bias,
        )
