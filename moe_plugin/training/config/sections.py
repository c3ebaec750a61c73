"""The sections of a training YAML that are the plugin's own."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from moe_plugin.backends import BACKEND_CHOICES
from moe_plugin.backends.fp8 import RECIPES
from moe_plugin.errors import SettingError

# As `data.blend`, this word stands for the demo's data: Python's manual, one byte to a token.
SAMPLE_TEXT = "sample-text"


@dataclass(frozen=True)
class ExpertsSection:
    backend: Literal[(*BACKEND_CHOICES, "megatron")] = "auto"  # type: ignore[valid-type]
    delay_wgrad: bool = False
    fp8: Literal[RECIPES] | None = None  # type: ignore[valid-type]
    layout: Literal["stacked", "per_expert"] = "stacked"
    fused_routing: bool = True
    verify: NonNegativeInt = 0


@dataclass(frozen=True)
class DataSection:
    sequence_length: PositiveInt = 1024
    # Prefixes of .bin/.idx files, each perhaps after its weight; or SAMPLE_TEXT.
    blend: str | list[str] | None = None
    # The share of each file's documents to hold out of `blend`, such as 0.01, or a blend apart.
    validation: float | str | list[str] | None = None
    mask_documents: bool = False

    @property
    def uses_sample_text(self) -> bool:
        """A saved run may have no blend. It trained on the sample text."""
        return self.blend in (SAMPLE_TEXT, None)


@dataclass(frozen=True)
class TrainingSection:
    steps: NonNegativeInt
    output_dir: Annotated[str, Field(min_length=1)]
    micro_batch_size: PositiveInt = 1
    global_batch_size: PositiveInt | None = None
    seed: Annotated[int, Field(ge=0, lt=2**31)] = 1234
    save_interval: PositiveInt | None = None
    keep_checkpoints: PositiveInt | None = None  # None keeps them all
    eval_interval: PositiveInt | None = None  # needs `data.validation`
    eval_batches: PositiveInt = 10  # global batches, the same ones each time
    init_from: Annotated[str, Field(min_length=1)] | None = None
    load: str | None = None
    load_optimizer: bool = True
    lr_warmup_steps: NonNegativeInt = 0
    lr_decay_steps: PositiveInt | None = None
    lr_decay_style: Literal["constant", "linear", "cosine", "inverse-square-root", "WSD"] = "cosine"
    lr_wsd_decay_steps: PositiveInt | None = None
    lr_wsd_decay_style: Literal["linear", "cosine", "exponential", "minus_sqrt"] = "linear"
    profile_steps: Annotated[list[PositiveInt], Field(min_length=2, max_length=2)] | None = None
    profile_ranks: list[NonNegativeInt] = field(default_factory=lambda: [0])

    @property
    def decay_steps(self) -> int:
        return self.lr_decay_steps or max(self.steps, self.lr_warmup_steps + 1)

    def __post_init__(self) -> None:
        if self.lr_decay_steps and self.lr_decay_steps <= self.lr_warmup_steps:
            raise SettingError(
                f"training.lr_decay_steps={self.lr_decay_steps} includes "
                f"training.lr_warmup_steps={self.lr_warmup_steps}; raise it."
            )
        final, room = self.lr_wsd_decay_steps, self.decay_steps - self.lr_warmup_steps
        if (self.lr_decay_style == "WSD") != bool(final):
            raise SettingError(
                f"training.lr_decay_style={self.lr_decay_style} does not suit "
                f"training.lr_wsd_decay_steps={final}; set WSD and its steps, or neither."
            )
        if final and final > room and self.steps:
            raise SettingError(
                f"training.lr_wsd_decay_steps={final} is more than the {room} steps that follow "
                "the warm-up; lower it."
            )
        if self.profile_steps and self.profile_steps != sorted(self.profile_steps):
            raise SettingError(
                f"training.profile_steps={self.profile_steps} is not valid; write [first, last]."
            )
