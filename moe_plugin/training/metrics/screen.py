"""Shows a run's progress: a bar on a terminal, and a plain line now and then in a log."""

import contextlib
import logging
import math
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from tqdm import tqdm
from tqdm.contrib.logging import logging_redirect_tqdm

logger = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 10


@contextlib.contextmanager
def screen(done: int, steps: int) -> Iterator[Callable[[dict[str, Any]], None]]:
    on_terminal, last_line = sys.stderr.isatty() and done < steps, -math.inf
    bar = tqdm(total=steps, initial=done, unit="step", dynamic_ncols=True, disable=not on_terminal)

    def show(metrics: dict[str, Any]) -> None:
        nonlocal last_line
        step, now = metrics["step"], time.monotonic()
        figures = f"loss {metrics['loss']:.3f}, {metrics['tokens_per_second']:,.0f} tokens/s"
        bar.set_postfix_str(figures, refresh=False)
        bar.update()
        if not on_terminal and (step == steps or now - last_line >= _SECONDS_BETWEEN_LINES):
            last_line = now
            logger.info("step %d/%d  %s, %s", step, steps, figures, _details(metrics))
        if "validation_loss" in metrics:
            logger.info("step %d/%d  validation loss %.3f", step, steps, metrics["validation_loss"])

    with bar, logging_redirect_tqdm() if on_terminal else contextlib.nullcontext():
        yield show


def _details(metrics: dict[str, Any]) -> str:
    norm = metrics["grad_norm"]
    return f"{metrics['tflops_per_device']:.3g} TFLOP/s per device, lr {metrics['lr']:.2e}, " + (
        "update skipped" if norm is None else f"gradient norm {norm:.3f}"
    )
