"""The shapes that are benchmarked and compiled: one rank's share of well-known models."""

import re
from dataclasses import dataclass

import torch

from moe_plugin.backends.activation import Activation, Softcaps
from moe_plugin.backends.interface import Problem
from moe_plugin.errors import SettingError


@dataclass(frozen=True)
class Shape:
    hidden_size: int
    ffn_hidden_size: int
    num_experts: int
    rows: int
    activation: str = "swiglu"
    clamp: float | None = None
    linear_offset: float = 0.0
    bias: bool = False
    softcaps: Softcaps | None = None

    def problem(self, dtype: torch.dtype, device: torch.device) -> Problem:
        activation = Activation.named(
            self.activation, self.clamp, self.linear_offset, self.softcaps
        )
        sizes = (self.num_experts, self.hidden_size, self.ffn_hidden_size)
        return Problem(*sizes, activation, dtype, device)

    @property
    def forward_flops(self) -> int:
        """Of the GEMMs alone. Backward has twice as many."""
        matrices = Activation.named(self.activation).halves + 1
        return 2 * self.rows * matrices * self.hidden_size * self.ffn_hidden_size

    def counts(self, skewed: bool) -> torch.Tensor:
        """Equal counts, or Zipf's law with the last eighth of the experts empty, shuffled."""
        shares = torch.ones(self.num_experts, dtype=torch.float64)
        if skewed:
            shares /= torch.arange(1, self.num_experts + 1)
            shares[max(self.num_experts * 7 // 8, 1) :] = 0
        counts = (shares * self.rows / shares.sum()).long()
        counts[0] += self.rows - counts.sum()
        return counts[torch.randperm(self.num_experts, generator=torch.Generator().manual_seed(0))]


SHAPES = {
    "qwen3-30b": Shape(2048, 768, 128, 262_144),
    "qwen3-30b-8k": Shape(2048, 768, 128, 65_536),  # 8,192 tokens, as LigerCute's figures have
    "qwen3-30b-ep16": Shape(2048, 768, 8, 32_768),
    "qwen3-235b": Shape(4096, 1536, 16, 32_768),
    "deepseek-v3": Shape(7168, 2048, 8, 32_768),
    "gpt-oss": Shape(2880, 2880, 32, 65_536, "quick_geglu", 7.0, 1.0, bias=True),
    "mixtral": Shape(4096, 14336, 8, 16_384),
    "fine-grained": Shape(4096, 1024, 128, 262_144),
    "small-batch": Shape(2048, 768, 128, 8_192),
    # Small enough for a CPU, and for Triton's interpreter.
    "tiny": Shape(64, 32, 4, 256, "quick_geglu", 7.0, 1.0, bias=True),
}

# With few rows for each expert, quantising the weights costs more than FP8 saves.
BREAK_EVEN_SHAPES = [f"2048x768x16x{16 * rows}" for rows in (256, 512, 1024, 2048, 4096, 8192)]


def shape_named(name: str) -> Shape:
    """One of `SHAPES`, or a SwiGLU layer whose sizes are spelled HxFxExR."""
    if name in SHAPES:
        return SHAPES[name]
    if sizes := re.fullmatch("x".join([r"([1-9]\d*)"] * 4), name.lower()):
        hidden, width, experts, rows = map(int, sizes.groups())
        return Shape(hidden, width, experts, rows)
    raise SettingError(
        f"--shape {name} is not known; use one of {', '.join(SHAPES)}, or the hidden size, expert "
        "width, experts and rows as in 256x128x64x8192."
    )
