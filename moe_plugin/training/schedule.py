"""The learning-rate schedule and the batch size, and how they carry over from a checkpoint.

By default the decay ends at `training.steps` and the batch is as large as the layout makes it. A
run that goes on for longer, or on other GPUs, must not have its schedule changed by those defaults.
"""

import bisect
import logging
import math
from dataclasses import dataclass, replace
from types import SimpleNamespace

from megatron.core.optimizer import MegatronOptimizer, OptimizerConfig
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

from moe_plugin.errors import SettingError
from moe_plugin.training.checkpoint import Header
from moe_plugin.training.config.sections import TrainingSection

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Schedule:
    """Checkpoints hold these fields by name."""

    lr: float
    min_lr: float
    warmup_steps: int
    decay_steps: int
    decay_style: str
    wsd_decay_steps: int | None
    wsd_decay_style: str

    @classmethod
    def of(cls, training: TrainingSection, optimizer: OptimizerConfig) -> "Schedule":
        return cls(
            optimizer.lr,
            optimizer.min_lr,
            training.lr_warmup_steps,
            training.decay_steps,
            training.lr_decay_style,
            training.lr_wsd_decay_steps,
            training.lr_wsd_decay_style,
        )

    def scheduler(
        self, optimizer: MegatronOptimizer | SimpleNamespace, weight_decay: float, step: int
    ) -> OptimizerParamScheduler:
        scheduler = OptimizerParamScheduler(
            optimizer,
            init_lr=0.0,
            max_lr=self.lr,
            min_lr=self.min_lr,
            lr_warmup_steps=self.warmup_steps,
            lr_decay_steps=self.decay_steps,
            lr_decay_style=self.decay_style,
            wsd_decay_steps=self.wsd_decay_steps,
            lr_wsd_decay_style=self.wsd_decay_style,
            start_wd=weight_decay,
            end_wd=weight_decay,
            wd_incr_steps=self.decay_steps,
            wd_incr_style="constant",
        )
        scheduler.step(step)
        return scheduler

    def rate(self, step: int) -> float:
        return self.scheduler(SimpleNamespace(param_groups=[]), 0.0, step).get_lr({})

    def ending_at(self, step: int) -> "Schedule":
        return replace(self, decay_steps=max(step, self.warmup_steps + 1))


def keep_decay(training: TrainingSection, now: Schedule, header: Header) -> TrainingSection:
    """Keep the end of the checkpoint's decay, if `training.steps` would move it with a jump.

    There is no jump during the warm-up or on the plateau of WSD, so there the end moves.
    """
    step = header.progress.step
    if training.lr_decay_steps or now.decay_style == "constant":
        return training
    if not (saved := _saved_schedule(header, now)):
        return training
    rate = saved.rate(step)
    if math.isclose(rate, saved.ending_at(now.decay_steps).rate(step), rel_tol=1e-12):
        return training

    situation = (
        f"{header.folder} is at step {step} of a decay that ends at step {saved.decay_steps}, "
        f"and training.steps={training.steps} would take the learning rate from {rate:.2e} to "
        f"{now.rate(step + 1):.2e}"
    )
    remedy = f"set training.lr_decay_steps={now.decay_steps} to accept that"
    if replace(now, decay_steps=saved.decay_steps) != saved:
        raise SettingError(
            f"{situation}. The schedule has other changes too, so say where its decay ends: "
            f"{remedy}, or to {saved.decay_steps} to keep the end."
        )
    if saved.min_lr == 0 and training.steps > max(step, saved.decay_steps):
        if step == 1 and rate == 0:  # Its only update changed nothing, so nothing is disturbed.
            return training
        raise SettingError(
            f"{situation}, while the old decay would leave it at 0; {remedy}, or set "
            f"training.lr_decay_steps={saved.decay_steps} and optimizer.min_lr."
        )
    logger.warning("%s. The run keeps its decay; %s instead.", situation, remedy)
    return replace(training, lr_decay_steps=saved.decay_steps)


def keep_batch_size(training: TrainingSection, now: int, header: Header) -> TrainingSection:
    """`now` is the batch size of this start. If unset, it is one micro-batch on each replica."""
    saved = header.settings.get("written", {}).get("training.global_batch_size", now)
    if training.global_batch_size or saved == now or header.progress.step == 0:
        return training
    if saved % now:
        raise SettingError(
            f"{header.folder} was trained on batches of {saved}, which this layout and "
            f"training.micro_batch_size={training.micro_batch_size} cannot make; to go on with "
            f"another size, set training.global_batch_size to a multiple of {now}."
        )
    return replace(training, global_batch_size=saved)


def _saved_schedule(header: Header, now: Schedule) -> Schedule | None:
    """Earlier releases did not save the end of the decay. It follows from their last rate."""
    if saved := header.settings.get("schedule"):
        return Schedule(**saved)
    if not (group := header.parameter_group):
        return None
    written, step = header.settings.get("written", {}), header.progress.step
    names = "warmup_steps", "decay_style", "wsd_decay_steps", "wsd_decay_style"
    known = {name: written.get(f"training.lr_{name}", getattr(now, name)) for name in names}
    schedule = replace(now, lr=group["max_lr"], min_lr=group["min_lr"], **known)
    end = written.get("training.lr_decay_steps") or bisect.bisect_left(
        range(2**40), group["lr"], step, key=lambda end: schedule.ending_at(end).rate(step)
    )
    return schedule.ending_at(end)
