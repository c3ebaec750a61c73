"""What a new run is refused, but a saved run may go on doing, so that it still resumes."""

import functools
import logging
from pathlib import Path

from moe_plugin.errors import SettingError
from moe_plugin.notices import is_first_process
from moe_plugin.training.checkpoint import folders, storage
from moe_plugin.training.config import Config
from moe_plugin.training.config.megatron_config import MegatronConfig, build_megatron_config
from moe_plugin.training.config.sections import SAMPLE_TEXT

logger = logging.getLogger(__name__)


def require_data(config: Config) -> None:
    if lacks_data(config):
        raise SettingError(
            "data.blend is missing; name the files that `moe-plugin prepare` wrote, or use "
            f"data.blend={SAMPLE_TEXT} to try the model on Python's manual, read as bytes."
        )


def lacks_data(config: Config) -> bool:
    """A run with no `data.blend` can only resume, on the sample text in its folder."""
    run = Path(config.training.output_dir).expanduser()
    has_sample_text = (run / "data" / "python_docs.idx").exists()
    return config.data.blend is None and not (
        has_sample_text and folders.latest(run / "checkpoints")
    )


def megatron_config_of_run(config: Config, source: Path | None = None) -> MegatronConfig:
    megatron = build_megatron_config(config, functools.partial(was_ignored_before, config, source))
    if is_first_process():
        for key, need in megatron.ignored.items():
            logger.warning("%s has no effect without %s", key, need)
    return megatron


def was_ignored_before(config: Config, source: Path | None, key: str) -> bool:
    """Whether a checkpoint that this run starts from was trained with `key` set to no effect.

    `source` is the checkpoint of `training.init_from`, which passes its architecture on.
    """
    training = config.training
    own = folders.latest(Path(training.output_dir).expanduser() / "checkpoints")
    folder = own or (Path(training.load).expanduser() if training.load else source)
    if not (folder and folders.is_whole(folder)) or (folder is source and key == "model.fp8"):
        return False
    if (header := storage.read_common(folder).get("moe_plugin")) is None:
        return False
    settings = header.get("settings", {})
    if "ignored" in settings:
        return key in settings["ignored"]
    # Older checkpoints list only what was set, and not for `ddp`. The oldest list nothing.
    return key in settings.get("written", [key]) or key.startswith("ddp.")
