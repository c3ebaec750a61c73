"""Runs a window of steps under PyTorch's profiler."""

import logging
from pathlib import Path

import torch
from torch import distributed

from moe_plugin.files import writing
from moe_plugin.training.config.sections import TrainingSection

logger = logging.getLogger(__name__)


class Profile:
    def __init__(self, training: TrainingSection, folder: Path) -> None:
        self._folder, self._rank = folder / "profile", distributed.get_rank()
        steps = training.profile_steps if self._rank in training.profile_ranks else None
        self._first, self._last = steps or (0, 0)
        self._profiler: torch.profiler.profile | None = None

    def before(self, step: int) -> None:
        if self._profiler is None and self._first <= step <= self._last:
            self._first, self._profiler = step, torch.profiler.profile(record_shapes=True)
            self._profiler.start()

    def after(self, step: int, is_final: bool) -> None:
        if self._profiler is None or not (step == self._last or is_final):
            return
        self._profiler.stop()
        path = self._folder / f"steps{self._first}-{step}.rank{self._rank}.json.gz"
        with writing(path):
            self._folder.mkdir(exist_ok=True)
            self._profiler.export_chrome_trace(str(path))
        self._profiler = None
        logger.info("wrote the profile %s", path)
